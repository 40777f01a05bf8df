"""The user's parameter while it is sharded, with its gradient and hooks, and how it becomes that and plain again."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise.engine.storage.flat import FlatParam, ShardedParam
from shardwise.engine.tensor.elementwise import local_part
from shardwise.engine.tensor.retyping import retype
from shardwise.engine.tensor.scope import Caller, scope
from shardwise.engine.tensor.sharded import (
    Role,
    ShardedTensor,
    make_wrapper,
    read_full,
    refuse_sharded_loss,
    sharded_like,
    to_pickle,
)
from shardwise.engine.tensor.state_dict import StateTensor
from shardwise.engine.tensor.weight import ShardedWeight, detach_alias, sharded_param_of
from shardwise.errors import ShardwiseError

_OWN_ATTRIBUTES = ("_spec", "_shape", "_dtype", "_device")


class ShardedParameter(ShardedWeight, nn.Parameter):
    """Its gradient is kept in its `ShardedParam`, so that reading it can first wait for other ranks' microbatches."""

    _is_parameter = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries make a parameter's replacement as `type(old)(values)`. That is a plain one."""
        plain: Any = next(base for base in cls.__mro__ if not issubclass(base, ShardedTensor))
        return plain(*args, **kwargs)

    @property
    def grad(self) -> Tensor | None:
        param = self._spec.param
        if param.stand_in is not None:
            return param.stand_in.grad
        on_every_rank = scope.callers[-1] is Caller.GRADIENT_READER
        if on_every_rank or param.grad is None:  # One that is there stays there, and waits when its values are used.
            param.flat.runtime.await_gradients(on_every_rank=on_every_rank)
        return param.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        param = self._spec.param
        if param.stand_in is not None:
            param.stand_in.grad = value
            return
        param.flat.runtime.await_gradients()
        if value is None:
            param.grad = None
            param.flat.runtime.note_cleared(param)
        elif value is not param.grad:
            if value.shape != param.shape:
                raise ShardwiseError(f"The gradient of {param.name} must have the shape {list(param.shape)}.")
            part = local_part(value.detach(), self).to(param.values.device, param.flat.grad_dtype)
            param.flat.runtime.note_edit([param])
            param.grad = sharded_like(param, part if part.ndim else part.repeat(len(param.values)), Role.GRADIENT)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """The shard cannot be swapped for other memory. So it is written to, and earlier views get a copy."""
        param = self._spec.param
        if param.stand_in is not None:
            param.stand_in.data = value
        elif value.shape != param.shape and not isinstance(value, ShardedTensor) and not param.flat.runtime.in_pass():
            _resize(param, value)
        elif getattr(value, "_spec", None) is not param.spec or not isinstance(value, ShardedWeight):
            self.require_like(value)
            if isinstance(value, ShardedWeight) and value._spec.param.context is param.context:
                raise ShardwiseError(
                    f"{param.name} cannot share the memory of {value._spec.param.name}, as both are sharded. Tie them "
                    "before shard, or assign a clone() to copy the values."
                )
            for alias in list(param.aliases.values()):
                detach_alias(alias)
            self.detach().copy_(value)

    def register_hook(self, hook: Any) -> RemovableHandle:
        handle = RemovableHandle(self._spec.param.hooks)
        self._spec.param.hooks[handle.id] = hook
        return handle

    def register_post_accumulate_grad_hook(self, hook: Any) -> NoReturn:
        refuse_late_hook(self._spec.param.name)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return memo.setdefault(id(self), self._as_plain(self._device, read_full))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain(torch.device("cpu"), to_pickle).__reduce_ex__(protocol)

    def _as_plain(self, device: torch.device, read: Callable[[ShardedTensor], Tensor]) -> nn.Parameter:
        """A whole copy, of the class and dtype that it had before `shard`."""
        param = self._spec.param
        full = read(state_tensor(param)) if param.stand_in is None else param.stand_in.detach().clone()
        plain = nn.Parameter(full.to(device), self.requires_grad)
        plain.__class__ = param.original_class
        vars(plain).update(user_attributes(param))
        return plain


def state_tensor(param: ShardedParam) -> StateTensor:
    """The parameter as its module's `state_dict` gives it."""
    with torch.inference_mode(False):
        return StateTensor.of(cast(ShardedWeight, param.parameter).narrowed(param.spec, param.shape), param.dtype)


def user_attributes(param: ShardedParam) -> dict[str, Any]:
    """What the user or a library has set on the parameter. Whatever stands for it must have them too."""
    attributes = vars(param.parameter)
    has_any = len(attributes) > len(_OWN_ATTRIBUTES)
    return {key: value for key, value in attributes.items() if key not in _OWN_ATTRIBUTES} if has_any else {}


def to_sharded(param: ShardedParam, late: Callable[[Tensor | None], None] | None = None) -> None:
    """Turn the user's parameter into a `ShardedParameter`. It stays the same object.

    A gradient from a graph that was recorded before now is an error, unless `late` takes it.
    """
    parameter, requires_grad = param.parameter, param.parameter.requires_grad
    param.hooks = cast(Any, parameter._backward_hooks) or OrderedDict()
    backstop: Any = OrderedDict(backstop=partial(_on_direct_gradient, weakref.ref(parameter)))
    parameter._backward_hooks = backstop if late is None else cast(Any, OrderedDict(late=late))
    wrapper = make_wrapper(ShardedTensor, param.spec, param.shape, param.flat.master_dtype, param.context.device)
    vars(parameter).update(vars(wrapper))
    torch._C._swap_tensor_impl(parameter, wrapper.requires_grad_(requires_grad))
    vars(wrapper).clear()
    wrapper.__class__ = Tensor
    parameter.__class__ = _sharded_class(param.original_class)
    parameter._backward_hooks = backstop


def to_unsharded(param: ShardedParam, full: Tensor) -> None:
    """Make the parameter a plain one again."""
    parameter = param.parameter
    torch._C._swap_tensor_impl(parameter, full.requires_grad_(parameter.requires_grad))
    parameter.__class__ = param.original_class
    for name in _OWN_ATTRIBUTES:
        del vars(parameter)[name]
    parameter._backward_hooks = param.hooks


def _resize(param: ShardedParam, value: Tensor) -> None:
    """Make the parameter a plain one, for the model to take in later. A frozen spare holds its place in the flat."""
    to_unsharded(param, value.detach())
    param.parameter, param.grad = nn.Parameter(torch.empty(0), requires_grad=False), None
    to_sharded(param)
    param.context.note_resized()


def retype_shard(flat: FlatParam, dtype: torch.dtype) -> None:
    """As in torch, views from before a cast keep the old memory."""
    for alias in [alias for param in flat.params for alias in param.aliases.values()]:
        detach_alias(alias)
    master, flat.master_dtype = flat.master(), dtype
    flat.store(master)
    for param in flat.params:
        retype(param)


@cache
def _sharded_class(original: type) -> type:
    made = ShardedParameter if original is nn.Parameter else type(original.__name__, (ShardedParameter, original), {})
    # Optimizers and clipping take their fast paths only for the types on these lists.
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        listed = import_module(module)._foreach_supported_types
        listed += [kind for kind in (made, ShardedTensor, ShardedWeight) if kind not in listed]
    return made


def refuse_late_hook(name: str) -> NoReturn:
    raise ShardwiseError(
        f"{name} cannot have a post-accumulate hook: a sharded gradient is complete only when backward has ended. "
        "Do that work after backward(), or use register_hook."
    )


def _on_direct_gradient(parameter: weakref.ref[Tensor], grad: Tensor | None) -> Tensor | None:
    if grad is None or (param := sharded_param_of(parameter())) is None:
        return None
    return param.apply_hooks(grad) if param.is_captured else refuse_sharded_loss(param.name)
