"""Activation checkpointing of a unit, without doing its side effects twice."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from shardwise.engine.autograd.offload import InputOffloader, OffloadedInput
from shardwise.errors import ShardwiseError
from shardwise.weights.wrappers import ADAPTER_SWITCHES

# A copy of a larger buffer is kept only if forward changed it. Finding that out makes the host wait for the device.
_SMALL_BUFFER_ELEMENTS = 1 << 16

_Buffers = list[tuple[nn.Module, str, Tensor]]
_Switches = list[tuple[dict[str, Any], dict[str, Any]]]


@torch.compiler.disable
def checkpointed(
    module: nn.Module,
    run: Callable[[Any, Any], Any],
    args: tuple[Any, ...],
    kwargs: Any,
    offloader: InputOffloader | None = None,
) -> Any:
    """`run(args, kwargs)`, and again in backward with the buffers, caches and adapters' switches as they are now.

    An `offloader` takes the largest input. The others, such as rotary tables, are mostly shared by all units.
    """
    inputs = [each for each in (*args, *kwargs.values()) if offloader and _can_offload(each, offloader.device)]
    largest = max(inputs, key=Tensor.numel, default=None)
    version = 0 if largest is None else largest._version
    kept = _mapped(_copied_cache, args, kwargs)
    if offloader and largest is not None:
        kept = _mapped(partial(_swapped, largest, offloader.offload(largest)), *kept)
    buffers = [
        (owner, name, buffer.detach().clone())
        for owner in module.modules()
        for name, buffer in owner._buffers.items()
        if buffer is not None and not buffer.requires_grad
    ]
    switches = _adapter_switches(module)
    first = [(args, kwargs)]

    def run_twice(*_: Tensor) -> Any:
        if first:
            return run(*first.pop())
        with _using(buffers), _switched(switches):
            return run(*_mapped(_as_at_first, *kept))

    # Through these, checkpoint finds the devices whose random state it keeps, and notices a change in place.
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    tensors = [each.new_empty(0) if each is largest else each for each in tensors]
    output = checkpoint(run_twice, *tensors, use_reentrant=False)
    if largest is not None and largest._version != version:
        raise ShardwiseError(f"A {type(module).__name__} changes its input in place, so it cannot be recomputed.")
    for index, (owner, name, before) in enumerate(buffers):
        live = owner._buffers.get(name)
        if before.numel() > _SMALL_BUFFER_ELEMENTS and live is not None and torch.equal(live, before):
            buffers[index] = owner, name, live.detach()
    return output


@contextmanager
def _using(buffers: _Buffers) -> Iterator[None]:
    live = [owner._buffers[name] for owner, name, _ in buffers]
    for owner, name, buffer in buffers:
        owner._buffers[name] = buffer.clone()
    try:
        yield
    finally:
        for (owner, name, _), restored in zip(buffers, live, strict=True):
            owner._buffers[name] = restored


def _adapter_switches(module: nn.Module) -> _Switches:
    """diffusers scales LoRA for the length of one forward, and scripts turn adapters off between passes."""
    layers = (vars(inner) for inner in module.modules() if "_disable_adapters" in vars(inner))
    return [(layer, {name: copy.copy(layer[name]) for name in ADAPTER_SWITCHES if name in layer}) for layer in layers]


@contextmanager
def _switched(switches: _Switches) -> Iterator[None]:
    live = [(layer, {name: layer[name] for name in then}) for layer, then in switches]
    for layer, then in switches:
        layer.update(then)
    try:
        yield
    finally:
        for layer, now in live:
            layer.update(now)


def _mapped(
    change: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple(map(change, args)), {key: change(value) for key, value in kwargs.items()}


def _can_offload(value: Any, device: torch.device) -> bool:
    return type(value) is Tensor and value.is_floating_point() and value.device == device


def _swapped(old: Tensor, new: OffloadedInput, value: Any) -> Any:
    return new if value is old else value


def _as_at_first(value: Any) -> Any:
    return value.load() if isinstance(value, OffloadedInput) else _copied_cache(value)


def _copied_cache(value: Any) -> Any:
    return _skeleton_copy(value) if _is_cache(value) else value


def _is_cache(value: Any) -> bool:
    return any(base.__module__ == "transformers.cache_utils" for base in type(value).__mro__)


def _skeleton_copy(value: Any) -> Any:
    """Copy the containers and share the tensors: a cache grows by replacing them."""
    if type(value) is list:
        return list(map(_skeleton_copy, value))
    if type(value) is dict:
        return {key: _skeleton_copy(item) for key, item in value.items()}
    if not _is_cache(value):
        return value
    twin = copy.copy(value)
    vars(twin).update(_skeleton_copy(vars(value)))
    return twin
