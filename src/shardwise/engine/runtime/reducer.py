"""The way of a gradient: from autograd into its flat's bucket, through a reduce, to the parameter's `.grad`.

A bucket is *narrow*, in the flat's 16-bit compute dtype, while it holds just what one backward computed in that dtype.
Anything more makes it *wide*, in the reduce dtype, before it is added. So a narrow bucket never rounds. Ranks may
differ in which they have, so a flat has a reduce of each kind for them to agree on. The wide one carries either bucket.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from shardwise.comm import HostGroup
from shardwise.engine.autograd.unsharded import views_in
from shardwise.engine.runtime.reduce_ops import Reduce, Unpublished, start_average, start_reduce
from shardwise.engine.storage.context import profiled
from shardwise.engine.storage.flat import FlatParam, GradRows, ShardedParam
from shardwise.engine.tensor.sharded import Role, sharded_like

STEADY_STEPS = 3
"""After so many steps with equally many reduces, the next is expected to have as many. With fewer, loops with irregular
microbatches would often pass for steady."""


class Forecast:
    """Foresees a step's last reduce, in which replicas can average their gradients beside backward.

    All ranks run every reduce, so they count alike. With no forecast the average is taken when the gradients are first
    used, with the same result. A forecast that falls short costs a second all-reduce, and changes the rounding.
    """

    def __init__(self) -> None:
        self.announced: int | None = None
        """How many backward passes this step has, if the caller has said so."""
        self.history: WeakKeyDictionary[FlatParam, list[int]] = WeakKeyDictionary()
        self._counts: WeakKeyDictionary[FlatParam, int] = WeakKeyDictionary()

    def is_last(self, flat: FlatParam) -> bool:
        """Count a reduce of `flat`, and tell whether it is expected to be the step's last."""
        count = self._counts[flat] = self._counts.get(flat, 0) + 1
        return self.history.get(flat) == [count] * STEADY_STEPS if self.announced is None else count == self.announced

    def end_step(self) -> None:
        for flat, count in self._counts.items():
            self.history[flat] = [*self.history.get(flat, ()), count][-STEADY_STEPS:]
        self._counts.clear()
        self.announced = None


class GradReducer:
    """The gradients of all models on one set of ranks.

    Replicas average their gradients once a step: within its last backward if that can be foreseen, or else when the
    gradients are first used. Until then each accumulates its own.
    """

    def __init__(self, host_group: HostGroup) -> None:
        self._host_group = host_group
        self.buckets: dict[FlatParam, tuple[Tensor, set[ShardedParam]]] = {}
        """Full gradients that this rank has computed and not yet reduced, and whose they are. Oldest first."""
        self.usage = 0
        """A digest of `_used`. Ranks with equal digests need not compare further."""
        self.unaveraged: dict[FlatParam, None] = {}
        """The flats whose gradients still differ between replicas."""
        self.forecast = Forecast()
        self._used: set[ShardedParam] = set()
        self._reduced: dict[FlatParam, None] = {}
        self._unpublished: Unpublished = {}
        self._newest: list[Reduce] = []
        """The reduces in flight of the last unit to start one. It has one for each of its flats."""
        self._finishing: list[Reduce] = []
        """Those of the unit before it, whose second stage may still be running."""

    def accumulate(
        self,
        flat: FlatParam,
        grads: dict[ShardedParam, Tensor],
        rows: Sequence[GradRows] = (),
        pending_bucket: Tensor | None = None,
    ) -> None:
        """`pending_bucket` can become the bucket, and some of `grads` may already be in place in it."""
        with torch.no_grad(), flat.context.compute_stream.entered():
            grads = {param: grad if grad.layout is torch.strided else grad.to_dense() for param, grad in grads.items()}
            if rows and min(flat.compute_dtype.itemsize, flat.reduce_dtype.itemsize) < 4:
                rows = _fold_rows(grads, rows)
            if flat not in self.buckets:
                narrow = flat.narrow_dtype
                if narrow and {grad.dtype for grad in (*grads.values(), *[part.values for part in rows])} != {narrow}:
                    narrow = pending_bucket = None
                bucket = flat.new_grad_bucket(narrow=narrow is not None) if pending_bucket is None else pending_bucket
                _fill(flat, bucket, grads, is_pending=pending_bucket is not None)
                self.buckets[flat] = bucket, set()
            else:
                bucket, owners = self.buckets[flat]
                self.buckets[flat] = (bucket := _widened(flat, bucket)), owners
                if grads:
                    torch._foreach_add_(views_in(bucket, grads), list(grads.values()))
            bucket, owners = self.buckets[flat]
            for param, ids, values in rows:  # In a narrow bucket, all but one of the addends of each row are zero.
                param.view_in(bucket).index_add_(0, ids, values.to(bucket.dtype))
        owners.update(grads, (part.param for part in rows))

    def operations_for(self, flat: FlatParam) -> tuple[int, ...]:
        """The reduces that can carry the flat's bucket, the cheapest first."""
        is_narrow = self.buckets[flat][0].dtype == flat.narrow_dtype
        return (flat.narrow_operation, flat.operation) if is_narrow else (flat.operation,)

    def start_reduce(self, flat: FlatParam, operation: int) -> None:
        """Every rank runs the same operations in one order. One with no bucket that fits sends zeros."""
        self._make_room_for(flat)
        narrow = operation == flat.narrow_operation
        is_carried = flat in self.buckets and (not narrow or self.buckets[flat][0].dtype == flat.narrow_dtype)
        bucket, owners = self.buckets.pop(flat) if is_carried else (None, set())
        whole = flat.whole
        for param in {param.whole for param in owners} - self._used:
            self._used.add(param)
            self.usage ^= hash((whole.operation, param.index)) >> 2
        for param in whole.params:
            param.reduces_in_grad += 1
        whole.reduces += 1
        self._reduced[whole] = None
        is_last = whole.mesh.replicas > 1 and self.forecast.is_last(whole)
        if is_last:
            self.unaveraged.pop(whole, None)
        elif whole.mesh.replicas > 1:
            self.unaveraged[whole] = None
        with profiled("reduce", flat.unit_name), flat.context.compute_stream.entered():
            if bucket is not None and flat.context.samples is not None:
                flat.context.samples.take_bucket(flat.unit_name, bucket)
            if bucket is None:
                bucket = flat.new_grad_bucket(narrow=narrow).zero_()
            elif not narrow:
                bucket = _widened(flat, bucket)
            self._newest.append(start_reduce(flat, bucket, self._unpublished, across_replicas=is_last))
        if not flat.context.options.overlap:
            self._finish_reduces()

    def _make_room_for(self, flat: FlatParam) -> None:
        """Bound the memory in flight, and keep two reduces of one flat in order.

        On the CPU an operation's later collectives start when it is waited for, so all ranks do this alike.
        """
        if any(reduce.flat.whole is flat.whole for reduce in (*self._finishing, *self._newest)):
            self._finish_reduces()
        elif self._newest and self._newest[0].flat.gather_operation != flat.gather_operation:
            self._advance()

    def _advance(self) -> None:
        older, self._finishing, self._newest = self._finishing, self._newest, []
        for reduce in older:
            with reduce.flat.context.compute_stream.entered():
                reduce.finished.wait()
        for reduce in self._finishing:
            with profiled("wait for reduce", reduce.flat.unit_name), reduce.flat.context.compute_stream.entered():
                reduce.scattered.wait()

    def _finish_reduces(self) -> None:
        self._advance()
        self._advance()

    def average_replicas(self) -> None:
        """Collective, when the gradients are about to be used: start to average those that differ between replicas."""
        flats, self.unaveraged = self.unaveraged, {}
        for flat in flats:
            self._make_room_for(flat)
            self._reduced[flat] = None
            with profiled("average", flat.unit_name), flat.context.compute_stream.entered():
                self._newest.append(start_average(flat, self._unpublished))
        self.forecast.end_step()

    def await_reduces(self) -> None:
        """After this the gradients can be read, on the host too if they are kept there."""
        self._finish_reduces()
        for context in {flat.context for flat in self._reduced}:
            if context.on_host and context.post_reduce_stream is not None:
                context.post_reduce_stream.synchronize()

    def publish(self, *, same_usage: bool) -> None:
        """Set `.grad`. Collective. A parameter that no rank used keeps `None`."""
        self.await_reduces()
        params = [param for flat in self._reduced for param in flat.params]
        used = np.array([param in self._used for param in params], dtype=np.uint8)
        if not same_usage:
            used = self._host_group.combine(used, np.maximum, "to learn which parameters were used")
        for param, is_used in zip(params, used.tolist(), strict=True):
            if is_used and param in self._unpublished:
                param.grad = sharded_like(param, self._unpublished[param], Role.GRADIENT)
            elif param.grad is None:
                param.reduces_in_grad, param.grad_is_partial = 0, False
        self._used, self._reduced, self._unpublished, self.usage = set(), {}, {}, 0


def _widened(flat: FlatParam, bucket: Tensor) -> Tensor:
    return flat.new_grad_bucket(narrow=False).copy_(bucket) if bucket.dtype == flat.narrow_dtype else bucket


def _fill(flat: FlatParam, bucket: Tensor, grads: dict[ShardedParam, Tensor], *, is_pending: bool) -> None:
    """Copy in the gradients that are not in place yet, and zero the rest."""
    zeros = [bucket[gap] for gap in flat.layout.padding if gap.start < gap.stop]
    if len(grads) < len(flat.params):
        zeros += views_in(bucket, [param for param in flat.params if param not in grads])
    if is_pending:
        grads = {param: grad for param, grad in grads.items() if not param.view_in(bucket).is_set_to(grad)}
    if grads:
        torch._foreach_copy_(views_in(bucket, grads), list(grads.values()))
    if zeros:
        torch._foreach_zero_(zeros)


def _fold_rows(grads: dict[ShardedParam, Tensor], rows: Sequence[GradRows]) -> list[GradRows]:
    """Add up a gradient's parts in `grads`, so that 16 bits round as in autograd. Returns the rows that are alone."""
    alone = []
    for part in rows:
        param, ids, values = part
        if param in grads:
            grads[param] = grads[param].index_add(0, ids, values)  # Autograd may have given that tensor to others too.
        elif sum(other.param is param for other in rows) > 1:
            grads[param] = values.new_zeros(param.shape).index_add_(0, ids, values)
        else:
            alone.append(part)
    return alone
