"""`shardwise status`. Each test names a process of its own, so that no other job on the machine is asked."""

import asyncio
import os
import signal
import socket
import subprocess
import time
from dataclasses import dataclass

import pytest
import torch

import shardwise as sw
from shardwise.cli.entry import main
from shardwise.diagnosis.local_socket import listeners
from shardwise.diagnosis.process import examine
from shardwise.diagnosis.report import SILENT, STOPPED, Report
from tests.diagnosis.support import Training, until
from tests.elastic.jobs import Job
from tests.support import processes


def status(capsys, *arguments):
    assert main(["status", *map(str, arguments)]) == 0, capsys.readouterr().err
    table, _, stacks = capsys.readouterr().out.partition("\n\n")
    return [line.split() for line in table.splitlines()[1:]], stacks


def rest(folder, name):
    (folder / name).touch()
    exec(compile("import time; time.sleep(200)", "\x1b[2Jred.py", "exec"))


@dataclass
class Resting:
    """Of four ranks, one dies in step 2. The others come to rest in step 4."""

    def run(self, folder, at):
        def gradients(step):
            if (step.index, step.rank, step.world_size) == (2, 0, 4):
                os.kill(os.getpid(), signal.SIGKILL)
            if step.index == 4:
                rest(folder, f"resting-{step.rank}")
            training.model(torch.ones(4)).sum().backward()

        training = Training()
        sw.Elastic(training.model, training.optimizer, timeout=100).run(gradients)


def test_it_shows_a_job_after_a_recovery_and_with_a_frozen_rank(tmp_path, capsys):
    with Job(tmp_path, 4, Resting(), timeout=200) as job:
        until(lambda: len(list(tmp_path.glob("resting-*"))) == 3)
        pids = [process.pid for process in job.processes[1:]]
        rows, stacks = status(capsys, pids[1], "--stacks")
        assert [row[:5] for row in rows] == [
            [str(rank), socket.gethostname(), str(pid), "4", "data"] for rank, pid in enumerate(pids)
        ]
        assert all(float(row[5]) > 0 and row[6] == "GiB" for row in rows)
        assert stacks.count("in rest") == 1 and "Ranks 0-2:" in stacks
        assert "\\x1b[2Jred.py" in stacks and "\x1b" not in stacks

        os.kill(pids[0], signal.SIGSTOP)
        rows, stacks = status(capsys, pids[2])
        assert [STOPPED in " ".join(row) for row in rows] == [True, False, False] and not stacks
    assert not {each.pid for each in listeners()} & set(pids)


def test_a_stopped_process_that_has_left_no_note_is_named_too():
    process = subprocess.Popen(["sleep", "200"])
    try:
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        assert asyncio.run(examine(Report(3, "host", process.pid, SILENT))) == Report(3, "host", process.pid, STOPPED)
    finally:
        processes.kill([process])


def lone_rank(folder):
    training = Training()
    training.step()
    if (child := os.fork()) == 0:  # As a data loader's worker, which may outlive its rank.
        until((folder / "end").exists)
        os._exit(0)
    (folder / "child").write_text(str(child))
    rest(folder, "resting")


@pytest.fixture
def lone(tmp_path):
    process = processes.start(lone_rank, tmp_path)
    try:
        until((tmp_path / "resting").exists)
        yield process
    finally:
        (tmp_path / "end").touch()
        processes.kill([process])


def test_it_shows_a_lone_process_whose_socket_goes_with_it(lone, capsys):
    ((rank, _, pid, step, *_),), _ = status(capsys, lone.pid)
    assert (rank, pid, step) == ("0", str(lone.pid), "1")
    processes.kill([lone])
    until(lambda: lone.pid not in [each.pid for each in listeners()])
    assert main(["status", str(lone.pid)]) == 1
    assert "is no rank of yours" in capsys.readouterr().err


def test_a_note_from_before_a_recovery_gets_the_ranks_new_number(lone):
    until(lambda: asyncio.run(examine(Report(-1, "host", lone.pid, SILENT))).rank == 0)
    assert asyncio.run(examine(Report(3, "host", lone.pid, SILENT))).rank == 3


@pytest.mark.slow
def test_it_shows_a_lone_process_that_is_stopped(lone, capsys):
    time.sleep(2)
    os.kill(lone.pid, signal.SIGSTOP)
    (row,), _ = status(capsys, lone.pid)
    assert STOPPED in " ".join(row)


def is_turned_away(name):
    os.setuid(65534)
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(f"\0{name}")
        os._exit(0 if client.recv(100) == b"" else 1)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
def test_another_user_gets_no_answer(lone):
    (name,) = [each.name for each in listeners() if each.pid == lone.pid]
    assert processes.start(is_turned_away, name).wait(100) == 0
