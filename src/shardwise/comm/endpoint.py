"""A rank's listening socket, and the thread that answers other ranks whatever the main thread is doing.

The thread sleeps in an event loop. All I/O runs on that loop, since Python 3.12 cannot start a thread while the process
exits. A request takes one connection: the owner's random token, then the request's name and arguments as JSON.
"""

import asyncio
import json
import os
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent import futures
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from shardwise.comm import abort
from shardwise.comm.connection import Connection, family_of, listen
from shardwise.comm.host_group import HostGroup
from shardwise.comm.identity import namespace

_T = TypeVar("_T")
_PAUSE_SECONDS = 1.0

_endpoints: list["Endpoint"] = []


class Peer(NamedTuple):
    address: str
    port: int
    token: str
    pid: int
    host: str
    processes: str
    """Equal for ranks that can see each other's process ids."""


class Endpoint:
    """One for each host group of several ranks. Only making it is collective. Its ranks count within the group."""

    def __init__(self, host_group: HostGroup) -> None:
        self.group = host_group
        self.is_exiting = self.is_closed = False
        self.chunks_read = self.chunks_served = 0
        """They show that a rank which works alone is getting on."""
        self._answers: dict[str, Callable[..., Awaitable[None]]] = {}
        self._calls: set[futures.Future[Any]] = set()
        self._lock = threading.Lock()  # So that no call is submitted to a loop that has stopped.
        self._tasks: set[asyncio.Task[None]] = set()  # The loop refers to its tasks only weakly.
        self._waiting = 0
        self._token = secrets.token_bytes(16)
        listener = listen(host_group)
        address, port = listener.getsockname()[:2]
        own = Peer(address, port, self._token.hex(), os.getpid(), socket.gethostname(), namespace("pid"))
        self.peers = [Peer(*peer) for peer in host_group.exchange(own)]
        for earlier in list(_endpoints):
            if earlier.group.store is not host_group.store:  # The program has made its process group anew.
                earlier.close()
        self._loop, self._stopping, self._changed = asyncio.SelectorEventLoop(), asyncio.Event(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=[listener], name="shardwise-server", daemon=True)
        self._thread.start()
        _endpoints.append(self)

    @classmethod
    def of(cls, host_group: HostGroup) -> "Endpoint":
        return host_group.once(cls)

    # From any thread.

    def answer(self, name: str, answer: Callable[..., Awaitable[None]]) -> None:
        """`answer` takes a request's connection and arguments. It may leave an OSError uncaught."""
        self._answers[name] = answer
        self.notify()

    def start(self, function: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
        """Run a task on the loop. This takes no lock, so a finalizer may call it."""
        self._soon(lambda: self._keep(function(*arguments)))

    def call(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        """Run it on the loop, and wait. Raises `futures.CancelledError` after `close` or an abort."""
        with self._lock:
            if self.is_closed or abort.aborted.is_set():
                coroutine.close()
                raise futures.CancelledError
            self._calls.add(future := asyncio.run_coroutine_threadsafe(coroutine, self._loop))
        try:
            return future.result()
        finally:
            self._calls.discard(future)
            future.cancel()  # After Ctrl-C, it must not go on writing to the caller's memory.

    def notify(self) -> None:
        """Call after a change to what some `until` may be waiting for."""
        if self._waiting:
            self._soon(self._wake)

    def close(self) -> None:
        """Stop answering, fail the calls in progress, and do not linger at exit."""
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            _endpoints.remove(self)
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join(_PAUSE_SECONDS)  # It may be waiting for a device that hangs.
        self._answers = {}

    def _soon(self, callback: Callable[[], None]) -> None:
        if not self.is_closed:
            with suppress(RuntimeError):  # The loop has been closed since.
                self._loop.call_soon_threadsafe(callback)

    # On the loop.

    @asynccontextmanager
    async def request(self, rank: int, name: str, *arguments: Any) -> AsyncIterator[Connection]:
        """Gives the connection on which that rank answers."""
        peer = self.peers[rank]
        with Connection(socket.socket(family_of(peer.address)), self.group.timeout) as connection:
            await connection.connect(peer.address, peer.port)
            body = json.dumps([name, *arguments]).encode()
            await connection.send(bytes.fromhex(peer.token) + len(body).to_bytes(2) + body)
            yield connection

    async def until(self, holds: Callable[[], bool], seconds: float | None = None) -> bool:
        """Returns whether the condition has come to hold in time."""
        self._waiting += 1  # Before the first look, so that `notify` misses no change.
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not holds():
                        await self._changed.wait()
            return holds()
        finally:
            self._waiting -= 1

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _keep(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._loop.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)

    def _run(self, listener: socket.socket) -> None:
        with listener, asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # It cancels the tasks that are left.
            self._keep(self._accept(listener))
            runner.run(self._stopping.wait())

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                accepted, _ = await self._loop.sock_accept(listener)
            except OSError:  # Such as having no file descriptor left.
                await asyncio.sleep(_PAUSE_SECONDS)
            else:
                self._keep(self._serve(accepted))

    async def _serve(self, accepted: socket.socket) -> None:
        with suppress(OSError), Connection(accepted, self.group.timeout) as connection:
            if secrets.compare_digest(await connection.receive(len(self._token)), self._token):
                name, *arguments = json.loads(await connection.receive(int.from_bytes(await connection.receive(2))))
                await self.until(lambda: name in self._answers)  # The other rank may have finished its set-up first.
                await self._answers[name](connection, *arguments)


def close_endpoints() -> None:
    for endpoint in list(_endpoints):
        endpoint.close()


def _cancel_calls() -> None:
    for endpoint in list(_endpoints):
        with endpoint._lock:
            for future in list(endpoint._calls):
                future.cancel()


def _disown_endpoints() -> None:
    """A forked child has neither their threads nor their sockets."""
    while _endpoints:
        endpoint = _endpoints.pop()
        endpoint.is_closed, endpoint._lock = True, threading.Lock()


abort.listeners.append(_cancel_calls)
os.register_at_fork(after_in_child=_disown_endpoints)
