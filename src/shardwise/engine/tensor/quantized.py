"""What `layer.weight` gives for a quantized weight: a tensor of its shape, which each operation dequantizes anew.

Its views stay quantized. So autograd, which saves such a view, keeps no more than the parts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shardwise.engine.storage.flat import origin_of
from shardwise.engine.tensor.sharded import ShardedTensor, read_full
from shardwise.errors import ShardwiseError
from shardwise.weights.quantized.format import Format, Parts

_aten = torch.ops.aten


class View(NamedTuple):
    """All of a `DequantizedWeight` but its parts."""

    format: Format
    like: Tensor
    """On the meta device."""
    steps: tuple[tuple[Any, Sequence[Any], dict[str, Any]], ...] = ()
    """The operations that lead from the whole weight to it."""

    @staticmethod
    def of(format: Format) -> "View":
        return View(format, torch.empty(format.shape, dtype=format.dtype, device="meta"))

    def then(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "View":
        return View(self.format, func(self.like, *args, **kwargs), (*self.steps, (func, args, kwargs)))


class DequantizedWeight(Tensor):
    shown: View
    parts: Parts

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, shown: View, parts: Parts) -> "DequantizedWeight":
        like, device = shown.like, parts[0].device
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        self.shown, self.parts = shown, parts
        return self

    @classmethod
    def of(cls, format: Format, parts: Parts, dtype: torch.dtype) -> "DequantizedWeight":
        """It has `dtype`, but within a pass the compute dtype, as any weight does."""
        shown, origin = View.of(format), None if isinstance(parts[0], ShardedTensor) else origin_of(parts[0])
        if origin:
            dtype = origin[0].context.options.precision.compute or dtype
        if dtype != format.dtype:
            shown = shown.then(_aten._to_copy.default, (), {"dtype": dtype})
        weight = cls(shown, parts)
        vars(weight).update(format.attributes(), _is_param=True)
        return weight

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        refuse_change()

    def __setattr__(self, name: str, value: Any) -> None:
        """Each read of `layer.weight` makes another object, so unfreezing one would train nothing."""
        if name == "requires_grad" and value and vars(self).get("_is_param"):
            raise ShardwiseError(
                "A quantized weight cannot be trained. Put LoRA on its layer, or keep that layer from being quantized: "
                "with quantize=, unfreeze it before shard."
            )
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    @property
    def quant_state(self) -> NoReturn:
        """PEFT asks for bitsandbytes' state only in order to merge."""
        refuse_change()

    SCB = quant_state

    def dequantize(self) -> Tensor:
        """A plain tensor. Between passes, this rank reads the parts alone."""
        if self.is_meta:
            return torch.empty_like(self.shown.like)
        parts = [read_full(each).to(self.device) if isinstance(each, ShardedTensor) else each for each in self.parts]
        weight = self.shown.format.dequantize(parts)
        for func, args, kwargs in self.shown.steps:
            weight = func(weight, *args, **kwargs)
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"A quantized weight of shape {list(self.shape)}, {self.dtype}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dequantize()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, schema = kwargs or {}, func._schema
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        tree_map_only(cls, lambda weight: weight.is_meta or refuse_change(), written)
        if args and isinstance(args[0], cls) and (view := args[0]._viewed(func, args[1:], kwargs)) is not None:
            return view
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return func(*args, **kwargs)

    def _viewed(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "DequantizedWeight | None":
        shown, parts = self.shown, self.parts
        is_gathered = not isinstance(parts[0], ShardedTensor) and origin_of(parts[0]) is not None
        is_cast = func is _aten._to_copy.default and kwargs.keys() == {"dtype"} and is_gathered  # As by autocast.
        if func is _aten.select.int and not args[0] and is_gathered and (expert := self._expert(args[1])) is not None:
            return expert
        is_view = func.is_view and isinstance(func._schema.returns[0].type, torch.TensorType)
        if not (is_cast or is_view) or any(
            isinstance(each, Tensor | torch.device) for each in (*args, *kwargs.values())
        ):
            return None
        return DequantizedWeight(shown.then(func, args, kwargs), parts)

    def _expert(self, index: int) -> "DequantizedWeight | None":
        """One of a stack, without dequantizing the others."""
        steps, format = self.shown.steps, self.shown.format
        if not format.is_stack or any(func is not _aten._to_copy.default for func, _, _ in steps):
            return None
        format, parts = format.select(self.parts, range(len(self))[index])
        shown = View.of(format)
        for step in steps:
            shown = shown.then(*step)
        return DequantizedWeight(shown, parts)


def refuse_change() -> NoReturn:
    raise ShardwiseError(
        "A quantized weight cannot be edited, replaced or merged into once shard has taken it. For a merged model, "
        "call shardwise.export(path, model). shardwise.unshard(model) gives bitsandbytes and torchao their layers back."
    )
