"""All that is not sharded: what is put back before a redo, and what a joiner is sent."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from shardwise.elastic.randomness import random_state, set_random_state
from shardwise.elastic.tracked import Tracked


def take_snapshot(tracked: Tracked) -> dict[str, Any]:
    """A private copy, as plain data."""
    places = {param: place for place, param in enumerate(tracked.params)}
    with torch._C.DisableTorchFunctionSubclass():
        trained = [param.requires_grad for param in tracked.params]
    return {
        "objects": {name: copy.deepcopy(item.state_dict()) for name, item in tracked.objects.items()},
        "groups": [
            [copy.deepcopy(group | {"params": [places[param] for param in group["params"]]}) for group in groups]
            for groups in (optimizer.param_groups for optimizer in tracked.optimizers)
        ],
        "decays": [average.decay for average in tracked.averages],
        "trained": trained,
        "training": [module.training for module in tracked.modules],
        "buffers": {
            (place, name): None if buffer is None else buffer.detach().clone()
            for place, module in enumerate(tracked.modules)
            for name, buffer in module._buffers.items()
        },
        "plain": [param.detach().clone() for param in tracked.plain_params],
        "plain_state": [
            [copy.deepcopy(optimizer.state.get(param)) for param in tracked.plain_params]
            for optimizer in tracked.optimizers
        ],
        "random": random_state(tracked.device),
    }


@torch.no_grad()
def restore_snapshot(tracked: Tracked, snapshot: dict[str, Any]) -> None:
    """`snapshot` stays as it is, for the next fault."""
    for name, item in tracked.objects.items():
        item.load_state_dict(copy.deepcopy(snapshot["objects"][name]))
        if isinstance(item, GradScaler) and item.is_enabled():  # It remembers having unscaled, outside its state.
            item._per_optimizer_states.clear()
    for optimizer, groups, states in zip(tracked.optimizers, snapshot["groups"], snapshot["plain_state"], strict=True):
        _restore_groups(optimizer.param_groups, groups, tracked)
        for param, state in zip(tracked.plain_params, states, strict=True):
            optimizer.state.pop(param, None)
            if state:
                optimizer.state[param] = placed_scalars(state, param, optimizer)
    for average, decay in zip(tracked.averages, snapshot["decays"], strict=True):
        average.decay = decay
    for param, is_trained in zip(tracked.params, snapshot["trained"], strict=True):
        with torch._C.DisableTorchFunctionSubclass():
            param.requires_grad_(is_trained)
    for module, is_training in zip(tracked.modules, snapshot["training"], strict=True):
        module.training = is_training
    for (place, name), saved in snapshot["buffers"].items():
        _restore_buffer(tracked.modules[place]._buffers, name, saved, tracked.device)
    for param, saved in zip(tracked.plain_params, snapshot["plain"], strict=True):
        param.copy_(saved)
        param.grad = None
    set_random_state(snapshot["random"], tracked.device)


def _restore_groups(live: list[dict[str, Any]], saved: list[dict[str, Any]], tracked: Tracked) -> None:
    """In place, as schedulers and users keep references to groups, and a captured graph to their tensors."""
    live[:] = [*live, *({} for _ in saved)][: len(saved)]
    for group, options in zip(live, saved, strict=True):
        kept = {name: value for name, value in group.items() if isinstance(value, Tensor)}
        group.clear()
        group.update(copy.deepcopy(options), params=[tracked.params[place] for place in options["params"]])
        group.update(
            {
                name: kept[name].copy_(value)
                for name, value in group.items()
                if name in kept and isinstance(value, Tensor)
            }
        )


def _restore_buffer(buffers: dict[str, Any], name: str, saved: Tensor | None, device: torch.device) -> None:
    live = buffers.get(name)
    if saved is None:
        buffers[name] = None
    elif live is None or (live.shape, live.dtype) != (saved.shape, saved.dtype) or not _is_writable(live):
        buffers[name] = saved.to(device if live is None else live.device, copy=True)
    else:
        live.data.copy_(saved)


def _is_writable(buffer: Tensor) -> bool:
    return buffer.is_contiguous() and not buffer.is_inference()


def placed_scalars(state: dict[str, Any], weight: Tensor, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """A copy of an optimizer's `state` for `weight`, with each tensor on the device where torch would have it."""
    groups = optimizer.param_groups
    counts_on_device = any(group.get("fused") or group.get("capturable") for group in groups)
    return {
        name: value.to(weight.device if value.ndim or counts_on_device else "cpu", copy=True)
        if isinstance(value, Tensor)
        else copy.deepcopy(value)
        for name, value in state.items()
    }
