"""The device's work for one reduce: from a flat's gradient bucket to this rank's shard of each gradient.

It has two stages. The first is the reduce-scatter within a replica. For a weight's part, that is among the ranks with
the same part, and the sums then go to the shards' owners. The second stage adds the result to the gradients, takes
their mean over the replicas if that is due, and moves them to the host if they are kept there. Both run on comm
streams, and the host reads nothing, so backward never waits for the device.
"""

from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.comm import AsyncOp, Pending
from shardwise.engine.storage.flat import FlatParam, ShardedParam
from shardwise.engine.storage.parts import PartFlat
from shardwise.engine.tensor.sharded import ShardedTensor

Unpublished = dict[ShardedParam, Tensor]
"""Reduced gradients that become `.grad` if any rank turns out to have used their parameter."""


class Reduce(NamedTuple):
    flat: FlatParam
    scattered: Pending
    """The first stage, which keeps the bucket alive."""
    finished: Pending


def start_reduce(flat: FlatParam, bucket: Tensor, unpublished: Unpublished, *, across_replicas: bool) -> Reduce:
    """Add the replica's mean of `bucket` to the gradients. With `across_replicas`, then average those over replicas."""
    context, mesh = flat.context, flat.mesh
    grads = _Gradients(flat.whole, unpublished)
    dtype, part = flat.reduce_dtype, flat if isinstance(flat, PartFlat) else None
    if not mesh.scatters:
        total = bucket
    elif grads.is_new and grads.buffer is not None and grads.buffer.dtype == dtype and part is None:
        total = grads.buffer
    else:
        total = context.pool.take(flat.layout.piece, dtype)
    if mesh.all_to_all is None or bucket.dtype == dtype:
        scratch, first = None, mesh.reduce_scatter(total, bucket, _waiting_for(flat))
    else:
        scratch = context.pool.take(flat.layout.numel, bucket.dtype) if mesh.all_to_all.needs_scratch else None
        first = mesh.all_to_all.run(total, bucket, scratch, _waiting_for(flat))
    held = [bucket, scratch]
    if part is not None:
        total, back, more = part.prepare_return(total)
        first, held = chain(first, back), [*held, *more]
    allreduce_buffer = _room_for_average(grads, total) if across_replicas else None
    second = _accumulate(grads, total, allreduce_buffer)
    kept = [total, *grads.tensors, *([] if allreduce_buffer is None else [allreduce_buffer])]
    if context.post_reduce_stream is None:
        pending = context.reduce_stream.submit(chain(first, second), keep=[*held, *kept])
        return Reduce(flat, pending, pending)
    scattered = context.reduce_stream.submit(first, keep=held)
    return Reduce(flat, scattered, context.post_reduce_stream.submit(second, keep=kept, after=scattered))


def start_average(flat: FlatParam, unpublished: Unpublished) -> Reduce:
    """Only average the gradients over the replicas."""
    context, grads = flat.context, _Gradients(flat, unpublished)
    allreduce_buffer = _room_for_average(grads)

    def operation() -> AsyncOp:
        grads.upload()
        yield from _average(grads, allreduce_buffer)
        grads.download()

    pending = (context.post_reduce_stream or context.reduce_stream).submit(
        operation(), keep=[allreduce_buffer, *grads.tensors]
    )
    return Reduce(flat, pending, pending)


class _Gradients:
    """This rank's part of a flat's gradients, on the device. Making it gives memory to each parameter that has none."""

    def __init__(self, flat: FlatParam, unpublished: Unpublished) -> None:
        self.flat = flat
        self.is_new = all(param.grad is None and param not in unpublished for param in flat.params)
        context, piece, dtype = flat.context, flat.layout.piece, flat.grad_dtype
        self.buffer: Tensor | None = None
        """One tensor that all of `parts` view, if there is one."""
        if self.is_new:
            self.buffer = _new_gradient(flat, piece)
            unpublished |= flat.parts_of(self.buffer)
            self._kept = [self.buffer]
        else:
            self._kept = [_gradient_of(param, unpublished) for param in flat.params]
        self._is_staged = context.is_staged
        if self._is_staged:
            self.buffer = context.pool.take(piece, dtype)
        self.tensors = self._kept if self.buffer is None else [self.buffer]
        """What an operation must keep alive."""

    @property
    def parts(self) -> list[Tensor]:
        return self._kept if self.buffer is None else _parts_of(self.buffer, self.flat)

    def upload(self) -> None:
        if self._is_staged and not self.is_new:
            for part, kept in zip(self.parts, self._kept, strict=True):
                part.copy_(kept, non_blocking=True)

    def download(self) -> None:
        if self._is_staged:
            for kept, source in zip(self._kept, self.tensors if self.is_new else self.parts, strict=True):
                kept.copy_(source, non_blocking=True)


def _new_gradient(flat: FlatParam, numel: int) -> Tensor:
    """Only offloaded ones are pooled, as pinning is slow. Others share memory with activations."""
    if flat.context.on_host:
        return flat.grad_pool.take(numel, flat.grad_dtype)
    return torch.empty(numel, dtype=flat.grad_dtype, device=flat.mesh.device)


def _gradient_of(param: ShardedParam, unpublished: Unpublished) -> Tensor:
    if isinstance(param.grad, ShardedTensor):
        return param.grad._local
    if param not in unpublished:
        unpublished[param] = _new_gradient(param.flat, len(param.values)).zero_()
    return unpublished[param]


def _parts_of(piece: Tensor, flat: FlatParam) -> list[Tensor]:
    return [piece[param.region] for param in flat.params]


def _room_for_average(grads: _Gradients, spare: Tensor | None = None) -> Tensor:
    """The tensor in which the gradients travel between replicas.

    A sum of several microbatches keeps all its bits. In a 16-bit reduce dtype it could overflow, and would be rounded
    again at every average.
    """
    flat = grads.flat
    dtype = flat.reduce_dtype if flat.reduces == 1 else torch.promote_types(flat.reduce_dtype, flat.grad_dtype)
    fitting = (tensor for tensor in (grads.buffer, spare) if tensor is not None and tensor.dtype == dtype)
    found = next(fitting, None)
    return flat.context.pool.take(flat.layout.piece, dtype) if found is None else found


def _accumulate(grads: _Gradients, total: Tensor, allreduce_buffer: Tensor | None) -> AsyncOp:
    # Averaging at once does the same arithmetic as `start_average` does later, so that when it happens changes no bit.
    flat, mesh, buffer = grads.flat, grads.flat.mesh, grads.buffer
    grads.upload()
    if buffer is None or not grads.is_new:
        torch._foreach_add_(grads.parts, _parts_of(total, flat), alpha=1 / mesh.shards)
    elif allreduce_buffer is buffer and not mesh.scatters and buffer.dtype == total.dtype:  # This saves a copy.
        yield from mesh.sum_replicas(buffer, total, _waiting_for(flat))
        buffer.mul_(1 / mesh.replicas)
        allreduce_buffer = None
    else:
        _scale_into(buffer, total, 1 / mesh.shards)
    if allreduce_buffer is not None:
        yield from _average(grads, allreduce_buffer)
    grads.download()


def _average(grads: _Gradients, allreduce_buffer: Tensor) -> AsyncOp:
    """Replace the gradients with their mean over the replicas."""
    flat, mesh = grads.flat, grads.flat.mesh
    if allreduce_buffer is grads.buffer:
        parts = totals = [allreduce_buffer]
    else:
        parts, totals = grads.parts, _parts_of(allreduce_buffer, flat)
        torch._foreach_copy_(totals, parts)
    yield from mesh.sum_replicas(allreduce_buffer, allreduce_buffer, _waiting_for(flat))
    for part, total in zip(parts, totals, strict=True):
        _scale_into(part, total, 1 / mesh.replicas)


def _scale_into(mean: Tensor, total: Tensor, scale: float) -> None:
    """Scale in the wider of the two dtypes, so that it is rounded once."""
    wider = mean.copy_(total) if mean.itemsize > total.itemsize else total
    if scale != 1:
        wider.mul_(scale)
    if wider is not mean:
        mean.copy_(wider)


def _waiting_for(flat: FlatParam) -> str:
    return f"for the gradients of {flat.unit_name}"
