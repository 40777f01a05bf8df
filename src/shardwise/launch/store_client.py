"""A connection to a TCPStore that fails, and does not hang, when the store's host is dead or frozen."""

import ctypes
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from shardwise.comm.loopback import tcp_sockets

_TICK_SECONDS = 0.25
_PROBE_SECONDS = 2.0
_ERROR, _FATAL = 2, 3  # torch's log levels. A call that fails is a warning there, and a connection an error.

_levels: list[int] = []
_levels_lock = threading.RLock()


def endpoint_of(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host, int(port)


def probe(address: str, seconds: float = _PROBE_SECONDS) -> None:
    """Raise `OSError` unless something listens there. TCPStore would keep trying, with a page of warnings each time."""
    socket.create_connection(endpoint_of(address), timeout=seconds).close()


def bound_waits(store: dist.Store, seconds: float) -> None:
    """Make all of this process's clients of `store` fail when its host's kernel has been silent for `seconds`.

    A TCPStore has no timeout for an answer, and the system's own is a quarter of an hour.
    """
    if isinstance(store, dist.TCPStore) and hasattr(socket, "TCP_USER_TIMEOUT"):
        for each in _sockets_to(store.port):
            with suppress(OSError):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * seconds))


@cache
def _log_level() -> tuple[ctypes.c_int, int]:
    """torch's variable, which Python has no other way to set, and its first value. A dummy if the user has chosen."""
    level = ctypes.c_int()
    if "TORCH_CPP_LOG_LEVEL" not in os.environ:
        with suppress(OSError, ValueError):  # A build without that variable stays noisy.
            library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
            level = ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
    return level, level.value


@contextmanager
def quietly(least: int = _ERROR) -> Iterator[None]:
    """torch logs a C++ backtrace for each call to a store that has gone, beside raising the error that we handle.

    It has one log level for the whole process, so other threads are quiet meanwhile too.
    """
    with _levels_lock:
        level, usual = _log_level()
        _levels.append(least)
        level.value = max([usual, *_levels])
    try:
        yield
    finally:
        with _levels_lock:
            _levels.remove(least)
            level.value = max([usual, *_levels])


class StoreClient:
    """Its failures are `RuntimeError`s, as those of a store's calls are.

    The kernel of a frozen host still answers, so no socket times out. Hence a thread, which hangs up on the store once
    a call within `timed` has waited for `patience` seconds. That ends every call of this process to that store.
    """

    def __init__(self, address: str, patience: float, is_obsolete: Callable[[], bool] = lambda: False) -> None:
        """`is_obsolete` is asked while a call waits, and ends the wait early."""
        self.address, self.patience, self._is_obsolete = address, patience, is_obsolete
        self._wait_timeout = timedelta(seconds=patience)
        self._calls: set[object] = set()
        self._is_closed = threading.Event()
        threading.Thread(target=self._guard, name="shardwise-store", daemon=True).start()
        try:
            self.root = self._connect()
        except BaseException:
            self._is_closed.set()
            raise

    def clone(self) -> dist.Store:
        """A client serves one call at a time, so each thread has its own."""
        return self._connect()

    @contextmanager
    def timed(self) -> Iterator[None]:
        self._calls.add(call := object())
        try:
            with quietly():
                yield
        finally:
            self._calls.discard(call)

    def close(self) -> None:
        """Other clients of that store stay connected."""
        self._is_closed.set()

    def hang_up(self) -> None:
        self.close()
        for each in _sockets_to(endpoint_of(self.address)[1]):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _connect(self) -> dist.TCPStore:
        """In short attempts, as TCPStore goes on trying a store that has just died for up to twice its timeout."""
        attempt = timedelta(seconds=_TICK_SECONDS)
        with self.timed(), quietly(_FATAL):
            while True:
                self._require_listener()
                with suppress(dist.DistNetworkError):
                    store = dist.TCPStore(*endpoint_of(self.address), timeout=attempt, wait_for_workers=False)
                    store.set_timeout(self._wait_timeout)
                    return store
                attempt *= 2

    def _require_listener(self) -> None:
        try:
            if self._is_closed.is_set():
                raise OSError("it has been given up")
            probe(self.address, min(self.patience, _PROBE_SECONDS))
        except OSError as error:
            raise dist.DistNetworkError(f"Nothing answers at {self.address}: {error}") from None

    def _guard(self) -> None:
        # Waits are counted in ticks, which leaves out any time in which this process stood still.
        waited: dict[object, float] = {}
        # A client that is being made connects again after a hang-up, so this goes on until its call has ended.
        while self._calls or not self._is_closed.is_set():
            time.sleep(_TICK_SECONDS)
            waited = {call: waited.get(call, -_TICK_SECONDS) + _TICK_SECONDS for call in list(self._calls)}
            longest = max(waited.values(), default=0)
            if longest >= self.patience or (longest and self._is_obsolete()):
                self.hang_up()


def _sockets_to(port: int) -> Iterator[socket.socket]:
    for each in tcp_sockets():
        with suppress(OSError):  # A listener has no peer.
            if each.getpeername()[1] != port:
                continue
            yield each
