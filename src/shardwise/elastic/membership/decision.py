"""How the members of one generation come to the same decision on the next, through a store.

Each appends its report to a log. One, the *chair*, reads that log, adds a notice for each member that it finds gone,
and publishes what follows from it. The others only poll for the result, so the store's work grows with the ranks and
not with their square. The first line about a member counts, so any chair comes to the same result, and one that has
fallen silent is simply joined by another.
"""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import torch.distributed as dist

from shardwise.elastic.membership.watchdog import POLLS_PER_SECOND, HeartbeatMonitor, Member
from shardwise.errors import RemoteRankError
from shardwise.launch import keys, rendezvous

_CHAIR_SILENCE_SECONDS = 1.0
_LONGEST_TICK = 0.5

Entries = dict[str, dict[str, Any]]
"""By member: its `report` and how many `joiners` it has seen, or how it is `gone`."""


@dataclass(frozen=True)
class Decision:
    """Its size does not grow with the members that stay."""

    lost: list[tuple[int, str]]
    """Ranks, each with how it went."""
    newcomers: list[Any]
    admitted: int
    """How many of the store's join requests have been dealt with."""
    reports: list[Any]
    """The different ones among the survivors', in the order of their ranks."""
    store: str | None
    """Where the job's store is from now on, if it has moved."""

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Decision":
        return cls(**json.loads(data))


class Chair(Protocol):
    def conclude(self, entries: Entries) -> Decision | None:
        """Called, again and again, once there is an entry for every member."""

    def decided_elsewhere(self) -> Decision | None:
        """Called while some member has none."""


class Round:
    def __init__(
        self, store: dist.Store, generation: int, members: list[Member], timeout: float, max_wait: float
    ) -> None:
        """A member is gone once it has been silent for `timeout` seconds, or has not come within `max_wait`."""
        self._store, self._members, self._max_wait = store, members, max_wait
        self._key: Callable[[object], str] = lambda name: f"quorum/{generation}/{name}"
        self._heartbeats, self._deadline = HeartbeatMonitor(store, timeout), time.monotonic() + max_wait
        self._term, self._beats, self._silence, self._polled_at = 0, 0, 0.0, time.monotonic()

    def decide(self, me: Member, entry: dict[str, Any], chair: Chair) -> Decision:
        store = self._store
        self._append(me, entry)
        is_chair = self._stand()
        for _ in polls(max(0.05, len(self._members) / POLLS_PER_SECOND)):
            if store.check([keys.FAILED]):
                raise RemoteRankError(store.get(keys.FAILED).decode(errors="replace"))
            if store.check([self._key("decision")]):
                break
            is_chair = is_chair or (self._has_chair_gone() and self._stand())
            if is_chair and (decision := self._preside(chair)):
                store.compare_set(self._key("decision"), "", decision.encode().decode())
                break
        return Decision.decode(store.get(self._key("decision")))

    def _stand(self) -> bool:
        self._term, self._silence = self._term + 1, 0.0
        return self._store.add(self._key(f"term/{self._term}"), 1) == 1

    def _has_chair_gone(self) -> bool:
        beats, now = self._store.add(self._key("beats"), 0), time.monotonic()
        self._silence = self._silence + min(now - self._polled_at, _LONGEST_TICK) if beats == self._beats else 0.0
        self._beats, self._polled_at = beats, now
        return self._silence > _CHAIR_SILENCE_SECONDS

    def _preside(self, chair: Chair) -> Decision | None:
        self._store.add(self._key("beats"), 1)
        entries = dict(map(json.loads, reversed(self._store.get(self._key("log")).splitlines())))
        missing = [member for member in self._members if member.name not in entries]
        if not missing:
            return chair.conclude(entries)
        for member in missing:
            is_late = time.monotonic() > self._deadline
            if how := self._heartbeats.why_lost(member) or (is_late and f"stuck for {self._max_wait:g} s"):
                self._append(member, {"gone": how})
        return chair.decided_elsewhere()

    def _append(self, member: Member, entry: dict[str, Any]) -> None:
        rendezvous.append_line(self._store, self._key("log"), json.dumps([member.name, entry]))


def polls(longest_pause: float = 0.1) -> Iterator[None]:
    pause = 0.002
    while True:
        yield
        time.sleep(pause)
        pause = min(1.3 * pause, longest_pause)
