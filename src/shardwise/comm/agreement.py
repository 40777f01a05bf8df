"""How ranks that take different paths still start the same collectives in the same order.

An operation is an integer that means the same on every rank. None runs until all ranks have agreed on it, and then
every rank runs it, whether it wants it or not. In an exchange each rank says which phase it is in and what it wants.
The earliest phase wins, so some rank always makes progress, and a rank at a late phase serves all the others.

A rank usually asks for a whole schedule, so a pass costs two exchanges: one at its start and one at its end. What
the schedule lacks is asked for singly.

The first three phases are *tentative*: a rank in one of them can do without the others, by reading their shards from
their server threads. It does so if the exchange is void, because a rank is absent (see `exchanges`) or has other
weights. All other ranks then just exchange again.
"""

import math
import zlib
from array import array
from collections import deque
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from shardwise.comm.exchanges import Exchanges
from shardwise.comm.host_group import HostGroup
from shardwise.errors import ShardwiseError
from shardwise.layout.ranks import name_ranks

_RANK_BITS, _OPERATION_BITS, _PHASE_BITS = 24, 32, 4
_LEAST_PATIENCE_SECONDS = 1.0
_READ_BYTES_PER_SECOND = 1e9
_RELUCTANCE = 20


class Phase(IntEnum):
    """In EVALUATION, FORWARD and BACKWARD a rank wants operations. In the others it waits for all ranks to come.

    The tentative phases come first, so that no rank starts a training pass along with another's lone evaluation. It
    would be a pass ahead from then on, and a collective of the script's own after that pass would wait for ever.
    """

    EVALUATION = 0
    EVALUATION_END = 1
    MEETING = 2
    FORWARD = 3
    FORWARD_END = 4
    BACKWARD = 5
    BACKWARD_END = 6
    GRADIENTS = 7
    CALL = 8


class Handler(Protocol):
    """What the engine does for the channel."""

    def run(self, operation: int) -> None: ...

    def describe(self, operation: int) -> str: ...

    def digests(self) -> Sequence[int]:
        """Integers to compare across ranks: always equally many."""

    def edits_digest(self) -> int:
        """It differs on a rank that has made edits which the others have not, or not yet."""

    def on_common_forward(self, lowest: Sequence[int], highest: Sequence[int]) -> None:
        """Called on every rank when all start the same forward, with the range of each digest."""

    def on_sync_point(self, phase: Phase, lowest: Sequence[int], highest: Sequence[int]) -> None:
        """Called on every rank when the sync point `phase` wins, with the range of each digest."""


class _Outcome(NamedTuple):
    winner: Phase | None
    """None if the exchange was void."""
    is_scheduled: bool = False
    is_unanimous: bool = False


class Channel:
    """One per set of ranks, for all their models."""

    def __init__(self, host_group: HostGroup, handler: Handler) -> None:
        self.host_group, self._handler = host_group, handler
        self.agreed: deque[int] = deque()
        """Operations that every rank will run next, in this order."""
        self.lockstep = False
        """All ranks promise to want the same in training, so they exchange only at calls, to check that they did."""
        self.is_alone = False
        """This rank's current evaluation goes on without the others. No operation runs for it."""
        self._exchanges = Exchanges(host_group)
        self._patience = _LEAST_PATIENCE_SECONDS
        self._is_bound = False
        """All ranks have joined an evaluation, and stay until it ends. So one that is late is only computing."""
        self.operations_run = 0

    @property
    def exchanges(self) -> int:
        return self._exchanges.count

    def begin_tentative(self, nbytes: int = 0, *, is_reluctant: bool = False) -> None:
        """Before an evaluation that would read `nbytes` alone. It waits for absent ranks for as long as that takes.

        It is reluctant if the ranks have changes which only a collective would bring together. Then it waits longer.
        """
        self.is_alone = self._is_bound = False
        self._patience = max(_LEAST_PATIENCE_SECONDS, nbytes / _READ_BYTES_PER_SECOND)
        self._patience *= _RELUCTANCE if is_reluctant else 1

    def propose(self, phase: Phase, schedule: Sequence[int]) -> bool:
        """Agree on a schedule for `phase`: this one, or that of another rank in the same phase.

        A forward that has served an evaluation instead may no longer want the same, and gets False.
        """
        while self._drain(phase):
            if self.lockstep and phase >= Phase.FORWARD:
                self.agreed.extend(schedule)
                break
            what = f"to start a {'backward' if phase == Phase.BACKWARD else 'forward'} pass"
            outcome = self._exchange(phase, f"{what}, at {self._handler.describe(schedule[0])}", schedule=schedule)
            if outcome.winner == phase and outcome.is_scheduled:
                break
            if outcome.winner == Phase.EVALUATION_END and phase == Phase.FORWARD:
                return False
        return True

    def need(self, phase: Phase, *operations: int) -> bool:
        """Return once one of `operations` has run. Unless one has been agreed on already, ask for the first.

        Returns False, with none of them run, in an evaluation that is alone.
        """
        operation = operations[0]
        while operation not in self.agreed and set(operations).isdisjoint(self.agreed):
            if not self._drain(phase):
                return False
            if self.lockstep and phase >= Phase.FORWARD:
                self.agreed.append(operation)
            else:
                self._exchange(phase, f"for {self._handler.describe(operation)}", operation=operation)
        while self.run_next() not in operations:
            pass
        return True

    def sync_point(self, phase: Phase, call: str) -> None:
        """Serve the other ranks until each has come to this sync point or a later kind."""
        while self._drain(phase):
            if self.lockstep and Phase.FORWARD <= phase < Phase.CALL:
                digests = self._handler.digests()
                return self._handler.on_sync_point(phase, digests, digests)
            if self._exchange(phase, f"at {call}", call=call).winner == phase:
                break
        return None

    def barrier(self, call: str) -> None:
        """Serve the other ranks until each is at this same barrier. It is no sync point, so the handler is not told."""
        while self._drain(Phase.CALL):
            if self._exchange(Phase.CALL, f"at {call}", call=call, is_barrier=True).winner == Phase.CALL:
                return

    def meet(self, call: str) -> bool:
        """Whether all ranks are at this same `call`. Until that is clear, this rank serves their evaluations."""
        self.begin_tentative()
        while self._drain(Phase.MEETING):
            if (outcome := self._exchange(Phase.MEETING, f"at {call}", call=call)).winner == Phase.MEETING:
                return outcome.is_unanimous
        return False

    def is_in_barrier(self, rank: int) -> bool:
        return self._exchanges.is_in_barrier(rank)

    def run_next(self) -> int:
        operation = self.agreed.popleft()
        self.operations_run += 1
        self._handler.run(operation)
        return operation

    def _drain(self, phase: Phase) -> bool:
        """Run what has been agreed on. Returns whether this rank, in `phase`, still has to do with the others."""
        while self.agreed:
            self.run_next()
        return phase >= Phase.FORWARD or not self.is_alone

    def _exchange(
        self,
        phase: Phase,
        what: str,
        *,
        operation: int = 0,
        schedule: Sequence[int] = (),
        call: str = "",
        is_barrier: bool = False,
    ) -> _Outcome:
        # Among single requests the rank that is furthest behind goes first, so that ranks fall back into step.
        last = (1 << _OPERATION_BITS) - 1
        order = last - operation if phase == Phase.BACKWARD else operation
        bid = ((phase << 1 | (not schedule)) << _OPERATION_BITS | order) << _RANK_BITS | self.host_group.rank
        payload = array("q", schedule).tobytes() or call.encode()
        # Under lockstep a rank may have queued a whole pass on its device, which a gather for another cannot overtake.
        state = hash((self._handler.edits_digest(), self.operations_run)) >> 1
        # The phase has bits of its own. As the CRC's seed, it would cancel against a schedule's first operation.
        request = (len(payload) << _PHASE_BITS | phase) << 32 | zlib.crc32(payload)
        digests = [request, state, *self._handler.digests()]
        values = np.array([bid, *digests, *(-digest for digest in digests)])
        if (merged := self._exchanges.run(values, what, self._patience_in(phase))) is None:
            return self._void()
        lowest, highest = merged[1 : 1 + len(digests)], [-digest for digest in merged[1 + len(digests) :]]
        unanimous = lowest[0] == highest[0]

        remainder, leader = divmod(merged[0], 1 << _RANK_BITS)
        remainder, order = divmod(remainder, 1 << _OPERATION_BITS)
        winner, scheduled = Phase(remainder >> 1), not remainder & 1
        if winner < Phase.FORWARD and lowest[1] != highest[1]:
            return self._void()
        self._is_bound = winner == Phase.EVALUATION
        if scheduled:
            self.agreed.extend(schedule if unanimous else array("q", self.host_group.broadcast_bytes(payload, leader)))
            if unanimous and winner != Phase.BACKWARD:
                self._handler.on_common_forward(lowest[2:], highest[2:])
        elif winner in (Phase.EVALUATION, Phase.FORWARD, Phase.BACKWARD):
            self.agreed.append(last - order if winner == Phase.BACKWARD else order)
        elif winner == Phase.CALL and not unanimous:
            raise self._different_calls(call)
        elif winner == Phase.CALL and is_barrier:
            pass
        elif winner > Phase.MEETING or (winner == Phase.EVALUATION_END and unanimous):
            # Ranks that have only served an evaluation are elsewhere in the program, so their digests may differ.
            self._handler.on_sync_point(winner, lowest[2:], highest[2:])
        return _Outcome(winner, scheduled, unanimous)

    def _patience_in(self, phase: Phase) -> float:
        if phase >= Phase.FORWARD:
            return math.inf
        return min(math.inf if self._is_bound else self._patience, self.host_group.timeout / 4)

    def _void(self) -> _Outcome:
        self.is_alone = True
        return _Outcome(None)

    def _different_calls(self, call: str) -> ShardwiseError:
        callers: dict[str, list[int]] = {}
        for rank, theirs in zip(self.host_group.ranks, self.host_group.exchange(call), strict=True):
            callers.setdefault(theirs, []).append(rank)
        found = "; ".join(f"{name_ranks(ranks)} at {theirs}" for theirs, ranks in callers.items())
        return ShardwiseError(
            f"The ranks have come to different calls: {found}. Every rank holds a part of the model, so each must make "
            "these calls, in one order. A rank with no data skips forward and backward, but still clips and steps."
        )
