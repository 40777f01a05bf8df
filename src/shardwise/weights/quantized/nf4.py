"""NF4 from ordinary weights. Blocks are independent, so any range of a part is made from that range of the weight."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.weights.quantized.format import Format, Parts
from shardwise.weights.sources import TensorSource, Transposed

BLOCK = 64
"""How many elements share a scale."""
QUANTIZED_BYTES = 1 / 2 + 2 / BLOCK
"""What a parameter of a 16-bit weight takes as NF4."""
DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_BLOCKS_AT_ONCE = 2**16

_kernels: Any = torch.ops.bitsandbytes
"""Importing bitsandbytes registers them."""


@dataclass(frozen=True, eq=False)
class NF4(Format):
    """The bytes and scales of bitsandbytes. A scale is a block's largest magnitude, so `dtype` holds it exactly."""

    is_transposed: bool = False
    """The blocks run down the columns. transformers makes a linear layer of a `Conv1D` before it quantizes one."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        import_module("bitsandbytes")  # A process that unpickles a model may not have its kernels yet.
        vars(self).update(state)

    def empty_parts(self, name: str) -> dict[str, Tensor]:
        numel = self.shape.numel()
        return {
            name: torch.empty(-(-numel // 2), 1, dtype=torch.uint8, device="meta"),
            f"{name}.absmax": torch.empty(-(-numel // BLOCK), dtype=self.dtype, device="meta"),
        }

    def sources(self, weight: TensorSource, device: torch.device) -> list[TensorSource]:
        """The parts, which are computed on `device` as they are read."""
        packed, scales = self.empty_parts("").values()
        weight = Transposed(weight, 0, 1) if self.is_transposed else weight
        return [_Part(kind, weight, self.dtype, device) for kind in (packed, scales)]

    def dequantize(self, parts: Parts) -> Tensor:
        rows = (self.shape[:-1].numel(), self.shape[-1])
        rows = rows[::-1] if self.is_transposed else rows
        weight = _kernels.dequantize_4bit(parts[0], parts[1].float(), BLOCK, "nf4", rows, self.dtype)
        return weight.view(rows).T.contiguous() if self.is_transposed else weight.view(self.shape)

    def linear(self, x: Tensor, parts: Parts, bias: Tensor | None, *, training: bool) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self.shape[0])
        return _kernels.gemm_4bit(x, parts[0], self.shape, parts[1].float(), BLOCK, "nf4", bias=bias)

    def dtypes(self, layer: Any, x: Tensor) -> tuple[torch.dtype, torch.dtype | None]:
        kind = x.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype, None

    @property
    def is_stack(self) -> bool:
        return len(self.shape) > 2 and self.shape[1:].numel() % BLOCK == 0


class _Part(TensorSource):
    def __init__(self, like: Tensor, weight: TensorSource, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self._is_packed = like.shape, like.dtype == torch.uint8
        self._weight, self._dtype, self._device = weight, dtype, device

    def read(self, start: int, out: Tensor) -> None:
        width, stop = BLOCK // 2 if self._is_packed else 1, start + out.numel()
        end = -(-stop // width)
        for block in range(start // width, end, _BLOCKS_AT_ONCE):
            made, first = self._blocks(block, min(block + _BLOCKS_AT_ONCE, end)), block * width
            low, high = max(start, first), min(stop, first + len(made))
            out[low - start : high - start].copy_(made[low - first : high - first])

    def _blocks(self, start: int, stop: int) -> Tensor:
        numel = min(stop * BLOCK, self._weight.shape.numel()) - start * BLOCK
        values = self._weight.part(start * BLOCK, numel, self._dtype).to(self._device)
        if self._is_packed:
            return _kernels.quantize_4bit(values, BLOCK, "nf4", torch.uint8)[0].view(-1)
        return nn.functional.pad(values.abs(), (0, -numel % BLOCK)).view(-1, BLOCK).amax(dim=1)
