"""What a run says of itself: held-out rewards, sample completions, and that it has learned nothing."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from shardwise.grpo.scoring import advantages
from shardwise.train.evaluation import REWARD, Evaluation
from shardwise.train.folder import RunFolder
from shardwise.train.history import History
from shardwise.train.logs import logs_of
from tests.grpo.test_episodes import SOURCE, tiny_model, word_tokenizer
from tests.grpo.test_run import grpo_on
from tests.train.support import rows


def with_reward(settings, source, **options):
    path = Path(settings.out).with_name("score.py")
    path.write_text(source)
    return replace(settings, reward=f"{path}:f", **options)


PEAKS_AT_STEP_2 = """
def f(completions, trainer_state, **columns):
    return [len(each[0]["content"]) / 100 - abs(trainer_state.global_step - 2) for each in completions]
"""


def test_the_highest_held_out_reward_is_exported_and_patience_runs_out(ranks, settings, tmp_path):
    settings = with_reward(settings, PEAKS_AT_STEP_2, steps=9, eval_fraction=0.3, eval_every=1, patience=2)
    said = grpo_on(ranks, 2, settings).said
    assert "Stopping at step 4" in said and "Exporting step 2, which of those kept has the highest held-out" in said
    evaluations = rows(settings, "eval.jsonl")
    assert RunFolder(settings.out).best_step() == (2, evaluations[2]["reward"])
    trained, held_out = (
        {row["origin"] for row in rows(settings, f"{name}-completions.jsonl")} for name in ("sampled", "eval")
    )
    assert held_out and not trained & held_out

    shorter = replace(settings, out=str(tmp_path / "shorter"), steps=2, patience=None)
    assert grpo_on(ranks, 2, shorter).code == 0
    ours, theirs = (Path(each.out, "model", "model.safetensors").read_bytes() for each in (settings, shorter))
    assert ours == theirs


def test_patience_needs_a_held_out_reward(ranks, settings):
    source = "def f(completions): return [None] * len(completions)"
    settings = with_reward(settings, source, eval_fraction=0.3, eval_every=1, patience=2)
    assert "None or NaN for every held-out completion" in grpo_on(ranks, 2, settings).error


@pytest.mark.parametrize("copies", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_whose_rewards_never_differ_does_not_finish(ranks, settings, copies):
    settings = with_reward(settings, "def f(completion): return 0.1", generations=3, copies=copies)
    outcome = grpo_on(ranks, 1, settings)
    assert "learned nothing in 3 steps: no group's rewards" in outcome.said and "Finished" not in outcome.said
    assert "no group's rewards have ever differed" in outcome.error and not Path(settings.out, "model").exists()
    assert grpo_on(ranks, 2, replace(settings, copies=1)).error.startswith(outcome.error)

    mended = with_reward(settings, "def f(completion): return len(completion)", steps=5)
    assert grpo_on(ranks, 1, mended).code == 0
    # Rewards that once differed are remembered too.
    assert grpo_on(ranks, 1, with_reward(settings, "def f(completion): return 1", steps=6)).code == 0


def test_nor_does_one_that_masks_all_that_it_could_learn_from(ranks, settings):
    source = "def f(completions, completion_ids): return [first if first > 3 else None for first, in completion_ids]"
    settings = with_reward(settings, source, steps=1, max_new_tokens=1, mask_truncated=True)
    assert "--mask-truncated leaves those out" in grpo_on(ranks, 1, settings).error


def test_episodes_with_tools_are_trained_on_and_logged_as_messages(ranks, settings, tmp_path):
    word_tokenizer().save_pretrained(tmp_path / "caller")
    tiny_model(word_tokenizer()).save_pretrained(tmp_path / "caller")
    (tmp_path / "own.py").write_text(source := SOURCE.replace("from trl", "#").partition("seen =")[0])
    tools = {"tools": [f"{tmp_path}/own.py:{name}" for name in ("divide", "repeat")], "max_turns": 2}
    options = {"model": str(tmp_path / "caller"), "steps": 1, "max_new_tokens": 30, "log_samples": 12}
    settings = with_reward(
        settings, "def f(completion, completion_messages): return len(completion_messages)", **tools, **options
    )
    assert grpo_on(ranks, 2, settings).code == 0
    (figures,), samples = rows(settings), rows(settings, "sampled-completions.jsonl")
    roles = [message["role"] for row in samples for message in row["completion"]]
    assert 1 < figures["turns"] == roles.count("assistant") / 12 < 2 and figures["grad_norm"] > 0
    assert figures["tool_calls"] >= roles.count("tool") / 12 > 0

    picture = "[{'type': 'image', 'image': None}] * __import__('torch').distributed.get_rank()"
    (tmp_path / "own.py").write_text(source.replace("a // b", picture))
    error = grpo_on(ranks, 2, replace(settings, out=str(tmp_path / "again"))).error
    assert "returned image content" in error and "on rank 1" in error


@pytest.mark.slow
def test_mlflow_takes_each_rewards_figures(ranks, settings):
    source = "def f(completion): return {'score': len(completion), 'is it short?': len(completion) < 9}"
    settings = with_reward(settings, source, steps=1, report_to=["mlflow"])
    assert "Nothing more is reported" not in grpo_on(ranks, 1, settings).said
    logged = {path.name for path in Path(settings.out).glob("mlflow/*/*/metrics/train/rewards/*")}
    assert logged == {"f", "f_is_it_short_"}


def test_an_episode_with_no_reward_has_no_part_in_its_group():
    found = advantages(np.array([[math.nan, 1, 3], [math.nan, 5, math.nan], [math.nan] * 3, [0.1] * 3]))
    assert found[0] == pytest.approx(np.array([0, -1, 1]) / (math.sqrt(2) + 1e-4)) and not found[1:].any()


def test_text_in_the_sample_log_stays_text(settings):
    text = '数学 "é" \\u0041 \x1b[2J \x9b \u2028 \x85 \u202e \r\n\0 \ud83d {"step": 9}'
    Path(settings.out).mkdir()
    history = History(logs_of(RunFolder(settings.out)), 0, REWARD, settings)
    history.add_step(1, [{"completion": text}], reward=0.0)
    history.add_evaluation(1, Evaluation({"reward": 0.0}, {}, [{"completion": text}]))
    for name in ("sampled-completions.jsonl", "eval-completions.jsonl"):
        (line,) = Path(settings.out, name).read_text(encoding="utf-8").splitlines()
        assert line.isprintable() and "数学" in line and json.loads(line) == {"step": 1, "completion": text}
