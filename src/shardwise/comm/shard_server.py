"""Reading another rank's shards while that rank does something else: trains on, waits in a barrier, or exits.

The owner's server thread answers a read in chunks, with a status before each.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwise.comm.barriers import Barriers
from shardwise.comm.connection import Connection
from shardwise.comm.endpoint import Endpoint
from shardwise.comm.host_group import HostGroup
from shardwise.comm.lingering import linger_at_exit
from shardwise.comm.monitoring import RAISE_TIMEOUT
from shardwise.comm.streams import ReaderStream
from shardwise.errors import ShardwiseError

_CHUNK_BYTES = 4 << 20
_NOT_PUBLISHED = "it does not have that tensor"

_servers: "weakref.WeakSet[ShardServer]" = weakref.WeakSet()


class NotPublishedError(ShardwiseError):
    """The owner has nothing under that key, though it may publish something later."""


class Published(Protocol):
    written: Any
    """The event after which a device's memory has the values, or None on the CPU."""

    def read(self, start: int, stop: int) -> Tensor:
        """Those of this rank's elements. It runs on the server's thread."""


class ShardServer:
    """Serves what this rank has published, and reads what the others have. Only making one is collective.

    A key stands for values, and not for memory: its owner withdraws it before those change.
    """

    def __init__(self, host_group: HostGroup) -> None:
        self._published: dict[int, Published] = {}
        self._copying = threading.RLock()  # For `_published`, and the memory behind it.
        self._group, self._has_peers = host_group, host_group.size > 1
        _servers.add(self)
        if self._has_peers:
            self._endpoint, self._stream = Endpoint.of(host_group), ReaderStream()
            self._endpoint.answer("read", self._answer_read)
            self._barriers = Barriers(self._endpoint)
            linger_at_exit(self._barriers)

    @classmethod
    def of(cls, host_group: HostGroup) -> "ShardServer":
        """Collective the first time."""
        return host_group.once(cls)

    @contextmanager
    def publishing(self) -> Iterator[dict[int, Any]]:
        """What is published, by key, for the caller to change. Nothing is being copied from it meanwhile."""
        with self._copying:
            yield self._published
        if self._has_peers:
            self._endpoint.notify()

    def when_all(self, key: int, callback: Callable[[], None]) -> None:
        """Call `callback` on the server's thread once every rank has made this call, or is gone.

        Each `key`, from 0 on, is for one use. This neither blocks nor takes a lock, so a finalizer may call it.
        """
        if self._has_peers:
            self._endpoint.start(self._barriers.await_all, key, callback)
        else:
            callback()

    def read(self, rank: int, key: int, start: int, out: Tensor, *, patience: float = 0.0) -> None:
        """Fill `out` from element `start` of what that rank publishes under `key` within `patience` seconds.

        `rank` counts within the host group. `out` is contiguous and on the host, and holds garbage after an error.
        The owner casts to its dtype.
        """
        if not (0 <= rank < self._group.size and start >= 0 and out.is_cpu and out.is_contiguous()):
            raise ValueError("A read needs a rank of the group, a start from 0 on, and a contiguous host tensor.")
        ranks, arguments = self._group.ranks, (patience, key, start, start + out.numel(), str(out.dtype))
        failed = f"Rank {ranks[self._group.rank]} could not read the shard of rank {ranks[rank]}"
        try:
            self._endpoint.call(self._read(rank, arguments, _bytes_of(out)))
        except futures.CancelledError:
            raise ShardwiseError(f"{failed}: this process has left their group, or is a fork of a rank.") from None
        except ShardwiseError as error:
            kind = NotPublishedError if str(error).startswith(_NOT_PUBLISHED) else ShardwiseError
            raise kind(f"{failed}: {error}") from None
        except TimeoutError:
            raise ShardwiseError(f"{failed}, which does not answer. If it is only slow, {RAISE_TIMEOUT}.") from None
        except OSError as error:
            raise ShardwiseError(f"{failed}, which has died or left the job ({error}).") from None

    async def _read(self, rank: int, arguments: tuple[Any, ...], into: memoryview) -> None:
        async with self._endpoint.request(rank, "read", *arguments) as connection:
            for first in range(0, len(into), _CHUNK_BYTES) or [0]:
                await connection.check_status()
                await connection.receive_into(into[first : first + _CHUNK_BYTES])
                self._endpoint.chunks_read += 1

    async def _answer_read(
        self, connection: Connection, patience: float, key: int, start: int, stop: int, dtype_name: str
    ) -> None:
        await self._endpoint.until(lambda: key in self._published or self._endpoint.is_exiting, patience)
        dtype = vars(torch)[dtype_name.removeprefix("torch.")]
        length = _CHUNK_BYTES // dtype.itemsize
        for first in range(start, stop, length) or [start]:
            try:
                chunk = self._download(key, first, min(first + length, stop), dtype)
            except ShardwiseError as error:
                await connection.send_status(str(error))
                return
            await connection.send_status()
            await connection.send(_bytes_of(chunk))
            self._endpoint.chunks_served += 1

    def _download(self, key: int, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """To pageable memory: pinning can wait for the whole device, where a barrier may be waiting for the reader."""
        with self._copying:
            if (published := self._published.get(key)) is None:
                is_exiting = self._endpoint.is_exiting
                raise ShardwiseError("it has ended without that tensor." if is_exiting else f"{_NOT_PUBLISHED}.")
            try:
                with self._stream.after(published.written):
                    values = published.read(start, stop).detach().to("cpu", copy=True).to(dtype)
            except Exception as error:
                raise ShardwiseError(f"{type(error).__name__}: {error}") from error
        if values.shape != (stop - start,):
            raise ShardwiseError(f"it has {values.numel()} elements from {start} to {stop}, and not {stop - start}.")
        return values


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _renew_locks() -> None:
    """The thread that may have held one at the fork is not in the child."""
    for server in _servers:
        server._copying = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
