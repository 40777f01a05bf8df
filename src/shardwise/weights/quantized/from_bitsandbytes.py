"""The weights of bitsandbytes' linear layers. Their parts have the keys that those layers save.

bitsandbytes' own autograd functions keep the weight on their `ctx`, and its layers move or repack it in forward. So
only its kernels are called here.
"""

from dataclasses import dataclass
from typing import Any

import bitsandbytes as bnb
import torch
from bitsandbytes.functional import QuantState
from torch import Tensor, nn

from shardwise.weights.quantized.format import Format, Parts

_DESCRIPTION_BYTES = 256
"""The JSON that describes a 4-bit weight is padded to this, so that its shape does not depend on the values."""


def take_apart(layer: Any, dtype: torch.dtype) -> tuple[Format, dict[str, Tensor]] | None:
    """The format and parts of a layer's weight, which the layer then lets go of. `dtype` is the model's."""
    weight = layer.weight
    if type(layer).forward is bnb.nn.Linear4bit.forward and (state := weight.quant_state or layer.quant_state):
        layer.quant_state = None
        return _four_bits(weight.data, state)
    if type(layer).forward is bnb.nn.Linear8bitLt.forward and weight.dtype == torch.int8:
        scales = layer.state.SCB if weight.SCB is None else weight.SCB  # The first forward moves them.
        layer.state.reset_grads()
        parts = {"weight": weight.data, "SCB": scales, "weight_format": scales.new_zeros((), dtype=torch.uint8)}
        return EightBits(weight.shape, dtype, layer.state.threshold), parts
    return None


def _as_bytes(packed: Tensor) -> Tensor:
    """Another `quant_storage` only disguises them, as floats that may be NaN."""
    return packed.reshape(-1).view(torch.uint8).view(-1, 1)


def _padded(text: Tensor) -> Tensor:
    return nn.functional.pad(text, (0, -len(text) % _DESCRIPTION_BYTES), value=ord(" "))


def _four_bits(packed: Tensor, state: QuantState) -> tuple[Format, dict[str, Tensor]]:
    if getattr(state, "packing_format_for_cpu", False):
        packed, state = bnb.functional._convert_weight_packed_for_cpu_inverse(packed, state)
    parts = {"weight": _as_bytes(packed), "weight.absmax": state.absmax}
    parts["weight.quant_map"] = state.code.clone()  # Layers may share their tables.
    if state.nested:
        parts["weight.nested_absmax"] = state.state2.absmax
        parts["weight.nested_quant_map"] = state.state2.code.clone()
        parts["weight.nested_offset"] = state.offset
    key = f"quant_state.bitsandbytes__{state.quant_type}"
    parts[f"weight.{key}"] = _padded(state.as_dict(packed=True)[key].to(packed.device))
    nested = state.state2.blocksize if state.nested else None
    return FourBits(
        torch.Size(state.shape), state.dtype, state.quant_type, state.blocksize, nested, packed.dtype
    ), parts


@dataclass(frozen=True, eq=False)
class FourBits(Format):
    quant_type: str
    blocksize: int
    nested_blocksize: int | None
    """That of the scales, under double quantization."""
    storage: torch.dtype

    def _state(self, parts: Parts) -> QuantState:
        inner = offset = None
        if self.nested_blocksize:
            inner = QuantState(parts[3], code=parts[4], blocksize=self.nested_blocksize, dtype=torch.float32)
            offset = parts[5]
        return QuantState(parts[1], self.shape, parts[2], self.blocksize, self.quant_type, self.dtype, offset, inner)

    def dequantize(self, parts: Parts) -> Tensor:
        return bnb.functional.dequantize_4bit(parts[0], self._state(parts))

    def linear(self, x: Tensor, parts: Parts, bias: Tensor | None, *, training: bool) -> Tensor:
        return bnb.matmul_4bit(x, parts[0], self._state(parts), bias=bias)

    def dtypes(self, layer: Any, x: Tensor) -> tuple[torch.dtype, torch.dtype | None]:
        if not layer.compute_type_is_set:
            layer.set_compute_type(x)
            layer.compute_type_is_set = True
        return layer.compute_dtype or x.dtype, x.dtype

    def as_parts(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        text = state.get(key := f"{prefix}weight.quant_state.bitsandbytes__{self.quant_type}")
        if type(text) is not Tensor or (packed := state.get(f"{prefix}weight")) is None:
            return state
        own = {key: _padded(text), f"{prefix}weight": _as_bytes(packed)}
        if (offset := bnb.utils.unpack_tensor_to_dict(text).get("nested_offset")) is not None:
            own[f"{prefix}weight.nested_offset"] = torch.tensor(offset, dtype=torch.float32)
        return {**state, **own}

    def attributes(self) -> dict[str, object]:
        nested = self.nested_blocksize is not None
        return {"quant_type": self.quant_type, "blocksize": self.blocksize, "compress_statistics": nested}

    def rebuild(self, layer: Any, parts: Parts) -> Tensor:
        layer.quant_state = self._state(parts)
        packed = parts[0].view(-1).view(self.storage).view(-1, 1)
        options = {"quant_storage": self.storage, "module": layer, "bnb_quantized": True, **self.attributes()}
        return bnb.nn.Params4bit(packed, quant_state=layer.quant_state, **options)

    @property
    def saves_as_loaded(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class EightBits(Format):
    """LLM.int8(), with a scale for each row."""

    threshold: float
    quantizes_inputs = True

    def _scaled(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        return parts[0].to(dtype).mul_(parts[1].unsqueeze(1).mul(1.0 / 127.0))

    def dequantize(self, parts: Parts) -> Tensor:
        return self._scaled(parts, self.dtype)

    def linear(self, x: Tensor, parts: Parts, bias: Tensor | None, *, training: bool) -> Tensor:
        state = bnb.MatmulLtState(CB=parts[0], SCB=parts[1])
        state.has_fp16_weights, state.is_training, state.threshold = False, training, self.threshold
        return bnb.matmul(x, parts[0], bias=bias, state=state)

    def input_grad(self, grad: Tensor, parts: Parts, dtype: torch.dtype) -> Tensor:
        return grad.to(dtype) @ self._scaled(parts, dtype)

    def attributes(self) -> dict[str, object]:
        return {"has_fp16_weights": False}

    def rebuild(self, layer: Any, parts: Parts) -> Tensor:
        return bnb.nn.Int8Params(parts[0], requires_grad=False, CB=parts[0], SCB=parts[1])

    @property
    def saves_as_loaded(self) -> bool:
        return True
