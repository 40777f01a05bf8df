"""What one choice of options costs a rank, worked out from the engine's own units and flat layouts."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from shardwise.comm.all_to_all import first_level_size
from shardwise.engine import Kind, Precision, UnitPlan, group_by_kind
from shardwise.layout.flat import lay_out
from shardwise.layout.parts import Groups, Partition, plan_transfer
from shardwise.model_parallel import by_expert
from shardwise.optim import muon_parameters
from shardwise.plan.muon import Matrices, MuonStep
from shardwise.plan.request import Request
from shardwise.train.optimizers import state_bytes
from shardwise.weights.quantized.nf4 import NF4

_FASTER_WITHIN_HOST = 6


@dataclass(frozen=True)
class Choice:
    """Each field is the option of `shardwise train` of the same name."""

    strategy: str
    residual: bool = False
    grad_dtype: str = "fp32"
    offload: bool = False
    offload_state: float = 0.0

    def precision(self, base: Precision) -> Precision:
        return replace(base, grad=torch.bfloat16 if self.grad_dtype == "bf16" else None, residual=self.residual)

    def shards(self, request: Request) -> int:
        return 1 if self.strategy == "none" else request.shards

    def options(self) -> list[str]:
        """The flags, other than the strategy's."""
        return [
            *["--residual"] * self.residual,
            *[f"--grad-dtype {self.grad_dtype}"] * (self.grad_dtype != "fp32"),
            *["--offload"] * self.offload,
            *[f"--offload-state {self.offload_state:g}"] * bool(self.offload_state),
        ]


@dataclass
class Footprint:
    """Bytes, on the first rank: the padding falls to the last ones, so no rank holds more."""

    device: int = 0
    """Weights, gradients and optimizer state."""
    offloaded: int = 0
    checkpoint: int = 0
    """The copy on the host that a background save writes. Only the first replica has one."""
    kept: int = 0
    """The part of `keep_bytes` that is used."""
    working: int = 0
    """The most that full copies of weights and gradients add on the device, with those that are kept."""
    updating: int = 0
    """The same for the optimizer's step."""
    network: int = 0
    """Sent to other ranks in a step. As much is received."""
    correction: int = 0
    """What to add to `network` for the bytes that a ring over all hosts would send in the same time."""
    host_link: int = 0
    """Copied between host and device in a step, both ways together."""
    updated_on_host: int = 0
    """Parameters, not bytes."""
    update_operations: float = 0

    def peak(self, activations: int) -> int:
        return self.device + max(self.working + activations, self.updating)


class _Flat(NamedTuple):
    """One flat buffer. Equal ones cost the same, so that a model's many blocks are worked out once."""

    kind: Kind
    used: int
    piece: int
    gathered: int
    """Bytes."""
    bucket: int
    """Bytes in the reduce dtype. On a GPU a 16-bit bucket takes as many, with the buffer that it is exchanged into."""
    moments: float
    """AdamW's bytes for each element in use, as a mean over the flat."""
    momentum: float
    """Muon's, which `offload_state` does not move."""
    part: "_Part | None" = None


class _Part(NamedTuple):
    """How a divided flat travels. Its `gathered` and `bucket` are those of the largest part."""

    groups: Groups
    piece: int
    moved: int
    """Elements that a rank sends between its shard and other ranks' pieces."""
    is_tensor: bool


class _Step(NamedTuple):
    """What a step does with the flats."""

    flats: Counter[tuple[_Flat, int, int]]
    """How many are gathered and reduced so many times each."""
    kept: int
    working: int


class Layouts:
    """A model's flat buffers, for any number of shards."""

    def __init__(
        self,
        model: nn.Module,
        plans: Sequence[UnitPlan],
        precision: Precision,
        quantized: Sequence[nn.Parameter],
        divided: Mapping[nn.Parameter, tuple[str, Partition]],
    ) -> None:
        dtypes, parts = precision.compute_dtypes(model), {weight: _parts_of(weight) for weight in quantized}
        self._precision, self._divided = precision, _as_quantized(divided, parts)
        # A layer dequantizes its weight for each product.
        self._dequantized = max(
            (weight.numel() * _bytes_of(weight.dtype, dtypes[weight]) for weight in parts), default=0
        )
        dtypes |= {part: part.dtype for own in parts.values() for part in own}
        self._params: list[list[tuple[Kind, list[nn.Parameter]]]] = []
        for plan in plans:
            held = [part for param in plan.params for part in parts.get(param, [param])]
            flats = [[each for each in held if each not in self._divided]]
            flats += [[each] for each in held if each in self._divided]
            self._params.append([item for params in flats for item in group_by_kind(params, dtypes).items()])
        self._hidden = {matrix for matrix in muon_parameters(model) if matrix.requires_grad}
        self._matrices = Matrices(self._hidden, sum(not self._hidden.isdisjoint(plan.params) for plan in plans))
        self._buffers = sum(buffer.nbytes for buffer in model.buffers())
        # The model's own unit and the last one are unsharded when backward starts, and a lookup needs no weights.
        lookups = {index for index, plan in enumerate(plans) if isinstance(plan.roots[0], nn.Embedding)}
        self._gathered_once = {0, len(plans) - 1, *lookups}
        self._units, self._step = cache(self._lay_out), cache(self._work_out_step)

    def gathered_bytes(self, shards: int) -> int:
        return sum(flat.gathered for unit in self._units(shards, Request.optimizer) for flat in unit)

    def footprint(self, choice: Choice, request: Request, keep_bytes: int = 0) -> Footprint:
        shards, precision = choice.shards(request), choice.precision(self._precision)
        step = self._step(shards, request.optimizer, choice.strategy, request.microbatches, keep_bytes)
        copies, muon = (
            request.ranks // shards,
            self._matrices.step(shards) if request.optimizer == "muon" else MuonStep(),
        )
        total = Footprint(
            device=self._buffers,
            kept=step.kept,
            working=step.working + self._dequantized,
            updating=step.kept + muon.working,
            network=muon.network,
            host_link=muon.host_link * choice.offload,
            update_operations=muon.operations,
        )
        narrow_bytes = _narrow_bytes(request.ranks, shards, request.ranks_per_host)
        for (flat, gathers, reduces), count in step.flats.items():
            _add_state(total, flat, count, choice, precision)
            kind, piece = flat.kind, count * flat.piece
            gradient = piece * precision.gradient_dtype(kind.master).itemsize
            reduced = kind.trainable * piece * precision.reduce_dtype(kind.master).itemsize
            # A bucket travels in 16 bits unless it holds a sum of microbatches.
            is_narrow = reduces == request.microbatches and precision.narrow_dtype(kind.master, kind.compute)
            wide = kind.trainable * precision.reduce_dtype(kind.master).itemsize
            scattered = narrow_bytes if is_narrow else (shards - 1) * wide
            sent = whole = piece * ((shards - 1) * gathers * kind.compute.itemsize + reduces * scattered)
            if part := flat.part:
                sharers = shards // part.groups.size
                on_a_host = max(1, request.ranks_per_host // (part.groups.size if part.is_tensor else 1))
                scattered = _narrow_bytes(sharers, sharers, on_a_host) if is_narrow else (sharers - 1) * wide
                returned = kind.compute.itemsize if is_narrow and sharers == 1 else wide
                sent = count * part.piece * ((sharers - 1) * gathers * kind.compute.itemsize + reduces * scattered)
                total.correction += (whole - sent) * part.is_tensor  # As many bytes leave each host as without it.
                sent += count * part.moved * (gathers * kind.compute.itemsize + reduces * returned)
            total.network += sent
            # A ring's all-reduce, once a step. A sum of several reduces is no narrower than the gradients.
            total.network += (averaged := 2 * max(reduced, (reduces > 1) * gradient) * (copies - 1) // copies)
            if shards <= request.ranks_per_host < request.ranks:  # All of a host's ranks average over its one network.
                total.correction += averaged * (shards - 1) - sent + sent // _FASTER_WITHIN_HOST
            if choice.offload:
                total.host_link += gathers * piece * _shard_dtype(kind, precision).itemsize
                total.host_link += max(2 * reduces - 1, 0) * gradient  # Each goes down. Each sum but the first came up.
        return total

    def _lay_out(self, shards: int, optimizer: str) -> list[list[_Flat]]:
        def flat(kind: Kind, params: list[nn.Parameter]) -> _Flat:
            layout, state = lay_out([param.numel() for param in params], shards), [0.0, 0.0]
            for param in params if kind.trainable else ():
                numel, by_muon = param.numel(), optimizer == "muon" and param in self._hidden
                state[by_muon] += numel * state_bytes(optimizer, numel, by_muon=by_muon)
            moments, momentum = (each / max(layout.used, 1) for each in state)
            part = _part_of(*self._divided[params[0]], shards) if params[0] in self._divided else None
            numel = part.piece * shards // part.groups.size if part else layout.numel
            bucket = kind.trainable * numel * self._precision.reduce_dtype(kind.master).itemsize
            return _Flat(
                kind, layout.used, layout.piece, numel * kind.compute.itemsize, bucket, moments, momentum, part
            )

        return [[flat(kind, params) for kind, params in unit] for unit in self._params]

    def _work_out_step(self, shards: int, optimizer: str, strategy: str, microbatches: int, keep_bytes: int) -> _Step:
        """`keep_bytes` is spent as `ShardedModel.spend` does: on units in their order, and then on buckets."""
        units, left = self._units(shards, optimizer), keep_bytes

        def affords(cost: int) -> bool:
            nonlocal left
            if is_affordable := cost <= left:
                left -= cost
            return is_affordable

        resident = [strategy != "full" or affords(sum(flat.gathered for flat in unit)) for unit in units]
        held, widened, may_defer = keep_bytes - left, 0, all(resident) and shards > 1
        flats: Counter[tuple[_Flat, int, int]] = Counter()
        gathered, computed, buckets = [0] * len(units), [0] * len(units), [0] * len(units)
        for index, unit in enumerate(units):
            for flat in unit:
                is_trained = flat.kind.trainable
                dtypes = (
                    self._precision.reduce_dtype(flat.kind.master),
                    self._precision.gradient_dtype(flat.kind.master),
                )
                is_exact = dtypes[0].itemsize >= dtypes[1].itemsize
                is_deferred = strategy == "optimizer" or (may_defer and is_exact and affords(flat.bucket))
                if not resident[index]:
                    gathers = microbatches * (1 if index in self._gathered_once else 2)
                else:  # Only "full" gathers a unit's frozen weights along with those that have changed.
                    gathers = any(each.kind.trainable for each in unit) if strategy == "full" else is_trained
                flats[flat, gathers, is_trained * (1 if is_deferred else microbatches)] += 1
                gathered[index] += 0 if resident[index] else flat.gathered
                computed[index] += is_trained * (flat.gathered if flat.part else flat.used * flat.kind.compute.itemsize)
                if is_deferred and microbatches > 1:
                    held += flat.bucket
                    if self._precision.narrow_dtype(flat.kind.master, flat.kind.compute):
                        widened = max(widened, flat.bucket)  # The second microbatch copies it to a wide one.
                else:
                    buckets[index] += flat.bucket
        return _Step(flats, keep_bytes - left, held + widened + _in_flight(gathered, computed, buckets))


@cache
def _part_of(kind: str, partition: Partition, shards: int) -> _Part:
    size, is_tensor = len(partition.spans), kind == "tensor"
    groups = Groups(shards, size, 1 if is_tensor else shards // size)
    largest = max(math.prod(partition.shape_of(part)) for part in range(size))
    sizes = plan_transfer(partition, groups, 1).sizes  # The first rank is not typical: it always has its own piece.
    return _Part(groups, lay_out([largest], shards // size).piece, sum(sizes) - sizes[1], is_tensor)


def _parts_of(weight: nn.Parameter) -> list[nn.Parameter]:
    parts = NF4(weight.shape, weight.dtype).empty_parts("weight")
    return [nn.Parameter(part, requires_grad=False) for part in parts.values()]


def _as_quantized(
    divided: Mapping[nn.Parameter, tuple[str, Partition]], parts: Mapping[nn.Parameter, list[nn.Parameter]]
) -> dict[nn.Parameter, tuple[str, Partition]]:
    """Of quantized weights, only stacks of experts are gathered in parts."""
    found = {weight: each for weight, each in divided.items() if weight not in parts}
    for weight, (kind, partition) in divided.items():
        for part in parts.get(weight, ()) if kind != "tensor" else ():
            found[part] = kind, by_expert(part, partition.spans)
    return found


def _bytes_of(*dtypes: torch.dtype) -> int:
    """For an element that is held once in each of these that differ."""
    return sum(dtype.itemsize for dtype in set(dtypes))


@cache
def _narrow_bytes(ranks: int, shards: int, ranks_per_host: int) -> int:
    """What a rank sends for each element of its piece, in the reduce of a 16-bit bucket."""
    hosts = [rank // ranks_per_host for rank in range(ranks)]
    sizes = {first_level_size(hosts[start : start + shards]) or 0 for start in range(0, ranks, shards)}
    if 0 in sizes:
        return 4 * (shards - 1)
    # An all-to-all among neighbours, and then a ring of their fp32 sums among the groups.
    groups = shards // min(sizes)
    return 2 * (shards - groups) + 4 * (groups - 1)


def _shard_dtype(kind: Kind, precision: Precision) -> torch.dtype:
    return kind.compute if kind.trainable and precision.has_residual(kind.master, kind.compute) else kind.master


def _add_state(total: Footprint, flat: _Flat, count: int, choice: Choice, precision: Precision) -> None:
    kind, piece = flat.kind, count * flat.piece
    sharded = piece * kind.master.itemsize  # With a residual, in two halves.
    if choice.strategy != "full":
        total.device += count * flat.gathered
        is_view = not flat.part or (flat.part.groups.size == flat.part.groups.shards and not flat.part.moved)
        if is_view and not choice.offload and _shard_dtype(kind, precision) == kind.compute:  # It is within that copy.
            sharded -= piece * kind.compute.itemsize
    if kind.trainable:
        owned, gradient = count * min(flat.piece, flat.used), precision.gradient_dtype(kind.master).itemsize
        state, moved = round(owned * (flat.moments + flat.momentum)), round(owned * flat.moments * choice.offload_state)
        away = moved // (2 * kind.master.itemsize)  # Elements: only fp32 moments can be moved.
        sharded += piece * gradient + state - moved
        total.offloaded += moved
        total.checkpoint += owned * kind.master.itemsize + state
        total.host_link += away * (gradient + 2 * kind.master.itemsize)  # Masters go down and come back.
        total.updated_on_host += owned if choice.offload else away
    if choice.offload:
        total.offloaded += sharded
    else:
        total.device += sharded


def _in_flight(gathered: list[int], computed: list[int], buckets: list[int]) -> int:
    """At backward's worst moment: a unit's gradients are copied to its bucket while its neighbours are in flight."""
    # Backward goes from the last unit to the model's own, which stays unsharded and may have early gradients.
    worst = 0
    for index in range(len(gathered)):
        weights = sum(gathered[max(1, index - 1) : index + 1])
        gradients = (computed[index] if index else 0) + sum(buckets[index : index + 2])
        worst = max(worst, gathered[0] + computed[0] + weights + gradients)
    return worst
