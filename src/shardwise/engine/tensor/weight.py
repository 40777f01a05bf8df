"""A weight between passes, and when a use of it is a reason to gather it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shardwise.engine.spec.residual import join_master
from shardwise.engine.storage.context import uncompiled
from shardwise.engine.storage.flat import ShardedParam, ShardSpec
from shardwise.engine.storage.values import Record
from shardwise.engine.tensor.ops import Function, classify_function, instances_in, written_by
from shardwise.engine.tensor.retyping import promote
from shardwise.engine.tensor.scope import Caller, scope
from shardwise.engine.tensor.sharded import NeedsFullTensorError, Role, ShardedTensor, make_wrapper, refuse
from shardwise.engine.tensor.state_dict import StateTensor
from shardwise.engine.tensor.views import guard_views
from shardwise.errors import ShardwiseError


class ShardedWeight(ShardedTensor):
    """A parameter or a view of one. It gathers in `__torch_function__`, so that autograd sees the gathered weight."""

    _role = Role.WEIGHT
    _is_parameter = False
    _is_detached = False
    """It came from `.data` or `detach`, which is how a model's methods update weights."""

    @property
    def _local(self) -> Tensor:  # type: ignore[override]
        param = self._spec.param
        return param.values if self._spec is param.spec else param.values[self._spec.region_in(param.spec)]

    @property
    def _record(self) -> Record | None:  # type: ignore[override]
        return self._spec.param.record

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        """That of the tensor which the caller would compute with."""
        param = self._spec.param
        if param.context.casts and param in param.context.casts:
            return param.context.casts[param].compute if param.flat.runtime.in_pass() else param.dtype
        if param.stand_in is None and param.flat.runtime.in_pass():
            return param.flat.compute_dtype
        return (
            param.dtype if param.stand_in is not None or scope.callers[-1] is Caller.MODEL else param.flat.master_dtype
        )

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, kwargs = classify_function(func), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function.is_metadata:
                return _metadata(function, func, args, kwargs)
            tensors = instances_in([*args, *kwargs.values()], ShardedTensor)
            weights = [tensor for tensor in tensors if isinstance(tensor, ShardedWeight)]
            if not (stood_in := {id(weight) for weight in weights if weight._spec.param.stand_in is not None}):
                if func is torch.autograd.grad:
                    return _own_gradients(weights, args, kwargs)
                is_read = len(weights) == len(tensors) and function.name != "backward"
                is_read = is_read and not instances_in(written_by(function, args, kwargs), ShardedTensor)
                if not (is_read and _wants_unsharded(function, weights)):
                    try:
                        return func(*args, **kwargs)
                    except NeedsFullTensorError:
                        if not (is_read and may_gather(weights[0]._spec.param)):
                            raise
        args, kwargs = tree_map_only(
            ShardedWeight, lambda w: w._gathered() if not stood_in or id(w) in stood_in else w, (args, kwargs)
        )
        return guard_views(func(*args, **kwargs))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        detach_alias(self)
        self.data = value

    def detach(self) -> Tensor:
        alias: Any = super().detach()
        if isinstance(alias, ShardedWeight):
            alias._is_detached = True
        return alias

    def elements(self) -> Tensor:
        residual, spec = self._spec.param.residual, self._spec
        return self._local if residual is None else join_master(self._local, residual[spec.region_in(spec.param.spec)])

    def unsharded(self, doing: str) -> Tensor:
        return self._gathered() if may_gather(self._spec.param) else refuse(self, doing)

    def for_reading(self, doing: str) -> Tensor:
        param = self._spec.param
        is_for_model = param.stand_in is not None or param.flat.runtime.in_pass() or scope.callers[-1] is Caller.MODEL
        return self._gathered() if is_for_model else super().for_reading(doing)

    def narrowed(self, spec: ShardSpec, shape: torch.Size) -> ShardedTensor:
        view = make_wrapper(ShardedWeight, spec, shape, spec.param.flat.master_dtype, self._device)
        spec.param.aliases[id(view)], view._is_detached = view, self._is_detached
        return view

    def data_ptr(self) -> Any:
        param = self._spec.param
        if scope.compares_addresses and param.stand_in is None:
            return StateTensor.of(self, param.dtype).data_ptr()
        is_for_model = param.stand_in is not None or param.flat.runtime.in_pass()
        return self._gathered().data_ptr() if is_for_model else super().data_ptr()

    def _gathered(self) -> Tensor:
        spec, param = self._spec, self._spec.param
        full = param.flat.runtime.unsharded_weight(param) if param.stand_in is None else param.stand_in
        is_rounded = full.dtype != param.flat.master_dtype and param.stand_in is None
        if is_rounded and scope.callers[-1] is Caller.MODEL and not param.flat.runtime.in_pass():
            scope.rounded.add(param)
        if self is param.parameter:
            return full
        full = full if torch.is_grad_enabled() and self.grad_fn is not None else full.detach()
        return guard_views(full.view(-1)[spec.offset : spec.offset + spec.numel].view(self._shape))


def _metadata(function: Function, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not function.name.startswith("requires_grad") or (param := sharded_param_of(args[0])) is None:
        return func(*args, **kwargs)
    if param.stand_in is not None:
        return func(param.stand_in, *args[1:], **kwargs)
    result = func(*args, **kwargs)
    if function.is_in_place and args[0].requires_grad:
        promote(param.flat)
    return result


def _wants_unsharded(function: Function, weights: list[ShardedWeight]) -> bool:
    """Whether to gather even for a function that could run on the shards."""
    runtime = weights[0]._spec.param.flat.runtime
    if function.name == "detach" or (function.name == "__getitem__" and not runtime.in_pass()):
        return False  # A sharded view can still be gathered later, and an edit through it takes effect.
    is_recorded = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
    is_copy = function.name == "cpu" or (function.name == "clone" and not is_recorded)
    if is_copy and not runtime.in_pass() and (param := weights[0]._spec.param).flat.compute_dtype != param.dtype:
        return False  # A method that keeps or saves a weight wants all its bits.
    if runtime.in_pass() or (scope.callers[-1] is Caller.MODEL and not all(each._is_detached for each in weights)):
        return True
    return is_recorded and runtime.backward_pending and not function.name.endswith("_like")


def may_gather(param: ShardedParam) -> bool:
    is_for_model = param.flat.runtime.in_pass() or scope.callers[-1] is Caller.MODEL
    return is_for_model or param.stand_in is not None or (param.context.ran_since_step and scope.optimizer is None)


def sharded_param_of(tensor: Any) -> ShardedParam | None:
    return tensor._spec.param if isinstance(tensor, ShardedWeight) and tensor._is_parameter else None


def detach_alias(alias: Any) -> None:
    """Give a view of a weight a copy of its own."""
    alias._spec.param.aliases.pop(id(alias))
    with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
        copy = alias.clone()
    alias.__class__ = ShardedTensor
    alias._local, alias._record, alias._role = copy._local, copy._record, Role.OTHER


def _own_gradients(weights: list[ShardedWeight], args: Any, kwargs: dict[str, Any]) -> Any:
    """`torch.autograd.grad`. As under DDP, the result is not averaged, so it is refused where it could be an update."""
    params = [weight._spec.param for weight in weights]
    trainable = {sharded_param_of(each) for each in params[0].context.module.parameters() if each.requires_grad}
    if kwargs.get("create_graph") or trainable <= {*params} or not all(map(sharded_param_of, weights)):
        raise ShardwiseError(
            f"torch.autograd.grad cannot return the gradient of the sharded {params[0].name} with create_graph, for a "
            "view, or along with all the model's others. Call backward() and read .grad, or do it inside "
            "shardwise.gathered(model)."
        )
    try:
        for param in params:
            param.is_captured = True
        return torch.autograd.grad(*args, **kwargs)
    finally:
        for param in params:
            param.is_captured = False
