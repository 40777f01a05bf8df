"""All servers of a `Rollout`: which of them can be used, and bringing the others up to date.

Every rank watches the servers while it has requests. Rank 0 always does, and updates any that is behind, so a server
that restarts is back in use whatever the ranks are doing. All of this runs on one event loop, in a thread of its own.
"""

import asyncio
import logging
import os
import resource
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import aiohttp

from shardwise.errors import ShardwiseError
from shardwise.rollout.remote.server import Server, ServerError, UnfitError
from shardwise.rollout.updates.manifest import Label

T = TypeVar("T")
log = logging.getLogger("shardwise.rollout")

_QUICK_POLL, _SLOW_POLL = 0.1, 1.0
_LONGEST_SILENCE = 30.0
_REQUESTS_PER_SERVER = 256
_UPDATE_TRIES = 3


class Target(NamedTuple):
    """The newest version, and the chain in `folder` that leads to it."""

    label: Label
    folder: str
    chain: Sequence[Sequence[Any]]
    updates_servers: bool
    """Whether this is rank 0."""


class Fleet:
    def __init__(self, urls: Sequence[str], api_key: str | None, timeout: float) -> None:
        if api_key and not api_key.isprintable():
            raise ShardwiseError("The API key has a line break or another control character. Take that out.")
        self.timeout = timeout
        self.target: Target | None = None
        self.facts: dict[str, Any] = {}
        """What the first server said of itself. The others must agree."""
        self.requests = 0
        self._waiters = 0
        self._runs: set[str] = set()
        """This trainer's. It has a new one when another rank has become rank 0."""
        self._ours: set[Server] = set()
        """Those that have had this trainer's weights."""
        self._failing: set[Server] = set()
        self._refusals: dict[Server, str] = {}
        """Why each was last found unfit. It is tried with every version, and most often says the same."""
        self._tries: dict[Server, tuple[Label, int]] = {}
        self._updates: dict[Server, asyncio.Task[None]] = {}
        self._process = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="shardwise-servers", daemon=True)
        self._thread.start()
        self.run(self._open(urls, api_key))

    def require_open(self) -> None:
        if self._loop.is_closed():
            raise ShardwiseError("This Rollout has been closed. Make a new one.")
        if os.getpid() != self._process:  # A fork leaves the thread behind.
            raise ShardwiseError(
                "A Rollout works only in the process that made it, and not in a forked one, such as a DataLoader's "
                "worker. Generate in the training loop."
            )

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        try:
            self.require_open()
        except ShardwiseError:
            work.close()
            raise
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the servers should not go on with it.

    def close(self) -> None:
        if threading.current_thread() is self._thread:  # The garbage collector may call this on any thread.
            threading.Thread(target=self.close, daemon=True).start()
            return
        self.run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _open(self, urls: Sequence[str], api_key: str | None) -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = _REQUESTS_PER_SERVER * len(urls)
        self.slots = asyncio.Semaphore(most if files == resource.RLIM_INFINITY else min(most, files // 2))
        """One for each open request, which has a connection to itself."""
        self._session = aiohttp.ClientSession(
            # vLLM closes a connection after 5 idle seconds, which would race with the next request on it.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        )
        self.servers = [Server(url, self._session) for url in urls]
        self._changed = asyncio.Event()
        self._nudges = {server: asyncio.Event() for server in self.servers}
        self._watchers = [asyncio.create_task(self._watch(server)) for server in self.servers]

    async def _close(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    async def meet(self) -> dict[str, Any]:
        """Wait for a server to come up, and return what it says of itself. Raise if any that is up cannot be used."""
        met: set[Server] = set()

        async def meet_one(server: Server) -> None:
            while server not in met:
                if await self._poll(server, describes=True):
                    met.add(server)
                self._announce()
                await asyncio.sleep(_QUICK_POLL)

        def is_settled() -> bool:
            if unfit := [each for each in self.servers if isinstance(each.problem, UnfitError)]:
                raise ShardwiseError(self._reasons(unfit))
            return bool(met) and all(each in met or each.problem for each in self.servers)

        tasks = [asyncio.create_task(meet_one(server)) for server in self.servers]
        try:
            await self.until(is_settled, "has come up")
        finally:
            for task in tasks:
                task.cancel()
        return self.facts

    async def follow(self, target: Target, labels: Sequence[Label | None] | None = None) -> None:
        """Take a new version as the target. `labels` are rank 0's, which saves this rank from asking."""
        self.target = target
        for server, label in zip(self.servers, labels or (), strict=False):
            server.label = label
        self._runs.add(target.label.run)
        for server in self.servers:
            if isinstance(server.problem, UnfitError):  # It may take this version.
                server.problem = None
            self.nudge(server)

    async def catch_up(self, version: int) -> None:
        """Wait for a server to have `version`, and then as long again for the others that are on their way."""
        began = time.monotonic()
        await self.usable(version)

        def are_done() -> bool:
            return all(self.holds(each, version) or each.problem for each in self.servers)

        with suppress(TimeoutError):
            await asyncio.wait_for(self.until(are_done, "is up to date"), max(time.monotonic() - began, 2.0))

    async def usable(self, version: int) -> list[Server]:
        """Those that have `version` or a later one, once there are any."""
        await self.until(lambda: any(self.holds(each, version) for each in self.servers), f"has version {version}")
        return [each for each in self.servers if self.holds(each, version)]

    def holds(self, server: Server, version: int) -> bool:
        return self.is_fresh(server.label, version)

    def is_fresh(self, label: Label | None, version: int) -> bool:
        return bool(self.target and label and label.run == self.target.label.run and label.version >= version)

    def nudge(self, server: Server) -> None:
        self._nudges[server].set()

    def report_failed_completion(self, server: Server, problem: ServerError) -> None:
        """Once for each server. Its watcher may find nothing wrong with it."""
        if server.problem is None and server not in self._failing:
            self._failing.add(server)
            log.warning("The vLLM server %s %s The completion is sent again.", server.url, problem)

    async def until(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + self.timeout
        if condition():
            return
        for server in self.servers if not self._waiters else ():
            self.nudge(server)
        self._waiters += 1
        try:
            while not condition():
                if all(isinstance(each.problem, UnfitError) for each in self.servers):
                    raise ShardwiseError(f"No vLLM server can be used. {self._reasons(self.servers)}")
                if any(each.is_draining for each in self.servers):  # Completions may take any time.
                    deadline = time.monotonic() + self.timeout
                if time.monotonic() > deadline:
                    raise ShardwiseError(
                        f"No vLLM server {what} after {self.timeout:g} s. {self._reasons(self.servers)} If they only "
                        "need longer, raise the timeout."
                    )
                await self._changed.wait()
        finally:
            self._waiters -= 1

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _watch(self, server: Server) -> None:
        nudged = self._nudges[server]
        while True:
            nudged.clear()
            if (target := self.target) and (target.updates_servers or self.requests):
                answers = await self._poll(server)
                if answers and target.updates_servers:
                    self._update_if_behind(server)
            self._announce()
            with suppress(TimeoutError):
                await asyncio.wait_for(nudged.wait(), _QUICK_POLL if self._waiters else _SLOW_POLL)

    async def _poll(self, server: Server, *, describes: bool = False) -> bool:
        patience = min(_LONGEST_SILENCE, self.timeout / 4)
        try:
            async with asyncio.timeout(patience):
                server.label = await server.read_label()
                self._require_no_other_trainer(server)
                if describes:
                    await self._require_same_model(server)
        except TimeoutError:
            self._drop(server, ServerError(f"has not answered for {patience:g} s."))
        except Exception as error:
            self._drop(server, _as_problem(error))
        else:
            if server not in self._tries or (self.target and server.label == self.target.label):
                server.problem = None
            return True
        self._tries.pop(server, None)  # It may come back as another server.
        return False

    def _require_no_other_trainer(self, server: Server) -> None:
        """The later of two trainers keeps the server. Otherwise they would undo each other's updates for ever."""
        if server.label and server.label.run in self._runs:
            self._ours.add(server)
        elif server.label and server in self._ours:
            raise UnfitError("has been taken by another trainer. Give each job servers of its own.")

    async def _require_same_model(self, server: Server) -> None:
        facts = await server.describe()
        self.facts = self.facts or facts
        if differing := [key for key in ("dtype", "positions", "model") if facts[key] != self.facts[key]]:
            what = {"dtype": "--dtype", "positions": "--max-model-len", "model": "configuration"}[differing[0]]
            raise UnfitError(f"has another {what} than the first server had. Start all with the same.")

    def _drop(self, server: Server, problem: ServerError) -> None:
        self._report(server, problem)
        server.drop(problem)

    def _report(self, server: Server, problem: ServerError) -> None:
        """Once, and on rank 0 alone, which is the only one to watch before there is a target."""
        is_news = server.problem is None and str(problem) != self._refusals.get(server)
        if is_news and (self.target is None or self.target.updates_servers):
            is_starting = self.target is None and not isinstance(problem, UnfitError)
            waiting = f"Waiting up to {self.timeout:g} s for a server to come up."
            then = waiting if is_starting else "It is not used until that changes."
            log.warning("The vLLM server %s %s %s", server.url, problem, then)
        if isinstance(problem, UnfitError):
            self._refusals[server] = str(problem)
        server.problem = problem

    def _update_if_behind(self, server: Server) -> None:
        assert self.target is not None
        label = self.target.label
        tried, tries = self._tries.get(server, (label, 0))
        tries = tries if tried == label else 0
        if server.label != label and server not in self._updates and tries < _UPDATE_TRIES:
            self._updates[server] = asyncio.create_task(self._update(server, self.target, tries + 1))

    async def _update(self, server: Server, target: Target, tries: int) -> None:
        try:
            await server.watched(self._require_same_model(server))
            await server.watched(server.update(target.folder, target.chain))
        except Exception as error:
            problem = _as_problem(error)
            if target is self.target:  # An older version's files may have been deleted meanwhile.
                if isinstance(problem, UnfitError):
                    tries = _UPDATE_TRIES
                elif tries == _UPDATE_TRIES:
                    problem = UnfitError(str(problem))
                self._tries[server] = target.label, tries
                self._report(server, problem)
        else:
            self._tries.pop(server, None)
            self._refusals.pop(server, None)
            server.problem = None
        finally:
            del self._updates[server]
            self._announce()
            self.nudge(server)

    def _reasons(self, servers: Sequence[Server]) -> str:
        def reason(server: Server) -> object:
            return server.problem or ("is still taking an update." if server in self._updates else "is not up to date.")

        return " ".join(f"{each.url} {reason(each)}" for each in servers)


def _as_problem(error: Exception) -> ServerError:
    return error if isinstance(error, ServerError) else UnfitError(f"answers as no vLLM server does ({error!r}).")
