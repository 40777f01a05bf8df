"""The real `shardwise train`, against one plain process."""

from dataclasses import replace

import torch

from shardwise.train.job import Job
from tests.cli.commands import SHARDWISE
from tests.train.support import arguments, assert_matches_oracle, rows


def check_saving_resuming_and_exporting(run, nproc, settings):
    """`run` runs a command."""
    settings = replace(settings, steps=5, precision="fp32", save_every=2, eval_fraction=0.1)
    first = run(*SHARDWISE, *arguments(replace(settings, steps=3)), "--nproc", nproc)
    assert first.code == 0 and "cuda" in first.stderr, first.stderr
    second = run(*SHARDWISE, *arguments(replace(settings, offload=True)), "--nproc=1")
    assert second.code == 0 and "Resuming" in second.stderr, second.stderr
    assert_matches_oracle(settings)


def test_train_saves_resumes_and_exports(gpus, settings):
    check_saving_resuming_and_exporting(gpus.run_command, 2, settings)


def test_train_goes_on_when_a_rank_is_killed(gpus, settings):
    settings = replace(settings, steps=16, lr=1e-4, precision="fp32", copies=2)
    with gpus.command(*SHARDWISE, *arguments(settings), "--nproc=3") as command:
        command.wait_until(lambda: len(rows(settings)) >= 2)
        command.rank(1).kill()
        assert command.finish().code == 0, command.stderr
    assert "Lost rank 1" in command.stderr and rows(settings)[-1]["world_size"] == 2
    assert_matches_oracle(settings)


def test_a_model_that_is_loaded_whole_fetches_no_kernels_for_the_gpu(settings):
    assert not Job.prepare(settings).pretrained.load(settings, torch.float32).use_kernels
