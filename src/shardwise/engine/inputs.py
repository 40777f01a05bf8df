"""Moving a batch to the model's device, as DDP and FSDP do for their users."""

import copy
from collections.abc import MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from shardwise.engine.slices import Slice


def to_device(value: Any, device: torch.device) -> Any:
    """`value` with its tensors on `device`. A container with nothing to move stays the same object."""
    if isinstance(value, Tensor):
        if isinstance(value, Slice) or value.device == device or value.is_meta:
            return value
        # The driver has read pageable memory by the time the call returns. The caller may refill pinned memory at once.
        return value.to(device, non_blocking=value.is_cpu and not value.is_pinned())
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the host.
        return value.to(device)  # type: ignore[arg-type]
    if isinstance(value, tuple | list):
        items = [to_device(item, device) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, MutableMapping):
        return _replaced(value, dict(value), type(value).__setitem__, device)
    if is_dataclass(value) and not isinstance(value, type):
        members = {field.name: getattr(value, field.name, None) for field in fields(value)}
        return _replaced(value, members, object.__setattr__, device)
    return value


def _replaced(container: Any, members: dict[Any, Any], put: Any, device: torch.device) -> Any:
    changed = {key: new for key, old in members.items() if (new := to_device(old, device)) is not old}
    if changed:
        container = copy.copy(container)
        for key, new in changed.items():
            put(container, key, new)
    return container
