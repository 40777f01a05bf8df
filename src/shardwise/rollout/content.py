"""Checking a sync by content: the engine's weights must add up to what was sent."""

from collections.abc import Collection, Iterable, Iterator
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from shardwise.rollout.transfer import Load


@runtime_checkable
class Readable(Protocol):
    """An `Engine` that has these too is checked by content, and so is probed less often."""

    def weights(self) -> Iterable[Tensor]:
        """Each tensor that `load` writes to, once."""

    def own_part(self, name: str, tensor: Tensor) -> Tensor:
        """What this rank's engine keeps of a tensor that it is given."""


class Content:
    """The sum of the weights' 16-bit words, modulo 2**16.

    It depends on no order, so it holds for an engine that fuses, pads or repacks them. Any one flipped bit changes it,
    and a stale or lost tensor does but for one time in 65,536.
    """

    def __init__(self, engine: Readable) -> None:
        self._engine, self._sent = engine, 0

    def summing(self, load: Load) -> Load:
        def load_and_sum(weights: Iterator[tuple[str, Tensor]]) -> Collection[str]:
            sums: list[Tensor] = []
            unwritten = load(self._passing(weights, sums))
            self._sent = _total(sums)
            return unwritten

        return load_and_sum

    def matches(self) -> bool:
        return self._sent == _total([_sum(weight) for weight in self._engine.weights()])

    def _passing(self, weights: Iterator[tuple[str, Tensor]], sums: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
        previous = None
        for name, tensor in weights:
            if tensor is not previous:  # Tied names are one weight.
                sums.append(_sum(self._engine.own_part(name, tensor)))
            previous = tensor
            yield name, tensor


def _sum(tensor: Tensor) -> Tensor:
    """It stays on the device, so that nothing waits until the total is read."""
    words = tensor.detach() if tensor.dim() and tensor.stride(-1) == 1 else tensor.detach().reshape(-1).contiguous()
    return (words.view(torch.int16) if words.dtype.itemsize > 1 else words.view(torch.int8)).sum(dtype=torch.int16)


def _total(sums: list[Tensor]) -> int:
    devices = {each.device for each in sums}
    return sum(int(torch.stack([each for each in sums if each.device == own]).sum()) for own in devices) % 2**16
