"""Real ranks for tests: long-lived worker processes that form a fresh gloo world for each job."""

import gc
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait

import pytest
import torch
import torch.distributed as dist

from shardwise.comm import team
from tests.support import processes
from tests.support.forkserver import PRELOAD


def _serve(descriptor):
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    gc.freeze()  # Leaving the imports out makes a full collection cheap.
    while True:
        try:
            job = connection.recv_bytes()
        except EOFError:
            return
        try:
            rendezvous, backend, rank, size, function, args, kwargs = pickle.loads(job)
            store = dist.FileStore(rendezvous, -1)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
            connection.send_bytes(pickle.dumps((True, function(*args, **kwargs))))
        except BaseException:
            connection.send_bytes(pickle.dumps((False, traceback.format_exc())))
        # The world outlives the job until every rank has answered, so no rank sees another hang up early.
        connection.recv_bytes()
        dist.destroy_process_group()
        _close_communicators()


def _close_communicators():
    """A job may leave models alive, and with them communicators whose threads would go on polling."""
    for old in team._job.teams.values() if team._job else ():
        for holder in (*old.shared.values(), old):
            getattr(holder, "__dict__", {}).clear()
    team._job = None
    gc.collect()


class RankPool:
    """`pool.run(3, function, *args)` calls a module-level function on 3 ranks and returns their results.

    The ranks are forks of a server that has imported `preload`. With None, each is a fresh interpreter.
    """

    def __init__(self, preload=PRELOAD):
        self._preload = preload
        self._workers = []

    def run(self, size, function, *args, deadline=120, backend="gloo", dying=(), **kwargs):
        """`dying` lists the ranks that must be killed during the job; their result is None."""
        while len(self._workers) < size:
            ours, theirs = Pipe()
            with theirs:
                process = processes.start(_serve, theirs.fileno(), preload=self._preload, pass_fds=[theirs.fileno()])
            self._workers.append((process, ours))
        connections = [connection for _, connection in self._workers[:size]]
        with tempfile.TemporaryDirectory() as folder:
            for rank, connection in enumerate(connections):
                connection.send_bytes(pickle.dumps((f"{folder}/store", backend, rank, size, function, args, kwargs)))
            try:
                results = self._collect(connections, time.monotonic() + deadline, dying)
            except BaseException:
                self.close()
                raise
            if dying:
                self.close()
            else:
                for connection in connections:
                    connection.send_bytes(b"")
        return results

    def _collect(self, connections, deadline, dying):
        results = {}
        while waiting := [connection for rank, connection in enumerate(connections) if rank not in results]:
            ready = wait(waiting, timeout=max(0, deadline - time.monotonic()))
            if not ready:
                pytest.fail(f"ranks {[connections.index(c) for c in waiting]} missed the deadline", pytrace=False)
            for connection in ready:
                rank = connections.index(connection)
                try:
                    succeeded, results[rank] = pickle.loads(connection.recv_bytes())
                except EOFError:
                    assert rank in dying, f"rank {rank} died"
                    results[rank] = None
                    continue
                if not succeeded:
                    pytest.fail(f"rank {rank} failed:\n{results[rank]}", pytrace=False)
                assert rank not in dying, f"rank {rank} should have died"
        return [results[rank] for rank in range(len(connections))]

    def close(self):
        processes.kill([process for process, _ in self._workers])
        for _, connection in self._workers:
            connection.close()
        self._workers = []
