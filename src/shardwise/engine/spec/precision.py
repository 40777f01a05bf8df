"""Which dtype each parameter is kept in, computes and is reduced in, and which inputs are cast to match."""

import math
import re
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shardwise.errors import ShardwiseError
from shardwise.weights.quantized.format import parts_in, quantized_in

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
InputCast = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Arguments | None]
"""A forward pre-hook."""


@dataclass(frozen=True, kw_only=True)
class Precision:
    """Mixed precision. Whatever is chosen here, a trainable 16-bit parameter has an fp32 master.

    Args:
        compute: The dtype of weights in forward and backward. None keeps each parameter's own.
        reduce: The dtype in which ranks add up gradients. float64 and complex gradients keep theirs.
        grad: The dtype in which the gradients of fp32 masters are kept. None is fp32. bf16 needs `shardwise.AdamW`.
        residual: Keep each master as its bf16 weight and 16 more bits, not beside it. Needs `shardwise.AdamW`.
        buffer: The dtype of floating-point buffers. None leaves them alone.
        cast_inputs: What is cast to `compute`. "auto": the inputs of torch.nn's layers with weights, and the model's
            first tensor unless it is one number per sample, such as a timestep. True: also every input of every unit.
        keep_fp32: Modules that compute in fp32 all the same. "auto": the model's `_keep_in_fp32_modules`. Or a
            sequence of module names, or False.
    """

    compute: torch.dtype | None = None
    reduce: torch.dtype = torch.float32
    grad: torch.dtype | None = None
    residual: bool = False
    buffer: torch.dtype | None = None
    cast_inputs: bool | Literal["auto"] = "auto"
    keep_fp32: bool | Literal["auto"] | tuple[str, ...] = "auto"

    def __post_init__(self) -> None:
        for name in ("compute", "reduce", "buffer"):
            dtype = getattr(self, name)
            if dtype not in FLOATS and (dtype is not None or name == "reduce"):
                raise ShardwiseError(f"Precision({name}=...) takes {', '.join(map(str, FLOATS))}, not {dtype!r}.")
        if self.grad not in (None, torch.float32, torch.bfloat16):
            raise ShardwiseError(f"Precision(grad=...) takes torch.float32 or torch.bfloat16, not {self.grad!r}.")
        if self.residual and self.compute not in (None, torch.bfloat16):
            raise ShardwiseError(f"residual=True works with compute=torch.bfloat16 only, not {self.compute}.")
        if self.cast_inputs not in ("auto", True, False):
            raise ShardwiseError(f"cast_inputs is 'auto', True or False, not {self.cast_inputs!r}.")
        if isinstance(self.keep_fp32, list | tuple | set) and all(isinstance(name, str) for name in self.keep_fp32):
            object.__setattr__(self, "keep_fp32", tuple(sorted(self.keep_fp32)))
        elif self.keep_fp32 not in ("auto", True, False):
            raise ShardwiseError(f"keep_fp32 is 'auto', False or a list of module names, not {self.keep_fp32!r}.")

    def for_model(self, model: nn.Module) -> "Precision":
        """A residual goes with bf16 weights, so for a model that has none it implies them."""
        if self.residual and all(parameter.dtype != torch.bfloat16 for parameter in model.parameters()):
            return replace(self, compute=torch.bfloat16)
        return self

    def has_residual(self, master: torch.dtype, compute: torch.dtype) -> bool:
        return self.residual and (master, compute) == (torch.float32, torch.bfloat16)

    def gradient_dtype(self, master: torch.dtype) -> torch.dtype:
        return self.grad if self.grad and master == torch.float32 else master

    def reduce_dtype(self, master: torch.dtype) -> torch.dtype:
        return master if master == torch.float64 or master.is_complex else self.reduce

    def narrow_dtype(self, master: torch.dtype, compute: torch.dtype) -> torch.dtype | None:
        """The 16-bit dtype that holds one backward's gradients exactly, where their sums are taken in fp32."""
        return (
            compute
            if compute.is_floating_point and compute.itemsize == 2 and self.reduce_dtype(master) == torch.float32
            else None
        )

    def compute_dtypes(self, model: nn.Module) -> dict[nn.Parameter, torch.dtype]:
        dtypes = {parameter: parameter.dtype for parameter in model.parameters()}
        if self.compute is None:
            return dtypes
        dtypes |= {parameter: self.compute for parameter in dtypes if parameter.dtype in FLOATS}
        if self.compute.itemsize == 2:
            patterns = [re.compile(rf"(^|\.){name}($|\.)") for name in self._fp32_names(model)]
            for name, parameter in model.named_parameters(remove_duplicate=False):
                if parameter.dtype in FLOATS and any(pattern.search(name) for pattern in patterns):
                    dtypes[parameter] = torch.float32
        for module in model.modules():
            if _has_running_statistics(module):  # Its kernel wants weights and statistics in one dtype.
                statistics = self.buffer or module.get_buffer("running_mean").dtype
                dtypes |= dict.fromkeys(module.parameters(recurse=False), statistics)
        return dtypes | {part: part.dtype for part in dtypes.keys() & parts_in(model)}

    def _fp32_names(self, model: nn.Module) -> set[str]:
        if isinstance(self.keep_fp32, tuple):
            return set(map(re.escape, self.keep_fp32))
        lists = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict") if self.keep_fp32 else ()
        return {name for module in model.modules() for key in lists for name in getattr(module, key, None) or ()}

    def input_cast(
        self, module: nn.Module, own: set[torch.dtype], *, is_model: bool, is_unit: bool
    ) -> InputCast | None:
        """What to do to the inputs of `module`, whose own parameters compute in the dtypes `own`."""
        if not self.cast_inputs:
            return None
        if self.compute is None:
            # An input that was cast to match a master would be an error here, so casting it changes no result.
            is_product = type(module) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
            has_master = any(p.requires_grad and p.dtype != master_dtype(p.dtype) for p in module.parameters(False))
            return _cast_all(*own) if is_product and has_master and len(own) == 1 else None
        if isinstance(module, nn.Linear) and quantized_in(module):
            return _cast_all(self.compute)
        if len(own) == 1 and own <= set(FLOATS) and type(module).forward.__module__.startswith("torch.nn.modules"):
            (dtype,) = own
            return None if _has_running_statistics(module) and dtype == torch.float32 else _cast_all(dtype)
        if is_unit and self.cast_inputs is True:
            return _cast_all(self.compute)
        return _cast_first(self.compute) if is_model else None


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a trainable parameter of `dtype` is kept in."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


class Kind(NamedTuple):
    """What the parameters of one flat buffer have in common."""

    trainable: bool
    master: torch.dtype
    compute: torch.dtype


def group_by_kind(
    params: Iterable[nn.Parameter], compute: dict[nn.Parameter, torch.dtype], trained: Container[Tensor] = ()
) -> dict[Kind, list[nn.Parameter]]:
    """Divide a unit's parameters among its flat buffers.

    `compute` is what `Precision.compute_dtypes` returns. Those in `trained` have masters even if they are frozen.
    """
    groups: dict[Kind, list[nn.Parameter]] = {}
    for parameter in params:
        is_trained = parameter.requires_grad or parameter in trained
        master = master_dtype(parameter.dtype) if is_trained else parameter.dtype
        groups.setdefault(Kind(is_trained, master, compute[parameter]), []).append(parameter)
    return groups


def _has_running_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase) and module.running_mean is not None


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.dtype is not dtype and tensor.is_floating_point() else tensor


@cache  # One function for all layers, so that compiled blocks share their graph.
def _cast_all(dtype: torch.dtype) -> InputCast:
    def cast_all(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if not kwargs and len(args) == 1 and isinstance(args[0], Tensor):
            return None if args[0].dtype is dtype else ((_cast(dtype, args[0]),), kwargs)
        return tree_map_only(Tensor, lambda tensor: _cast(dtype, tensor), (args, kwargs))

    return cast_all


def _cast_first(dtype: torch.dtype) -> InputCast:
    def cast_first(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        if first is None or math.prod(first.shape[1:]) <= 1:
            return args, kwargs
        cast = _cast(dtype, first)
        return tuple(cast if a is first else a for a in args), {k: cast if v is first else v for k, v in kwargs.items()}

    return cast_first
