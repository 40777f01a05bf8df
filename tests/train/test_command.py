"""The real command, with real signals."""

import signal
from dataclasses import replace
from pathlib import Path

import pytest

from shardwise.cli import main
from tests.cli.commands import SHARDWISE, Command, on_one_host, on_two_hosts, run
from tests.train.support import arguments, assert_matches_oracle, checkpoints, rows


@pytest.mark.timeout(900)
def test_a_run_survives_every_way_of_being_ended(settings, capsys):
    settings = replace(settings, steps=150, lr=1e-4, save_every=4)

    def start(nproc):
        return Command(*SHARDWISE, *arguments(settings), "--nproc", nproc)

    def wait_for_steps(command):
        target = len(rows(settings)) + 6
        command.wait_until(lambda: len(rows(settings)) >= target)

    def assert_stopped_and_saved(command, number):
        step = len(rows(settings))
        assert command.code == 128 + number, command.stderr
        assert f"Stopped after step {step}." in command.stderr
        assert checkpoints(settings)[-1] == f"step-{step:08d}"

    with start(2) as command:
        wait_for_steps(command)
        command.rank(0).suspend()  # So that the run cannot end while a second command tries its folder.
        assert main([*arguments(settings), "--nproc=2"]) == 1
        assert "in use" in capsys.readouterr().err
        command.rank(0).resume()
        command.press_ctrl_c()
        assert_stopped_and_saved(command.finish(), signal.SIGINT)

    with start(1) as command:
        wait_for_steps(command)
        command.process.terminate()
        assert_stopped_and_saved(command.finish(), signal.SIGTERM)

    with start(2) as command:
        wait_for_steps(command)
        command.rank(1).kill()
        assert command.finish(seconds=30).code == 1
        assert "rank 1 failed: killed by SIGKILL" in command.stderr.splitlines()[-1]
        assert "Traceback" not in command.stderr

    first, second = on_two_hosts("-m", "shardwise", *arguments(settings))
    assert (first.code, second.code) == (0, 0), first.stderr + second.stderr
    assert "Resuming from step" in first.stderr
    assert_matches_oracle(settings)

    again = run(*SHARDWISE, *arguments(settings), "--nproc", 2)
    assert again.code == 0
    assert "already finished" in again.stderr


def test_bad_data_is_reported_once_under_torchrun(settings, tmp_path):
    (tmp_path / "broken.jsonl").write_text('{"text": "w1 w2"}\n{"text": "w3\n')
    command = on_one_host(2, "-m", "shardwise", *arguments(replace(settings, data=str(tmp_path / "broken.jsonl"))))
    (message,) = [line for line in command.stderr.splitlines() if line.startswith("shardwise: ")]
    assert command.code != 0
    assert "broken.jsonl" in message
    assert not Path(settings.out).exists()
