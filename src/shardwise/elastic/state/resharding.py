"""Putting the state back into models that have been resharded over new ranks."""

from typing import Any

import torch
from torch import Tensor

from shardwise.elastic.state.shards import EMA_SHADOW, MASTER, OPTIMIZER, Field
from shardwise.elastic.state.snapshot import placed_scalars
from shardwise.elastic.state.tracked import TrackedState
from shardwise.elastic.state.transfer import StateSchema, Target
from shardwise.engine import PackedState, ShardedParam, as_sharded, ownership_of, publish, vacate
from shardwise.errors import ShardwiseError
from shardwise.optim import MOMENTS, AdamW, MomentPlacement


def empty_models(tracked: TrackedState) -> None:
    """Let go of all sharded state. What must survive has been detached."""
    vacate(tracked.models)
    for param in tracked.params:
        for optimizer in tracked.optimizers:
            optimizer.state.pop(param.parameter, None)
    for ownership in filter(None, map(ownership_of, tracked.optimizers)):
        ownership.reset()
    for ema in tracked.emas:
        ema.reset({}, ema.updates)


class ShardsDoNotFitError(ShardwiseError):
    pass


def require_memory(tracked: TrackedState, schema: StateSchema, *, replicas: int) -> None:
    """Find out before any rank waits for another's data whether the device can hold the state and its gradients."""
    needed, on_host = 0, tracked.host_shares
    for param, dtypes in zip(tracked.params, schema.dtypes, strict=True):
        if not param.context.on_host:
            for field, dtype in dtypes.items():
                part = 1 - on_host[field.owner] if field.kind == OPTIMIZER else 1
                needed += int(dtype.itemsize * (part + replicas) * field.length(param.start, param.stop))
            if param.parameter.requires_grad:
                needed += param.flat.grad_dtype.itemsize * (1 + replicas) * (param.stop - param.start)
    if not any(model.on_host for model in tracked.models):  # In a step, each has its new state beside the old.
        needed += 2 * (1 + replicas) * schema.whole_bytes // min(model.mesh.shards for model in tracked.models)
    torch.empty(needed, dtype=torch.uint8, device=tracked.device)  # The allocator knows best, and raises.


class ShardLoader:
    """Takes this rank's new shard a flat at a time, so that little is ever in a form other than its last."""

    def __init__(self, tracked: TrackedState, schema: StateSchema) -> None:
        self._tracked, self._schema = tracked, schema
        self._arrived: list[tuple[ShardedParam, Field, Tensor]] = []
        self._shadows: list[dict[ShardedParam, Tensor]] = [{} for _ in tracked.emas]
        self._placements: list[dict[Tensor, MomentPlacement]] = [
            optimizer.placements() if isinstance(optimizer, AdamW) else {} for optimizer in tracked.optimizers
        ]
        self.target = Target(self._allocate, self._take_whole, self._install)

    def _allocate(self, param: ShardedParam, field: Field, dtype: torch.dtype) -> Tensor:
        if field == MASTER and param.residual is None and dtype == param.values.dtype:
            return param.values
        self._arrived.append((param, field, param.context.new_shard(field.length(param.start, param.stop), dtype)))
        return self._arrived[-1][2]

    def _take_whole(self, key: tuple[int, int], state: PackedState) -> None:
        optimizer, param = self._tracked.optimizers[key[0]], self._tracked.params[key[1]]
        counts_on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
        counters_on = param.context.device if counts_on_device else None
        optimizer.state[param.parameter] = state.to(param.values.device).unpack(counters_on)

    def _install(self, params: list[ShardedParam]) -> None:
        optimizers = self._tracked.optimizers
        for param, field, values in self._arrived:
            if field.kind == OPTIMIZER:
                moment: Any = as_sharded(values, param.parameter, per_block=field.per_block)
                if field.name in MOMENTS and (placement := self._placements[field.owner].get(param.parameter)):
                    moment = placement.put(moment)
                optimizers[field.owner].state[param.parameter][field.name] = moment
            elif field.kind == EMA_SHADOW:
                self._shadows[field.owner][param] = values
            else:
                param.set_master(values)
        self._arrived = []
        for param in params:
            for field, value in self._schema.scalars[self._tracked.indices[param]].items():
                optimizer = optimizers[field.owner]
                optimizer.state[param.parameter].update(placed_scalars({field.name: value}, param.values, optimizer))

    def finish(self, updates: list[int]) -> None:
        for ema, shadows, count in zip(self._tracked.emas, self._shadows, updates, strict=True):
            ema.reset(shadows, count)
        averaged = [pair for ema in self._tracked.emas for pair in ema.records()]
        publish(self._tracked.params, self._tracked.optimizers, averaged)
