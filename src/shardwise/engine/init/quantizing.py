"""Before a model is planned, its quantized weights are taken apart, and those that `quantize=` names are replaced.

Each change leaves a callback in `undo`, so that a `shard` that fails leaves the model as it was.
"""

import warnings
from collections.abc import Container
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engine.modules.quantized import as_parameters, become, hold_parts, hold_weight, restore_weights
from shardwise.engine.modules.tables import is_sharded_module
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import ShardwiseError, require_extra
from shardwise.weights.matching import main_dtype
from shardwise.weights.quantized import from_torchao
from shardwise.weights.quantized.choice import is_conv1d, quantized_parameters
from shardwise.weights.quantized.format import Format, is_packed, quantized_in
from shardwise.weights.quantized.nf4 import NF4
from shardwise.weights.sources import InMemory, TensorSource
from shardwise.weights.wrappers import is_a, is_param_wrapper

Places = dict[nn.Parameter, list[tuple[nn.Module, str]]]


def _places(model: nn.Module, ignored: Container[object]) -> Places:
    places: Places = {}
    for module in model.modules():
        for name, parameter in () if is_sharded_module(module) else module._parameters.items():
            if parameter is not None and not parameter.requires_grad and parameter not in ignored:
                places.setdefault(parameter, []).append((module, name))
    return places


def take_apart_weights(model: nn.Module, ignored: Container[object], undo: ExitStack) -> None:
    """Those of bitsandbytes and torchao. What is left of either is refused with the other odd parameters."""
    changed: list[nn.Module] = []
    undo.callback(restore_weights, changed)
    if not (packed := {weight: places for weight, places in _places(model, ignored).items() if is_packed(weight)}):
        return
    dtype, is_trained = main_dtype(model), any(parameter.requires_grad for parameter in model.parameters())
    for weight, places in packed.items():
        (module, name), found = places[0], None
        if weight.is_meta:
            continue
        if from_torchao.is_torchaos(weight):
            if is_trained and from_torchao.quantizes_inputs(weight):
                raise ShardwiseError(
                    f"torchao quantizes the inputs of this model's {type(weight).__name__} weights too, and no "
                    "gradient passes through that. To train, quantize with a weight-only configuration."
                )
            found = from_torchao.take_apart(weight, name)
        elif any(is_a(weight, "bitsandbytes.nn", kind) for kind in ("Params4bit", "Int8Params")) and not places[1:]:
            from shardwise.weights.quantized import from_bitsandbytes

            found = from_bitsandbytes.take_apart(module, dtype)
        if found is not None:
            _hold(weight, places, *found)
            changed += [owner for owner, _ in places]


def _hold(weight: nn.Parameter, places: Any, format: Format, parts: dict[str, Tensor]) -> list[nn.Parameter]:
    made = as_parameters(weight, list(parts.values()))
    for module, name in places:
        keys = [key.replace(places[0][1], name, 1) for key in parts]
        hold_parts(module, name, format, dict(zip(keys, made, strict=True)))
    return made


class Quantizer:
    """The option `quantize=`. Making one checks it, and changes nothing."""

    def __init__(
        self, model: nn.Module, quantize: object, ignored: Container[object], device: torch.device, undo: ExitStack
    ) -> None:
        self.weights = [] if quantize is None else _chosen(model, quantize, ignored)
        self._places, self._device, self._undo = _places(model, ignored) if self.weights else {}, device, undo

    def replace(self, weight: nn.Parameter, source: TensorSource | None) -> dict[Tensor, TensorSource | None]:
        """Make it parts on the meta device. Their values come from `source`, or else from its own, if it has any."""
        ((module, name),) = self._places[weight]
        format = NF4(weight.shape, weight.dtype, is_transposed=is_conv1d(module))
        original = nn.Parameter(weight.detach(), requires_grad=False)
        original.__class__ = type(weight)
        vars(original).update(vars(weight))
        source = source or (None if weight.is_meta else InMemory(weight.detach()))
        parts = _hold(weight, [(module, name)], format, format.empty_parts(name))
        self._undo.callback(hold_weight, module, name, weight)
        self._undo.callback(become, weight, original)
        sources = [None] * len(parts) if source is None else format.sources(source, self._device)
        return dict(zip(parts, sources, strict=True))


def _chosen(model: nn.Module, quantize: object, ignored: Container[object]) -> list[nn.Parameter]:
    if quantize != "nf4":
        raise ShardwiseError(f"quantize is 'nf4' or None, not {quantize!r}.")
    require_extra("bitsandbytes", "bitsandbytes")
    import_module("bitsandbytes")  # For its kernels.
    chosen = [weight for weight in quantized_parameters(model) if weight not in ignored]
    if param := next(filter(None, map(sharded_param_of, chosen)), None):
        raise ShardwiseError(
            f"{param.name} is sharded already, and cannot be quantized now. Pass quantize= to the first call of shard, "
            "or call shardwise.unshard(model) first."
        )
    if not chosen and not any(map(quantized_in, model.modules())):
        raise ShardwiseError(
            "quantize= takes frozen linear layers other than the head, and this model has none. Add LoRA, or call "
            "requires_grad_(False) on those layers, before shard. A subclass of nn.Linear with a forward of its own, "
            "such as Falcon's, is never quantized."
        )
    if any(map(is_param_wrapper, model.modules())):
        warnings.warn(
            "Quantizing leaves stacked experts with LoRA on them as they are, and they may be most of this model. To "
            "quantize them too, put LoRA only on linear layers, such as the attention's: see LoraConfig's "
            "target_modules, or --lora-targets.",
            stacklevel=1,
        )
    return chosen
