"""The thread that sends this rank's heartbeats, and aborts its communicators when another rank is lost."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, Self

import torch.distributed as dist

from shardwise.comm.abort import abort_all
from shardwise.comm.identity import host_id, namespace, start_time
from shardwise.elastic.membership.job_store import JobStore
from shardwise.launch import keys
from shardwise.launch.console import say
from shardwise.launch.rendezvous import STANDBY_VARIABLE, is_routable
from shardwise.launch.store_client import endpoint_of, probe

ENDED = "its process ended"
"""The one way of being lost that is certain."""

_LONGEST_TICK = 1.0
_SHORTEST_PAUSE = 0.25  # Each poll takes the GIL several times. A closed socket tells of most deaths sooner.
POLLS_PER_SECOND = 2000  # By all ranks together, which is what the store has to bear.


class Member(NamedTuple):
    name: str
    """It never changes, as a rank's number does."""
    machine: str
    launcher: str
    processes: str
    """Equal for members that can see each other's process ids."""
    pid: int
    standby: str = ""
    """The address of its launcher's store, if that is a launcher of ours."""

    @classmethod
    def this(cls, name: str) -> "Member":
        launcher, standby = os.environ.get("GROUP_RANK", "0"), os.environ.get(STANDBY_VARIABLE, "")
        return cls(name, host_id(), launcher, namespace("pid"), os.getpid(), standby)


def send_heartbeat(store: dist.Store, name: str) -> None:
    store.add(f"heartbeats/{name}", 1)


class HeartbeatMonitor:
    """Clocks of different hosts are never compared: silence is how long this host has seen no new heartbeat."""

    def __init__(self, store: dist.Store, timeout: float) -> None:
        self._store, self._timeout = store, timeout
        self._seen: dict[str, tuple[int, float, float]] = {}
        self._probed: dict[str, tuple[float, bool]] = {}

    def why_lost(self, member: Member) -> str | None:
        if _has_exited(member) or self._store.check([keys.exited(member.name)]):
            return ENDED
        beats, now = self._store.add(f"heartbeats/{member.name}", 0), time.monotonic()
        before, then, silence = self._seen.get(member.name, (None, now, 0.0))
        # While this process or the store stood still, so did the heartbeats, through no fault of the member's.
        silence = silence + min(now - then, _LONGEST_TICK) if beats == before else 0.0
        self._seen[member.name] = beats, now, silence
        if silence > 2 * _SHORTEST_PAUSE and self._has_launcher_ended(member):
            return ENDED
        return f"silent for {self._timeout:g} s" if silence > self._timeout else None

    def _has_launcher_ended(self, member: Member) -> bool:
        """Its ranks die with it, and nobody is left to say so. But their host now refuses connections to its store."""
        when, has_ended = self._probed.get(member.standby, (-math.inf, False))
        if member.standby and not has_ended and time.monotonic() > when + _LONGEST_TICK:
            try:
                if member.machine == host_id() or is_routable(endpoint_of(member.standby)[0]):
                    probe(member.standby, _SHORTEST_PAUSE / 2)
            except OSError as error:
                has_ended = isinstance(error, ConnectionRefusedError)
            self._probed[member.standby] = time.monotonic(), has_ended
        return has_ended


def _has_exited(member: Member) -> bool:
    is_here = bool(member.processes) and (member.machine, member.processes) == (host_id(), namespace("pid"))
    return is_here and start_time(member.pid) is None


def alarm_key(generation: int) -> str:
    """Set by the first rank to notice a fault among that generation's members."""
    return f"alarm/{generation}"


class Watchdog:
    """Each rank watches only the next one, so the work does not grow with the job."""

    def __init__(self, stores: JobStore, name: str, standbys: Callable[[], list[str]]) -> None:
        self._stores, self._name, self._standbys = stores, name, standbys
        self._timeout = timeout = stores.timeout
        self._lock = threading.Lock()
        self._watched: tuple[int, Member] | None = None
        self._pause = min(_SHORTEST_PAUSE, timeout / 8)
        self._ended = threading.Event()
        self._polled_at, self._slept = time.monotonic(), 0.0
        self._on_continue: Any = None
        self.deadline = math.inf
        """When to give up on what the main thread is doing, even if every rank lives."""
        self.joiners = 0
        """How many have ever asked to join."""

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self._run, name="shardwise-watchdog", daemon=True)
        self._thread.start()
        with suppress(ValueError):  # Not the main thread.
            self._on_continue = signal.signal(signal.SIGCONT, lambda *_: self.fence())
        return self

    def __exit__(self, *exception: object) -> None:
        if self._on_continue is not None:
            signal.signal(signal.SIGCONT, self._on_continue)
        self.disarm()
        self._ended.set()
        self._thread.join(self._timeout)

    def watch(self, generation: int, members: list[Member], rank: int) -> None:
        self._watched = generation, members[(rank + 1) % len(members)]
        self._pause = min(max(_SHORTEST_PAUSE, len(members) / POLLS_PER_SECOND), self._timeout / 8)

    def disarm(self) -> None:
        """Keep sending heartbeats, but abort nothing until the next `watch`."""
        with self._lock:
            self._watched, self.deadline = None, math.inf

    def fence(self) -> None:
        """Return only if this rank cannot have been dropped. A rank that wakes from a freeze is held here."""
        while time.monotonic() - self._polled_at > self._timeout / 2 and self._thread.is_alive():
            time.sleep(0.01)

    def _run(self) -> None:
        """It follows the store by itself, or a rank in a long computation would pass for dead in the new one."""
        while not self._ended.is_set():
            moves = self._stores.moves
            with suppress(RuntimeError):
                self._poll_until_moved(moves)
            if self._ended.is_set():
                return
            with self._lock:
                if self._watched is not None and self._stores.moves == moves:
                    self._watched = None
                    abort_all()
            if not self._stores.move_on(moves, self._standbys()):
                if self._slept > self._timeout:  # The job may have gone on, and ended, without this rank.
                    exit_now("it stood still for longer than the timeout, and the job's store has gone")
                return

    def _poll_until_moved(self, moves: int) -> None:
        store = self._stores.connect()
        heartbeats = HeartbeatMonitor(store, self._timeout)
        while not self._ended.is_set() and self._stores.moves == moves:
            began = time.monotonic()
            with self._stores.timed():
                self._poll(store, heartbeats)
            self._polled_at, began = began, time.monotonic()
            self._ended.wait(self._pause)
            self._slept = time.monotonic() - began

    def _poll(self, store: dist.Store, heartbeats: HeartbeatMonitor) -> None:
        if store.check([keys.dropped(self._name)]):
            exit_now("the others have gone on without it")
        send_heartbeat(store, self._name)
        self.joiners = store.add(f"{keys.JOINERS}/count", 0)
        if (watched := self._watched) is None:
            return
        generation, neighbour = watched
        is_overdue = time.monotonic() > self.deadline
        if is_overdue or store.check([alarm_key(generation)]) or heartbeats.why_lost(neighbour):
            with self._lock:
                if self._watched is watched:
                    self._watched = None
                    abort_all()
                    store.set(alarm_key(generation), "")


def exit_now(reason: str) -> NoReturn:
    """End this process at once. An exception could be caught, and `finally` blocks and exit handlers could write."""
    say(f"shardwise: process {os.getpid()} leaves the job, as {reason}.")
    os._exit(1)
