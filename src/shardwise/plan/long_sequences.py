"""Context groups, tiles and offloaded inputs: the options for a sequence that is longer than a microbatch."""

import math
from itertools import product

from shardwise.plan.search import Planner

_TILE_TOKENS = 4096


def stretched(planner: Planner) -> Planner:
    """With those of the options that the request leaves open, if they make something fit, or make it faster."""
    request, (_, length) = planner.request, planner.shape
    if length <= request.micro_batch_tokens:
        return planner
    contexts = [request.context or 1]
    if request.context is None and planner.skeleton.can_split:
        # Once a rank's part is within a microbatch, a larger group only takes more sequences at a time.
        for size in (size for size in range(2, request.ranks + 1) if request.ranks % size == 0):
            if length > contexts[-1] * request.micro_batch_tokens:
                contexts.append(size)
    tiles = [request.tile_tokens] if request.tile_tokens or not planner.skeleton.can_tile else [0, _TILE_TOKENS]
    offloads = [True] if request.offload_inputs else [False, True]
    best, lowest = planner, (True, math.inf)
    for context, tile_tokens, offload_inputs in product(contexts, tiles, offloads):
        changed = planner.changed(context=context, tile_tokens=tile_tokens, offload_inputs=offload_inputs)
        if way := changed.fastest():
            # The host is used only if nothing else fits. Groups of different sizes compare by the cost of a token.
            uses_host, cost = bool(way.footprint.host_link), way.cost / changed.tokens
            if (uses_host, 1.01 * cost) < lowest:
                best, lowest = changed, (uses_host, cost)
    return best
