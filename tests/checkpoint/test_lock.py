"""One job at a time in a folder, with real processes, and with no `flock`."""

import errno
import os
import shutil
import signal
import time
from contextlib import ExitStack, contextmanager, nullcontext
from multiprocessing.connection import Connection, Pipe

import pytest
import torch

import shardwise as sw
from shardwise.checkpoint.storage import lock
from tests.support import processes

DEADLINE = 60
LEASE = 1.0


def _no_flock(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")


def _job(folder, host, descriptor):
    """Saves each step that it is sent, and answers with the outcome."""
    import fcntl

    connection = Connection(descriptor)
    fcntl.flock, lock.LEASE_SECONDS = _no_flock, LEASE
    if host:
        lock.namespace = lambda kind: host
    checkpoints = sw.Checkpoints(folder)
    connection.send("ready")
    while True:
        try:
            connection.send(checkpoints.save(connection.recv(), torch.nn.Linear(2, 2)) or "saved")
        except sw.CheckpointError as error:
            connection.send(str(error))


class Job:
    def __init__(self, process, connection):
        self.process, self.connection = process, connection

    def answer(self):
        assert self.connection.poll(DEADLINE)
        return self.connection.recv()

    def save(self, step):
        self.connection.send(step)
        return self.answer()


@contextmanager
def job(folder, host=None):
    ours, theirs = Pipe()
    with theirs:
        process = processes.start(_job, folder, host, theirs.fileno(), pass_fds=[theirs.fileno()])
    try:
        started = Job(process, ours)
        assert started.answer() == "ready"
        yield started
    finally:
        processes.kill([process])


@pytest.mark.parametrize("host", [None, "another host"])
def test_a_live_job_keeps_others_out_and_a_dead_one_does_not(tmp_path, host):
    with job(tmp_path) as second:
        with job(tmp_path, host) as first:
            assert first.save(1) == "saved"
            assert f"in use by a job that is still going (process {first.process.pid}" in second.save(2)
        assert second.save(2) == "saved"
        assert len(list(tmp_path.glob(".*"))) == 1


def test_a_job_that_stood_still_and_lost_its_folder_writes_nothing_more(tmp_path):
    with job(tmp_path, "another host") as first, job(tmp_path) as second:
        assert first.save(1) == "saved"
        os.kill(first.process.pid, signal.SIGSTOP)
        assert second.save(2) == "saved"
        os.kill(first.process.pid, signal.SIGCONT)
        assert "has lost" in first.save(3)
    assert sw.Checkpoints(tmp_path).steps() == [2, 1]


def _outlive_the_only_holder(folder, is_replaced):
    own, alone = lock.FolderLock(folder), sw.comm.HostGroup([1], None, "alone", 60)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lock, "_MOST_HOLDERS", 1)
        own.acquire(sw.comm.world())
    if sw.comm.world().rank == 1:
        with pytest.MonkeyPatch.context() as patch:
            if is_replaced:  # By a job that takes the holder for dead, and then ends.
                patch.setattr(lock, "is_alive", lambda holder: False)
                (successor := lock.FolderLock(folder, job="successor")).take()
                successor.close()
        with pytest.raises(sw.CheckpointError, match="has lost") if is_replaced else nullcontext():
            own.acquire(alone)
    sw.comm.world().barrier()
    own.close()


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_new_rank_0_with_no_file_of_its_own_knows_whether_its_job_was_replaced(ranks, tmp_path, is_replaced):
    ranks.run(2, _outlive_the_only_holder, tmp_path, is_replaced)


def test_of_jobs_that_come_at_once_exactly_one_gets_the_folder(tmp_path):
    with ExitStack() as stack:
        jobs = [stack.enter_context(job(tmp_path)) for _ in range(3)]
        for each in jobs:
            each.connection.send(1)
        assert [each.answer() for each in jobs].count("saved") == 1


def test_a_copy_of_a_folder_in_use_is_free(tmp_path):
    with job(tmp_path / "run") as first, job(tmp_path / "copy") as second:
        assert first.save(1) == "saved"
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        assert (second.save(2), first.save(2)) == ("saved", "saved")


def _hold_while_rank_0_dies(folder):
    checkpoints = sw.Checkpoints(folder)
    checkpoints.resume(sw.shard(torch.nn.Linear(2, 2)))
    pids = [None, None]
    torch.distributed.all_gather_object(pids, os.getpid())
    if torch.distributed.get_rank() == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    while lock.start_time(pids[0]):
        time.sleep(0.01)
    with pytest.raises(lock.FolderInUseError, match=f"process {pids[1]}"):
        lock.FolderLock(folder, job="another").take()


def test_the_folder_stays_taken_after_rank_0_has_died(ranks, tmp_path):
    ranks.run(2, _hold_while_rank_0_dies, tmp_path, dying=(0,))
