"""The way of a gradient: from autograd into a flat's inbox, through a reduce, to the parameter's `.grad`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.comm import Job, Pending, Team
from shardwise.engine.attach import Rows
from shardwise.engine.flat import Flat, Slot
from shardwise.engine.slices import Role, local, to_slice


class _Reduce(NamedTuple):
    flat: Flat
    out: Tensor
    pending: Pending
    is_final: bool
    """`out` is the flat's own gradient buffer, and not scratch."""


class Ledger:
    """The gradients of all models on one set of ranks."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self.waiting: dict[Flat, None] = {}
        """The flats that have an inbox, oldest first."""
        self.usage = 0
        """A digest of `_used`. Ranks with equal digests need not compare further."""
        self._used: set[Slot] = set()
        self._reduced: dict[Flat, None] = {}
        self._in_flight: _Reduce | None = None

    def deposit(
        self, flat: Flat, grads: dict[Slot, Tensor], rows: Sequence[Rows] = (), draft: Tensor | None = None
    ) -> None:
        """`draft` is a buffer that can become the inbox, and in which some of `grads` may already be in place."""
        with torch.no_grad():
            grads = {slot: grad if grad.layout is torch.strided else grad.to_dense() for slot, grad in grads.items()}
            if rows and min(flat.compute.itemsize, flat.inbox_dtype.itemsize) < 4:
                rows = _fold_rows(grads, rows)
            if flat.inbox is None:
                inbox = flat.new_inbox() if draft is None else draft
                places = {slot: slot.view_in(inbox) for slot in grads}
                if elsewhere := [slot for slot in grads if draft is None or not places[slot].is_set_to(grads[slot])]:
                    torch._foreach_copy_([places[slot] for slot in elsewhere], [grads[slot] for slot in elsewhere])
                absent = [slot.view_in(inbox) for slot in flat.slots if slot not in grads]
                torch._foreach_zero_([inbox[flat.layout.used :], *absent])
                flat.inbox = inbox
            elif grads:
                torch._foreach_add_([slot.view_in(flat.inbox) for slot in grads], list(grads.values()))
            for slot, ids, values in rows:
                slot.view_in(flat.inbox).index_add_(0, ids, values.to(flat.inbox.dtype))
        flat.in_inbox.update(grads, (part.slot for part in rows))
        self.waiting[flat] = None

    def start_reduce(self, flat: Flat) -> None:
        """Every rank calls this for the same flats in one order. One with nothing in its inbox sends zeros."""
        self._finish_reduce()
        model = flat.model
        whole = flat.new_inbox().zero_() if flat.inbox is None else flat.inbox
        for slot in flat.in_inbox - self._used:
            self._used.add(slot)
            self.usage ^= hash((flat.operation, slot.offset, slot.shape.numel())) >> 2
        flat.inbox, flat.in_inbox = None, set()
        self.waiting.pop(flat, None)
        self._reduced[flat] = None

        is_final = whole.dtype == flat.gradient_dtype and _has_no_gradients(flat)
        scratch = model.host_pool if model.on_host else model.pool
        out = (flat.gradient_pool if is_final else scratch).take(flat.layout.piece, whole.dtype)
        reduced = model.pool.take(flat.layout.piece, whole.dtype) if model.on_host else out
        pending = model.reduce_lane.submit(_reduce(flat, whole, reduced, out), keep=[reduced, whole])
        self._in_flight = _Reduce(flat, out, pending, is_final)
        if not model.options.overlap:
            self._finish_reduce()

    def _finish_reduce(self) -> None:
        # On a 2-D mesh this runs a second collective, so all ranks must do it between the same two operations.
        if self._in_flight is None:
            return
        (flat, out, pending, is_final), self._in_flight = self._in_flight, None
        if flat.model.on_host:
            pending.synchronize()
        else:
            pending.wait()
        scale = 1 / flat.model.mesh.team.size
        for slot in flat.slots:
            slot.tally += 1
        if _has_no_gradients(flat):
            mean = out if is_final else flat.gradient_pool.take(flat.layout.piece, flat.gradient_dtype)
            _scale_into(mean, out, scale)
            for slot in flat.slots:
                # Not a view, whose base would keep the memory even after `free` or `offloaded` has replaced it.
                slot.arrived = mean[slot.region].view(slot.local_shape).data
            return
        sums, addends = [], []
        for slot in flat.slots:
            if slot.grad is None and slot.arrived is None:
                slot.arrived = out.new_zeros(slot.local_shape, dtype=flat.gradient_dtype)
            sums.append(local(slot.grad) if slot.grad is not None else slot.arrived)
            addends.append(out[slot.region].view(slot.local_shape))
        torch._foreach_add_(sums, addends, alpha=scale)  # type: ignore[arg-type]

    def settle(self, *, same_usage: bool) -> None:
        """Publish what has arrived. Collective. A parameter that no rank used keeps `None` for its gradient."""
        self._finish_reduce()
        slots = [slot for flat in self._reduced for slot in flat.slots]
        used = np.array([slot in self._used for slot in slots], dtype=np.uint8)
        if not same_usage:
            used = self._team.combine(used, np.maximum, "to learn which parameters were used")
        for slot, is_used in zip(slots, used.tolist(), strict=True):
            if slot.arrived is not None and is_used:
                slot.grad = to_slice(slot.arrived, slot, Role.GRADIENT)
            elif slot.grad is None:
                slot.forget_gradient()
            slot.arrived = None
        self._used, self._reduced, self.usage = set(), {}, 0


def _reduce(flat: Flat, whole: Tensor, reduced: Tensor, out: Tensor) -> Job:
    yield from flat.model.mesh.reduce(reduced, whole, f"for the gradients of {flat.unit.name}")
    if out is not reduced:
        out.copy_(reduced, non_blocking=True)


def _scale_into(mean: Tensor, total: Tensor, scale: float) -> None:
    """Scale in the wider of the two dtypes, so that it is rounded once."""
    wider = mean.copy_(total) if mean.itemsize > total.itemsize else total
    if scale != 1:
        wider.mul_(scale)
    if wider is not mean:
        mean.copy_(wider)


def _fold_rows(grads: dict[Slot, Tensor], rows: Sequence[Rows]) -> list[Rows]:
    """Add up a gradient's parts in `grads`, so that 16 bits round as in autograd. Returns the rows that are alone."""
    alone = []
    for part in rows:
        slot, ids, values = part
        if slot in grads:
            grads[slot] = grads[slot].index_add(0, ids, values)  # Autograd may have given that tensor to others too.
        elif sum(other.slot is slot for other in rows) > 1:
            grads[slot] = values.new_zeros(slot.shape).index_add_(0, ids, values)
        else:
            alone.append(part)
    return alone


def _has_no_gradients(flat: Flat) -> bool:
    return all(slot.grad is None and slot.arrived is None for slot in flat.slots)
