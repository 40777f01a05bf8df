"""When nothing fits: the smallest changes to the request with which something would.

A change is planned in full, against both limits, before it is offered.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from shardwise.errors import ShardwiseError
from shardwise.plan.dimensions import arranged
from shardwise.plan.request import USABLE, Request
from shardwise.plan.search import Planner, Way

GB = 10**9
_MOST_RANKS, _FEWEST_TOKENS, _LORA_RANK = 1 << 16, 128, 16

Options = dict[str, Any]
Steps = list[Options]
"""Changes of one kind, from the smallest to the largest."""


class Change(NamedTuple):
    options: Options
    planner: Planner
    way: Way
    """The fastest that then fits."""


def smallest_changes(planner: Planner) -> list[Change]:
    """At least one. The least added hardware comes first, and among equals the least change to what is trained."""
    request = planner.request
    changes = [
        *_smallest(planner, [*_layout_steps(request), _token_steps(planner), *_precision_steps(request)]),
        *_smallest(planner, [_optimizer_steps(request)]),
        *_with_lora(planner),
        *_quantized(planner),
        *_smallest(planner, [[{"keep": 0}], *_hardware_steps(planner)]),
    ]
    return sorted(changes, key=lambda change: _growth(request, change.planner.request))


def _growth(old: Request, new: Request) -> float:
    """How many times more hardware `new` takes."""
    memories = (new.memory or 1) / (old.memory or 1) * (new.host_memory or 1) / (old.host_memory or 1)
    return memories * new.ranks / old.ranks * max(old.local_ranks / new.local_ranks, 1)


def _smallest(planner: Planner, kinds: Iterable[Steps]) -> list[Change]:
    """Of each kind, the first step with which something fits."""

    def fits(options: Options) -> bool:
        changed = planner.changed(**options)
        return any(map(changed.fits, changed.leanest))

    changes = []
    for steps in kinds:
        if steps and fits(steps[-1]):
            options = steps[bisect_left(steps, True, hi=len(steps) - 1, key=fits)]
            changed = arranged(planner.changed(**options))
            way = changed.fastest()
            assert way is not None
            news = {name: value for name, value in options.items() if value != getattr(planner.request, name)}
            changes.append(Change(news, changed, way))
    return changes


def _with_lora(planner: Planner) -> list[Change]:
    """LoRA alone if that will do. Otherwise with each other change, as it may make those much smaller."""
    if 0 < planner.request.lora_rank <= _LORA_RANK:
        return []
    return _on_top_of(planner, {"lora_rank": _LORA_RANK}, lambda each: [_token_steps(each), *_hardware_steps(each)])


def _quantized(planner: Planner) -> list[Change]:
    """Alone if that will do, or else with fewer tokens. It brings LoRA with it."""
    request = planner.request
    if request.quantize:
        return []
    options: Options = {"quantize": "nf4"} if request.lora_rank else {"lora_rank": _LORA_RANK, "quantize": "nf4"}
    options |= {name: 1 for name in ("tensor", "expert") if (getattr(request, name) or 1) > 1}
    return _on_top_of(planner, options, lambda changed: [_token_steps(changed)])


def _on_top_of(planner: Planner, options: Options, further: Callable[[Planner], list[Steps]]) -> list[Change]:
    try:
        changed = planner.changed(**options)
    except ShardwiseError:  # peft is missing, or cannot adapt this model.
        return []
    changes = _smallest(changed, [[{}]]) or _smallest(changed, further(changed))
    return [change._replace(options=options | change.options) for change in changes]


def _layout_steps(request: Request) -> Iterator[Steps]:
    if request.strategy is not None:
        yield [{"strategy": "full"}]
    counts = (count for count in range((request.replicas or 1) - 1, 0, -1) if request.ranks % count == 0)
    sizes = request.settings.sizes
    yield [{"replicas": count} for count in counts if not sizes.misfit(request.ranks, request.ranks // count)]


def _precision_steps(request: Request) -> Iterator[Steps]:
    if request.precision != "bf16":
        yield [{"precision": "bf16"}]


def _optimizer_steps(request: Request) -> Steps:
    """Muon is never offered: it trains another model, and 8-bit moments are smaller than its state."""
    return [{"optimizer": "adamw-8bit"}] if request.optimizer == "adamw" else []


def _token_steps(planner: Planner) -> Steps:
    """Halve the sequences in a microbatch, and then the length of the last one. A step keeps as many sequences."""
    (rows, length), steps, context = planner.shape, [], planner.request.settings.sizes.batch
    sequences = planner.request.microbatches * rows
    while rows > 1:
        rows //= 2
        steps.append({"micro_batch_tokens": -(-rows * length // context), "microbatches": math.ceil(sequences / rows)})
    while (length := length // 2) >= _FEWEST_TOKENS:
        steps.append({"seq_len": length, "micro_batch_tokens": -(-length // context), "microbatches": sequences})
    return steps


def _hardware_steps(planner: Planner) -> Iterator[Steps]:
    request = planner.request
    sizes, replicas = request.settings.sizes, request.replicas or 1
    multiple = math.lcm(replicas * sizes.tensor, replicas * sizes.expert, sizes.batch)
    whole_hosts = math.lcm(request.ranks_per_host, multiple)
    counts = [*range(0, request.ranks_per_host, multiple), *range(whole_hosts, _MOST_RANKS + 1, whole_hosts)]
    yield [{"ranks": count} for count in counts if count > request.ranks]
    yield [{"ranks_per_host": count} for count in range(request.local_ranks - 1, 0, -1) if request.ranks % count == 0]

    ways = planner.leanest
    peaks = [way.peak for way in ways if way.per_host <= planner.host_room]
    hosts = [way.per_host for way in ways if way.peak <= planner.device_room]
    if peaks:
        yield [{"memory": _memory_for(min(peaks))}]
    if hosts:
        yield [{"host_memory": _memory_for(min(hosts))}]
    if not peaks and not hosts:
        nearest = min(ways, key=lambda way: max(way.peak / planner.device_room, way.per_host / planner.host_room))
        yield [{"memory": _memory_for(nearest.peak), "host_memory": _memory_for(nearest.per_host)}]


def _memory_for(need: int) -> int:
    """In whole gigabytes."""
    return (int(need / USABLE) // GB + 1) * GB
