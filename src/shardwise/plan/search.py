"""The ways to run one model, and the fastest of them that fits."""

import math
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from shardwise.layout.strategies import STRATEGIES
from shardwise.plan.activations import Microbatch
from shardwise.plan.footprint import Choice, Footprint
from shardwise.plan.request import USABLE, Request
from shardwise.plan.skeleton import Skeleton
from shardwise.train.pretrained import sequence_length

PROCESS_BYTES = 2 * 10**9
"""A round allowance on the host for each rank's interpreter, libraries, batches and staging buffers."""

MB = 10**6

# Round figures for a current GPU server, per rank and second. They only put the choices in order.
_OPERATIONS, _NETWORK_BYTES, _HOST_LINK_BYTES, _HOST_UPDATES = 400e12, 50e9, 25e9, 1e9
_FEED_FORWARD_SHARE = 0.75
_STATE_SHARES = [tenths / 10 for tenths in range(1, 11)]


@dataclass(frozen=True)
class Way:
    """One way to run, and its bytes."""

    choice: Choice
    recomputed: int
    """Blocks."""
    footprint: Footprint
    peak: int
    """On the device."""
    host_per_rank: int
    per_host: int
    cost: float


class Planner:
    def __init__(self, skeleton: Skeleton, request: Request, asked: Request | None = None) -> None:
        """`asked` is the user's request, if `request` also has what a search has chosen."""
        self.skeleton, self.request, self.asked = skeleton, request, asked or request
        sizes = request.settings.sizes
        possible = [each for each in STRATEGIES if each != "none" or sizes.tensor == sizes.expert == 1]
        self.strategies = possible if request.strategy is None else [request.strategy]
        self.layouts = skeleton.layouts(sizes.tensor, sizes.expert)
        length = sequence_length(request.settings, skeleton.config)
        self.shape = max(1, request.micro_batch_tokens * sizes.batch // length), length
        microbatch = Microbatch(*self.shape, sizes.context, request.tile_tokens, request.offload_inputs, *sizes[1:])
        self.tokens = microbatch.tokens
        """On one rank, in a microbatch."""
        self.activations = skeleton.activations(microbatch)
        self.device_room = USABLE * (request.memory or math.inf)
        self.host_room = USABLE * (request.host_memory or math.inf)

    def changed(self, **options: Any) -> "Planner":
        """The planner that the command would have with these options too."""
        request = replace(self.request, **options)
        is_other_model = options.keys() & {"precision", "reduce_dtype", "lora_rank", "quantize"}
        skeleton = Skeleton(self.skeleton.config, request) if is_other_model else self.skeleton
        return Planner(skeleton, request, replace(self.asked, **options))

    def choosing(self, **options: Any) -> "Planner":
        """With a value for options that the user has left open."""
        return Planner(self.skeleton, replace(self.request, **options), self.asked)

    def way(self, choice: Choice, recomputed: int = 0, keep_bytes: int = 0) -> Way:
        request, footprint = self.request, self.layouts.footprint(choice, self.request, keep_bytes)
        peak = footprint.peak(self.activations.peaks[recomputed])
        blocks, inputs = self.activations.blocks, self.activations.offloaded[recomputed]
        footprint.network += request.microbatches * self.activations.exchanged * (2 * blocks + recomputed)
        footprint.host_link += request.microbatches * 2 * inputs
        each, checkpoint = PROCESS_BYTES + footprint.offloaded + inputs, footprint.checkpoint if request.keep else 0
        per_host = request.local_ranks * each + min(request.local_ranks, choice.shards(request)) * checkpoint
        forward = 2 * self.skeleton.active * self.tokens * request.microbatches / _OPERATIONS
        cost = (
            (footprint.network + footprint.correction) / _NETWORK_BYTES
            + footprint.host_link / _HOST_LINK_BYTES
            + footprint.updated_on_host / _HOST_UPDATES
            + footprint.update_operations / _OPERATIONS
            + forward * recomputed / max(blocks, 1)
            + forward * _FEED_FORWARD_SHARE * (0 < request.tile_tokens < self.tokens)
        )
        return Way(choice, recomputed, footprint, peak, each + checkpoint, per_host, cost)

    def fits(self, way: Way) -> bool:
        return way.peak <= self.device_room and way.per_host <= self.host_room

    def choices(self) -> list[Choice]:
        """All that `train` accepts with this precision and optimizer. Among equals, the first is preferred."""
        residuals = (False, True) if self.request.precision == "bf16" else (False,)
        grads = ("fp32",) if self.request.precision == "fp16" else ("fp32", "bf16")
        shares = () if self.request.optimizer == "adamw-8bit" else _STATE_SHARES
        hosts = [(False, 0.0), *((False, share) for share in shares), (True, 0.0)]
        return [
            Choice(strategy, residual, grad, offload, share)
            for grad, residual, (offload, share), strategy in product(grads, residuals, hosts, self.strategies)
        ]

    @cached_property
    def leanest(self) -> list[Way]:
        """For each choice, the way with the lowest peak."""
        peaks = self.activations.peaks
        return [self.way(choice, peaks.index(min(peaks))) for choice in self.choices()]

    def fastest(self) -> Way | None:
        ways = [self._recomputing_least(way) for way in self.leanest if self.fits(way)]
        if not ways:
            return None
        # The rates make frozen weights on the host look free, but they take much of its memory and slow each start.
        if any(not way.footprint.offloaded for way in ways):
            ways = [way for way in ways if not way.choice.offload]
        # Traffic hides behind compute and a host's update does not, so state is never offloaded only to keep more.
        return self._keeping(min(ways, key=lambda way: _charge(way if way.footprint.offloaded else self._keeping(way))))

    def _recomputing_least(self, way: Way) -> Way:
        peaks = map(way.footprint.peak, self.activations.peaks)
        return self.way(way.choice, next(n for n, peak in enumerate(peaks) if peak <= self.device_room))

    def _keeping(self, way: Way) -> Way:
        """Spend the memory that is left on `keep_bytes`: on nothing, on weights, or on gradients too."""
        # In whole megabytes, so that the flag can round up what is used.
        spare = int(min(self.device_room - way.peak, sys.maxsize)) // MB * MB
        weights = self.layouts.gathered_bytes(way.choice.shards(self.request))
        kept = [self.way(way.choice, way.recomputed, budget) for budget in (min(weights, spare), spare)]
        # Widening a bucket takes memory beyond the budget for a moment.
        if (excess := kept[-1].peak - self.device_room) > 0:
            kept.append(self.way(way.choice, way.recomputed, max(int(spare - excess), 0) // MB * MB))
        return min([way, *filter(self.fits, kept)], key=_charge)


def _charge(way: Way) -> tuple[float, int]:
    """Each option has to buy something. bf16 gradients alone change the result, so they have to buy more."""
    options = len(way.choice.options()) + bool(way.footprint.kept)
    return way.cost * 1.01**options * (1.04 if way.choice.grad_dtype == "bf16" else 1), options
