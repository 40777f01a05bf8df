"""Plain LoRA folded into a linear layer's weight. It needs no PEFT, so an inference server can do it too."""

from dataclasses import dataclass

import torch

from shardwise.checkpoint.exporting.rules import Tensors

_ROW_BLOCKS = 8


@dataclass(frozen=True)
class LinearMerge:
    """A rule's `make`. With a `dtype` it works on a block of rows at a time, and rounds the result to that."""

    weight: str
    terms: tuple[tuple[str, str, float], ...]
    """For each adapter: the names of its matrices B and A, and its scaling."""
    is_transposed: bool
    target: str
    dtype: torch.dtype | None

    @property
    def sources(self) -> tuple[str, ...]:
        return self.weight, *(name for up, down, _ in self.terms for name in (up, down))

    def __call__(self, tensors: Tensors) -> Tensors:
        weight = tensors[self.weight]
        wide = widened(weight.dtype)
        result = torch.empty(weight.shape, dtype=self.dtype or wide, device=weight.device)
        old, new = (weight.T, result.T) if self.is_transposed else (weight, result)
        step = max(-(-len(old) // (_ROW_BLOCKS if self.dtype else 1)), 1)
        for rows in (slice(start, start + step) for start in range(0, len(old), step)):
            total = old[rows].to(wide, copy=True)
            for up, down, scaling in self.terms:
                total += (tensors[up][rows].to(wide) @ tensors[down].to(wide)).mul_(scaling)
            new[rows] = total
        return {self.target: result}


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
