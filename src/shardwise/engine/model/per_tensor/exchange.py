"""Taking tensors to their owners, and the results back, in rounds that overlap the owners' work."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shardwise.engine.model.sharded_model import ShardedModel
from shardwise.engine.storage.flat import ShardedParam
from shardwise.layout.owners import Task, choose_owners, plan_rounds

SMALLEST_ROUND = 1 << 20
"""In elements for each owner. Smaller rounds would cost more in latency than they save in memory."""
_ALIGNMENT = 16  # In bytes: that of the widest dtype.


class Item(NamedTuple):
    """A parameter, or one matrix of a stack."""

    param: ShardedParam
    task: Task

    @classmethod
    def of(cls, param: ShardedParam, cost: int, start: int = 0, stop: int | None = None) -> "Item":
        placement = param.flat.layout.placements[param.index]
        return cls(param, Task(placement, start, placement.numel if stop is None else stop, cost))

    @property
    def region(self) -> slice:
        """Where it lies among the elements that this rank has of the parameter."""
        start, stop = self.task.range_on(self.param.flat.mesh.shard)
        return slice(start - self.param.start, stop - self.param.start) if start < stop else slice(0, 0)


class Work(Protocol):
    """All its tensors are 1-D. An item's result has the dtype of its first input."""

    def dtypes(self, item: Item) -> Sequence[torch.dtype]:
        """Those of its inputs."""

    def inputs(self, item: Item) -> Sequence[Tensor]:
        """This rank's part of each. They are only read."""

    def compute(self, batch: dict[Item, list[Tensor]]) -> None:
        """On the owner. Put each item's result in place of its first whole input, also before raising."""

    def deliver(self, item: Item, result: Tensor) -> None:
        """This rank's part of the result. Its memory is not for keeping."""


def run_on_owners(model: ShardedModel, items: Sequence[Item], work: Work, owners: Sequence[int] | None = None) -> None:
    """Collective, just after a sync point. Without `owners`, the items are shared out by cost.

    If an owner's work fails, the rounds still run to their end, and then every rank raises.
    """
    mesh, flats = model.mesh, {item.param.flat for item in items}
    mean_shard = sum(flat.layout.piece for flat in flats) // max(len({flat.unit_name for flat in flats}), 1)
    tasks, given = tuple(item.task for item in items), None if owners is None else tuple(owners)
    plan = _plan(tasks, given, mesh.shards, max(mean_shard, SMALLEST_ROUND))
    rounds = [{items[index]: owner for index, owner in members} for members in plan]
    failure = None
    mesh.connect_pairs()
    # While a round is computed, the next one's inputs and the last one's results are on their way.
    arriving = deque(_send_inputs(model, first, work) for first in rounds[:1])
    returning: deque[tuple[dict[Item, int], _Transfer]] = deque()
    for number, owned in enumerate(rounds):
        arriving.extend(_send_inputs(model, following, work) for following in rounds[number + 1 : number + 2])
        batch = _join_inputs(model, owned, work, arriving.popleft())
        try:
            if batch:
                work.compute(batch)
        except Exception as error:
            failure = failure or error
        returning.append((owned, _send_results(model, owned, work, batch)))
        del batch
        while len(returning) > (number + 1 < len(rounds)):
            _deliver(work, *returning.popleft())
    if failure is not None and mesh.host_group.size == 1:
        raise failure
    with mesh.host_group.raise_on_all_ranks():
        if failure is not None:
            raise failure


@lru_cache(maxsize=16)
def _plan(
    tasks: tuple[Task, ...], owners: tuple[int, ...] | None, shards: int, budget: int
) -> list[list[tuple[int, int]]]:
    chosen = choose_owners(tasks, [0] * shards) if owners is None else owners
    return [[(index, chosen[index]) for index in members] for members in plan_rounds(tasks, chosen, budget)]


class _Transfer:
    """One all-to-all. Between any two ranks, the n-th tensor sent is the n-th one expected."""

    def __init__(
        self, model: ShardedModel, sends: list[tuple[int, Tensor]], expected: list[tuple[int, int, torch.dtype]]
    ) -> None:
        mesh = model.mesh
        own = iter([tensor for rank, tensor in sends if rank == mesh.shard])
        outbox, sizes, slots = _pack(model, [(rank, len(tensor), tensor.dtype) for rank, tensor in sends])
        for slot, (_, tensor) in zip(slots, sends, strict=True):
            if slot is not None:
                slot.copy_(tensor)
        inbox, inbox_sizes, slots = _pack(model, expected)
        self._tensors = [next(own) if slot is None else slot for slot in slots]
        op = mesh.trade(inbox, inbox_sizes, outbox, sizes, "for the tensors of an optimizer's step")
        self._pending = model.reduce_stream.submit(op, keep=[outbox])

    def received(self) -> list[Tensor]:
        self._pending.wait()
        return self._tensors


def _pack(
    model: ShardedModel, contents: list[tuple[int, int, torch.dtype]]
) -> tuple[Tensor, list[int], list[Tensor | None]]:
    """A buffer in the order of ranks, its bytes for each, and a view for each entry that is not this rank's own."""
    sizes, places = [0] * model.mesh.shards, []
    for rank, numel, dtype in contents:
        places.append(sizes[rank])
        if rank != model.mesh.shard:
            sizes[rank] += -(-numel * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    *starts, total = accumulate(sizes, initial=0)
    buffer = model.pool.take(total, torch.uint8)
    slots = [
        None if rank == model.mesh.shard else buffer.narrow(0, starts[rank] + at, numel * dtype.itemsize).view(dtype)
        for at, (rank, numel, dtype) in zip(places, contents, strict=True)
    ]
    return buffer, sizes, slots


def _send_inputs(model: ShardedModel, owned: dict[Item, int], work: Work) -> _Transfer:
    sends = [(owner, each) for item, owner in owned.items() if item.region.stop for each in work.inputs(item)]
    expected = [
        (rank, numel, dtype)
        for item, owner in owned.items()
        if owner == model.mesh.shard
        for dtype in work.dtypes(item)
        for rank, numel in item.task.holders()
    ]
    return _Transfer(model, sends, expected)


def _join_inputs(model: ShardedModel, owned: dict[Item, int], work: Work, sent: _Transfer) -> dict[Item, list[Tensor]]:
    parts, batch = iter(sent.received()), {}
    for item in (item for item, owner in owned.items() if owner == model.mesh.shard):
        sizes = [numel for _, numel in item.task.holders()]
        batch[item] = [model.pool.take(item.task.numel, dtype) for dtype in work.dtypes(item)]
        for whole in batch[item]:
            for slot in whole.split(sizes) if sizes else ():
                slot.copy_(next(parts))
    return batch


def _send_results(
    model: ShardedModel, owned: dict[Item, int], work: Work, batch: dict[Item, list[Tensor]]
) -> _Transfer:
    sends: list[tuple[int, Tensor]] = []
    for item, (result, *_) in batch.items():
        if holders := dict(item.task.holders()):
            sends += zip(holders, result.split(list(holders.values())), strict=True)
    expected = [
        (owner, region.stop - region.start, work.dtypes(item)[0])
        for item, owner in owned.items()
        if (region := item.region).stop
    ]
    return _Transfer(model, sends, expected)


def _deliver(work: Work, owned: dict[Item, int], sent: _Transfer) -> None:
    for item, result in zip((item for item in owned if item.region.stop), sent.received(), strict=True):
        work.deliver(item, result)
