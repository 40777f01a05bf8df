"""Ranks on one host that compare a few numbers very often, over Unix sockets.

Each of gloo's messages passes through a thread of its own on both sides, which competes with the rank's computation. On
a socket, the last rank to arrive finds the others' numbers waiting, and wakes no thread but theirs.
"""

import os
import socket
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import numpy as np

from shardwise.comm.host_group import HostGroup, partners_of

MOST_BYTES = 2048
"""Of a message. Two fit a socket's buffer, so a rank can always send before it receives."""

_PATH_BYTES = 100
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_CONNECTING = "to connect to its group"


class LocalGroup:
    """It has a connection in and one out for each round of `HostGroup.combine`, and fails as the host group does."""

    def __init__(
        self, host_group: HostGroup, incoming: Sequence[socket.socket], outgoing: Sequence[socket.socket]
    ) -> None:
        self._host_group, self._rounds = host_group, list(zip(incoming, outgoing, strict=True))
        for connection in (*incoming, *outgoing):
            host_group.close_with(connection)
            weakref.finalize(self, connection.close)

    @staticmethod
    def of(host_group: HostGroup, members: range, tag: int) -> "LocalGroup | None":
        """Collective among `members` the first time. None unless they can all reach each other's sockets."""
        if (key := (LocalGroup, members)) not in host_group.shared:
            host_group.shared[key] = _connect(host_group, members, tag)
        group: LocalGroup | None = host_group.shared[key]
        return group

    def maximum(self, values: np.ndarray, what: str) -> np.ndarray:
        ours, theirs = values.copy(), np.empty_like(values)
        for incoming, outgoing in self._rounds:
            swap = _Swap(self._host_group, ours, outgoing, theirs, incoming)
            self._host_group.wait([swap], what)
            np.maximum(ours, theirs, out=ours)
        return ours


class _Swap(NamedTuple):
    """It stands for one of gloo's works, and so fails with a RuntimeError."""

    group: HostGroup
    ours: np.ndarray
    outgoing: socket.socket
    theirs: np.ndarray
    incoming: socket.socket

    def wait(self, timeout: timedelta) -> None:
        try:
            self.outgoing.sendall(self.ours.data, _NO_SIGPIPE)
            self.incoming.settimeout(timeout.total_seconds())
            missing = self.theirs.data.cast("B")
            while missing:
                if not (count := self.incoming.recv_into(missing)):
                    raise ConnectionResetError("Connection closed by peer")
                missing = missing[count:]
        except OSError as error:
            if isinstance(error, TimeoutError):
                self.group.close()  # As gloo does, which ends the waits of those that wait for this rank.
            raise RuntimeError(str(error)) from error


def _connect(host_group: HostGroup, members: range, tag: int) -> LocalGroup | None:
    """The ranks meet in a folder of the first one's, which only its user can enter, and which is gone afterwards."""
    maximum = partial(host_group.combine, merge=np.maximum, what=_CONNECTING, tag=tag, among=members)
    targets = [target for _, target in partners_of(host_group.rank, members)]
    with ExitStack() as temporary, ExitStack() as connections:
        path = b""
        if host_group.rank == members[0]:
            with suppress(OSError):
                path = os.fsencode(temporary.enter_context(tempfile.TemporaryDirectory(prefix="shardwise-")))
        padded = path.ljust(_PATH_BYTES, b"\0") if len(path) <= _PATH_BYTES else bytes(_PATH_BYTES)
        folder = os.fsdecode(maximum(np.frombuffer(padded, np.uint8)).tobytes().rstrip(b"\0"))
        listeners = [temporary.enter_context(socket.socket(socket.AF_UNIX)) for _ in targets]
        outgoing = [connections.enter_context(socket.socket(socket.AF_UNIX)) for _ in targets]

        def listen() -> None:
            for turn, listener in enumerate(listeners):
                listener.bind(f"{folder}/{host_group.rank}.{turn}")
                listener.listen(1)

        def connect() -> None:
            for turn, (connection, target) in enumerate(zip(outgoing, targets, strict=True)):
                connection.connect(f"{folder}/{target}.{turn}")

        for step in (listen, connect):
            has_failed = True
            if folder:
                with suppress(OSError):  # On another host there is no such folder, or nobody listens in it.
                    step()
                    has_failed = False
            if maximum(np.array([has_failed], np.int64))[0]:
                return None
        incoming = [connections.enter_context(listener.accept()[0]) for listener in listeners]
        connections.pop_all()
        return LocalGroup(host_group, incoming, outgoing)
