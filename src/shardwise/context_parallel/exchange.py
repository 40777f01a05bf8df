"""Moving boxes of tensors between the ranks of a group, in a way that autograd can follow.

Each backward here is the exact transpose of its forward: what was sent to several ranks gets the *sum* of their
gradients. Every rank of a group holds the batch's loss and runs backward from it, so the group's gradients add up to
`size` times the batch's. The engine's mean over all ranks then gives the mean over batches, and needs no change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.comm import ParallelGroup

Bounds = tuple[int, ...]
"""Rank `r` has the tokens from `bounds[r]` up to `bounds[r + 1]`."""


def even_bounds(total: int, parts: int) -> Bounds:
    each, extra = divmod(total, parts)
    return bounds_of([each + (part < extra) for part in range(parts)])


def bounds_of(sizes: Sequence[int]) -> Bounds:
    return tuple(accumulate(sizes, initial=0))


class Box(NamedTuple):
    tensor: int
    """Its place among those that are exchanged together."""
    where: tuple[slice, ...]


class Side(NamedTuple):
    """One end of an exchange, on this rank."""

    shapes: Sequence[Sequence[int]]
    boxes: Sequence[Sequence[Box]]
    """For each rank of the group, in the order in which they travel."""


@dataclass(frozen=True)
class Route:
    """The boxes that arrive tile their tensors. Those that leave may overlap, so their gradients are added."""

    group: ParallelGroup
    event: str
    source: Side
    target: Side


def exchange(route: Route, *tensors: Tensor, backwards: bool = False) -> tuple[Tensor, ...]:
    """The tensors have one dtype. With `backwards` it is the transpose, from the route's target to its source."""
    return _Exchange.apply(route, backwards, *tensors)


def gather_route(group: ParallelGroup, shape: Sequence[int], dim: int, bounds: Bounds, event: str) -> Route:
    """From each rank's part along `dim`, of which this rank's has `shape`, to the whole tensor on every rank."""
    whole = *shape[:dim], bounds[-1], *shape[dim + 1 :]
    parts = [[Box(0, (*[slice(None)] * dim, slice(*ends)))] for ends in pairwise(bounds)]
    return Route(group, event, Side([shape], [[Box(0, ())]] * group.size), Side([whole], parts))


def gather(group: ParallelGroup, part: Tensor, dim: int, bounds: Bounds, event: str) -> Tensor:
    return exchange(gather_route(group, part.shape, dim, bounds, event), part)[0]


def reduce_scatter(group: ParallelGroup, addend: Tensor, dim: int, bounds: Bounds, event: str) -> Tensor:
    """This rank's part along `dim` of the sum of all ranks' `addend`."""
    shape = *addend.shape[:dim], bounds[group.rank + 1] - bounds[group.rank], *addend.shape[dim + 1 :]
    return exchange(gather_route(group, shape, dim, bounds, event), addend, backwards=True)[0]


def all_reduce(group: ParallelGroup, addend: Tensor, event: str) -> Tensor:
    return _Sum.apply(group, addend, event)


def with_mean_gradient(group: ParallelGroup, tensor: Tensor) -> Tensor:
    """For an input that all ranks have. Their sum stays, and each gets the gradient that one process would."""
    return _MeanGradient.apply(group, tensor)


def part_of_input(group: ParallelGroup, whole: Tensor, dim: int, bounds: Bounds) -> Tensor:
    """This rank's tokens of a tensor that all ranks have. Its gradient is as for `with_mean_gradient`."""
    return _Part.apply(group, whole, dim, bounds)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, backwards: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.route, ctx.backwards = route, backwards
        group, like = route.group, tensors[0]
        source, target = (route.target, route.source) if backwards else (route.source, route.target)
        results = [like.new_zeros(shape) if backwards else like.new_empty(shape) for shape in target.shapes]
        leaving, arriving = _views(tensors, source), _views(results, target)
        kept, staying = leaving[group.rank], arriving[group.rank]
        leaving[group.rank] = arriving[group.rank] = []
        (outbox, packed, sizes), (inbox, unpacked, inbox_sizes) = _buffer(like, leaving), _buffer(like, arriving)
        for place, view in packed:
            place.copy_(view)
        event = f"the backward of {route.event}" if backwards else route.event
        group.exchange(inbox.view(torch.uint8), inbox_sizes, outbox.view(torch.uint8), sizes, event)
        for values, view in (*zip(kept, staying, strict=True), *unpacked):
            view.add_(values) if backwards else view.copy_(values)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *exchange(ctx.route, *grads, backwards=not ctx.backwards)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: ParallelGroup, addend: Tensor, event: str) -> Tensor:
        ctx.group, ctx.event = group, event
        group.sum_into(total := addend.new_empty(addend.shape), addend.contiguous(), event)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, all_reduce(ctx.group, grad, f"the backward of {ctx.event}"), None


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: ParallelGroup, tensor: Tensor) -> Tensor:
        ctx.group = group
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, all_reduce(ctx.group, grad / ctx.group.size, "the gradient of an input")


class _Part(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: ParallelGroup, whole: Tensor, dim: int, bounds: Bounds) -> Tensor:
        ctx.group, ctx.dim, ctx.bounds = group, dim, bounds
        start, stop = bounds[group.rank : group.rank + 2]
        return whole.narrow(dim, start, stop - start).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, gather(ctx.group, grad / ctx.group.size, ctx.dim, ctx.bounds, "the inputs' gradient"), None, None


def _views(tensors: Sequence[Tensor], side: Side) -> list[list[Tensor]]:
    return [[tensors[box.tensor][box.where] for box in boxes] for boxes in side.boxes]


def _buffer(like: Tensor, by_rank: list[list[Tensor]]) -> tuple[Tensor, list[tuple[Tensor, Tensor]], list[int]]:
    """Room for the views end to end, each one's place there beside the view itself, and the bytes for each rank."""
    views = [view for own in by_rank for view in own]
    lengths = [view.numel() for view in views]
    buffer = like.new_empty(sum(lengths))
    places = [(place.view(view.shape), view) for place, view in zip(buffer.split(lengths), views, strict=True)]
    return buffer, places, [sum(view.nbytes for view in own) for own in by_rank]
