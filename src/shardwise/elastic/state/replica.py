"""A replica of the shard of another rank, its *primary*. It makes the same updates from the same gradients."""

from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.elastic.state.shards import EMA_SHADOW, MASTER, OPTIMIZER, Field, StateShard, read
from shardwise.elastic.state.snapshot import placed_scalars
from shardwise.elastic.state.tracked import TrackedState
from shardwise.elastic.state.transfer import StateSchema, Target
from shardwise.engine import (
    PackedState,
    PreparedUpdate,
    ShardedParam,
    ShardedTensor,
    as_copy_of_shard,
    as_sharded,
    is_per_block,
    is_per_tensor,
    sharded_param_of,
    sharded_params_in,
    state_segments,
    step_alone,
)
from shardwise.optim import AdamW

_BITS = {1: torch.int8, 2: torch.int16}
# Different kernels differ in the last bits, and Adam's state soon forgets such differences.
_TOLERANCE = 1e-4


class ShardReplica:
    """It keeps each master weight as one tensor, even if its primary splits it into a shard and a residual.

    Its optimizer is given what the primary's is: tensors of the whole shape, which hold the primary's range.
    """

    def __init__(self, tracked: TrackedState, primary: int, schema: StateSchema, *, on_host: bool) -> None:
        self.primary, self._tracked = primary, tracked
        coords = coords_of(tracked, primary)
        self._shards: dict[object, int] = {model: at for model, (_, at) in zip(tracked.models, coords, strict=True)}
        self._devices: dict[object, torch.device] = {
            model: torch.device("cpu") if on_host else model.mesh.device for model in tracked.models
        }
        self.shard = StateShard(coords, [{} for _ in tracked.params], [dict(scalars) for scalars in schema.scalars])
        self._ranges = {
            param: placement.range_on(self._shards[model])
            for model in tracked.models
            for flat in model.flats
            for param, placement in zip(flat.params, flat.layout.placements, strict=True)
        }
        self._grad_buffers: dict[ShardedParam, Tensor] = {}
        self.results: dict[ShardedParam, Tensor] = {}
        """The primary's `PreparedUpdate.results` for the step that is being committed."""
        self.new_states: dict[tuple[int, int], PackedState] = {}
        """And its `PreparedUpdate.states`, as in `StateShard.whole`."""

    def target(self) -> Target:
        def allocate(param: ShardedParam, field: Field, dtype: torch.dtype) -> Tensor:
            self.shard.tensors[self._tracked.indices[param]][field] = made = self._empty(param, dtype, field)
            return made

        return Target(allocate, self._take_whole)

    def _take_whole(self, key: tuple[int, int], state: PackedState) -> None:
        self.shard.whole[key] = state.to(self._devices[self._tracked.params[key[1]].context])

    def _empty(self, param: ShardedParam, dtype: torch.dtype, field: Field = MASTER) -> Tensor:
        return torch.empty(field.length(*self._ranges[param]), dtype=dtype, device=self._devices[param.context])

    def grad_buffer(self, param: ShardedParam) -> Tensor:
        """Where the primary's gradient lands. It is kept, as fresh memory costs more than the transfer."""
        if param not in self._grad_buffers or self._grad_buffers[param].dtype != param.flat.grad_dtype:
            self._grad_buffers[param] = self._empty(param, param.flat.grad_dtype)
        return self._grad_buffers[param]

    def result_buffer(self, param: ShardedParam, dtype: torch.dtype) -> Tensor:
        if param not in self.results or self.results[param].dtype != dtype:
            self.results[param] = self._empty(param, dtype)
        return self.results[param]

    @torch.no_grad()
    def update(self, owner: int, params: set[ShardedParam], prepared: PreparedUpdate | None) -> None:
        """Make the step that optimizer number `owner` is about to make. `params` are those that have gradients."""
        optimizer = self._tracked.optimizers[owner]
        given = [] if prepared is None else sharded_params_in(prepared.results)
        if is_per_tensor(optimizer):  # The owners have made the update already.
            for each in given:
                self.shard.tensors[self._tracked.indices[each]][MASTER].copy_(self.results[each])
            for key in [key for key in self.new_states if key[0] == owner]:
                self._take_whole(key, self.new_states.pop(key))
            return
        for group in optimizer.param_groups:
            weights = {
                param: self._weight(param)
                for parameter in group["params"]
                if (param := sharded_param_of(parameter)) and param in params
            }
            if not weights:
                continue
            clone = _clone_optimizer(optimizer, group | {"params": list(weights.values())})
            for param, weight in weights.items():
                clone.state[weight] = self._state(param, weight, owner)
            results = {weights[param]: self.results[param] for param in given if param in weights}
            step_alone(clone, self._tracked.models[0], prepared and PreparedUpdate(results))
            for param, weight in weights.items():
                self._keep_state(param, weight, owner, clone.state[weight])

    def _weight(self, param: ShardedParam) -> Tensor:
        master = self.shard.tensors[self._tracked.indices[param]][MASTER]
        weight = self._whole(param, master).requires_grad_()
        weight.grad = self._whole(param, self._grad_buffers[param].to(weight.dtype))
        return weight

    def _whole(self, param: ShardedParam, values: Tensor) -> Tensor:
        return as_copy_of_shard(values, param, self._shards[param.context])

    def _state(self, param: ShardedParam, weight: Tensor, owner: int) -> dict[str, Any]:
        index, optimizer = self._tracked.indices[param], self._tracked.optimizers[owner]
        tensors, scalars = (
            {field: value for field, value in fields[index].items() if field[:2] == (OPTIMIZER, owner)}
            for fields in (self.shard.tensors, self.shard.scalars)
        )
        # Always copied: they start as the schema's, which other replicas have too.
        return placed_scalars({field.name: each for field, each in scalars.items()}, weight, optimizer) | {
            field.name: as_sharded(each, weight, per_block=field.per_block) for field, each in tensors.items()
        }

    def _keep_state(self, param: ShardedParam, weight: Tensor, owner: int, state: dict[str, Any]) -> None:
        index = self._tracked.indices[param]
        for fields in (self.shard.tensors[index], self.shard.scalars[index]):  # The step may have deleted some.
            for field in [field for field in fields if field[:2] == (OPTIMIZER, owner)]:
                del fields[field]
        for name, value in state.items():
            if not isinstance(value, ShardedTensor) and state_segments(weight, name, value):  # Made from `p.shape`.
                dtype = weight.dtype if value.is_floating_point() else value.dtype
                value = torch.empty_like(weight, dtype=dtype).copy_(value)
            if isinstance(value, ShardedTensor):
                field = Field(OPTIMIZER, owner, name, is_per_block(value, weight))
                self.shard.tensors[index][field] = read(value).detach()
            else:
                self.shard.scalars[index][Field(OPTIMIZER, owner, name)] = value


def coords_of(tracked: TrackedState, rank: int) -> list[tuple[int, int]]:
    return [(model.mesh.shards, rank % model.mesh.shards) for model in tracked.models]


def update_ema(shard: StateShard, owner: int, decay: float) -> None:
    """`EMA.update`, on a copy."""
    for tensors in shard.tensors:
        if (shadow := tensors.get(Field(EMA_SHADOW, owner))) is not None:
            shadow.lerp_(tensors[MASTER].to(shadow.dtype), 1 - decay)


def _clone_optimizer(optimizer: Optimizer, group: dict[str, Any]) -> Optimizer:
    """The same optimizer for other tensors: without its hooks, or the wrapper that a scheduler puts on its step."""
    clone = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name != "step":
            vars(clone)[name] = OrderedDict() if name.endswith("_hooks") else value
    is_cpu = group["params"][0].is_cpu
    if is_cpu and group.get("capturable"):
        group["capturable"] = False
    for name, value in group.items():
        if isinstance(value, Tensor):  # A rate on the primary's device, or a count that the step adds to in place.
            group[name] = value.to("cpu" if is_cpu else value.device, copy=True)
    vars(clone).update(param_groups=[group], state=defaultdict(dict))
    if isinstance(clone, AdamW):
        clone.host_share = 0.0
    return clone


def fingerprint(shard: StateShard, *, exact: bool) -> Tensor:
    """A number for each parameter, from one read of its tensors: a sum of their bits, or of their norms."""
    rows = []
    for tensors in shard.tensors:
        terms = [_checksum(read(value)) if exact else _norm(read(value)) for value in tensors.values()]
        device = terms[0].device
        rows.append(torch.stack([term.to(device) for term in terms]).sum())
    return torch.stack([row.to(rows[0].device) for row in rows]).cpu()


def matches(ours: Tensor, theirs: Tensor, *, exact: bool) -> bool:
    return torch.equal(ours, theirs) if exact else torch.allclose(ours, theirs, _TOLERANCE, 0.0, equal_nan=True)


def _checksum(values: Tensor) -> Tensor:
    bits = values.as_strided((len(values),), (1,)).view(_BITS.get(values.itemsize, torch.int32))
    return bits.sum(dtype=bits.dtype).double()  # It wraps around, so the order of adding does not matter.


def _norm(values: Tensor) -> Tensor:
    is_inexact = values.is_floating_point() or values.is_complex()
    # In blocks, as a CPU adds a long run of fp32 squares up with an error above the tolerance.
    blocks = (values if is_inexact else values.float()).split(1 << 16)
    return torch.stack(torch._foreach_norm(blocks)).double().norm() if len(values) else values.new_zeros(()).double()
