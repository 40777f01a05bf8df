"""`shard` in place of the steps by which Lightning casts a module and moves it to its device."""

import os
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric

from shardwise.checkpoint import formats, load
from shardwise.engine import (
    Precision,
    as_list,
    clip_grad_norm_,
    compute_dtype,
    ignore_buffers,
    is_ignored,
    is_sharded,
    models_of,
    shard,
    sharded_param_of,
    sharded_params_in,
    stepped_by,
)
from shardwise.errors import CheckpointError, ShardwiseError
from shardwise.lightning import megatron_state
from shardwise.object_store import locate
from shardwise.weights.quantized.format import is_packed, parts_in
from shardwise.weights.wrappers import ignored_by_ddp

HALF_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16}

_settings = WeakIdKeyDictionary()
"""Every module that a strategy has sharded, with a precision that it has run in: a 16-bit one, if it has had any.

By identity, since a `Metric`'s hash changes with its state, and its `==` makes a new module.
"""


def is_prepared(module: nn.Module) -> bool:
    params = list(module.parameters())
    return any(map(is_sharded, params)) and all(is_sharded(param) or is_ignored(param) for param in params)


def trains_ignored(module: nn.Module) -> bool:
    """Then torch's norm of the gradients would differ by rank."""
    return any(param.requires_grad and is_ignored(param) for param in module.parameters())


def clip_by_norm(optimizer: Optimizer, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    """Lightning's clipping of an optimizer's gradients, with a norm that counts every rank's ignored ones."""
    return clip_grad_norm_(nn.ParameterList(stepped_by(optimizer)), max_norm, norm_type)


def prepare(
    module: nn.Module, options: dict[str, Any], device: torch.device, setting: str, *, will_be_loaded: bool = False
) -> None:
    """Shard `module`, or shard it again if an earlier run had other options. One that the user has sharded stays so.

    `setting` is Lightning's name for the precision. With `will_be_loaded`, a checkpoint is about to replace all that is
    saved, so no initialiser is needed for that.
    """
    megatron_state.check_configs(module)
    half = HALF_DTYPES.get(setting)
    if is_prepared(module) and not any(inner in _settings for inner in module.modules()):
        if half is not None and half not in map(compute_dtype, module.parameters()):
            module.to(half)
        ignore_buffers(module, ignored_by_ddp(module))
        _update_properties(module, device=device, dtype=half)
        return

    for inner in module.modules():
        if isinstance(inner, Metric):  # Its state is in plain attributes, which only its own `to` moves.
            inner.to(device)
    options = options | {"device": device}
    # A part from an earlier run's module would otherwise keep that run's precision.
    for earlier in models_of(sharded_params_in(module.parameters())):
        if earlier.module is not module and earlier.module in _settings:
            own = {"units": earlier.recipe.units, "ignore": (), "weights": None, "init": None, "quantize": None}
            _shard(earlier.module, options | own, setting)
    if callable(ignore := options.get("ignore", ())) and not isinstance(ignore, nn.Module):
        ignore = ignore(module)
    options["ignore"] = [*as_list(ignore), *ignored_by_ddp(module)]
    if is_prepared(module):  # These give first values.
        options |= {"weights": None, "init": None, "quantize": None}
    source = options.pop("weights") if _is_checkpoint(options.get("weights")) else None
    if (will_be_loaded or source) and options.get("weights") is None and options.get("init") is None:
        options["init"] = _clear
    _shard(module, options, setting)
    if source:
        require_loaded(load(source, module).missing, source)


def _shard(module: nn.Module, options: dict[str, Any], setting: str) -> None:
    half = dtype = HALF_DTYPES.get(setting)
    precision = Precision() if options.get("precision", "auto") == "auto" else options["precision"]
    if half is not None:
        precision = _computing_in(half, precision, setting)
        parts = parts_in(module)
        for param in module.parameters():  # Trainable weights are not rounded: they are the masters.
            is_frozen = not param.requires_grad and not is_packed(param) and param not in parts
            if param.is_floating_point() and is_frozen and not is_sharded(param):
                param.data = param.data.to(half)
    elif isinstance(precision, Precision) and any(_settings.get(inner) in HALF_DTYPES for inner in module.modules()):
        # That run rounded the frozen weights, which must now compute in the dtype of the others.
        weights = set(module.parameters()) - parts_in(module)
        with_own_dtype = (sharded_param_of(each) or each for each in weights if each.is_floating_point())
        dtypes = {each.dtype for each in with_own_dtype}
        dtype = max(dtypes, key=attrgetter("itemsize"), default=None)
        if len(dtypes) > 1 and precision.compute is None and not precision.residual:
            precision = replace(precision, compute=dtype)
    options = options | {"precision": precision}
    shard(module, **options)
    _place_ignored(module, options["device"], dtype)
    _settings.update({inner: setting for inner in module.modules() if half or inner not in _settings})
    _update_properties(module, device=options["device"], dtype=dtype)


def _place_ignored(module: nn.Module, device: torch.device, half: torch.dtype | None) -> None:
    """`shard` has left them alone, so they get what Lightning does to a plain module."""
    models = models_of(sharded_params_in(module.parameters()))
    buffers = [buffer for each in models for buffer in each.buffers.ignored()]
    for tensor in (*filter(is_ignored, module.parameters()), *buffers):
        tensor.data = tensor.data.to(device, half if tensor.is_floating_point() else None)
    for buffer in (each for each in module.buffers() if each.device != device):
        buffer.data = buffer.data.to(device)


def require_loaded(missing: list[str], path: Any) -> None:
    """For a module that had no other source of values."""
    if missing:
        raise CheckpointError(
            f"{path} holds only the trainable weights, so nothing gives values to {missing[0]}. Pass the base "
            "model's files as weights=, and this checkpoint as ckpt_path."
        )


def _computing_in(dtype: torch.dtype, precision: Any, setting: str) -> Any:
    if not isinstance(precision, Precision):
        return precision  # `shard` explains.
    if precision.compute not in (None, dtype):
        raise ShardwiseError(
            f"Lightning's precision={setting!r} and Precision(compute={precision.compute}) disagree. Leave one out."
        )
    return replace(precision, compute=dtype, buffer=precision.buffer or dtype)


def _is_checkpoint(weights: Any) -> bool:
    if not isinstance(weights, str | os.PathLike):
        return False
    path = locate(weights)
    return formats.is_single_file(path) or formats.format_in(path) is not None


def _clear(module: nn.Module) -> None:
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if name not in module._non_persistent_buffers_set:
            nn.init.zeros_(tensor)
