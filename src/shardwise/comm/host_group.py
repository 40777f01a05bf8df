"""A group of ranks that exchange small values in host memory, over a gloo back end of their own."""

import json
import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import compress
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from shardwise.comm import abort
from shardwise.comm.abortable import call_abortably
from shardwise.comm.activity import Activity, Work, activity
from shardwise.comm.monitoring import RankMonitor, job_store, publish_crashes
from shardwise.comm.startup import default_timeout, init
from shardwise.errors import ShardwiseError, subclasses_of

_T = TypeVar("_T")


class RankExitedError(ShardwiseError):
    """A wait failed because a rank has come to the end of its program. That rank still serves its shards."""


class HostGroup:
    """Methods that trade values are collective. `rank` counts within the group; `ranks` are global ranks."""

    def __init__(self, ranks: Sequence[int], store: dist.Store | None, name: str, timeout: float) -> None:
        self.ranks = tuple(ranks)
        self.size = len(self.ranks)
        self.rank = self.ranks.index(dist.get_rank()) if self.size > 1 else 0
        self.timeout = timeout
        self.name = name
        self.store = store
        self.shared: dict[object, Any] = {}
        """What is built once per group and lives as long: forks, communicators, the engine's coordinator."""
        self.partners = partners_of(self.rank, range(self.size))
        self.find_exited: Callable[[], int | None] = lambda: None
        """Which rank, if any, has made a wait fail by exiting."""
        self._activity = activity
        self._losses = 0
        """How often `raise_on_all_ranks` has found a rank missing."""
        if self.size > 1:
            assert store is not None
            self._monitor = RankMonitor(store, name, self.ranks, self.ranks[self.rank])
            self._monitor.barrier("for all ranks to make their first Shardwise call", timeout)
            self._gloo = open_gloo(dist.PrefixStore(f"{name}/host", store), self.rank, self.size)

    @classmethod
    def alone(cls) -> "HostGroup":
        """Just this process. Needs no process group."""
        return cls([dist.get_rank() if dist.is_initialized() else 0], None, "alone", default_timeout())

    def once(self, make: Callable[["HostGroup"], _T]) -> _T:
        """`make(self)`, which is called the first time and kept in `shared`."""
        if make not in self.shared:
            self.shared[make] = make(self)
        return self.shared[make]

    def fork(self, name: str) -> "HostGroup":
        """The same ranks on another communicator, for one background thread. Collective the first time."""
        if name not in self.shared:
            self.shared[name] = HostGroup(self.ranks, self.store, f"{self.name}/{name}", self.timeout)
            self.shared[name]._activity = Activity()  # Its waits are not the training loop's.
        self.shared[name].timeout = self.timeout
        return self.shared[name]

    def wait(self, works: Sequence[Any], what: str, *, on_device: bool = False) -> None:
        """Wait on the host for communication among these ranks. A failure names the absent rank, and `what`."""

        def wait_all() -> None:
            for work in works:
                work.wait(timedelta(seconds=self.timeout))

        began, is_recovering = time.monotonic(), abort.connect_seconds() is not None
        own = self._activity
        own.waiting, own.moves = what, own.moves + 1
        if timeline := own.timeline:
            before = timeline.switch(Work.WAITING)
        try:
            if is_recovering and works:
                call_abortably(wait_all)
            if not is_recovering or on_device:  # A wait for device tensors also orders the calling thread's stream.
                wait_all()
        except RuntimeError as error:
            raise self.lost(error, what, time.monotonic() - began) from error
        finally:
            own.waiting, own.moves = "", own.moves + 1
            if timeline:
                timeline.switch(before)

    def lost(self, error: RuntimeError, what: str, waited: float = 0.0) -> Exception:
        if self.size == 1:
            return error
        if waited < self.timeout and abort.connect_seconds() is None and (exited := self.find_exited()) is not None:
            return RankExitedError(
                f"Rank {self.ranks[exited]} has come to the end of its program, while rank {self.ranks[self.rank]} "
                f"waits {what}. Every rank must take part in that. A rank with fewer batches can serve the others in "
                "shardwise.join(model)."
            )
        return self._monitor.explain(what, waited, error)

    def close(self) -> None:
        """Fail whatever other ranks are waiting for in this group, and whatever this rank tries later."""
        abort.abort_gloo(self._gloo)

    def close_with(self, connection: socket.socket) -> None:
        """Have `connection` shut down whenever this group's own are: by `close`, an abort or the rank's end."""
        abort.attach(self._gloo, connection)

    def run(self, what: str, start: Callable[[], list[Any]]) -> None:
        """Start communication on the host, and wait for it."""
        try:
            works = start()
        except RuntimeError as error:  # A peer's socket has already closed.
            raise self.lost(error, what) from error
        self.wait(works, what)

    def combine(
        self, values: np.ndarray, merge: np.ufunc, what: str, *, tag: int = 0, among: range | None = None
    ) -> np.ndarray:
        """Merge the `values` of all ranks, or of those `among`, in log2(size) rounds. `merge` must be idempotent."""
        ours, theirs = values.copy(), np.empty_like(values)
        for source, target in self.partners if among is None else partners_of(self.rank, among):
            self._swap(torch.from_numpy(ours), torch.from_numpy(theirs), source, target, tag, what)
            merge(ours, theirs, out=ours)
        return ours

    def _swap(self, ours: torch.Tensor, theirs: torch.Tensor, source: int, target: int, tag: int, what: str) -> None:
        self.run(what, lambda: [self._gloo.recv([theirs], source, tag), self._gloo.send([ours], target, tag)])

    def post(self, values: np.ndarray, *, tag: int) -> list[Any]:
        """Take part in a `combine` without waiting, with `values` that no merge changes. Keep the result alive."""
        ours, works = torch.from_numpy(values), []
        for source, target in self.partners:
            with suppress(RuntimeError):  # That one connection is closed.
                works.append(self._gloo.recv([torch.empty_like(ours)], source, tag))
            with suppress(RuntimeError):
                works.append(self._gloo.send([ours], target, tag))
        return works

    def barrier(self, what: str = "at a barrier") -> None:
        self.combine(np.zeros(1, np.int64), np.minimum, what)

    def any(self, holds: bool, what: str) -> bool:
        return bool(self.combine(np.array([holds], np.int64), np.maximum, what)[0])

    def sum(self, values: Sequence[float]) -> list[float]:
        total = torch.tensor(values, dtype=torch.float64, device="cpu")
        if self.size > 1:
            self.run("to add up numbers", lambda: [self._gloo.allreduce([total])])
        return total.tolist()

    def broadcast_bytes(self, data: bytes | None, root: int = 0) -> bytes:
        mine = (data or b"") if self.rank == root else b""
        length = int(self.combine(np.array([len(mine)]), np.maximum, f"for a message from rank {self.ranks[root]}")[0])
        if self.size == 1 or length == 0:
            return mine
        buffer, options = _padded(mine, length), dist.BroadcastOptions()
        options.rootRank = root
        self.run(f"for a message from rank {self.ranks[root]}", lambda: [self._gloo.broadcast([buffer], options)])
        return buffer.numpy().tobytes()

    def exchange_bytes(self, data: bytes) -> list[bytes]:
        if self.size == 1:
            return [data]
        own = self._framed(data)
        rows = [torch.empty_like(own) for _ in range(self.size)]
        self.run("to exchange messages", lambda: [self._gloo.allgather([rows], [own])])
        return [_unframed(row) for row in rows]

    def gather_bytes(self, data: bytes) -> list[bytes] | None:
        """Every rank's `data` on rank 0, and None elsewhere."""
        if self.size == 1:
            return [data]
        own = self._framed(data)
        rows = [torch.empty_like(own) for _ in range(self.size if self.rank == 0 else 0)]
        self.run(
            "to collect messages", lambda: [self._gloo.gather([rows] if rows else [], [own], dist.GatherOptions())]
        )
        return [_unframed(row) for row in rows] or None

    def _framed(self, data: bytes) -> torch.Tensor:
        longest = int(self.combine(np.array([len(data)]), np.maximum, "to exchange messages")[0])
        return _padded(len(data).to_bytes(8, "little") + data, 8 + longest)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, which travels as JSON."""
        return [json.loads(data) for data in self.exchange_bytes(json.dumps(value).encode())]

    def first_message(self, message: str | None, what: str) -> tuple[int, str] | None:
        """The global rank and `message` of the first rank that has one."""
        first = int(self.combine(np.array([self.size if message is None else self.rank]), np.minimum, what)[0])
        if first == self.size:
            return None
        return self.ranks[first], self.broadcast_bytes((message or "").encode(errors="replace"), first).decode()

    @contextmanager
    def raise_on_all_ranks(self, error: type[ShardwiseError] = ShardwiseError, doing: str = "") -> Iterator[None]:
        """Collective at exit. If the body raises on any rank, all raise `error` with the first such rank's message.

        They raise a subclass of `error` from `shardwise.errors` instead, if every rank that failed raised that one.
        `doing`, such as "Could not save", opens the message of any other kind of failure, and that of a lost rank.
        """
        failure, losses = None, self._losses
        try:
            yield
        except Exception as caught:
            if self._losses != losses:  # A block inside this one has lost a rank, so no agreement is possible.
                raise
            failure = caught
        try:
            agreed = self._agree_on_failure(failure, error, doing)
        except ShardwiseError as lost:
            self._losses += 1
            if doing:
                raise error(f"{doing}: {lost}") from lost
            raise
        else:
            if agreed is not None:
                raise agreed from failure
        finally:
            # Their tracebacks refer to this frame, and the cycle would keep the caller's tensors alive.
            failure = agreed = None

    def _agree_on_failure(self, failure: Exception | None, error: type[ShardwiseError], doing: str) -> Exception | None:
        what = "for all ranks to finish their part"
        first = self.first_message(None if failure is None else _message_of(failure, error, doing), what)
        if first is None:
            return None
        rank, message = first
        if self.size > 1 and not re.search(r" \(on rank \d+\)$", message):  # An inner block has named the true rank.
            message += f" (on rank {rank})"
        kinds = subclasses_of(error)
        fits = np.array([failure is None or type(failure) is kind for kind in kinds], np.int64)
        return next(compress(kinds, self.combine(fits, np.minimum, what)), error)(message)


def partners_of(rank: int, ranks: range) -> list[tuple[int, int]]:
    """For each round of `combine`, the ranks that `rank` receives from and sends to."""
    place, size = ranks.index(rank), len(ranks)
    distances = [1 << turn for turn in range((size - 1).bit_length())]
    return [(ranks[(place - each) % size], ranks[(place + each) % size]) for each in distances]


def _message_of(failure: Exception, error: type[ShardwiseError], doing: str) -> str:
    if isinstance(failure, error if doing else ShardwiseError):
        return str(failure)
    message = f"{type(failure).__name__}: {failure}"
    return f"{doing}: {message}{error.advice(failure)}" if doing else message


def _padded(data: bytes, length: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data.ljust(length, b"\0")), dtype=torch.uint8)


def _unframed(row: torch.Tensor) -> bytes:
    data = row.numpy().tobytes()
    return data[8 : 8 + int.from_bytes(data[:8], "little")]


def open_gloo(store: dist.Store, rank: int, size: int) -> Any:
    # Each wait brings the host group's current timeout, so the communicator's own must never come first.
    never, seconds = timedelta(days=7), abort.connect_seconds()
    if seconds is None:
        return abort.track(dist.ProcessGroupGloo(store, rank, size, never))
    abort.raise_if_aborted("to connect")
    try:
        gloo = abort.track(dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=seconds)))
    except RuntimeError as error:
        raise abort.CommAbortedError(f"The ranks could not connect: {error}") from error
    gloo._set_default_timeout(never)
    abort.raise_if_aborted("to connect")  # An abort may have come too early to find it.
    return gloo


class _Registry:
    """The host groups of one default process group."""

    def __init__(self) -> None:
        self.group = dist.group.WORLD
        # A launcher's store outlives a restart of its workers, and so would the old keys.
        self.store = dist.PrefixStore(f"shardwise/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", job_store())
        # So does it outlive a process group that the program destroys and makes again.
        self.store = dist.PrefixStore(str(self.store.add(f"starts/{dist.get_rank()}", 1)), self.store)
        self.host_groups: dict[tuple[int, ...], HostGroup] = {}
        publish_crashes(self.store)


_registry: _Registry | None = None


def host_group_of(ranks: Sequence[int], timeout: float | None = None) -> HostGroup:
    """The host group of these global ranks. Collective over them the first time."""
    global _registry
    if _registry is None or _registry.group is not dist.group.WORLD:
        _registry = _Registry()
    key = tuple(ranks)
    if key not in _registry.host_groups:
        name = f"host_group/{hash(key):x}"
        _registry.host_groups[key] = HostGroup(key, _registry.store, name, timeout or default_timeout())
    if timeout is not None:
        _registry.host_groups[key].timeout = timeout
    return _registry.host_groups[key]


def forget_host_groups() -> None:
    global _registry
    for host_group in _registry.host_groups.values() if _registry else ():
        # Communicators refer to their host group, so their threads and buffers would wait for the collector.
        host_group.shared.clear()
    _registry = None


def world() -> HostGroup:
    """The host group of all ranks."""
    if not dist.is_initialized():
        init()
    return host_group_of(range(dist.get_world_size()))
