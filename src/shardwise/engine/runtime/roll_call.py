"""Finding out, without a risk of hanging, whether the ranks of each parallel group start a pass together.

A rank that waited for its group directly could wait for one that is in the channel's exchange, waiting for it. So the
question is an operation of the channel's, which every rank answers, wherever it is. Each phase has its own, so a rank
that is still in an earlier phase is never taken for absent.
"""

import zlib
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch

from shardwise.comm import Channel, ParallelGroup, Phase
from shardwise.engine.runtime.schedules import Pass
from shardwise.engine.storage.context import Collective, ModelContext
from shardwise.errors import ShardwiseError

_NOBODY = -(1 << 40)


class RollCall:
    """One for each division of the ranks into groups."""

    def __init__(self, group: ParallelGroup, channel: Channel) -> None:
        self.group, self._channel = group, channel
        self.operations = {
            phase: Collective("the start of a split pass", partial(self._answer, phase))
            for phase in (Phase.EVALUATION, Phase.FORWARD, Phase.BACKWARD)
        }
        self.awaits_backward = False
        """A model of these groups has recorded a graph since the ranks' last call."""
        self._own: tuple[Phase, str] | None = None
        self._is_complete = self._needs_all = self._is_in_backward = False
        self._backward, self._deferral = -1, 0
        self.defers_alike = True
        """Whether the ranks of the last backward would all put off the same reduces."""

    def attend(self, phase: Phase, event: str, *, needs_all: bool = False) -> bool:
        """Whether this rank's whole group is at `event`. For an expert group, all ranks must be.

        The answer can be no in an evaluation, and for an expert group. Otherwise that is an error, as it is with
        `needs_all` if the others are known to be elsewhere.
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
                    f"Rank {ranks[own]} is at {event}, and rank {ranks[other]} waits in dist.barrier(). "
                    f"{self.group.rule}"
                )
        return has_run and self._is_complete

    def begin_forward(self, started: Pass, batch: str) -> None:
        """Let the group join an outermost forward, if all its ranks are there. With no `batch` each runs it whole."""
        group = self.group
        if batch:
            self.awaits_backward |= torch.is_grad_enabled()
            if self.attend(started.phase, batch):
                started.join(group)
                group.forwards += 1
        if torch.is_grad_enabled():
            group.recorded.begin(group.forwards * group.is_together)

    def attend_backward(self, deferral: int, *, is_needed: bool = False) -> bool:
        """Whether the group runs this backward together. Call before its first collective, the engine's included.

        Args:
            deferral: A digest of the reduces that this rank would put off.
            is_needed: One of the group's own collectives is due, wherever the backward has started.
        """
        if (task := torch._C._current_graph_task_id()) != self._backward:
            self._backward, self._is_in_backward = task, False
        forward = self.group.recorded.current()
        if not self._is_in_backward and (forward or is_needed or self.group.shares_batch):
            self._deferral = deferral
            event = f"a backward pass of the group's forward number {forward}"
            self._is_in_backward = self.attend(Phase.BACKWARD, event, needs_all=True)
        return self._is_in_backward

    def _answer(self, phase: Phase) -> None:
        group, host_group = self.group, self.group.host_group
        event = self._own[1] if self._own and self._own[0] == phase else ""
        size = group.size if group.shares_batch else host_group.size
        index, digest = host_group.rank // size, zlib.crc32(event.encode())
        needs_all = self._needs_all or (group.shares_batch and phase != Phase.EVALUATION)
        table = np.full((host_group.size // size, 6), _NOBODY)
        table[index, :4] = (digest, -digest, 0, needs_all) if event else (_NOBODY, _NOBODY, 1, 0)
        table[index, 4:] = self._deferral, -self._deferral
        what = f"to find its {group.kind} group"
        highest, lowest, has_absent, is_strict, most, least = host_group.combine(table, np.maximum, what).T
        self.defers_alike = most[index] == -least[index]
        differs = (highest != _NOBODY) & (highest != -lowest)
        self._is_complete = not (has_absent[index] or differs[index])
        is_parted = (differs & group.shares_batch) | ((differs | (has_absent > 0)) & (is_strict > 0))
        if is_parted.any():
            first = int(is_parted.argmax()) * size
            everyone = zip(host_group.ranks, host_group.exchange(event), strict=True)
            (rank, own), *others = list(everyone)[first : first + size]
            other, theirs = next(pair for pair in others if pair[1] != own)
            raise ShardwiseError(f"Rank {rank} {_where(own)}, and rank {other} {_where(theirs)}. {group.rule}")


class RollCalls(dict[ParallelGroup, RollCall]):
    """Those of all models on one set of ranks, in an order that is the same on every rank."""

    def __init__(self, models: Callable[[], Iterable[ModelContext]]) -> None:
        self._models = models

    def attend_backward(self, needed: RollCall | None = None) -> list[RollCall]:
        """Those whose groups run this backward together. They are asked in one order, whichever is `needed` first."""
        awaited = [each for each in self.values() if each is needed or each.awaits_backward]
        deferral = self._deferral() if awaited else 0
        return [each for each in awaited if each.attend_backward(deferral, is_needed=each is needed)]

    def attend_late(self, needed: RollCall) -> bool:
        """Whether the `needed` group joins a backward pass that has begun without it."""
        return needed.attend_backward(self._deferral(), is_needed=True)

    def forget_forwards(self) -> None:
        for each in self.values():
            each.awaits_backward = False

    def _deferral(self) -> int:
        """A digest of the reduces that this rank would put off.

        Only the ranks of an expert group can differ in it, unless the program is at fault.
        """
        models = (model for model in self._models() if model.has_parts)
        return sum((model.no_sync_depth > 0) + 1024 * model.expects_more_backwards for model in models)


def _where(event: str) -> str:
    return f"is at {event}" if event else "has gone on to something else"
