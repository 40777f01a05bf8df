"""Changes to torch, and to other libraries, for what no hook on a model can reach. None changes a plain model's run."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.autograd.function import _SingleLevelFunction

from shardwise.comm import counting_barriers
from shardwise.comm.streams import on_switching_stream
from shardwise.context_parallel import whole_for
from shardwise.diagnosis.collectives import BLOCKING, PAIRWISE, not_counted, timed_as_waiting
from shardwise.engine.modules.libraries import with_address
from shardwise.engine.modules.saving import patch_saving
from shardwise.engine.modules.tables import is_sharded_module
from shardwise.engine.runtime.unit import wait_for_units_in_use
from shardwise.engine.spec.optimizers import stepped_by
from shardwise.engine.storage.context import uncompiled
from shardwise.engine.storage.samples import LossScaling
from shardwise.engine.tensor.scope import Caller, scoped
from shardwise.engine.tensor.sharded import ShardedTensor, assign_to_plain
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import ShardwiseError
from shardwise.weights.wrappers import is_data_parallel

TakeIn = Callable[[list[Tensor]], None]


@cache
def patch_streams() -> None:
    on_switching_stream(wait_for_units_in_use)


@cache
def patch_torch(take_in: TakeIn) -> torch.library.Library:
    """`take_in` gets the parameters whose gradients are about to be clipped or unscaled, as some may be new ones."""
    patch_saving()
    nn.Module._save_to_state_dict = _saving_borrowed(nn.Module._save_to_state_dict)  # type: ignore[method-assign]
    _patch_collectives()
    nn.modules.module.register_module_module_registration_hook(_check_new_child)
    _apply_function.__name__ = "apply"  # By which torch.compile knows an alias, as in `fused = Fused.apply`.
    _SingleLevelFunction.apply = classmethod(_apply_function)  # type: ignore[attr-defined]
    # From torch 2.14, Function names its C base's `apply` directly, which would pass over the class between them.
    if vars(torch.autograd.Function).get("apply") is vars(torch._C._FunctionBase)["apply"]:
        del torch.autograd.Function.apply
    for name in ("step", "unscale_"):
        setattr(GradScaler, name, scoped(_starting_scaler(take_in, getattr(GradScaler, name)), Caller.GRADIENT_READER))
    GradScaler.scale = _counting_scalings(GradScaler.scale)  # type: ignore[method-assign]
    # Scripts import these two by name, so the function within torch's own decorator is replaced.
    for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
        replace_wrapped(clip, partial(_clipping, take_in))
    library = torch.library.Library("aten", "IMPL")  # The cache keeps it, and so its kernel, alive.
    library.impl("_has_compatible_shallow_copy_type", _before_data_assignment, "PythonTLSSnapshot")
    return library


def _patch_collectives() -> None:
    dist = torch.distributed
    replace_wrapped(dist.barrier, lambda barrier: uncompiled(timed_as_waiting(counting_barriers(barrier))))
    for name in BLOCKING:
        replace_wrapped(getattr(dist, name, None), lambda collective: uncompiled(timed_as_waiting(collective)))
    for name in PAIRWISE:
        setattr(dist.ProcessGroup, name, uncompiled(not_counted(getattr(dist.ProcessGroup, name))))


def replace_wrapped(decorated: Any, wrap: Callable[[Any], Any]) -> None:
    """Wrap the function within a decorated one, so that references to that which were taken earlier see the change."""
    for cell in getattr(decorated, "__closure__", None) or ():
        if cell.cell_contents is (inner := vars(decorated).get("__wrapped__", decorated)):
            cell.cell_contents = wrap(inner)


class _ScopedProperty(property):
    def __get__(self, module: Any, owner: type | None = None) -> Any:
        is_sharded = module is not None and is_sharded_module(module)
        return (scoped(super().__get__, Caller.MODEL) if is_sharded else super().__get__)(module, owner)


def patch_dtype_property(module: nn.Module) -> None:
    """Libraries cast inputs to `model.dtype`, so it must not report the masters'. No instance can shadow a property."""
    for base in type(module).__mro__:
        if type(found := vars(base).get("dtype")) is property:
            base.dtype = _ScopedProperty(found.fget, found.fset, found.fdel)  # type: ignore[attr-defined]


def _saving_borrowed(save: Callable[..., None]) -> Callable[..., None]:
    """A module may have a weight that is tied to another model's, whose hooks do not reach it."""

    @wraps(save)
    def saved(self: nn.Module, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        save(self, destination, prefix, keep_vars)
        for name, parameter in () if keep_vars else self._parameters.items():
            if sharded_param_of(parameter):
                destination[prefix + name] = with_address(destination[prefix + name])

    return saved


def _before_data_assignment(target: Tensor, value: Tensor) -> bool:
    """`target.data = value` asks only this of `value`. It runs only where a Python subclass or mode is involved."""
    if isinstance(value, ShardedTensor) and not isinstance(target, ShardedTensor):
        assign_to_plain(value)
    return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(target, value)


def _clipping(take_in: TakeIn, clip: Callable[..., Any]) -> Callable[..., Any]:
    reading = scoped(clip, Caller.GRADIENT_READER)

    @wraps(clip)
    def run(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            # torch warns of a generator that is empty, and so is given that one.
            listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            take_in(listed)
            parameters = listed or parameters
        return reading(parameters, *args, **kwargs)

    return run


def _starting_scaler(take_in: TakeIn, method: Callable[..., Any]) -> Callable[..., Any]:
    """A scaler starts when it first scales a loss, and a rank with no microbatch has had none."""

    @wraps(method)
    def started(self: GradScaler, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        take_in(stepped_by(optimizer))
        params = filter(None, map(sharded_param_of, stepped_by(optimizer)))
        if self.is_enabled() and self._scale is None and (param := next(params, None)):
            self.scale(torch.zeros((), device=param.context.device))
        return method(self, optimizer, *args, **kwargs)

    return started


def _counting_scalings(scale: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(scale)
    def counted(self: GradScaler, outputs: Any) -> Any:
        if not torch.compiler.is_compiling():
            LossScaling.count += self.is_enabled()
        return scale(self, outputs)

    return counted


def _check_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or child is parent._modules.get(name):
        return
    if is_data_parallel(parent) and any(map(sharded_param_of, child.parameters())):
        raise ShardwiseError(
            f"A sharded model cannot be wrapped in {type(parent).__name__}: it already averages its gradients. "
            "Use it as it is. For whole copies on every rank, call shardwise.shard(model, strategy='none')."
        )


@uncompiled  # Dynamo would fail on this frame, which it meets if the function has a graph break.
def _apply_function(cls: type, *args: Any, **kwargs: Any) -> Any:
    """An autograd.Function takes its inputs without consulting them, so nothing else would gather a weight for it."""
    if not torch.compiler.is_compiling():
        args = tuple([_as_input(cls, arg) for arg in args])
        kwargs = {key: _as_input(cls, arg) for key, arg in kwargs.items()}
    return super(_SingleLevelFunction, cls).apply(*args, **kwargs)  # type: ignore[misc]


@uncompiled
def _as_input(function: type, value: Any) -> Any:
    return value.unsharded(function.__name__) if isinstance(value, ShardedTensor) else whole_for(function, value)
