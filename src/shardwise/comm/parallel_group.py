"""Ranks that compute one pass together, and the check that they are at the same place in the model."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.comm.activity import Work, activity
from shardwise.comm.communicators import Communicator
from shardwise.comm.host_group import HostGroup
from shardwise.comm.local_group import MOST_BYTES, LocalGroup
from shardwise.comm.recordings import Recordings
from shardwise.comm.streams import AsyncOp, finish
from shardwise.errors import ShardwiseError

_TAG = 2
_EVENT_BYTES = 160
_COLUMNS = 1021
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}

EXPERT = "expert"
_ONE_BATCH = (
    "The ranks of a {} group must pass the same batches, in one order, and take one path through the model. Deal "
    "samples by shardwise.data_rank(model), and seed whatever is random in a batch or a path by that index."
)
_ONE_PATH = (
    "Ranks that start a forward together send each other tokens for their experts, so they must take one path through "
    "the model, and run the backward of the same forwards together. Give every rank an image if one has any, and call "
    "backward on each microbatch's loss by itself, or leave out expert parallelism."
)


@torch.no_grad()
def digest_of(inputs: Any) -> int:
    """Of the shapes and values of the tensors in `inputs`. The host waits once for each device."""
    tensors = list(_tensors_in(inputs))
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        by_device.setdefault(tensor.device, []).append(_checksum(tensor))
    sums = {device: iter(torch.stack(own).tolist()) for device, own in by_device.items()}
    return zlib.crc32(repr([(tuple(each.shape), next(sums[each.device])) for each in tensors]).encode())


def _tensors_in(value: Any) -> Iterator[Tensor]:
    """A subclass, such as a sharded weight, may hold different values on each rank by design."""
    if type(value) is Tensor and value.layout is torch.strided and not value.is_meta:
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(member)


def _checksum(tensor: Tensor) -> Tensor:
    """Integer sums of the rows and of the columns, each weighted by its place, so that order counts too."""
    flat = tensor.new_empty(tensor.shape).copy_(tensor).view(-1)
    bits = flat.view(_INTEGERS[min(flat.itemsize, 4)])
    body, tail = bits.split([len(bits) - len(bits) % _COLUMNS, len(bits) % _COLUMNS])
    grid = body.view(-1, _COLUMNS)
    parts = torch.cat([grid.sum(0, dtype=bits.dtype), grid.sum(1, dtype=bits.dtype), tail]).long()
    return (parts * torch.arange(1, len(parts) + 1, device=parts.device).pow(3)).sum()


class ParallelGroup:
    """A context, tensor or expert group. Unlike a gather, its collectives cannot be served by a rank that is elsewhere.

    So each comes after `agree`. Within a pass, the engine calls `check` before its own collectives too. A rank
    therefore never waits in one collective while another rank of its group waits in a different one.
    """

    def __init__(
        self,
        host_group: HostGroup,
        kind: str,
        members: range,
        communicator: Communicator,
        device: torch.device,
        inner: Sequence["ParallelGroup"] = (),
    ) -> None:
        """The `inner` groups are checked first. All ranks keep that order, so checks never wait in a circle."""
        self.host_group, self.kind, self.members, self._communicator = host_group, kind, members, communicator
        self.device, self.inner = device, inner
        self.size, self.rank = len(members), members.index(host_group.rank)
        self.index, self.count = host_group.rank // self.size, host_group.size // self.size
        """Among the groups, if each is a run of neighbours."""
        self.shares_batch = kind != EXPERT
        self.rule = _ONE_BATCH.format(kind) if self.shares_batch else _ONE_PATH
        self.outer = self
        """The group that starts passes. That of a context group and a tensor group has all ranks with one batch."""
        self.has_joined = False
        self.forwards = 0
        """How many it has run together. That numbers them alike on all its ranks."""
        self.recorded = Recordings(0)
        """The numbers of the forwards that have recorded graphs. One that this rank ran whole has 0."""
        self.assemble: Callable[[str], None] = lambda event: None
        """Outside such a pass, raises if the other ranks are known not to be coming to `event`. The engine sets it."""
        self._local = LocalGroup.of(host_group, members, _TAG) if self.size > 1 else None
        communicator.connect_pairs()

    @property
    def is_together(self) -> bool:
        """Whether all of its ranks have begun the running pass."""
        return self.outer.has_joined

    def agree(self, event: str, own: int = 0) -> list[int]:
        """As `check`, for a place that may be outside any pass."""
        if not self.is_together:
            self.outer.assemble(event)
        return self.check(event, own)

    def check(self, event: str, own: int = 0) -> list[int]:
        """Raise unless all ranks of the group are at this same `event`. Returns each one's `own` count."""
        for group in self.inner:
            if self.shares_batch or group.is_together:
                group._compare(event, 0)
        return self._compare(event, own)

    def _compare(self, event: str, own: int) -> list[int]:
        digest = zlib.crc32(event.encode())
        values = np.array([digest, -digest, *[0] * self.size])
        values[2 + self.rank] = own
        highest, lowest, *counts = self._maximum(values, event).tolist()
        if highest != -lowest:
            raise self._parted(event)
        return counts

    def from_first(self, values: np.ndarray, event: str) -> np.ndarray:
        """The first rank's `values`, none of which is negative. All must be known to be at `event`."""
        return self._maximum(np.zeros_like(values) if self.rank else values, event)

    def exchange(self, inbox: Tensor, inbox_sizes: list[int], outbox: Tensor, sizes: list[int], event: str) -> None:
        """An all-to-all of bytes, on the current stream."""
        self._run(event, self._communicator.exchange(inbox, inbox_sizes, outbox, sizes, f"for {event}"))

    def sum_into(self, out: Tensor, own: Tensor, event: str) -> None:
        """Both are contiguous, and they may be one tensor."""
        flat = out.view(-1)
        self._run(event, self._communicator.sum_into(flat, flat if own is out else own.view(-1), f"for {event}"))

    def _run(self, event: str, op: AsyncOp) -> None:
        self.agree(event)
        if timeline := activity.timeline:
            before = timeline.switch(Work.WAITING)
        finish(op)
        if timeline:
            timeline.switch(before)

    def _maximum(self, values: np.ndarray, event: str) -> np.ndarray:
        what = f"for its {self.kind} group, at {event}"
        if self._local is not None and values.nbytes <= MOST_BYTES:
            return self._local.maximum(values, what)
        return self.host_group.combine(values, np.maximum, what, tag=_TAG, among=self.members)

    def _parted(self, event: str) -> ShardwiseError:
        self.outer.has_joined = False
        texts = np.zeros((self.size, _EVENT_BYTES), np.uint8)
        own = event.encode()[:_EVENT_BYTES]
        texts[self.rank, : len(own)] = list(own)
        events = [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in self._maximum(texts, event)]
        other = next((place for place, theirs in enumerate(events) if theirs != events[0]), 1)
        ranks = [self.host_group.ranks[member] for member in self.members]
        return ShardwiseError(
            f"Rank {ranks[0]} is at {events[0]}, and rank {ranks[other]} at {events[other]}. {self.rule}"
        )
