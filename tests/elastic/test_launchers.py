"""Recovery under `shardwise run` and torchrun."""

import json
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from shardwise import ShardwiseError
from shardwise.launch import rendezvous
from tests.cli.commands import SHARDWISE, Command, run, torchrun
from tests.elastic.jobs import assert_undisturbed
from tests.elastic.training import Recipe

ROOT = Path(__file__).parents[2]


def program(folder, **plan):
    return ["-m", "tests.elastic.program", folder, json.dumps({key.replace("_", " "): v for key, v in plan.items()})]


def outcomes(folder):
    # The test's own files, which hold results.
    return {path.name[8:]: torch.load(path, weights_only=False) for path in folder.glob("outcome-*")}


def steps(folder, who):
    return [tuple(map(int, line.split())) for line in (folder / f"steps-{who}").read_text().splitlines()]


def test_a_dead_rank_is_respawned_and_the_job_exits_with_0(tmp_path):
    job = program(tmp_path, kill=["0", 1], await_joiner=3)
    done = run(*SHARDWISE, "run", "--nproc-per-node", 2, "--respawn", *job, cwd=ROOT)
    assert done.code == 0, done.stderr
    assert "rank 0 is lost: killed by SIGKILL" in done.stderr and "1 rank joined" in done.stderr
    assert steps(tmp_path, 1)[:3] == [(0, 2), (1, 2), (1, 1)] and steps(tmp_path, 1)[-1] == (5, 2)
    assert_undisturbed(outcomes(tmp_path), Recipe(), tmp_path, survivors=["1", "joiner"])


@pytest.mark.slow
def test_another_launcher_adds_a_rank_and_a_frozen_one_is_killed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = program(tmp_path, kill=["1", 3], signal="SIGSTOP", await_joiner=1, elastic={"timeout": 3})
    with ExitStack() as stack:
        first = stack.enter_context(Command(*SHARDWISE, "run", "--nproc=2", f"--master-port={port}", *job, cwd=ROOT))
        first.wait_until((tmp_path / "steps-0").exists)
        second = run(*SHARDWISE, "run", "--nproc=1", "--join", f"--master-port={port}", *job, cwd=ROOT)
        assert (first.finish().code, second.code) == (0, 0), first.stderr + second.stderr
    assert "rank 1 (silent for 3 s)" in first.stderr and "rank 1 is lost: the others have gone on" in first.stderr
    assert_undisturbed(outcomes(tmp_path), Recipe(), tmp_path, survivors=["0", "joiner"])


def test_an_exception_ends_the_job_with_its_traceback(tmp_path):
    job = program(tmp_path, **{"raise": ["1", 2]})
    done = run(*SHARDWISE, "run", "--nproc=2", "--respawn", *job, cwd=ROOT, SHARDWISE_TRACEBACK="1")
    assert done.code == 1
    assert "rank 1 failed: ValueError: no such column" in done.stderr and 'program.py", line' in done.stderr
    assert "Starting another" not in done.stderr


def test_torchrun_restarts_from_the_emergency_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    job = program(tmp_path, kill=["0", 2], await_signal=2, elastic={"checkpoint_dir": str(tmp_path / "saves")})
    with torchrun(2, "--max-restarts=1", *job) as command:
        assert command.finish().code == 0, command.stderr
    # Step 2 was open. The survivor may have redone it before its SIGTERM came, and nothing earlier is taken again.
    taken = [index for index, _ in steps(tmp_path, 1)]
    assert taken in ([0, 1, 2, 3, 4, 5], [0, 1, 2, 2, 3, 4, 5])
    assert steps(tmp_path, 0)[-1] == (5, 2)
    assert_undisturbed(outcomes(tmp_path), Recipe(), tmp_path, survivors=["0", "1"])


@pytest.mark.parametrize(("node_rank", "awaited"), [(0, "--node-rank 1"), (1, "the first host")])
def test_a_host_that_starts_alone_says_what_it_waits_for(monkeypatch, capsys, node_rank, awaited):
    monkeypatch.setattr(rendezvous, "_QUIET_SECONDS", -1)
    monkeypatch.setattr(rendezvous, "_START_SECONDS", 0.3)
    with socket.socket() as silent, pytest.raises(ShardwiseError):
        silent.bind(("127.0.0.1", 0))
        rendezvous.RendezvousStore(rendezvous.NodeSpec(2, node_rank, port=node_rank * silent.getsockname()[1]), 1)
    (line,) = capsys.readouterr().err.splitlines()
    assert f"waiting for {awaited}" in line and "use --join" in line
