"""The real command, with real signals."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from shardwise.cli import main
from tests.cli.commands import SHARDWISE, Command, on_one_host, on_two_hosts, run, torchrun
from tests.train.support import arguments, assert_matches_oracle, checkpoints, rows

FAILS_ON_RANK_1 = """
import os, sys
from shardwise.cli import main
from shardwise.train.loss import TokenLoss

def fail(self, *arguments):
    raise MemoryError("no room")

if os.environ["RANK"] == "1":
    TokenLoss.__call__ = fail
sys.exit(main())
"""


@pytest.fixture
def endless(settings):
    return replace(settings, steps=10**6, lr=1e-4, save_every=4)


def start(settings, nproc):
    return Command(*SHARDWISE, *arguments(settings), "--nproc", nproc)


def wait_for_steps(command, settings):
    target = len(rows(settings)) + 6
    command.wait_until(lambda: len(rows(settings)) >= target)


def assert_stopped_and_saved(command, settings):
    step = len(rows(settings))
    assert f"Stopped after step {step}." in command.stderr
    assert checkpoints(settings)[-1] == f"step-{step:08d}"


def a_little_further(settings):
    return replace(settings, steps=len(rows(settings)) + 3)


def messages(command):
    return [line for line in command.stderr.splitlines() if line.startswith("shardwise: ")]


@pytest.mark.timeout(900)
def test_a_run_survives_ctrl_c_sigterm_and_a_killed_rank(endless, capsys):
    with start(endless, 2) as command:
        wait_for_steps(command, endless)
        assert main([*arguments(endless), "--nproc=2"]) == 1
        assert "in use" in capsys.readouterr().err
        command.press_ctrl_c()
        assert command.finish().code == 130, command.stderr
        assert_stopped_and_saved(command, endless)

    with start(endless, 1) as command:
        wait_for_steps(command, endless)
        command.process.terminate()
        assert command.finish().code == 143, command.stderr
        assert_stopped_and_saved(command, endless)

    with start(endless, 2) as command:
        wait_for_steps(command, endless)
        command.rank(1).kill()
        assert command.finish(seconds=30).code == 1
        assert "rank 1 failed: killed by SIGKILL" in command.stderr.splitlines()[-1]
        assert "Traceback" not in command.stderr

    last = a_little_further(endless)
    command = run(*SHARDWISE, *arguments(last))
    assert command.code == 0, command.stderr
    assert "Resuming from step" in command.stderr
    assert_matches_oracle(last)

    assert main([*arguments(last), "--nproc=2"]) == 0
    assert "already finished" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_run_under_torchrun_stops_and_resumes_on_two_hosts(endless):
    for number in (signal.SIGTERM, signal.SIGINT):
        with torchrun(2, "-m", "shardwise", *arguments(endless)) as command:
            wait_for_steps(command, endless)
            os.killpg(command.process.pid, number)
            assert_stopped_and_saved(command.finish(), endless)

    last = a_little_further(endless)
    first, second = on_two_hosts("-m", "shardwise", *arguments(last))
    assert (first.code, second.code) == (0, 0), first.stderr + second.stderr
    assert "Resuming from step" in first.stderr
    assert_matches_oracle(last)

    (message,) = messages(on_one_host(2, "-m", "shardwise", *arguments(replace(last, seed=1))))
    assert "--seed was 0, now 1" in message


@pytest.mark.slow
def test_a_failing_rank_is_quoted_on_every_host(settings, tmp_path):
    (tmp_path / "script.py").write_text(FAILS_ON_RANK_1)
    for host in on_two_hosts(tmp_path / "script.py", *arguments(settings)):
        (message,) = messages(host)
        assert host.code != 0
        assert "MemoryError: no room" in message


@pytest.mark.slow
def test_bad_data_is_reported_once_under_torchrun(settings, tmp_path):
    (tmp_path / "broken.jsonl").write_text('{"text": "w1 w2"}\n{"text": "w3\n')
    command = on_one_host(2, "-m", "shardwise", *arguments(replace(settings, data=str(tmp_path / "broken.jsonl"))))
    (message,) = messages(command)
    assert command.code != 0
    assert "broken.jsonl" in message
    assert not Path(settings.out).exists()


@pytest.mark.slow
def test_ctrl_c_while_ranks_start_is_quiet(settings):
    with start(settings, 2) as command:
        command.wait_until(lambda: len(command.processes()) >= 4)  # The launcher, its reaper and two ranks.
        command.press_ctrl_c()
        assert command.finish().code == 130, command.stderr
    assert "Traceback" not in command.stderr
