"""Hooks on every optimizer's step. For one that holds sharded parameters, the step is a sync point."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwise.diagnosis.recorder import recorder
from shardwise.engine.model.changes import take_in_changes, wrapped_beside
from shardwise.engine.model.integrity import require_intact
from shardwise.engine.model.lookup import RETIRED, by_coordinator, refuse_if_gathered, replicated_in, sharded_params_in
from shardwise.engine.model.optimizer_state import shard_state, state_segments
from shardwise.engine.model.per_tensor.ownership import ownership_of, with_all_state
from shardwise.engine.model.per_tensor.update import PerTensorStep, PreparedUpdate, running
from shardwise.engine.model.publishing import loading_shards, newly_loaded, publish, records_by_journal
from shardwise.engine.model.sharded_model import model_of, models_of
from shardwise.engine.modules.patches import replace_wrapped
from shardwise.engine.spec.optimizers import innermost, is_per_tensor, require_shardable, stepped_by
from shardwise.engine.storage.context import profiled
from shardwise.engine.storage.flat import FlatParam, ShardedParam
from shardwise.engine.tensor.scope import scope
from shardwise.engine.tensor.sharded import ShardedTensor
from shardwise.errors import ShardwiseError

_labels: weakref.WeakKeyDictionary[Optimizer, ExitStack] = weakref.WeakKeyDictionary()
"""For each optimizer that has had sharded parameters, the profiler label of its update while that runs."""
_own_steps: dict[Callable[..., Any], Callable[..., Any]] = {}
"""For the `step` of each of their classes, the code within torch's wrapper for the hooks."""
prepared_updates: dict[Optimizer, PreparedUpdate] = {}
"""What each optimizer is to use in the step that it is making alone."""


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    Optimizer.load_state_dict = loading_shards(Optimizer.load_state_dict)  # type: ignore[method-assign]
    Optimizer.__getstate__ = with_all_state(Optimizer.__getstate__)  # type: ignore[method-assign]


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if running.optimizer is not None:
        _require_plain(optimizer)
        return None
    take_in_changes(stepped_by(optimizer))
    if not (params := prepare_step(optimizer)):
        _check_wrappers(optimizer)
        return None
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _begin_update(optimizer, params)
        return None

    def closure_then_update() -> Any:
        loss = closure()
        _begin_update(optimizer, params)
        return loss

    if len(args) > 1:
        return (args[0], closure_then_update, *args[2:]), kwargs
    return args, kwargs | {"closure": closure_then_update}


def _require_plain(optimizer: Optimizer) -> None:
    if sharded_params_in(stepped_by(optimizer)):
        raise ShardwiseError(
            f"{type(running.optimizer).__name__} steps a {type(optimizer).__name__} that has parameter groups of its "
            "own. Leave the outer one out of shardwise.per_tensor, and pass it those within that need whole tensors."
        )


def _check_wrappers(optimizer: Optimizer) -> None:
    """An optimizer with no sharded parameters may train a plain module around a sharded one. Ranks must then agree."""
    plain = replicated_in(stepped_by(optimizer))
    for coordinator in by_coordinator(sharded_params_in(wrapped_beside(plain))):
        coordinator.sync_point(f"{type(optimizer).__name__}.step() for a module around a sharded one", plain=plain)


@cache
def _intercept(step: Callable[..., Any]) -> None:
    """Replace the function within torch's wrapper for the hooks. No hook can stand in for it, or see it raise."""

    def watched(inner: Callable[..., Any]) -> Callable[..., Any]:
        _own_steps[step] = inner

        @wraps(inner)
        def run(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            try:
                if _steps_on_owners(optimizer):
                    return _step_on_owners(optimizer, inner, args, kwargs)
                return inner(optimizer, *args, **kwargs)
            except BaseException:
                if optimizer in scope.callers:
                    _after_step(optimizer, args, kwargs)
                raise

        return run

    replace_wrapped(step, watched)


@torch.compiler.disable
def _steps_on_owners(optimizer: Optimizer) -> bool:
    is_outermost = running.optimizer is None and innermost(optimizer) is optimizer and is_per_tensor(optimizer)
    return is_outermost and bool(sharded_params_in(stepped_by(optimizer)))


@torch.compiler.disable
def _step_on_owners(
    optimizer: Optimizer, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    closure, loss = args[0] if args else kwargs.get("closure"), None
    if callable(closure):
        with torch.enable_grad():
            loss = closure()
        args, kwargs = ((None, *args[1:]), kwargs) if args else (args, kwargs | {"closure": None})
    ownership = ownership_of(optimizer)
    assert ownership is not None
    ownership.withdraw()
    update = PerTensorStep(optimizer, ownership, lambda each: step(each, *args, **kwargs))
    if optimizer in prepared_updates:
        update.apply(prepared_updates[optimizer])
    else:
        update.run()
    return loss


def needs_other_ranks(optimizer: Optimizer) -> bool:
    """Whether its step exchanges tensors, so that it can step alone only with the result of `prepare_update`."""
    return is_per_tensor(optimizer) or hasattr(optimizer, "prepare_update")


def prepare_update(optimizer: Optimizer) -> PreparedUpdate:
    """Collective, after `sync_point_for_step`. It changes no weight and no state."""
    optimizer = innermost(optimizer)
    if ownership := ownership_of(optimizer):
        return PerTensorStep(optimizer, ownership, _own_steps[type(optimizer).step]).prepare()
    return optimizer.prepare_update()  # type: ignore[attr-defined]


def prepare_step(optimizer: Optimizer) -> list[ShardedParam]:
    """Refuse a step that would be wrong, and return the sharded parameters. Local."""
    parameters = stepped_by(optimizer)
    refuse_if_gathered(parameters, "An optimizer's step")
    if any(RETIRED in vars(parameter) for parameter in replicated_in(parameters)):
        raise ShardwiseError(
            "This optimizer was made inside shardwise.gathered, from full parameters that the model no longer has. "
            "Make it outside that block."
        )
    params = sharded_params_in(parameters)
    if optimizer in _labels and is_per_tensor(optimizer):
        shard_state(optimizer)  # It raises if the owners are out of reach.
    elif optimizer in _labels:
        _refuse_orphaned_state(optimizer)
    if not params:
        return params
    require_shardable(optimizer)
    for each in (optimizer, innermost(optimizer)):
        _intercept(type(each).step)
    _labels.setdefault(optimizer, ExitStack())
    for flat in dict.fromkeys([param.flat for param in params]):
        _check_can_update(optimizer, flat)
    shard_state(optimizer)
    return params


def _check_can_update(optimizer: Optimizer, flat: FlatParam) -> None:
    flat.context.require_sharded()
    if flat.context.on_host and not flat.context.options.offload:
        raise ShardwiseError("An optimizer cannot step inside shardwise.offloaded. Do it after that block.")
    is_narrow = flat.residual is not None or flat.grad_dtype != flat.master_dtype
    if is_narrow and not (is_per_tensor(optimizer) or getattr(optimizer, "handles_narrow_state", False)):
        option = "grad=torch.bfloat16" if flat.residual is None else "residual=True"
        raise ShardwiseError(
            f"{type(optimizer).__name__} cannot update the masters of a model with Precision({option}). Use "
            "shardwise.AdamW, or leave that option out. Or pass the optimizer to shardwise.per_tensor, which sends it "
            "fp32 masters in each step."
        )


def _begin_update(optimizer: Optimizer, params: list[ShardedParam]) -> None:
    if not model_of(params[0]).coordinator.is_committed:
        sync_point_for_step(optimizer, params)
    for model in models_of(params):
        if model.checksums is not None:
            model.checksums.before_step(optimizer, params)
        model.before_update()
    for journal, records in records_by_journal(params, [optimizer]).items():
        journal.withdraw(records)
    scope.enter_step(optimizer)
    recorder.enter("update")
    _labels[optimizer].close()
    units = ", ".join(dict.fromkeys([param.flat.unit_name for param in params]))
    _labels[optimizer].enter_context(profiled("update", units))


def sync_point_for_step(optimizer: Optimizer, params: list[ShardedParam]) -> None:
    """Wait for all ranks' gradients, check that all are about to make the same update, and sync the buffers."""
    models = models_of(params)
    rates = [group["lr"] for group in optimizer.param_groups if isinstance(group.get("lr"), float)]
    call = f"{type(optimizer).__name__}.step() for {params[0].name} (flat {params[0].flat.operation})"
    call += f" with lr {', '.join(map(str, dict.fromkeys(rates)))}"
    call += " after load_state_dict" * (optimizer in newly_loaded)
    if ownership := ownership_of(optimizer):
        call += f" on whole tensors ({ownership.describe()})"
    for coordinator, own in by_coordinator(params).items():
        coordinator.sync_point(call, params=own, plain=replicated_in(stepped_by(optimizer)))
    require_intact(models)
    for model in models:
        model.sync_buffers()


@torch.compiler.disable
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if running.optimizer is not None or not (params := sharded_params_in(stepped_by(optimizer))):
        return
    _labels[optimizer].close()
    scope.leave_step(optimizer)
    # A kernel that is given `local` tensors counts no version.
    torch.autograd.graph.increment_version([param.values for param in params if param.grad is not None])
    for model in models_of(params):
        model.end_step()
        if model.checksums is not None:
            model.checksums.after_step(optimizer, params)
        model.coordinator.consistency.forget_edits()
    publish(params, [optimizer])
    recorder.end_update(optimizer, params[0].context.device)


def _refuse_orphaned_state(optimizer: Optimizer) -> None:
    for parameter, state in optimizer.state.items():
        for name, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, ShardedTensor) and value._spec.param.context.ended:
                state_segments(parameter, name, value)  # It raises unless the state fits the parameter as it is now.
