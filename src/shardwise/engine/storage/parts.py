"""This rank's part of a weight that tensor or expert parallelism divides.

The weight rests in a flat of its own, as ranges of the whole, so nothing outside a pass knows of parts. A `PartFlat` is
a second way to gather that flat and to reduce its gradient. See `layout/parts.py` for the words.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import AsyncOp, PartMesh, finish
from shardwise.engine.storage.flat import FlatParam, ShardedParam
from shardwise.layout.flat import lay_out
from shardwise.layout.parts import Partition, Strided, plan_transfer


class PartParam(ShardedParam):
    """It has the part's shape, and is otherwise its `whole`."""

    def __init__(self, flat: "PartFlat", *, is_of_experts: bool) -> None:
        self.flat, self.offset, self.is_of_experts = flat, 0, is_of_experts

    def divide(self, partition: Partition, part: int) -> None:
        self.shape = torch.Size(partition.shape_of(part))
        (self._run,) = partition.locate(part, 0, self.shape.numel())
        self.strides = torch.empty(self.shape, device="meta").stride()

    @property
    def whole(self) -> ShardedParam:  # type: ignore[override]
        """A model that is sharded again swaps its flats' parameters, so this is looked up each time."""
        return self.flat.whole.params[0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def in_whole(self, part: Tensor) -> Tensor:
        """With zeros for the rest."""
        whole = part.new_zeros(self.whole.shape)
        _view(whole, self._run).copy_(part.reshape(self._run.rows, -1))
        return whole

    def of_whole(self, whole: Tensor) -> Tensor:
        return _view(whole.contiguous(), self._run).reshape(self.shape)


class PartFlat(FlatParam):
    """Its layout is that of the part, over the ranks that have the same one. Shards and dtypes are its `whole`'s."""

    def __init__(self, whole: FlatParam, *, is_of_experts: bool) -> None:
        self.whole = whole
        self._param = PartParam(self, is_of_experts=is_of_experts)
        self.params = [self._param]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def divide(self, partition: Partition, sharers: PartMesh) -> None:
        self.mesh, self._transfer = sharers, plan_transfer(partition, sharers.groups, self.whole.mesh.shard)
        self._param.divide(partition, sharers.part)
        self.layout = lay_out([self.params[0].shape.numel()], sharers.shards)
        self.own = self.layout.piece_of(sharers.shard)
        narrow = self.context.options.precision.narrow_dtype(self.master_dtype, self.compute_dtype)
        self.narrow_dtype = narrow if self.whole.narrow_dtype and (sharers.all_to_all or sharers.shards == 1) else None

    @property
    def needs_exchange(self) -> bool:
        return not self._transfer.is_local

    @property
    def is_own_shard(self) -> bool:
        """The part is this rank's shard, and the ranks have no other copy of it."""
        return self._transfer.is_identity and self.mesh.shards == 1

    def new_buffer(self) -> Tensor:
        """For the gathered part. Where it can be, that is the shard itself."""
        if self.is_own_shard and self.shard.dtype == self.compute_dtype and not self.context.on_host:
            return self.shard.detach()
        return self.context.pool.take(self.layout.numel, self.compute_dtype)

    def prepare_gather(self, buffer: Tensor) -> tuple[AsyncOp, list[Tensor]]:
        """The op that fills `buffer`, and the scratch memory that it needs until it ends."""
        transfer, pool, what = self._transfer, self.context.pool, f"for its part of {self.params[0].name}"
        own, shard = buffer[self.own], self.shard
        is_uploaded = shard.device != buffer.device and not transfer.is_identity
        source = pool.take(len(shard), buffer.dtype) if is_uploaded else shard
        outbox = own if transfer.is_local else pool.take(sum(transfer.sizes), buffer.dtype)

        def fetch() -> AsyncOp:
            if transfer.is_identity:
                if own.data_ptr() != shard.data_ptr():
                    own.copy_(shard, non_blocking=True)
                return
            if is_uploaded:
                source.copy_(shard, non_blocking=True)
            for packed, view in self._pairs(outbox, source):
                packed.copy_(view)
            if not transfer.is_local:
                yield from self.whole.mesh.trade(own, transfer.inbox_sizes, outbox, transfer.sizes, what, gathers=True)

        def in_two_stages() -> AsyncOp:
            # On the CPU a second stage would start only when this rank waits, and ranks wait at different times.
            finish(fetch())
            yield from self.mesh.gather(buffer, what)

        return fetch() if self.mesh.shards == 1 else in_two_stages(), [source, outbox]

    def prepare_return(self, piece: Tensor) -> tuple[Tensor, AsyncOp, list[Tensor]]:
        """From the sum of gradients for this rank's piece to that for its shard: the result, its op, and scratch."""
        transfer, pool, what = self._transfer, self.context.pool, f"for the gradient of {self.params[0].name}"
        if transfer.is_identity:
            return piece, iter(()), []
        total = pool.take(self.whole.layout.piece, self.reduce_dtype)
        inbox = piece if transfer.is_local else pool.take(sum(transfer.sizes), piece.dtype)

        def op() -> AsyncOp:
            if not transfer.is_local:
                yield from self.whole.mesh.trade(inbox, transfer.sizes, piece, transfer.inbox_sizes, what)
            total.zero_()
            for packed, view in self._pairs(inbox, total):
                view.add_(packed)

        return total, op(), [piece, inbox]

    def _pairs(self, packed: Tensor, shard: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each run that travels: its place in the message, and its place in the shard."""
        at = 0
        for run in self._transfer.leaving:
            yield packed[at : (at := at + run.rows * run.length)].view(run.rows, -1), _view(shard, run)


def _view(tensor: Tensor, run: Strided) -> Tensor:
    return tensor.as_strided((run.rows, run.length), (run.stride, 1), tensor.storage_offset() + run.offset)
