"""A run that diverges costs neither its export nor its last good checkpoint, and its advice works."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.checkpoint.export_cases import bytes_in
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
