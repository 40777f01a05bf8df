"""The exchanges behind agreement, and how one ends although a rank's main thread never comes to it.

An exchange gives every rank the minimum of all ranks' integers. Exchanges are numbered, and a rank enters each once:
on its main thread, or else its server thread *stands in*. That makes the exchange *void* for all ranks.

A rank that can do without the others asks for stand-ins once it has waited for a while, its *patience*. A server thread
complies once its main thread has made no call of ours for as long. That thread may be in a barrier of the script's own,
or just slow, and no rank can tell which. So a void exchange must cost only time, and never change a result.

One case is certain: a rank in a `dist.barrier()` that this one has not entered will never come. Then stand-ins are
asked for whatever the patience, and an exchange that cannot do without that rank raises.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch.distributed as dist

from shardwise.comm.connection import Connection
from shardwise.comm.endpoint import Endpoint
from shardwise.comm.host_group import HostGroup, RankExitedError
from shardwise.errors import ShardwiseError

_TAG = 1  # A server thread may stand in while its main thread is in another of the host group's collectives.
_TICK_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 0.25
_ANSWER_SECONDS = 10.0
_OVERDUE_SHARE = 0.5  # Of the timeout.
_BARRIER_SECONDS = 1.0

_barriers = 0
"""How many blocking barriers of all ranks this process has entered."""


class InBarrierError(ShardwiseError):
    """Another rank waits for this one in a barrier of the script's own."""


def counting_barriers(barrier: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(barrier)
    def counted(group: Any = None, async_op: bool = False, *args: Any, **kwargs: Any) -> Any:
        global _barriers
        _barriers += not async_op and group in (None, dist.group.WORLD)
        return barrier(group, async_op, *args, **kwargs)

    return counted


class _Wait(NamedTuple):
    number: int
    since: float
    patience: float


class Exchanges:
    """One for each host group. Making it is collective."""

    def __init__(self, host_group: HostGroup) -> None:
        self._group = host_group
        self.count = 0
        """How many exchanges this rank has entered."""
        self._wait: _Wait | None = None
        """The one that the main thread is in."""
        self._lock = threading.Lock()  # For entering an exchange.
        self._length = 0
        self._posted: list[Any] = []
        """The stand-ins' messages, which gloo needs alive until they have gone."""
        self._wanted, self._wanted_after = 0, math.inf
        """The last exchange that some rank wants stand-ins for, and that rank's patience."""
        self._overdue = 0
        """The last exchange in which some rank has used up much of its timeout."""
        self._visits, self._activity, self._active_at = 0, (0, 0), time.monotonic()
        self._absent: int | None = None
        """A rank that was stood in for, if that happened in this rank's last exchange."""
        self._pause = 0.0
        self._exited: int | None = None
        """A rank that is known to be exiting. No exchange can succeed after that."""
        self._barriers_before = _barriers
        self._blocked = 0
        """The last exchange that waited for a rank in a barrier."""
        if host_group.size > 1:
            self._endpoint = endpoint = Endpoint.of(host_group)
            endpoint.answer("stand in", self._answer_stand_in)
            endpoint.answer("is away", self._answer_is_away)
            endpoint.answer("barriers", self._answer_barriers)
            endpoint.answer("who exited", self._answer_who_exited)
            endpoint.start(self._watch)
            host_group.find_exited = self._find_exited

    def run(self, values: np.ndarray, what: str, patience: float = math.inf) -> list[int] | None:
        """The minimum of all ranks' `values`, or None if the exchange is void. `values[0]` is never negative."""
        self._visits += 1
        if patience < math.inf and (self._exited is not None or self._is_still_void(patience)):
            return None
        with self._lock:
            self.count += 1
            self._wait, self._length = _Wait(self.count, time.monotonic(), patience), len(values)
        try:
            merged = self._group.combine(values, np.minimum, what, tag=_TAG).tolist()
            self._posted.clear()  # Messages between two ranks arrive in order.
            self._absent, self._pause = ~merged[0] if merged[0] < 0 else None, _LONGEST_PAUSE_SECONDS
            if merged[0] < 0 and self._blocked == self.count and patience == math.inf:
                self._refuse_barrier(what)
            return None if merged[0] < 0 else merged
        except RankExitedError:
            if patience == math.inf:
                raise
            return None
        finally:
            self._visits += 1
            self._wait = None

    def _refuse_barrier(self, what: str) -> NoReturn:
        own, other = (self._group.ranks[(self._group.rank + offset) % self._group.size] for offset in (0, 1))
        raise InBarrierError(
            f"Rank {own} waits {what}, while rank {other} waits for it in dist.barrier(). Backward, steps and "
            "Shardwise's calls need every rank. Make them on all, or call shardwise.join(model) before that barrier."
        )

    def _is_still_void(self, patience: float) -> bool:
        """One question to one rank saves each token of a lone `generate` an exchange, and the wait for stand-ins."""
        if (absent := self._absent) is None or max(self._wanted, self._overdue) > self.count:
            return False
        # Ranks that leave a barrier together must find each other again, so the pauses shrink only by degrees.
        time.sleep(min(self._pause, patience))
        self._pause /= 4
        try:
            return bool(self._endpoint.call(self._ask(absent, "is away", patience)))
        except futures.CancelledError:
            return False

    def is_in_barrier(self, rank: int) -> bool:
        """Whether `rank` has entered a barrier that this one has not."""
        with suppress(futures.CancelledError):
            return (self._endpoint.call(self._ask(rank, "barriers")) or 0) > _barriers - self._barriers_before
        return False

    def _find_exited(self) -> int | None:
        """After a failed wait. An exiting rank closes its connections, and so does each rank that learns of it here."""
        if self._exited is None:
            with suppress(futures.CancelledError):
                self._exited = self._endpoint.call(self._ask_who_exited())
            if self._exited is not None:
                self._group.close()
        return self._exited

    # On the server thread.

    async def _watch(self) -> None:
        """Gloo's wait cannot end early without closing its connections, so this thread keeps the time."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if (wait := self._wait) is None:
                self._stand_in_if_due()
                continue
            waited = time.monotonic() - wait.since
            if waited >= wait.patience:
                self._note_request(wait.number, wait.patience)
            if _BARRIER_SECONDS <= waited < wait.patience and self._blocked < wait.number:
                self._endpoint.start(self._check_barriers, wait)
            if waited >= _OVERDUE_SHARE * self._group.timeout:
                self._note_request(wait.number, math.inf)

    async def _check_barriers(self, wait: _Wait) -> None:
        theirs = await self._ask((self._group.rank + 1) % self._group.size, "barriers")
        if theirs is not None and theirs > _barriers - self._barriers_before and self._wait is wait:
            self._blocked = wait.number
            self._note_request(wait.number, _TICK_SECONDS)

    async def _answer_barriers(self, connection: Connection) -> None:
        await connection.send((_barriers - self._barriers_before).to_bytes(4))

    async def _answer_stand_in(self, connection: Connection, number: int, patience: float) -> None:
        self._note_request(number, patience)
        self._stand_in_if_due()

    def _note_request(self, number: int, patience: float) -> None:
        """A request that is new to this rank goes on to its neighbours in a binary tree of all ranks."""
        if number <= (self._overdue if patience == math.inf else self._wanted):
            return
        if patience == math.inf:
            self._overdue = number
        else:
            self._wanted, self._wanted_after = number, patience
        rank = self._group.rank
        for neighbour in ((rank - 1) // 2, 2 * rank + 1, 2 * rank + 2):
            if 0 <= neighbour < self._group.size:
                self._endpoint.start(self._tell, neighbour, "stand in", number, patience)

    def _stand_in_if_due(self) -> None:
        chunks_read = self._activity[1]
        away = self._seconds_away()
        with self._lock:
            if self._wait is not None or not self._length:
                return
            if self._overdue > self.count and self._activity[1] != chunks_read:
                # This rank is getting on with a long save. A void exchange starts the others' timeouts again.
                self._note_request(self.count + 1, _TICK_SECONDS)
                self._stand_in()
            while self._wanted > self.count and away >= self._wanted_after:
                self._stand_in()

    def _stand_in(self) -> None:
        self.count += 1
        self._absent = None
        self._posted += self._group.post(np.full(self._length, ~self._group.rank), tag=_TAG)

    def _seconds_away(self) -> float:
        """For how long this rank has been in no exchange, and has read nothing from others."""
        now, activity = time.monotonic(), (self._visits, self._endpoint.chunks_read)
        if activity != self._activity or self._wait is not None:
            self._activity, self._active_at = activity, now
        return now - self._active_at

    async def _answer_is_away(self, connection: Connection, patience: float) -> None:
        await connection.send(int(self._seconds_away() >= patience).to_bytes(4))

    async def _answer_who_exited(self, connection: Connection) -> None:
        if (exited := self._group.rank if self._endpoint.is_exiting else self._exited) is not None:
            await connection.send(exited.to_bytes(4))

    async def _ask_who_exited(self) -> int | None:
        partners = {partner for pair in self._group.partners for partner in pair}
        answers = await asyncio.gather(*(self._ask(partner, "who exited") for partner in partners))
        return min((answer for answer in answers if answer is not None), default=None)

    async def _ask(self, rank: int, name: str, *arguments: float) -> int | None:
        """None if that rank has no answer, or is gone."""
        with suppress(OSError):
            async with asyncio.timeout(_ANSWER_SECONDS), self._endpoint.request(rank, name, *arguments) as connection:
                return int.from_bytes(await connection.receive(4))
        return None

    async def _tell(self, rank: int, name: str, *arguments: float) -> None:
        with suppress(OSError):  # The exchange itself will find that the rank is gone.
            async with self._endpoint.request(rank, name, *arguments):
                pass
