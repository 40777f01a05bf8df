"""A run that is stopped, resumed on other ranks or loses a rank draws and learns what an unbroken one does."""

import json
import os
import pkgutil
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shardwise.grpo.job import GrpoJob
from shardwise.train.train_state import TrainState
from tests.cli.commands import SHARDWISE, Command
from tests.grpo.test_run import grpo_on
from tests.train.support import arguments, rows
from tests.train.test_phases import run_sabotaged

SAMPLES, HELD_OUT_SAMPLES = "sampled-completions.jsonl", "eval-completions.jsonl"


@pytest.fixture(scope="module")
def unbroken(ranks, base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "held-out.txt").write_text("w1 w2\nw3\nw4 w5 w6\nw7\n")
    (folder / "more.py").write_text("def words(completion):\n    return len(completion.split())")
    rewards = {"reward": (base.reward[0].replace("share", "varied"), f"{folder}/more.py:words")}
    learning = {"reward_weights": (1.0, -0.5), "updates": 2, "kl": 0.1, "top_p": 0.9, "lr": 1e-2, "steps": 6}
    reports = {"eval_data": str(folder / "held-out.txt"), "eval_every": 3, "log_samples": 12}
    settings = replace(base, out=str(folder / "out"), **rewards, **learning, **reports)
    outcome = grpo_on(ranks, 2, settings)
    assert outcome.code == 0, outcome.error
    return settings


@pytest.fixture
def settings(unbroken, tmp_path):
    return replace(unbroken, out=str(tmp_path / "out"))


def assert_same_run(settings, unbroken, logs=(SAMPLES, HELD_OUT_SAMPLES, "eval.jsonl")):
    for name in logs:
        assert rows(settings, name) == rows(unbroken, name) != []
    for ours, theirs in zip(rows(settings), rows(unbroken), strict=True):
        assert ours == pytest.approx(theirs | {key: ours[key] for key in ("seconds", "world_size")}, rel=1e-3, abs=1e-5)
    ours, theirs = (load_file(Path(each.out, "model", "model.safetensors")) for each in (settings, unbroken))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


def test_each_reward_is_logged_with_the_completions_that_got_it(unbroken):
    metrics, samples = rows(unbroken), rows(unbroken, SAMPLES)
    assert [row["step"] for row in samples] == [1] * 12 + [3] * 12 + [5] * 4  # An epoch's last batch has one prompt.
    for row in samples:
        words = row["completion"].split()
        assert (row["rewards/varied"], row["rewards/words"]) == (len(set(words)), len(words))
        assert row["reward"] == len(set(words)) - 0.5 * len(words)
    for name in ("reward", "rewards/varied", "rewards/words"):
        assert metrics[0][name] == metrics[1][name] == pytest.approx(sum(row[name] for row in samples[:12]) / 12)
    assert [row["step"] for row in rows(unbroken, "eval.jsonl")] == [0, 3, 6]


def test_evaluation_changes_nothing_that_training_draws(ranks, settings, unbroken):
    assert grpo_on(ranks, 1, replace(settings, eval_data=None, eval_every=None)).code == 0
    assert_same_run(settings, unbroken, logs=[SAMPLES])


def _signal_in_third_step(patch):
    update, calls = TrainState.update, []

    def update_then_signal(self):
        update(self)
        calls.append(None)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)

    patch.setattr(TrainState, "update", update_then_signal)


def test_a_resume_on_other_ranks_between_the_updates_of_a_batch(ranks, settings, unbroken):
    assert grpo_on(ranks, 1, settings, _signal_in_third_step).code == 143
    # What a kill leaves of steps that came after the checkpoint: a whole line, and half of one.
    for name in (SAMPLES, HELD_OUT_SAMPLES):
        with Path(settings.out, name).open("a") as file:
            file.write('{"step": 3}\n' * (name == HELD_OUT_SAMPLES) + '{"step": 5}\n{"step": 5, "prom')
    assert "Resuming from step 3" in grpo_on(ranks, 2, settings).said
    assert_same_run(settings, unbroken)


def test_context_and_tensor_groups_resume_each_others_batch(ranks, settings, unbroken):
    assert grpo_on(ranks, 2, replace(settings, context=2), _signal_in_third_step).code == 143
    assert "Resuming from step 3" in grpo_on(ranks, 2, replace(settings, tensor=2)).said
    assert_same_run(settings, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"context": 2, "tp": 2, "recompute": True}, {"context": 2, "tensor": 2}], ids=str)
def test_groups_on_4_ranks_draw_and_learn_the_same(ranks, settings, unbroken, options):
    outcome = grpo_on(ranks, 4, replace(settings, **options))
    assert outcome.code == 0, outcome.error
    assert_same_run(settings, unbroken)


def test_a_saved_batch_is_dropped_if_it_was_drawn_with_other_options(ranks, settings):
    settings = replace(settings, steps=1, eval_data=None, eval_every=None)
    assert grpo_on(ranks, 1, settings).code == 0
    assert "--updates was 2, now 3" in grpo_on(ranks, 1, replace(settings, steps=2, updates=3)).error
    assert "--generations was 4, now 3" in grpo_on(ranks, 1, replace(settings, steps=2, generations=3)).said
    assert [row["step"] for row in rows(settings, SAMPLES)] == [1] * 12 + [2] * 9


def test_a_record_from_before_the_newer_options_has_had_their_defaults(ranks, base, tmp_path):
    settings = replace(base, out=str(tmp_path), steps=1)
    assert grpo_on(ranks, 1, settings).code == 0
    record = json.loads((tmp_path / "run.json").read_text())
    del record["shardwise_run"]["fixed"]["--updates"]
    for name in GrpoJob.unrecorded:
        record["shardwise_run"]["adjustable"].pop(name, None)
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert "already finished" in grpo_on(ranks, 1, settings).said


def _kill_at(target, call):
    owner, _, name = target.rpartition(".")
    holder, calls = pkgutil.resolve_name(f"shardwise.{owner}"), []
    original = getattr(holder, name)

    def struck(*args, **options):
        calls.append(None)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **options)

    setattr(holder, name, struck)


KILLS = {
    "in a batch's second update": (2, 0, "grpo.policy:Policy.gradients", 4),
    "while it generates": (3, 1, "rollout.embedded:EmbeddedEngine.load", 3),
    "while it scores": (2, 1, "grpo.reward:Rewards.score", 4),
    "in the reference's forward": (3, 0, "train.train_state:TrainState.logprobs", 4),
    "while it evaluates": (2, 0, "grpo.sampler:Sampler.share_of_held_out", 4),
    "between a step's samples and its figures": (2, 0, "train.history:History._add", 4),
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * bool(at)) for at, case in enumerate(KILLS)]
)
def test_with_copies_a_rank_is_killed(settings, unbroken, case):
    size, victim, *where = KILLS[case]
    codes = run_sabotaged(replace(settings, copies=2), size, victim, partial(_kill_at, *where), kind=GrpoJob)
    assert codes == [-signal.SIGKILL if rank == victim else 0 for rank in range(size)]
    assert {row["world_size"] for row in rows(settings)} == {size, size - 1}
    assert_same_run(settings, unbroken)


@pytest.mark.slow
def test_a_context_group_and_its_reference_outlive_a_rank(settings, unbroken):
    kill = partial(_kill_at, "grpo.policy:Policy.gradients", 2)
    codes = run_sabotaged(replace(settings, copies=2, context=2), 4, 1, kill, kind=GrpoJob)
    assert codes == [0, -signal.SIGKILL, 0, 0]
    assert_same_run(settings, unbroken)


@pytest.mark.slow
def test_a_kill_between_a_steps_samples_and_its_figures(ranks, settings, unbroken):
    settings = replace(settings, save_every=1)
    kill = partial(_kill_at, "train.history:History._add", 7)
    assert run_sabotaged(settings, 1, 0, kill, kind=GrpoJob) == [-signal.SIGKILL]
    assert (rows(settings)[-1]["step"], rows(settings, SAMPLES)[-1]["step"]) == (4, 5)
    assert "Resuming from step" in grpo_on(ranks, 2, settings).said
    assert_same_run(settings, unbroken)


@pytest.mark.slow
def test_with_copies_a_new_rank_joins_between_the_updates_of_a_batch(ranks, settings, tmp_path):
    settings = replace(settings, steps=150, updates=50, lr=1e-4, eval_every=100)
    straight = replace(settings, out=str(tmp_path / "straight"))
    with Command(*SHARDWISE, *arguments(settings, "grpo"), "--nproc=2", "--copies=2", "--respawn") as command:
        command.wait_until(lambda: len(rows(settings)) >= 3)
        command.rank(0).kill()
        assert command.finish().code == 0, command.stderr
    assert "1 rank joined" in command.stderr
    assert grpo_on(ranks, 1, straight).code == 0
    assert_same_run(settings, straight)
