"""What all quantized weights have in common, and how to find those of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Parts = Sequence[Tensor]
"""The packed bytes first, then the scales and whatever else the format has."""

QUANTIZED = "_shardwise_quantized"
"""The attribute of a module in which it has its `QuantizedWeight`s, by name."""
CAST = "_shardwise_cast"
"""The attribute in which it has the dtype that it was last cast to."""


@dataclass(frozen=True, eq=False)
class Format(ABC):
    """It holds no values, so that all of a weight is split, sent and saved with its parts."""

    shape: torch.Size
    dtype: torch.dtype
    """That of the dequantized weight."""

    quantizes_inputs = False
    """Whether `linear` rounds its input too, and so is more than a product with the dequantized weight."""

    @abstractmethod
    def dequantize(self, parts: Parts) -> Tensor: ...

    @abstractmethod
    def linear(self, x: Tensor, parts: Parts, bias: Tensor | None, *, training: bool) -> Tensor:
        """The library's own product. It is called without gradients."""

    def input_grad(self, grad: Tensor, parts: Parts, dtype: torch.dtype) -> Tensor:
        """The gradient of the input of `linear`, which had `dtype`."""
        return grad @ self.dequantize(parts).to(grad.dtype)

    def dtypes(self, layer: Any, x: Tensor) -> tuple[torch.dtype, torch.dtype | None]:
        """What a linear layer casts its input and bias to, and its output, if at all."""
        return x.dtype, None

    @property
    def is_stack(self) -> bool:
        """Whether the weight is a stack of matrices, each of which has an equal run of the rows of every part."""
        return False

    def select(self, parts: Parts, index: int) -> tuple["Format", Parts]:
        """Of a stack, `weight[index]` as a quantized weight."""
        own = [part.narrow(0, index * (size := len(part) // self.shape[0]), size) for part in parts]
        return replace(self, shape=self.shape[1:]), own

    def as_parts(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        """A `state_dict` that the library's own layer may have given, with the parts as they are kept here."""
        return state

    def attributes(self) -> dict[str, object]:
        """What other libraries read from the library's own weight."""
        return {}

    def rebuild(self, layer: Any, parts: Parts) -> Tensor | None:
        """The library's own weight for `layer`, if it came from a library."""
        return None

    @property
    def saves_as_loaded(self) -> bool:
        """Whether the parts have the `state_dict` keys that `from_pretrained` reads."""
        return False


@dataclass(frozen=True, eq=False)
class Slice(Format):
    """Some rows or columns of a quantized matrix. Blocks need not line up with them, as all of it is dequantized."""

    whole: Format
    take: Callable[[Tensor], Tensor]

    def dequantize(self, parts: Parts) -> Tensor:
        return self.take(self.whole.dequantize(parts))

    def linear(self, x: Tensor, parts: Parts, bias: Tensor | None, *, training: bool) -> Tensor:
        return nn.functional.linear(x, self.dequantize(parts).to(x.dtype), bias)

    def dtypes(self, layer: Any, x: Tensor) -> tuple[torch.dtype, torch.dtype | None]:
        return self.whole.dtypes(layer, x)


class QuantizedWeight(NamedTuple):
    format: Format
    keys: tuple[str, ...]
    """The names of its parts among its module's parameters."""


def quantized_in(module: nn.Module) -> dict[str, QuantizedWeight]:
    return vars(module).get(QUANTIZED, {})


def dtype_in(module: nn.Module, format: Format) -> torch.dtype:
    """That of the module's quantized weight, which follows a cast of the module as any weight's does."""
    return vars(module).get(CAST, format.dtype)


def note_cast(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """`convert` is what `Module._apply` was given. The parts keep their values."""
    for format, keys in quantized_in(module).values():
        old, part = dtype_in(module, format), dict.__getitem__(module._parameters, keys[0])
        if (new := convert(torch.empty(0, dtype=old, device=part.device)).dtype) != old:  # type: ignore[union-attr]
            vars(module)[CAST] = new


def own_parts(module: nn.Module) -> list[Any]:
    return [dict.get(module._parameters, key) for weight in quantized_in(module).values() for key in weight.keys]


def is_packed(parameter: Tensor) -> bool:
    """Whether it is a quantized weight of bitsandbytes or torchao, which may report a floating-point dtype."""
    return any(base.__module__.startswith(("bitsandbytes.", "torchao.")) for base in type(parameter).__mro__)


def parts_in(model: nn.Module) -> set[Tensor]:
    """The parameters that are parts of quantized weights. No cast may round them."""
    return {part for module in model.modules() for part in own_parts(module)}
