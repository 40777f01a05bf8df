"""A module whose quantized weights have been taken apart. The parts are ordinary frozen parameters of that module.

So nothing that splits, gathers, saves or recovers parameters knows of quantization. As under torch's parametrizations,
the module gets a subclass of its class, in which the weight is a property.
"""

from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engine.tensor.quantized import DequantizedWeight, refuse_change
from shardwise.errors import ShardwiseError
from shardwise.weights.quantized.format import (
    CAST,
    QUANTIZED,
    Format,
    QuantizedWeight,
    dtype_in,
    note_cast,
    own_parts,
    quantized_in,
)
from shardwise.weights.quantized.keys import foreign_part


class _Linear(torch.autograd.Function):
    """It saves the parts through autograd's hooks, which keep only their places in a gathered buffer."""

    @staticmethod
    def forward(ctx: Any, format: Format, training: bool, x: Tensor, bias: Tensor | None, *parts: Tensor) -> Tensor:
        ctx.format, ctx.dtype, ctx.count = format, x.dtype, len(parts)
        ctx.save_for_backward(*parts)
        return format.linear(x, parts, bias, training=training).detach()  # Of a view, autograd would refuse any edit.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input_grad = ctx.format.input_grad(grad, ctx.saved_tensors, ctx.dtype) if ctx.needs_input_grad[2] else None
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[3] else None
        return None, None, input_grad, bias_grad, *[None] * ctx.count


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    format, keys = self._shardwise_quantized["weight"]
    compute, result = format.dtypes(self, input)
    bias = None if self.bias is None else self.bias.to(compute)
    x, parts = input.to(compute), [self._parameters[key] for key in keys]
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        output = _Linear.apply(format, self.training, x, bias, *parts)
    else:
        output = format.linear(x, parts, bias, training=self.training)
    return output if result is None else output.to(result)


def _weight(name: str, module: Any) -> Tensor:
    format, keys = quantized_in(module)[name]
    return DequantizedWeight.of(format, [module._parameters[key] for key in keys], dtype_in(module, format))


class _QuantizedModule(nn.Module):
    _unquantized_class: type[nn.Module]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in quantized_in(self):
            refuse_change()
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in quantized_in(self):
            refuse_change()
        super().__delattr__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_module, (self._unquantized_class, tuple(quantized_in(self))), self.__getstate__()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        note_cast(self, fn)
        parts = set(own_parts(self))
        return super()._apply(
            lambda each: each.to(fn(each.new_empty(0)).device) if each in parts else fn(each), recurse
        )

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        nn.Module._save_to_state_dict(self, *args, **kwargs)  # bitsandbytes' would add the parts once more.

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        """torch takes a key with a dot for that of a child, and bitsandbytes' hook takes `weight_format` away."""
        for format, keys in quantized_in(self).values():
            state = format.as_parts(state, prefix)
            _require_same_format(state, {prefix + key: self._parameters[key].dtype for key in keys})  # type: ignore[union-attr]
        given, (_, _, missing, unexpected, _) = set(state), args
        nn.Module._load_from_state_dict(self, state, prefix, *args)
        own = given.intersection(prefix + key for key in self._parameters)
        for keys in (missing, unexpected):
            keys[:] = [key for key in keys if key not in own]


def _require_same_format(state: dict[str, Any], own: dict[str, torch.dtype]) -> None:
    """Even with `strict=False`, since one format's bytes or scales would be read as another's."""
    given = {key: value.dtype for key, value in state.items() if isinstance(value, Tensor)}
    cure = "Load ordinary weights before the model is quantized, and quantized ones into one that is quantized alike."
    for key, dtype in own.items():
        if (other := given.get(key, dtype)) != dtype and not (dtype.is_floating_point and other.is_floating_point):
            raise ShardwiseError(f"{key} is quantized to {dtype}, and cannot be loaded from {other}. {cure}")
    if foreign := foreign_part(given, own):
        raise ShardwiseError(f"{foreign} belongs to another quantization than this model's. {cure}")


@cache
def _quantized_class(base: Any, names: tuple[str, ...]) -> type[nn.Module]:
    members: dict[str, Any] = {name: property(partial(_weight, name)) for name in names}
    is_linear = base.forward is nn.Linear.forward or base.forward.__module__.startswith("bitsandbytes.")
    if is_linear and "weight" in names:
        members["forward"] = _linear_forward
    return type(base.__name__, (_QuantizedModule, base), members | {"_unquantized_class": base})


def _new_module(base: Any, names: tuple[str, ...]) -> nn.Module:
    return object.__new__(_quantized_class(base, names))


def as_parameters(weight: nn.Parameter, parts: list[Tensor]) -> list[nn.Parameter]:
    """`weight` itself becomes the first part, so that whoever refers to it keeps no old values alive."""
    made = [nn.Parameter(part.detach(), requires_grad=False) for part in parts]
    become(weight, made[0])
    return [weight, *made[1:]]


def become(tensor: Tensor, other: Tensor) -> None:
    """Give `tensor` the values, class and attributes of `other`, which is then of no use."""
    kind, attributes = type(other), dict(vars(other))
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__ = kind
    vars(tensor).clear()
    vars(tensor).update(attributes)


def hold_parts(module: nn.Module, name: str, format: Format, parts: dict[str, nn.Parameter]) -> None:
    """Put `parts` in place of the module's parameter `name`."""
    _replace(module, (name,), parts, quantized_in(module) | {name: QuantizedWeight(format, tuple(parts))})


def hold_weight(module: nn.Module, name: str, weight: Tensor) -> None:
    """The reverse of `hold_parts`."""
    others = dict(quantized_in(module))
    _replace(module, others.pop(name).keys, {name: weight}, others)


def _replace(module: nn.Module, old: tuple[str, ...], new: Any, weights: dict[str, QuantizedWeight]) -> None:
    attributes, forward = vars(module), type(module).forward
    base: Any = getattr(type(module), "_unquantized_class", type(module))
    table: dict[str, Any] = {}
    for key, parameter in module._parameters.items():
        table |= new if key in old else {key: parameter}
    attributes.update({"_parameters": table, QUANTIZED: weights})
    if not weights:
        del attributes[QUANTIZED]
        attributes.pop(CAST, None)
    module.__class__ = _quantized_class(base, tuple(weights)) if weights else base
    for key, value in attributes.items():  # Accelerate's hooks keep the forward that they have wrapped.
        if isinstance(value, MethodType) and value.__func__ is forward:
            attributes[key] = MethodType(type(module).forward, module)


def restore_weights(modules: list[nn.Module]) -> None:
    """Give plain modules their libraries' own weights again."""
    restored: set[Tensor] = set()
    for module in modules:
        for name, (format, keys) in quantized_in(module).items():
            parts: list[Any] = [module._parameters[key] for key in keys]
            if parts[0] not in restored:  # Or else it is tied to one that has been.
                if (weight := format.rebuild(module, [part.detach() for part in parts])) is None:
                    continue
                become(parts[0], weight)
                restored.add(parts[0])
            hold_weight(module, name, parts[0])
