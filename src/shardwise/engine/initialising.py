"""Running initialisers on a few of a model's tensors at a time."""

import random
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwise.weights.defaults import Initialiser

_UNSET_BYTE = 0xA5


class Workshop:
    """While open, the modules hold meta stand-ins for all their tensors, so an initialiser can harm nothing.

    It may therefore be called on the modules around a unit too, which often initialise what lies deep within them.
    """

    def __init__(self, model: nn.Module) -> None:
        self._places: dict[Tensor, list[tuple[nn.Module, dict[str, Any], str]]] = {}
        self._parents: dict[nn.Module, list[nn.Module]] = {model: []}
        for module in model.modules():
            for child in module.children():
                self._parents.setdefault(child, []).append(module)
            table: dict[str, Any]
            for table in (module._parameters, module._buffers):
                for name, tensor in table.items():
                    if tensor is not None:
                        self._places.setdefault(tensor, []).append((module, table, name))
        self._order = {module: index for index, module in enumerate(_children_first(model))}

    def __enter__(self) -> "Workshop":
        for tensor in self._places:
            self._put(tensor, _like(tensor, "meta"))
        return self

    def __exit__(self, *_: object) -> None:
        for tensor in self._places:
            self._put(tensor, tensor)

    def make(self, steps: Sequence[tuple[Initialiser, Collection[Tensor]]], seed: int) -> dict[Tensor, Tensor | None]:
        """Run each initialiser on its tensors. Return their values on the CPU, or None where any is left unset."""
        values: dict[Tensor, Tensor] = {}
        with _seeded(seed), torch.device("cpu"):
            for initialiser, tensors in steps:
                for tensor in tensors:
                    if tensor not in values:
                        values[tensor] = _mark_unset(_like(tensor, "cpu"))
                    self._put(tensor, values[tensor])
                for module in self._around(tensors):
                    initialiser(module)
                for tensor in tensors:
                    # An initialiser may have assigned a new tensor in place of writing to ours.
                    held = (table[name] for _, table, name in self._places[tensor])
                    values[tensor] = next((value for value in held if value is not values[tensor]), values[tensor])
                    self._put(tensor, _like(tensor, "meta"))
        return {tensor: value.detach() if _is_set(value, tensor) else None for tensor, value in values.items()}

    def _put(self, tensor: Tensor, value: Tensor) -> None:
        for module, table, name in self._places[tensor]:
            table[name] = value
            if isinstance(module, nn.RNNBase):  # It keeps a list of its weights.
                module._flat_weights = [module._parameters.get(name) for name in module._flat_weights_names]

    def _around(self, tensors: Collection[Tensor]) -> list[nn.Module]:
        """The modules that hold `tensors`, and all that enclose those, in the order of `Module.apply`."""
        found: set[nn.Module] = set()
        waiting = [module for tensor in tensors for module, _, _ in self._places[tensor]]
        while waiting:
            if (module := waiting.pop()) not in found:
                found.add(module)
                waiting += self._parents[module]
        return sorted(found, key=self._order.__getitem__)


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _like(tensor: Tensor, device: str) -> Tensor:
    made = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made


def _has_nan(dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1


def _mark_unset(tensor: Tensor) -> Tensor:
    if _has_nan(tensor.dtype):
        tensor.detach().fill_(torch.nan)
    else:
        tensor.detach().view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
    return tensor


def _is_set(value: Tensor | None, wanted: Tensor) -> bool:
    if value is None or value.is_meta or value.shape != wanted.shape:
        return False
    if not value.numel():
        return True
    if _has_nan(value.dtype):
        return not (value.real if value.is_complex() else value).max().isnan()
    marked = (value.reshape(-1).view(torch.uint8) == _UNSET_BYTE).view(value.numel(), -1).all(dim=1)
    # The mark is a likely value of a one-byte number, and of nothing else.
    return not (marked.all() if value.itemsize == 1 and value.dtype != torch.bool else marked.any())


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
