"""`shardwise train` against one plain process: with a resume, on two ranks of one GPU, and in float8."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.layouts import NEEDS_GPU

pytest.importorskip("tests.train.support")  # It needs the `train` extra.

from shardwise.train.float8 import has_float8
from tests.cli.commands import SHARDWISE
from tests.cuda.test_command import (
    check_saving_resuming_and_exporting,
    test_a_divergence_that_is_read_a_step_late_is_never_saved,  # noqa: F401
)
from tests.train.conftest import base, settings  # noqa: F401
from tests.train.support import arguments, assert_matches_oracle, oracle, rows, train_on

pytestmark = NEEDS_GPU


def test_train_saves_resumes_and_exports(gpus, settings):  # noqa: F811
    check_saving_resuming_and_exporting(gpus.run_command, gpus.nccl_size, settings)


def test_a_run_of_two_ranks_resumes_on_one(gpus, settings):  # noqa: F811
    """The command refuses more ranks than GPUs, so these are the pool's."""
    run = replace(settings, steps=5, precision="fp32", save_every=2)
    assert train_on(gpus, 2, replace(run, steps=3)).code == 0
    assert "Resuming" in train_on(gpus, 1, run).said
    assert_matches_oracle(run)


def test_train_in_float8(gpus, settings):  # noqa: F811
    """The oracle emulates it, and the GPU's products round in their own way."""
    pytest.importorskip("torchao")
    run = replace(settings, float8=True)
    done = gpus.run_command(*SHARDWISE, *arguments(run), "--nproc", gpus.nccl_size)
    if not has_float8(torch.device("cuda", 0)):
        assert done.code == 1 and "--float8 needs a GPU with float8" in done.stderr
        return
    assert done.code == 0 and "8 linear layers compute in float8.\n" in done.stderr, done.stderr
    losses = [loss for loss, _, _ in oracle(run)[1]]
    assert [row["loss"] for row in rows(run)] == pytest.approx(losses, rel=2e-2)
