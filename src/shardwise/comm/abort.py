"""Aborting all of this rank's communicators, from any thread, so that whatever waits on them raises at once."""

import ctypes
import math
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwise.errors import ShardwiseError

_UNUSED_TAG = 0x5EE7
_STUCK_SECONDS = 0.5
_CONNECT_TIMEOUT = "TORCH_NCCL_NONBLOCKING_TIMEOUT"

aborted = threading.Event()
"""Set before any communicator is aborted. NCCL then leaves garbage and no error, so check this after a wait."""
listeners: list[Callable[[], None]] = []
"""Called after an abort, to end the waits that are on no communicator."""

_backends: "weakref.WeakSet[Any]" = weakref.WeakSet()
_groups: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()
_attached: "weakref.WeakKeyDictionary[Any, list[socket.socket]]" = weakref.WeakKeyDictionary()
_stuck: set[Any] = set()
_lock = threading.RLock()
_count = 0
_connect_seconds: float | None = None


class CommAbortedError(ShardwiseError):
    """A wait for other ranks failed in a job that recovers from that."""


def track(backend: Any) -> Any:
    with _lock:
        _backends.add(backend)
    return backend


def attach(backend: Any, connection: socket.socket) -> None:
    """Shut `connection` down when this gloo back end is aborted."""
    with _lock:
        _attached.setdefault(backend, []).append(connection)


@contextmanager
def recovering(connect_seconds: float) -> Iterator[None]:
    """Within this context a failed wait aborts all communicators, which wakes the ranks that wait for this one.

    A communicator cannot be aborted while it is being made, so making one is given only `connect_seconds`. Only NCCL
    communicators that are made in this context can be relied on to end their waits.
    """
    global _connect_seconds
    _connect_seconds = connect_seconds
    try:
        with _variables(_nccl_settings(connect_seconds)):
            yield
    finally:
        _connect_seconds = None
        aborted.clear()


def _nccl_settings(connect_seconds: float) -> dict[str, str]:
    """torch reads these as it makes a communicator, so they reach the program's own process groups too."""
    return {
        # The watchdog must not kill a rank whose peer has gone.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        # After an error it would ask every rank for a dump and sleep for a minute. Dropping a group waits for that.
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
        # A blocking communicator waits without end for a peer that died before they had connected.
        "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
        # torch keeps the first value that it reads of this one. A large job may need a longer one, from the user.
        _CONNECT_TIMEOUT: os.environ.get(_CONNECT_TIMEOUT) or str(math.ceil(connect_seconds)),
    }


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def connect_seconds() -> float | None:
    """None outside `recovering`."""
    return _connect_seconds


def count() -> int:
    """How often this process has aborted its communicators."""
    return _count


def raise_if_aborted(what: str) -> None:
    if aborted.is_set():
        raise CommAbortedError(f"The communicators were aborted while this rank waited {what}.")


def abort_all() -> None:
    """Abort our communicators and those of `torch.distributed`'s groups."""
    global _count
    with _lock:
        aborted.set()
        _count += 1
        backends = _backends_with(list(dist.distributed_c10d._world.pg_map))
        nccl: list[Any] = [backend for backend in backends if hasattr(backend, "_group_start")]
        for backend in backends.difference(nccl):
            abort_gloo(backend)
        if nccl:
            # Aborted one by one, they can wait for each other. This is how torch's `_abort_process_group` does it.
            nccl[0]._group_start()
            for backend in nccl:
                backend.abort()
            nccl[0]._group_end()
        _leak_stuck([backend for backend in backends - _stuck if type(backend) is dist.ProcessGroupGloo])
        _backends.clear()
    for listener in listeners:
        listener()


def remember_groups() -> None:
    """For `close_gloo`. A group that has been destroyed keeps its connections for as long as anything refers to it."""
    _groups.update(dist.distributed_c10d._world.pg_map)


def close_gloo() -> None:
    """Close every gloo connection, as the end of the process would."""
    with _lock:
        remember_groups()
        for backend in _backends_with(list(_groups)):
            if type(backend) is dist.ProcessGroupGloo:
                abort_gloo(backend)


def _backends_with(groups: list[dist.ProcessGroup]) -> set[Any]:
    return {*_backends, *(group._get_backend(device) for group in groups for device in group._device_types)}


@contextmanager
def reconnecting() -> Iterator[None]:
    """Around dropping the aborted communicators, which no other thread may then touch."""
    with _lock:
        yield
        aborted.clear()


def abort_gloo(backend: Any) -> None:
    """Gloo's `abort` does nothing. But a receive that times out closes all its connections and fails all its work."""
    for connection in _attached.get(backend, ()):
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
    for peer in range(backend.size()):
        if peer != backend.rank():
            try:
                backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
            except RuntimeError as error:
                if "Timed out" in str(error):  # Otherwise that one connection was closed already.
                    return


def _leak_stuck(backends: list[Any]) -> None:
    """Never free an aborted gloo back end that has a thread waiting for a message that was partly sent.

    Its destructor would wait for that thread, in the recovery or at exit, until the collective's timeout.
    """
    # A barrier waits for all earlier collectives, but gives up at one that fails. By the second, those have ended.
    for _ in range(2):
        deadline = time.monotonic() + _STUCK_SECONDS
        barriers = {backend: backend.barrier() for backend in backends}
        while pending := [backend for backend, barrier in barriers.items() if not barrier.is_completed()]:
            if time.monotonic() > deadline:
                break
            time.sleep(0.001)
    for backend in pending:
        _stuck.add(backend)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))  # Python frees a module's variables at exit.
