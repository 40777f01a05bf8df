"""The ranks that share each sequence between them, and the check that they are at the same place in the model."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.comm.activity import Work, activity
from shardwise.comm.communicators import Communicator
from shardwise.comm.host_group import HostGroup
from shardwise.comm.streams import AsyncOp, finish
from shardwise.errors import ShardwiseError

_TAG = 2
_EVENT_BYTES = 160
_COLUMNS = 1021
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}

ONE_PATH = (
    "The ranks of a context group must pass the same batches, in one order, and take one path through the model. Deal "
    "samples by shardwise.data_rank(model), and seed whatever is random in a batch or a path by that index."
)


def group_size(wanted: int, ranks: int) -> int:
    """The smallest size from `wanted` up that divides the ranks, or else all of them. Lost ranks can make it differ."""
    return next((size for size in range(wanted, ranks) if ranks % size == 0), ranks)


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


class ContextGroup:
    """Neighbours in a host group. Unlike a gather, nothing here can be served by a rank that is doing something else.

    So each collective of the group's comes after `agree`. Within a pass, the engine calls `check` before its own too.
    A rank therefore never waits in one collective while another rank of its group waits in a different one.
    """

    def __init__(self, host_group: HostGroup, size: int, communicator: Communicator, device: torch.device) -> None:
        self.host_group, self.size, self._communicator = host_group, size, communicator
        self.device = device
        self.index, self.rank = divmod(host_group.rank, size)
        self.count = host_group.size // size
        self.members = range(self.index * size, (self.index + 1) * size)
        self.is_together = False
        """Whether all of its ranks have begun the running pass."""
        self.assemble: Callable[[str], None] = lambda event: None
        """Outside such a pass, raises if the other ranks are known not to be coming to `event`. The engine sets it."""
        communicator.connect_pairs()

    def agree(self, event: str, own: int = 0) -> list[int]:
        """As `check`, for a place that may be outside any pass."""
        if not self.is_together:
            self.assemble(event)
        return self.check(event, own)

    def check(self, event: str, own: int = 0) -> list[int]:
        """Raise unless all ranks of the group are at this same `event`. Returns each one's `own` count."""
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

    def sum_(self, tensor: Tensor, event: str) -> None:
        self._run(event, self._communicator.all_reduce(tensor, f"for {event}"))

    def _run(self, event: str, op: AsyncOp) -> None:
        self.agree(event)
        if timeline := activity.timeline:
            before = timeline.switch(Work.WAITING)
        finish(op)
        if timeline:
            timeline.switch(before)

    def _maximum(self, values: np.ndarray, event: str) -> np.ndarray:
        what = f"for its context group, at {event}"
        return self.host_group.combine(values, np.maximum, what, tag=_TAG, among=self.members)

    def _parted(self, event: str) -> ShardwiseError:
        self.is_together = False
        texts = np.zeros((self.size, _EVENT_BYTES), np.uint8)
        own = event.encode()[:_EVENT_BYTES]
        texts[self.rank, : len(own)] = list(own)
        events = [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in self._maximum(texts, event)]
        other = next((place for place, theirs in enumerate(events) if theirs != events[0]), 1)
        ranks = self.host_group.ranks[self.members.start :]
        return ShardwiseError(
            f"Rank {ranks[0]} is at {events[0]}, and rank {ranks[other]} at {events[other]}. {ONE_PATH}"
        )
