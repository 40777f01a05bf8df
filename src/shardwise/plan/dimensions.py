"""Choosing the replicas and the context, tensor and expert groups, and with them tiles and offloaded inputs."""

import math
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from shardwise.plan.search import Planner

_TILE_TOKENS = 4096
_NOTHING_FITS = (True, math.inf)


def arranged(planner: Planner) -> Planner:
    """With those of the options that the request leaves open, if they make something fit, or make it faster."""
    request = planner.asked
    planner = Planner(planner.skeleton, request)
    may_divide = request.strategy != "none"
    if request.expert is None and may_divide and (sizes := _dividing(planner, "expert", planner.skeleton.most_experts)):
        # If nothing fits yet, the largest groups leave the most room.
        planner = _best(planner, [{}, *({"expert": size} for size in sizes)]) or planner.choosing(expert=sizes[-1])
    best = _best(planner, _for_long_sequences(planner))
    way = best and best.fastest()
    # Tensor groups wait for each other in every layer. They pay only where the memory that they free is wanted.
    may_divide &= not request.quantize  # They gather quantized weights whole, and so free little.
    if request.tensor is None and may_divide and not (way and not way.recomputed and not way.footprint.host_link):
        sizes = [size for size in _dividing(planner, "tensor", request.local_ranks) if request.local_ranks % size == 0]
        divided = [planner.choosing(tensor=size) for size in sizes if planner.skeleton.can_divide(size)]
        found = [best, *(_best(each, _for_long_sequences(each)) for each in divided)]
        best = _cheapest(filter(None, found))
    hosts, left_over = divmod(request.ranks, request.local_ranks)
    may_replicate = request.replicas is None and hosts > 1 and not left_over
    if best and may_replicate and not best.request.settings.sizes.misfit(request.ranks, request.local_ranks):
        best = _best(best, [{}, {"replicas": hosts}])
    return best or planner


def _dividing(planner: Planner, name: str, most: int) -> list[int]:
    """The sizes above 1 and up to `most` that fit the ranks, beside the other dimensions."""
    request, sizes = planner.request, planner.request.settings.sizes
    return [
        size for size in range(2, most + 1) if not sizes._replace(**{name: size}).misfit(request.ranks, request.shards)
    ]


def _for_long_sequences(planner: Planner) -> Iterator[dict[str, Any]]:
    request, (_, length) = planner.request, planner.shape
    tokens = request.micro_batch_tokens * (request.tensor or 1)
    if length <= tokens:
        yield {}
        return
    contexts = [request.context or 1]
    for size in _dividing(planner, "context", request.ranks) if request.context is None else ():
        # Once a rank's part is within a microbatch, a larger group only takes more sequences at a time.
        if planner.skeleton.can_split and length > contexts[-1] * tokens:
            contexts.append(size)
    may_tile = planner.skeleton.can_tile and not request.tile_tokens and (request.tensor or 1) == 1
    tiles = [0, _TILE_TOKENS] if may_tile else [request.tile_tokens]
    offloads = [True] if request.offload_inputs else [False, True]
    for context, tile_tokens, offload_inputs in product(contexts, tiles, offloads):
        yield {"context": context, "tile_tokens": tile_tokens, "offload_inputs": offload_inputs}


def _best(planner: Planner, changes: Iterable[dict[str, Any]]) -> Planner | None:
    return _cheapest(planner.choosing(**options) for options in changes)


def _cheapest(planners: Iterable[Planner]) -> Planner | None:
    """None if nothing fits. A later one has to be a little better than an earlier one."""
    best, lowest = None, _NOTHING_FITS
    for planner in planners:
        if way := planner.fastest():
            # The host is used only if nothing else fits. Groups of different sizes compare by the cost of a token.
            uses_host = all(each.footprint.host_link for each in planner.leanest if planner.fits(each))
            cost = way.cost / planner.tokens
            if (uses_host, 1.01 * cost) < lowest:
                best, lowest = planner, (uses_host, cost)
    return best
