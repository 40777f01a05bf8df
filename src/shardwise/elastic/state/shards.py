"""One rank's shard of all weights, optimizer state and EMAs: the live one, or a replica of another rank's."""

import copy
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.elastic.state.tracked import TrackedState
from shardwise.engine import (
    PackedState,
    ShardedParam,
    is_per_block,
    is_per_tensor,
    own_part,
    shard_state,
    state_segments,
)
from shardwise.layout.flat import blocks_in
from shardwise.optim import Split

WEIGHTS, OPTIMIZER, EMA_SHADOW = "weights", "optimizer", "ema"


class Field(NamedTuple):
    """Names one value of a parameter's state: its master weight, an entry of an optimizer's, or an EMA's shadow."""

    kind: str
    owner: int = 0
    """Which optimizer or EMA."""
    name: str = ""
    per_block: bool = False
    """It has a value for each block of the parameter, and not for each element."""

    def length(self, start: int, stop: int) -> int:
        """How many of its values go with those elements of the parameter."""
        return blocks_in(stop) - blocks_in(start) if self.per_block else stop - start


MASTER = Field(WEIGHTS)


@dataclass
class StateShard:
    coords: list[tuple[int, int]]
    """For each model, how many shards it has and which of them this is."""
    tensors: list[dict[Field, Any]]
    """By parameter, what has a value per element. Plain and 1-D in a copy; for a live shard, see `read`."""
    scalars: list[dict[Field, Any]]
    """By parameter, the rest of the optimizers' state."""
    whole: dict[tuple[int, int], PackedState] = field(default_factory=dict)
    """By the numbers of a per-tensor optimizer and of a parameter that this shard owns, all its state."""

    def detached(self, *, clone: bool) -> "StateShard":
        """On the host, and independent of the model. Without `clone` it takes over what is there already."""
        tensors = [{key: read(value).to("cpu", copy=clone) for key, value in fields.items()} for fields in self.tensors]
        whole = {
            key: PackedState(state.to(torch.device("cpu"), copy=clone).tensors, copy.deepcopy(state.outline))
            for key, state in self.whole.items()
        }
        return StateShard(self.coords, tensors, copy.deepcopy(self.scalars), whole)

    def values(self) -> Iterator[Any]:
        for tensors, scalars in zip(self.tensors, self.scalars, strict=True):
            yield from tensors.values()
            yield from scalars.values()
        for state in self.whole.values():
            yield from state.tensors.values()


def live_shard(tracked: TrackedState) -> StateShard:
    """It refers to the live tensors, and so is as cheap as a list of them."""
    coords = [(model.mesh.shards, model.mesh.shard) for model in tracked.models]
    shard = StateShard(coords, [{MASTER: param} for param in tracked.params], [{} for _ in tracked.params])
    for optimizer in tracked.optimizers:
        shard_state(optimizer)
    keeps_whole = [is_per_tensor(optimizer) for optimizer in tracked.optimizers]
    for index, (param, tensors, scalars) in enumerate(zip(tracked.params, shard.tensors, shard.scalars, strict=True)):
        for owner, optimizer in enumerate(tracked.optimizers):
            state = optimizer.state.get(param.parameter, {})
            if state and keeps_whole[owner]:
                shard.whole[owner, index] = PackedState.of(state)
                continue
            for name, value in state.items():
                fields = tensors if state_segments(param.parameter, name, value) else scalars
                fields[Field(OPTIMIZER, owner, name, is_per_block(value, param.parameter))] = value
        for owner, ema in enumerate(tracked.emas):
            if param in ema.shadows:
                tensors[Field(EMA_SHADOW, owner)] = ema.shadows[param]
    return shard


def read(value: ShardedParam | Split | Tensor) -> Tensor:
    """Plain and 1-D. A weight is its master."""
    if isinstance(value, ShardedParam):
        return value.master()
    return value.joined() if isinstance(value, Split) else own_part(value).reshape(-1)


def dtype_of(value: ShardedParam | Split | Tensor) -> torch.dtype:
    if isinstance(value, ShardedParam):
        return value.flat.master_dtype
    return (value.host if isinstance(value, Split) else own_part(value)).dtype


def versions(shard: StateShard) -> list[Hashable]:
    """It changes when a tensor of `shard` is written to."""
    return [_version(value) for value in shard.values()]


def _version(value: Any) -> Hashable:
    if isinstance(value, ShardedParam):
        return value.values._version
    if isinstance(value, Split):
        return value.host._version, value.device._version
    return own_part(value)._version if isinstance(value, Tensor) else None


def is_same(old: StateShard, new: StateShard) -> bool:
    """Whether two live shards are made of the same objects."""
    ours, theirs = list(old.values()), list(new.values())
    return len(ours) == len(theirs) and all(one is other for one, other in zip(ours, theirs, strict=True))
