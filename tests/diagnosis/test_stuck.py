"""A rank that keeps the others waiting is named once, with its stack, and one that is at work is not."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.diagnosis import stacks
from shardwise.diagnosis.report import STOPPED, Report
from shardwise.diagnosis.stuck import find_standstill
from tests.diagnosis.support import Net, Training, diagnosing, hang_until_said, said, until
from tests.support.pool import RankPool

SECONDS = 1


def sleeps(folder, pause):
    with diagnosing(folder, SECONDS):
        training = Training()
        training.step()
        if dist.get_rank() < 2:  # Neither puts rank 1 ahead of the others.
            dist.send(torch.zeros(1), 0) if dist.get_rank() else dist.recv(torch.zeros(1), 1)
        dist.monitored_barrier()
        if dist.get_rank() == 1:
            hang_until_said(folder, "hang_until_said")
            time.sleep(SECONDS)  # It would be said again by now.
        if pause == "all_reduce":
            dist.all_reduce(torch.zeros(1))
        elif pause == "async":
            dist.all_reduce(torch.zeros(1), async_op=True).wait()
        training.step()
    return os.getpid()


@pytest.mark.parametrize(
    ("pause", "words"),
    [
        ("forward", "to start a forward pass"),
        ("all_reduce", "in torch.distributed.all_reduce"),
        ("async", "for a collective of the program's own, at "),
    ],
)
def test_a_rank_is_named_once_and_the_job_goes_on(ranks, tmp_path, pause, words):
    pids = ranks.run(3, sleeps, tmp_path, pause)
    assert said(tmp_path).count(f"Rank 1 (process {pids[1]} on {os.uname().nodename}) is stuck after ") == 1
    assert f"Ranks 0, 2 wait {words}" in said(tmp_path)


def hold_the_gil(pipe):
    libc, descriptor = ctypes.PyDLL(None), os.open(pipe, os.O_RDWR)  # A PyDLL's calls keep the GIL.
    libc.read(descriptor, ctypes.create_string_buffer(1), 1)
    os.close(descriptor)


def freezes(folder, how):
    """It is rank 0, which would otherwise speak for the job."""

    def wake():
        hang_until_said(folder, "Rank 0 (")
        os.kill(pids[0], signal.SIGCONT) if how == "stop" else (folder / "pipe").write_text("x")

    with diagnosing(folder, SECONDS):
        training, pids = Training(), sw.comm.world().exchange(os.getpid())
        training.step()
        time.sleep(0.3)
        if dist.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGSTOP) if how == "stop" else hold_the_gil(folder / "pipe")
        elif dist.get_rank() == 2:
            threading.Thread(target=wake).start()
        training.step()


@pytest.mark.parametrize("how", ["stop", "gil"])
def test_a_rank_that_runs_no_python_is_named(tmp_path, how):
    os.mkfifo(tmp_path / "pipe")
    # faulthandler shows only the newest 100 threads, and a rank that has run other tests may have more.
    with closing(RankPool()) as ranks:
        ranks.run(3, freezes, tmp_path, how)
    text = said(tmp_path)
    assert text.count("Rank 0 (") == 1 and "Ranks 1-2 wait to start a forward pass" in text
    assert STOPPED in text if how == "stop" else "It holds the GIL" in text and "in hold_the_gil" in text


class SlowToPickle:
    def __reduce__(self):
        time.sleep(2.5 * SECONDS)
        return int, ()


def slow_backend(graph, inputs):
    time.sleep(2.5 * SECONDS)
    return graph


class Pause(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.15)
        return x


class OtherPause(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.15)
        return Pause()(x)


def works_alone(folder, work):
    torch.compile(Net(), backend="eager")(torch.ones(4)) if work == "compile" else None  # Its imports come first.
    # A lone evaluation first waits for the others, by default for as long as this test lets a rank stand still.
    with diagnosing(folder, SECONDS), mock.patch("shardwise.comm.agreement._LEAST_PATIENCE_SECONDS", 0.1):
        training, end = Training(), time.monotonic() + 2.5 * SECONDS
        training.step()
        if dist.get_rank() == 0 and work == "save":
            torch.save(SlowToPickle(), folder / "saved")
        elif dist.get_rank() == 0 and work == "compile":
            torch.compile(lambda x: x + 1, backend=slow_backend)(torch.ones(1))
        elif dist.get_rank() == 0:
            model = training.model if work == "evaluation" else OtherPause()
            while time.monotonic() < end + SECONDS:
                with torch.no_grad():
                    model(torch.ones(4))
        dist.barrier()


@pytest.mark.parametrize(
    "work", ["save", "evaluation", "plain evaluation", pytest.param("compile", marks=pytest.mark.slow)]
)
def test_a_rank_at_long_work_is_not_named(ranks, tmp_path, work):
    ranks.run(3, works_alone, tmp_path, work)
    assert "Rank 0 (" not in said(tmp_path)


def nears_the_timeout(folder):
    """The others wait in a collective with a longer timeout, so a busy machine cannot make them fail first."""
    with diagnosing(folder, SECONDS):
        Training().step()
        sw.comm.world().timeout = 3
        if dist.get_rank() == 2:
            hang_until_said(folder, "by stack")
        dist.barrier()


def test_the_ranks_are_grouped_by_stack_before_the_timeout(ranks, tmp_path):
    ranks.run(3, nears_the_timeout, tmp_path)
    _, table = said(tmp_path).split("the timeout is 3 s. All ranks, by stack:\n")
    assert table.count("in nears_the_timeout") == 2
    assert table.startswith("  Rank 2 (") and "\n  Ranks 0-1:\n" in table and table.endswith("in barrier\n")


def deadlocks(folder):
    with diagnosing(folder, SECONDS):
        training = Training()
        training.step()
        if dist.get_rank() == 0:
            dist.all_reduce(torch.zeros(1))
        else:  # A thread ends the deadlock, once it has been reported.
            helper = threading.Thread(
                target=lambda: (until(lambda: "each is waiting" in said(folder)), dist.all_reduce(torch.zeros(1)))
            )
            helper.start()
        training.step()


def test_ranks_that_wait_for_each_other_are_shown(ranks, tmp_path):
    ranks.run(3, deadlocks, tmp_path)
    assert "Rank 0 waits in torch.distributed.all_reduce." in said(tmp_path)


def test_thousands_of_ranks_give_a_few_lines():
    def report(rank):
        stack = [f"train.py:{rank if rank % 100 == 99 else 0} in main", "loader.py:1 in next"]
        waiting = "" if rank % 100 == 99 else "for gradients"
        return Report(rank, f"host{rank // 8}", rank, still=600, phase="data", waiting=waiting, stack=stack)

    found = find_standstill([report(rank) for rank in range(4096)], 60)
    assert [each.rank for each in found.awaited] == list(range(99, 4096, 100))
    for text in (found.warning(), found.last_warning(600)):
        assert len(text.splitlines()) <= 21 and len(text) < 1500
    assert "Ranks 0-98, 100-198" in text and "35 other stacks" in text


def test_ranks_that_all_do_something_else_are_not_stuck():
    assert not find_standstill([Report(rank, "host", rank, still=600, phase="data") for rank in range(4)], 60)


def test_compiled_code_that_runs_is_not_compiling():
    frames = ["/x/torch/_dynamo/eval_frame.py:1 in _fn", "/x/torch/_inductor/output_code.py:1 in __call__"]
    assert not stacks.long_task(frames)
    assert stacks.long_task([*frames, "/x/torch/_inductor/compile_fx.py:1 in compile_fx"])


def test_a_rank_that_waits_for_a_rollout_server_is_not_stuck():
    from shardwise.rollout.remote import fleet

    assert stacks.long_task([f"{fleet.__file__}:1 in run", "/x/concurrent/futures/_base.py:1 in result"])


def test_a_data_set_that_reads_a_file_is_not_loading_a_checkpoint():
    frames = ["/x/torch/utils/data/_utils/fetch.py:1 in fetch", "/x/torch/serialization.py:1 in load"]
    assert stacks.long_task(frames[1:]) and not stacks.long_task(frames)


def test_a_stack_leaves_the_engine_out():
    within = ["/x/contextlib.py:1 in __enter__", "/x/shardwise/engine/runtime/coordinator.py:1 in forward"] * 5
    within += ["<frozen importlib._bootstrap>:1 in _find_and_load"] * 5
    assert stacks.lines_of(["train.py:1 in main", *within], 2)[0] == "    train.py:1 in main"


MANY_THREADS = """
import threading
from shardwise.diagnosis.process import OwnFiles
for _ in range(101):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
assert OwnFiles().stack(threading.get_ident())[0].endswith("in <module>")
"""

OWN_HANDLER = """
import asyncio, os, signal
from shardwise.diagnosis import process
from shardwise.diagnosis.report import HOLDS_GIL, Report
files, report, process._FRESH_SECONDS, process._DUMP_SECONDS = process.OwnFiles(), Report(0, "", os.getpid()), 0, 0
signal.signal(signal.SIGURG, lambda *_: os._exit(1))
files.note(report, 0)
assert asyncio.run(process.examine(report)).fault == HOLDS_GIL
"""


@pytest.mark.parametrize("program", [MANY_THREADS, OWN_HANDLER], ids=["many threads", "its own handler"])
def test_examining_an_unusual_process(program):
    subprocess.run([sys.executable, "-c", program], check=True)


def refuses(text):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(sw.ShardwiseError, match="is a number of seconds"):
        patch.setenv("SHARDWISE_DIAGNOSIS_SECONDS", text)
        Training()


def test_a_bad_number_of_seconds_is_refused(ranks):
    ranks.run(3, refuses, "soon")
