"""A model with quantized weights, as one with ordinary weights."""

from copy import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint.exporting.rules import Outline, Rule, Tensors, rename, stand_in
from shardwise.engine import hold_weight
from shardwise.errors import CheckpointError
from shardwise.weights.quantized.format import Format, dtype_in, is_packed, quantized_in
from shardwise.weights.wrappers import is_a

_SIGNS_OF_QUANTIZATION = (
    "_weight_conversions",
    "hf_quantizer",
    "quantization_method",
    "is_quantized",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
)


def is_quantized(model: nn.Module) -> bool:
    """Whether it needs `dequantized`. That cannot read the weights which are still those of their library."""
    if name := next((name for name, parameter in model.named_parameters() if is_packed(parameter)), None):
        raise CheckpointError(
            f"{name} is quantized and not sharded, and only the weights that shard has taken can be dequantized. Call "
            "shardwise.shard(model) first, with that layer not in ignore=."
        )
    return any(map(quantized_in, model.modules()))


def dequantized(outline: Outline) -> tuple[Outline, list[Rule]]:
    """The model with torch's linear layers, and the rules that dequantize a weight once all its parts have come."""
    model = stand_in(outline.module, outline.tensors)
    wholes: dict[str, Tensors] = {}
    """By the key of each part: the weight, if that part is its first."""
    tied: dict[Format, torch.Tensor] = {}
    rules = []
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for name, (format, keys) in quantized_in(module).items():
            sources, transpose = tuple(prefix + key for key in keys), _was_conv1d(module)
            shape = format.shape[::-1] if transpose else format.shape
            whole = tied.setdefault(format, torch.empty(shape, dtype=dtype_in(module, format), device="meta"))
            wholes |= {key: {} for key in sources} | {sources[0]: {prefix + name: whole}}
            rules.append(Rule(sources, partial(_dequantize, format, sources, prefix + name, whole.dtype, transpose)))
            hold_weight(module, name, nn.Parameter(whole, requires_grad=False))
    for module in model.modules():
        _make_ordinary(module)
    rules += [rename(key, key) for key in outline.tensors if key not in wholes]
    tensors = {name: each for key, own in outline.tensors.items() for name, each in wholes.get(key, {key: own}).items()}
    return Outline(model, tensors), rules


def _dequantize(
    format: Format, sources: tuple[str, ...], target: str, dtype: torch.dtype, transpose: bool, tensors: Tensors
) -> Tensors:
    weight = format.dequantize([tensors[key] for key in sources]).to(dtype)
    return {target: weight.T.contiguous() if transpose else weight}


def _was_conv1d(layer: nn.Module) -> bool:
    """transformers gives bitsandbytes a linear layer in place of GPT-2's, and the transpose of its weight."""
    return any(base.__name__ == "Conv1D" for base in getattr(vars(layer).get("source_cls"), "__mro__", ()))


def _make_ordinary(twin: Any) -> None:
    """PEFT's layers for a quantized weight would quantize it again after a merge."""
    attributes, library = vars(twin), type(twin).__module__
    if _was_conv1d(twin):
        twin.__class__ = twin.source_cls
        attributes.update(nx=twin.in_features, nf=twin.out_features)
    elif isinstance(twin, nn.Linear) and library.startswith("bitsandbytes."):
        twin.__class__ = nn.Linear
    elif library in ("peft.tuners.lora.bnb", "peft.tuners.lora.torchao"):
        from peft.tuners.lora import Linear

        twin.__class__ = Linear
        attributes["is_target_conv_1d_layer"] = _was_conv1d(twin.base_layer)
        for each in (twin, *twin.lora_magnitude_vector.values()):
            each.fan_in_fan_out = twin.is_target_conv_1d_layer
    elif is_a(twin, "transformers.modeling_utils", "PreTrainedModel"):
        for name in _SIGNS_OF_QUANTIZATION:
            attributes.pop(name, None)
        attributes["config"] = copy(twin.config)
        vars(twin.config).pop("quantization_config", None)
