"""torchao's tensor subclasses, of any kind, through `__tensor_flatten__`."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from shardwise.weights.quantized.format import Format, Parts, is_packed


def is_torchaos(tensor: Tensor) -> bool:
    return is_packed(tensor) and is_traceable_wrapper_subclass(tensor)


def quantizes_inputs(weight: Tensor) -> bool:
    return any(getattr(weight, name, None) is not None for name in ("act_quant_kwargs", "activation_quantization"))


def take_apart(weight: Tensor, name: str) -> tuple[Format, dict[str, Tensor]]:
    parts: dict[str, Tensor] = {}
    return Subclass(weight.shape, weight.dtype, _flatten(weight, name, parts), quantizes_inputs(weight)), parts


class _Leaf(NamedTuple):
    dtype: torch.dtype
    dims: tuple[int, ...]
    """The permutation that gives it its strides again."""


class _Node(NamedTuple):
    kind: Any
    inner: dict[str, "_Node | _Leaf"]
    context: Any
    shape: torch.Size
    stride: tuple[int, ...]


def _flatten(tensor: Any, key: str, parts: dict[str, Tensor]) -> _Node | _Leaf:
    if is_traceable_wrapper_subclass(tensor):
        names, context = tensor.__tensor_flatten__()
        inner = {name: _flatten(getattr(tensor, name), f"{key}.{name}", parts) for name in names}
        return _Node(type(tensor), inner, context, tensor.shape, tensor.stride())
    dims = range(tensor.ndim)
    order = list(dims) if tensor.is_contiguous() else sorted(dims, key=lambda dim: -tensor.stride(dim))
    # Layers may share a small table. And few operations, and no collective, take an 8-bit float.
    part = tensor.detach().permute(order).clone(memory_format=torch.contiguous_format)
    parts[key] = part.view(torch.uint8) if part.is_floating_point() and part.itemsize == 1 else part
    return _Leaf(tensor.dtype, tuple(map(order.index, dims)))


def _unflatten(node: _Node | _Leaf, parts: Iterator[Tensor]) -> Tensor:
    if isinstance(node, _Leaf):
        part = next(parts)
        part = part if type(part) is Tensor else part.as_subclass(Tensor)
        return (part if part.dtype == node.dtype else part.view(node.dtype)).permute(node.dims)
    inner = {name: _unflatten(each, parts) for name, each in node.inner.items()}
    context, device = node.context, next(iter(inner.values())).device
    if isinstance(context, dict):  # An NF4Tensor notes the device that it was made on.
        context = {key: _on(device, value) for key, value in context.items()}
    return node.kind.__tensor_unflatten__(inner, context, node.shape, node.stride)


def _on(device: torch.device, value: Any) -> Any:
    has_device = is_dataclass(value) and isinstance(getattr(value, "device", None), torch.device)
    return replace(value, device=device) if has_device else value


@dataclass(frozen=True, eq=False)
class Subclass(Format):
    tree: _Node | _Leaf
    quantizes_inputs: bool = False

    def dequantize(self, parts: Parts) -> Tensor:
        weight: Any = _unflatten(self.tree, iter(parts))
        if hasattr(weight, "get_original_weight"):
            return weight.get_original_weight()
        if type(weight).dequantize is not Tensor.dequantize:
            return weight.dequantize().to(self.dtype)
        # Some layouts are known only to their kernel.
        identity = torch.eye(self.shape[1], dtype=self.dtype, device=weight.device)
        return nn.functional.linear(identity, weight).T.contiguous()

    def linear(self, x: Tensor, parts: Parts, bias: Tensor | None, *, training: bool) -> Tensor:
        return nn.functional.linear(x, _unflatten(self.tree, iter(parts)), bias)

    def dtypes(self, layer: Any, x: Tensor) -> tuple[torch.dtype, torch.dtype | None]:
        return (x.dtype, None) if torch.is_autocast_enabled(x.device.type) else (self.dtype, x.dtype)

    def rebuild(self, layer: Any, parts: Parts) -> Tensor:
        return nn.Parameter(_unflatten(self.tree, iter(parts)), requires_grad=False)
