"""A run that diverges costs neither its export nor its last good checkpoint, and its advice works."""

import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch.distributed as dist

from shardwise.engine import sharded_param_of
from shardwise.train.train_state import TrainState
from tests.checkpoint.export_cases import bytes_in
from tests.engine.test_checksums import flip
from tests.train.support import assert_matches_oracle, checkpoints, train_on
from tests.train.test_resume import _signal_last_rank_in_third_step


@pytest.fixture
def finished(ranks, settings):
    settings = replace(settings, steps=3, save_every=1, keep=1)
    assert train_on(ranks, 1, settings).code == 0
    assert checkpoints(settings) == ["step-00000003"]
    return settings


@pytest.mark.parametrize(
    ("steps", "lr", "copies"),
    [(4, 1e30, 1), (4, 10.0, 2), (7, 1e30, 2), (7, 10.0, 1)],
    ids=["last step, not finite", "last step, finite", "not finite", "finite"],
)
def test_a_lower_rate_goes_on_from_the_last_sound_checkpoint(ranks, finished, steps, lr, copies):
    exported, longer = bytes_in(Path(finished.out, "model")), replace(finished, steps=steps, copies=copies)
    error = train_on(ranks, 2, replace(longer, lr=lr)).error
    assert "Training diverged" in error and "lower --lr. It resumes from step-00000003." in error
    assert bytes_in(Path(finished.out, "model")) == exported
    assert "Resuming from step 3" in train_on(ranks, 2, longer).said
    assert_matches_oracle(longer)


def _in_rank_1s_second_step(patch, strike):
    original, calls = TrainState._sum_losses, []

    def struck(self, *args):
        calls.append(1)
        if len(calls) == 2 and dist.get_rank() == 1:
            strike(self.model.model.layers[1].mlp.down_proj)
        return original(self, *args)

    patch.setattr(TrainState, "_sum_losses", struck)


def _make_a_nan(patch):
    _in_rank_1s_second_step(patch, lambda linear: linear.register_forward_hook(lambda _, __, out: out * math.nan))


def _flip_a_bit(patch):
    _in_rank_1s_second_step(patch, lambda linear: flip(sharded_param_of(linear.weight).values))


@pytest.mark.parametrize("copies", [1, 2])
def test_the_error_names_the_rank_and_the_layer_of_a_nan(ranks, settings, copies):
    error = train_on(ranks, 2, replace(settings, steps=3, copies=copies), _make_a_nan).error
    assert re.search(r"diverged at step 2.* arose on rank 1 \(host .*\), in the output of model.layers.1\. ", error)


def test_checksums_name_a_flipped_bit(ranks, settings):
    error = train_on(ranks, 2, replace(settings, steps=3, checksums=True), _flip_a_bit).error
    assert "Rank 1" in error and "corrupt shard of model.layers.1.mlp.down_proj.weight" in error


def test_a_ruined_checkpoint_from_a_stopped_run_is_named(ranks, finished):
    longer = replace(finished, steps=8)
    assert train_on(ranks, 1, replace(longer, lr=10.0), _signal_last_rank_in_third_step).code == 143
    assert checkpoints(longer) == ["step-00000003", "step-00000006"]
    ruined = re.search(r"first delete (\S+)", train_on(ranks, 1, longer).error)[1]
    shutil.rmtree(ruined)
    assert "Resuming from step 3" in train_on(ranks, 1, longer).said
    assert_matches_oracle(longer)


def test_keep_best_does_not_hide_a_divergence(ranks, settings):
    settings = replace(settings, steps=2, save_every=1, eval_fraction=0.2, eval_every=1, keep_best=True)
    assert train_on(ranks, 1, settings).code == 0
    assert "It resumes from step-00000002" in train_on(ranks, 1, replace(settings, steps=4, lr=10.0)).error
    assert train_on(ranks, 1, replace(settings, steps=4)).code == 0
