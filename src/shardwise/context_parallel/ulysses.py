"""Attention over a sequence that is split between ranks. Tensors are rows by tokens by heads by width.

One all-to-all trades each rank's tokens of all heads for all tokens of some heads (Ulysses), and a second trades the
output back. Where the heads do not go round, several ranks share a set of heads. Each of those gets all the set's keys,
and an early and a late chunk of its queries, so that causal work is even.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.comm import ParallelGroup
from shardwise.context_parallel.exchange import Bounds, Box, Route, Side, even_bounds, exchange
from shardwise.context_parallel.kernels import Scoring, attend
from shardwise.context_parallel.masks import Mask

_MOST_IDLE = 1 / 8
"""The share of its time that a rank may idle because heads do not divide, before gathering keys is preferred."""


class _Share(NamedTuple):
    """What one rank computes."""

    heads: range
    key_heads: range
    queries: tuple[range, ...]


def largest_share(ranks: int, heads: int, key_heads: int, length: int) -> tuple[int, int]:
    """The most tokens times heads that a rank has of the queries, and of the keys."""
    shares = _shares(ranks, heads, heads // key_heads, length)
    asked = max(len(share.heads) * sum(map(len, share.queries)) for share in shares)
    return asked, length * max(len(share.key_heads) for share in shares)


def _head_sets(heads: int, ranks: int) -> int:
    """Into how many sets the heads are cut. More sets send fewer keys."""
    counts = (count for count in range(1, min(heads, ranks) + 1) if ranks % count == 0)
    return max(count for count in counts if -heads % count <= _MOST_IDLE * heads)


@torch.compiler.disable
def split_attention(
    group: ParallelGroup,
    tensors: tuple[Tensor, Tensor, Tensor],
    bounds: tuple[Bounds, Bounds],
    mask: Mask,
    scoring: Scoring,
    sinks: Tensor | None = None,
    key_order: Tensor | None = None,
) -> Tensor:
    """This rank's tokens of the output.

    Args:
        tensors: Its tokens of the queries, keys and values.
        bounds: Which tokens each rank has, of the queries and of the keys.
        key_order: For each row, the keys in the order that `mask` has them, if that is not their own.
    """
    query, key, value = _in_one_dtype(tensors)
    heads, per_key = query.shape[2], query.shape[2] // key.shape[2]
    shares = _shares(group.size, heads, per_key, mask.queries)
    own = shares[group.rank]
    there = _route(group, [query, key, value], [bounds[0], bounds[1], bounds[1]], shares, "attention")
    back = _route(group, [query.new_empty(*query.shape[:3], 0)], [bounds[0]], shares, "attention's output")
    query, key, value = exchange(there, query, key, value)
    if key_order is not None:
        key, value = (each.take_along_dim(key_order[:, :, None, None], 1) for each in (key, value))
    bands, outputs = mask.bands(own.queries), []
    for number, (asking, seen) in enumerate(_evenly_grouped(own.heads, per_key)):
        own_sinks = None if sinks is None else sinks[own.heads.start :][asking]
        drawn = _seeded(scoring, number * group.size + group.rank)
        inputs = _heads(query, asking), _heads(key, seen), _heads(value, seen)
        outputs.append(attend(*inputs, bands, drawn, own_sinks))
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)
    return exchange(_reversed(back, output.shape[-1]), output)[0]


@torch.compiler.disable
def whole_attention(
    tensors: tuple[Tensor, Tensor, Tensor], mask: Mask, scoring: Scoring, sinks: Tensor | None = None
) -> Tensor:
    """The same on one rank, for a block that is not split."""
    query, key, value = (each.contiguous() for each in _in_one_dtype(tensors))
    return attend(query, key, value, mask.bands((range(mask.queries),)), _seeded(scoring, 0), sinks)


def _in_one_dtype(tensors: tuple[Tensor, ...]) -> list[Tensor]:
    """As autocast would give them to SDPA."""
    kind, dtype = tensors[0].device.type, tensors[0].dtype
    if torch.is_autocast_enabled(kind) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
    return [tensor.to(dtype) for tensor in tensors]


def _seeded(scoring: Scoring, offset: int) -> Scoring:
    """From the default generator, which recomputation rewinds. Ranks with one seed must still draw different masks."""
    return replace(scoring, seed=int(torch.randint(1 << 62, (), device="cpu")) + offset) if scoring.dropout else scoring


@lru_cache(maxsize=16)
def _shares(ranks: int, heads: int, per_key: int, queries: int) -> list[_Share]:
    sets = _head_sets(heads, ranks)
    sharers = ranks // sets
    ends, chunks = even_bounds(heads, sets), even_bounds(queries, 2 * sharers)
    shares = []
    for rank in range(ranks):
        turn, place = divmod(rank, sets)
        own = range(ends[place], ends[place + 1])
        early, late = (range(chunks[at], chunks[at + 1]) for at in (turn, 2 * sharers - 1 - turn))
        ranges = (range(early.start, late.stop),) if early.stop == late.start else (early, late)
        shares.append(_Share(own, range(own.start // per_key, (own.stop - 1) // per_key + 1), ranges))
    return shares


def _route(
    group: ParallelGroup, tensors: list[Tensor], bounds: list[Bounds], shares: list[_Share], event: str
) -> Route:
    """From tokens to shares. The first tensor is cut as the queries are, and the others as the keys."""
    leaving: list[list[Box]] = [[] for _ in shares]
    arriving: list[list[Box]] = [[] for _ in shares]
    shapes = []
    for index, (tensor, ends) in enumerate(zip(tensors, bounds, strict=True)):
        wanted = [(each.key_heads, (range(ends[-1]),)) if index else (each.heads, each.queries) for each in shares]
        own_heads, own_ranges = wanted[group.rank]
        for rank, (heads, ranges) in enumerate(wanted):
            for among_tokens, _ in _overlaps(ends, group.rank, ranges):
                leaving[rank].append(Box(index, (slice(None), among_tokens, slice(heads.start, heads.stop))))
            for _, among_share in _overlaps(ends, rank, own_ranges):
                arriving[rank].append(Box(index, (slice(None), among_share)))
        shapes.append((len(tensor), sum(map(len, own_ranges)), len(own_heads), tensor.shape[3]))
    event = f"{event} over {len(tensors[0])} x {bounds[0][-1]} tokens"
    return Route(group, event, Side([tensor.shape for tensor in tensors], leaving), Side(shapes, arriving))


def _reversed(route: Route, width: int) -> Route:
    """Each query goes to one rank only, so the outputs can come back by the same boxes."""
    target, source = (
        Side([(*shape[:3], width) for shape in side.shapes], side.boxes) for side in (route.source, route.target)
    )
    return replace(route, source=source, target=target)


def _overlaps(bounds: Bounds, rank: int, ranges: tuple[range, ...]) -> Iterator[tuple[slice, slice]]:
    """Where `rank`'s tokens meet `ranges`: their places among its tokens, and among the ranges laid end to end."""
    first, place = bounds[rank], 0
    for span in ranges:
        start, stop = max(span.start, first), min(span.stop, bounds[rank + 1])
        if start < stop:
            yield slice(start - first, stop - first), slice(place + start - span.start, place + stop - span.start)
        place += len(span)


def _evenly_grouped(heads: range, per_key: int) -> Iterator[tuple[slice, slice]]:
    """Runs of a share's heads, with their key heads, in which each key head serves equally many."""
    served = [len(list(own)) for _, own in groupby(heads, lambda head: head // per_key)]
    head = key_head = 0
    for each, run in groupby(served):
        count = len(list(run))
        yield slice(head, head + each * count), slice(key_head, key_head + count)
        head, key_head = head + each * count, key_head + count


def _heads(tensor: Tensor, heads: slice) -> Tensor:
    """Backward would fill a whole tensor with zeros even for a slice of everything."""
    return tensor if heads == slice(0, tensor.shape[2]) else tensor[:, :, heads]
