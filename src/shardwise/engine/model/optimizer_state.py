"""Which of an optimizer's state has a value for each element of its parameter, or for each block, and so is sharded."""

from itertools import accumulate
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.engine.model.per_tensor.ownership import ownership_of
from shardwise.engine.spec.optimizers import COUNTERS, HOST_COUNTERS
from shardwise.engine.storage.flat import ShardedParam
from shardwise.engine.tensor.sharded import Role, ShardedTensor, make_sharded
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import ShardwiseError
from shardwise.layout.flat import LARGE, blocks_in


@runtime_checkable
class SegmentedState(Protocol):
    """Per-element state that an optimizer keeps in a form of its own."""

    def segments(self) -> tuple[Tensor, ...]:
        """Its elements in order, as plain 1-D tensors."""


def is_per_block(state: Any, parameter: Tensor) -> bool:
    """Whether a state, or a description of one with a `shape`, has a value for each block of `parameter`."""
    numel = parameter.shape.numel()
    return numel >= LARGE and getattr(state, "shape", None) == (blocks_in(numel),)


def lines_up(state: ShardedTensor, param: ShardedParam) -> bool:
    spec = param.spec.per_block() if state._spec.is_per_block else param.spec
    return state._spec is spec or state._spec.key == spec.key


def state_segments(parameter: Tensor, name: str, value: Any) -> tuple[Tensor, ...] | None:
    """This rank's elements of `optimizer.state[parameter][name]`, or None if that is not sharded.

    State from before `shard`, or from a plain optimizer's `state_dict`, is full until the next step.
    """
    param = sharded_param_of(parameter)
    if isinstance(value, ShardedTensor):
        segments: tuple[Tensor, ...] = (value._local.detach(),)
        if param and lines_up(value, param):
            return segments
    elif isinstance(value, Tensor):
        if is_per_block(value, parameter):
            return tuple(param.spec.per_block().parts_of(value.detach())) if param else (value.detach(),)
        if value.shape != parameter.shape or name == "step" or (name in COUNTERS and not value.ndim):
            return None
        return (param.part_of(value.detach()) if param else value.detach().reshape(-1),)
    elif not isinstance(value, SegmentedState):
        return None
    elif (numel := sum(map(len, segments := value.segments()))) == (param.values if param else parameter).numel():
        return segments
    elif param and numel == param.shape.numel():
        placed = zip(segments, accumulate(map(len, segments), initial=0), strict=False)
        return tuple(segment[max(param.start - at, 0) : max(param.stop - at, 0)] for segment, at in placed)
    raise ShardwiseError(
        f"The optimizer's {name!r} is sharded in another way than its parameter, as after shardwise.unshard. Make a "
        "new optimizer. To keep the state, call shardwise.save before unshard and shardwise.load after it."
    )


def as_sharded(values: Tensor, parameter: Tensor, *, per_block: bool = False) -> Tensor:
    """This rank's 1-D `values` for `parameter`, in the form that an optimizer keeps its state in."""
    if not isinstance(parameter, ShardedTensor):
        return values if per_block else values.view(parameter.shape)
    spec = parameter._spec.per_block() if per_block else parameter._spec
    shape = torch.Size([spec.numel]) if per_block else parameter.shape
    return make_sharded(values.data, spec, shape, parameter._device, Role.OTHER)


def shard_state(optimizer: Optimizer) -> None:
    """Keep only this rank's part of any full state, and put all state where the optimizer would have made it."""
    if ownership := ownership_of(optimizer):
        ownership.keep_owned(optimizer)
        return
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for param in filter(None, map(sharded_param_of, group["params"])):
            state, device = optimizer.state.get(param.parameter, {}), param.values.device
            for name, value in state.items():
                if type(value) is not Tensor or (name == "step" and value.device == device):
                    continue
                if segments := state_segments(param.parameter, name, value):
                    per_block = is_per_block(value, param.parameter)
                    dtype = param.flat.master_dtype if value.is_floating_point() and not per_block else value.dtype
                    values = segments[0].to(device, dtype, copy=True)
                    state[name] = as_sharded(values, param.parameter, per_block=per_block)
                elif value.device != device and (counts_on_device or not value.is_cpu or name not in HOST_COUNTERS):
                    state[name] = value.to(device)
