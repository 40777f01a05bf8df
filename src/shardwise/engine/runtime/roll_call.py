"""Finding out, without a risk of hanging, whether the ranks of each context group start a pass together.

A rank that waited for its group directly could wait for one that is in the channel's exchange, waiting for it. So the
question is an operation of the channel's, which every rank answers, wherever it is. Each phase has its own, so a rank
that is still in an earlier phase is never taken for absent.
"""

import zlib
from functools import partial

import numpy as np
import torch

from shardwise.comm import ONE_PATH, Channel, ContextGroup, Phase
from shardwise.engine.storage.context import Collective
from shardwise.errors import ShardwiseError

_NOBODY = -(1 << 40)


class RollCall:
    """One for each division of the ranks into groups."""

    def __init__(self, group: ContextGroup, channel: Channel) -> None:
        self.group, self._channel = group, channel
        self.operations = {
            phase: Collective("the start of a split pass", partial(self._answer, phase))
            for phase in (Phase.EVALUATION, Phase.FORWARD, Phase.BACKWARD)
        }
        self.awaits_backward = False
        """A model of these groups has recorded a graph since the ranks' last call."""
        self._own: tuple[Phase, str] | None = None
        self._is_complete = self._needs_all = False
        self._backward = -1

    def attend(self, phase: Phase, event: str, *, needs_all: bool = False) -> bool:
        """Whether this rank's whole group is at `event`. Only in an evaluation can the answer be no, and not an error.

        With `needs_all` it is then an error too, if the others are known to be elsewhere.
        """
        self._own, self._needs_all = (phase, event), needs_all
        try:
            has_run = self._channel.need(phase, self.operations[phase].operation)
        finally:
            self._own = None
        if needs_all and not has_run:  # Some rank is away, and may only be late.
            ranks, own = self.group.host_group.ranks, self.group.host_group.rank
            others = (rank for rank in self.group.members if rank != own)
            if (other := next(filter(self._channel.is_in_barrier, others), None)) is not None:
                raise ShardwiseError(
                    f"Rank {ranks[own]} is at {event}, and rank {ranks[other]} waits in dist.barrier(). {ONE_PATH}"
                )
        return has_run and self._is_complete

    def attend_backward(self) -> None:
        """Before the first collective of a backward, be that the group's or the engine's."""
        if (task := torch._C._current_graph_task_id()) != self._backward:
            self._backward = task
            self.attend(Phase.BACKWARD, "a backward pass")

    def _answer(self, phase: Phase) -> None:
        group, host_group = self.group, self.group.host_group
        event = self._own[1] if self._own and self._own[0] == phase else ""
        digest, needs_all = zlib.crc32(event.encode()), phase != Phase.EVALUATION or self._needs_all
        table = np.full((group.count, 4), _NOBODY)
        table[group.index] = (digest, -digest, 0, needs_all) if event else (_NOBODY, _NOBODY, 1, 0)
        highest, lowest, has_absent, is_strict = host_group.combine(table, np.maximum, "to find its context group").T
        self._is_complete = not has_absent[group.index]
        is_parted = (highest != _NOBODY) & ((highest != -lowest) | ((has_absent > 0) & (is_strict > 0)))
        if is_parted.any():
            first = int(is_parted.argmax()) * group.size
            everyone = zip(host_group.ranks, host_group.exchange(event), strict=True)
            (rank, own), *others = list(everyone)[first : first + group.size]
            other, theirs = next(pair for pair in others if pair[1] != own)
            raise ShardwiseError(f"Rank {rank} {_where(own)}, and rank {other} {_where(theirs)}. {ONE_PATH}")


def _where(event: str) -> str:
    return f"is at {event}" if event else "has gone on to something else"
