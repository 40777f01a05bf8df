"""Saved-tensor hooks. Autograd keeps a reference in place of each weight that it saves, and backward gathers it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from shardwise.context_parallel import SplitTensor
from shardwise.engine.autograd.unsharded import param_behind
from shardwise.engine.autograd.wgrad import redirecting
from shardwise.engine.storage.context import uncompiled
from shardwise.engine.storage.flat import FlatParam, ShardedParam, Versions, origin_of
from shardwise.engine.tensor.quantized import DequantizedWeight, View

_CAST = torch._C._functions.ToCopyBackward0  # type: ignore[attr-defined]


class SavedWeightRef(NamedTuple):
    """Where a saved view of a weight lies in its flat."""

    flat: FlatParam
    versions: Versions
    size: torch.Size
    stride: tuple[int, ...]
    offset: Any
    cast: tuple[ShardedParam, torch.dtype] | None = None
    """Or, if it is a view of a cast of one weight, as under autocast: where it lies in that."""


class SavedQuantizedRef(NamedTuple):
    """A saved view of a quantized weight."""

    shown: View
    parts: list[Any]


_REFERENCES = SavedWeightRef, SavedQuantizedRef


def saving_references(*, is_unit: bool) -> AbstractContextManager[Any]:
    """The hooks for one module's forward. They pass all but weights on to the hooks that are already active."""
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return nullcontext()
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if outer is None:
        return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)
    pack, unpack = outer
    # Checkpointing must be shown the same tensors twice. A module within a unit is entered only the second time,
    # when its unit is no longer installed, so it must then hide none.
    if getattr(pack, "func", pack) in (_pack, _pack_for) or (
        not is_unit and getattr(pack, "__module__", None) == "torch.utils.checkpoint"
    ):
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(partial(_pack_for, pack), partial(_unpack_for, unpack))


def _reference(tensor: Tensor) -> SavedWeightRef | SavedQuantizedRef | None:
    if type(tensor) is SplitTensor:
        return None
    if type(tensor) is DequantizedWeight:
        return SavedQuantizedRef(
            tensor.shown, [(origin_of(part) and _reference(part)) or part for part in tensor.parts]
        )
    if origin := origin_of(tensor):
        if tensor.dtype != origin[0].compute_dtype or tensor.is_conj() or tensor.is_neg():
            return None
        return SavedWeightRef(*origin, tensor.shape, tensor.stride(), tensor.storage_offset())
    base = tensor._base
    base = tensor if base is None else base
    node: Any = base.grad_fn
    if type(node) is not _CAST or not (param := param_behind(*node.next_functions[0])):
        return None
    is_as_cast = not base._version and base.is_contiguous() and tensor.dtype == base.dtype and not tensor.is_complex()
    if not is_as_cast or base.device != param.context.device:
        return None
    place = tensor.shape, tensor.stride(), tensor.storage_offset()
    return SavedWeightRef(param.flat, param.flat.versions(), *place, (param, tensor.dtype))


@uncompiled
def _pack(tensor: Tensor) -> Any:
    # Detached, as a node that kept its own output would be a cycle that nothing collects.
    return _reference(tensor) or (tensor.detach(), tensor._version)


@uncompiled
def _unpack(packed: Any) -> Tensor:
    if type(packed) in _REFERENCES:
        return _weight(packed)
    tensor, version = packed
    if tensor._version != version:  # Hooks turn off autograd's own check.
        _refuse_modified(f"[{tensor.type()} {list(tensor.shape)}]", tensor._version, version)
    return redirecting(tensor) if tensor.ndim == 2 else tensor


_unpack.is_repeatable = True  # type: ignore[attr-defined]


@uncompiled
def _pack_for(outer: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    return _reference(tensor) or outer(tensor)


@uncompiled
def _unpack_for(outer: Callable[[Any], Tensor], packed: Any) -> Tensor:
    return _weight(packed) if type(packed) in _REFERENCES else redirecting(outer(packed))


def _weight(saved: SavedWeightRef | SavedQuantizedRef) -> Tensor:
    if isinstance(saved, SavedQuantizedRef):
        return DequantizedWeight(
            saved.shown, [each if isinstance(each, Tensor) else _weight(each) for each in saved.parts]
        )
    flat = saved.flat
    source, versions = flat.runtime.unsharded_buffer(flat)
    if versions != saved.versions:
        param = saved.cast[0] if saved.cast else flat.param_at(saved.offset)
        if versions[param.index] != saved.versions[param.index]:
            _refuse_modified(f"the parameter {param.name}", versions[param.index], saved.versions[param.index])
    if saved.cast is not None:
        source = saved.cast[0].view_in(source).to(saved.cast[1], copy=True)
    return source.as_strided(saved.size, saved.stride, saved.offset)


def _refuse_modified(what: str, version: int, expected: int) -> NoReturn:
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"{what} is at version {version}; expected version {expected} instead. Hint: enable anomaly detection to find "
        "the operation that failed to compute its gradient, with torch.autograd.set_detect_anomaly(True)."
    )
