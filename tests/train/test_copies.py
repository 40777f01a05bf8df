"""`shardwise train --copies 2`."""

from dataclasses import replace

import pytest

from examples import recovery_demo
from tests.cli.commands import SHARDWISE, Command
from tests.train.support import arguments, assert_matches_oracle, checkpoints, rows, train_on


def test_rank_0_is_killed_and_replaced(settings):
    settings = replace(settings, steps=60, lr=1e-4, copies=2, respawn=True, save_every=25, eval_fraction=0.1)
    with Command(*SHARDWISE, *arguments(settings), "--nproc=2") as command:
        command.wait_until(lambda: len(rows(settings)) >= 3)
        command.rank(0).kill()
        assert command.finish().code == 0, command.stderr
    assert "Lost rank 0 (its process ended). Recovered step" in command.stderr and "Finished" in command.stderr
    assert [row["world_size"] for row in rows(settings)][:3] == [2, 2, 2]
    assert 1 in {row["world_size"] for row in rows(settings)}
    assert [row["step"] for row in rows(settings, "eval.jsonl")] == [0, 60]
    assert checkpoints(settings) == [f"step-{step:08d}" for step in (25, 50, 60)]
    assert_matches_oracle(settings)


@pytest.mark.slow
def test_a_context_group_loses_a_rank(settings):
    settings = replace(settings, steps=60, lr=1e-4, copies=2, respawn=True, context=2, eval_fraction=0.1)
    with Command(*SHARDWISE, *arguments(settings), "--nproc=2") as command:
        command.wait_until(lambda: len(rows(settings)) >= 3)
        command.rank(1).kill()
        assert command.finish().code == 0, command.stderr
    assert {row["world_size"] for row in rows(settings)} == {1, 2}
    assert_matches_oracle(settings)


def test_a_run_resumes_with_and_without_copies(ranks, settings):
    settings = replace(settings, lora_rank=2)
    for steps, copies, context in ((2, 1, 2), (5, 2, 2), (7, 1, 1)):
        outcome = train_on(ranks, 2, replace(settings, steps=steps, copies=copies, context=context))
        assert (outcome.code, "Resuming" in outcome.said) == (0, steps > 2), outcome.error
    assert_matches_oracle(settings)


@pytest.mark.slow
def test_the_demo_plots_two_equal_curves(settings, tmp_path, monkeypatch, capsys):
    inputs = ["--model", settings.model, "--data", settings.data]
    monkeypatch.setattr("sys.argv", ["recovery_demo.py", *inputs, "--steps", "40", "--out", str(tmp_path)])
    recovery_demo.main()
    printed = capsys.readouterr().out
    assert "kill -9" in printed and float(printed.split("at most ")[1].split()[0]) < 1e-4
    assert (tmp_path / "loss.png").exists()
