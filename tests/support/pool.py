"""Real ranks for tests: long-lived worker processes, which keep their gloo world for as long as jobs leave it sound."""

import gc
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait

import pytest
import torch
import torch.distributed as dist

from shardwise.comm import ShardServer, endpoint, host_group, identity
from shardwise.elastic.membership import quorum
from shardwise.engine.tensor.scope import scope
from tests.support import processes
from tests.support.forkserver import PRELOAD

_groups = dist.distributed_c10d._world
_modules_frozen = 0


def _serve(descriptor):
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    while True:
        try:
            call = connection.recv_bytes()
        except EOFError:
            return
        try:
            connection.send_bytes(pickle.dumps((True, _apply(*pickle.loads(call)))))
        except BaseException:
            connection.send_bytes(pickle.dumps((False, traceback.format_exc())))


def _apply(rank, function, arguments):
    return function(rank, *arguments)


def _do_job(rank, size, backend, path, reuse, function, args, kwargs):
    """Returns the job's result, and whether it left the default group as the only one, with no elastic job on it."""
    store = dist.FileStore(path, -1)  # A new one even for an old world, so that no job reads another's keys.
    if reuse:
        _groups.pg_map[dist.group.WORLD] = _groups.pg_map[dist.group.WORLD][0], store
    else:
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
    world, groups_made = dist.group.WORLD, _groups.group_count
    result = function(*args, **kwargs)
    is_elastic = quorum._current is not None and quorum._current[0] is world
    return result, dist.group.WORLD is world and _groups.group_count == groups_made and not is_elastic


def _tidy(rank, keep_world):
    """Returns whether the rank can go on. It cannot in a world whose connections are cut or out of step."""
    if keep_world:
        try:
            dist.all_reduce(torch.zeros(1), async_op=True).wait(timedelta(seconds=5))
        except RuntimeError:
            return False
    elif dist.is_initialized():
        dist.destroy_process_group()
    endpoint.close_endpoints()
    scope.leave_step()  # A job may have provoked an error in a hook before a step.
    # A job may leave models alive, and with them communicators whose threads would go on polling.
    for old in host_group._registry.host_groups.values() if host_group._registry else ():
        for holder in (*old.shared.values(), old):
            if not isinstance(holder, ShardServer | endpoint.Endpoint):  # The models' finalizers call on these.
                getattr(holder, "__dict__", {}).clear()
    host_group._registry = identity._agreed_in = None
    _collect_garbage()
    return True


def _collect_garbage():
    """What imports make stays for good. Once it is frozen, no later collection spends time on it."""
    global _modules_frozen
    gc.collect()
    if len(sys.modules) > _modules_frozen:
        gc.freeze()
        _modules_frozen = len(sys.modules)


class RankPool:
    """`pool.run(3, function, *args)` calls a module-level function on 3 ranks and returns their results.

    The ranks are forks of a server that has imported `preload`. With None, each is a fresh interpreter.
    """

    def __init__(self, preload=PRELOAD):
        self._preload = preload
        self._workers = []
        self._world_size = None  # Of the gloo world that the first workers are still in.

    def run(self, size, function, *args, deadline=120, backend="gloo", dying=(), **kwargs):
        """`dying` lists the ranks that must be killed during the job; their result is None."""
        # A death ends all the workers, and these have imports that are worth keeping.
        pool = RankPool(self._preload) if dying else self
        return pool._run(size, function, args, kwargs, deadline, backend, dying)

    def _run(self, size, function, args, kwargs, deadline, backend, dying):
        while len(self._workers) < size:
            ours, theirs = Pipe()
            with theirs:
                process = processes.start(_serve, theirs.fileno(), preload=self._preload, pass_fds=[theirs.fileno()])
            self._workers.append((process, ours))
        reuse = backend == "gloo" and size == self._world_size
        with tempfile.TemporaryDirectory() as folder:
            job = size, backend, f"{folder}/store", reuse, function, args, kwargs
            answers = self._call(size, _do_job, job, deadline, dying)
            # Only now that every rank has answered may one hang up.
            keep = not dying and backend == "gloo" and all(is_untouched for _, is_untouched in answers)
            self._world_size = size if keep else None
            if dying or not all(self._call(size, _tidy, [keep], deadline=120)):
                self.close()
        return [answer and answer[0] for answer in answers]

    def _call(self, size, function, arguments, deadline, dying=()):
        connections = [connection for _, connection in self._workers[:size]]
        try:
            for rank, connection in enumerate(connections):
                connection.send_bytes(pickle.dumps((rank, function, arguments)))
            return self._collect(connections, time.monotonic() + deadline, dying)
        except BaseException:
            self.close()
            raise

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
        self._workers, self._world_size = [], None
