"""The wrapper around a module's forward, which gives it whole parameters for as long as it runs."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardwise.engine.attach import refuse_edit
from shardwise.engine.precision import InputCast
from shardwise.engine.recompute import checkpointed
from shardwise.engine.saved import noting_weights
from shardwise.engine.unit import Unit

if TYPE_CHECKING:
    from shardwise.engine.model import ShardedModel

_numbers = count()


class Entry:
    """Any module with parameters in or below it is a way into the model, so each has one."""

    def __init__(
        self,
        model: "ShardedModel",
        module: nn.Module,
        *,
        units: list[Unit],
        below: list[Unit],
        is_unit: bool,
        cast: InputCast | None,
    ) -> None:
        self.model, self.module, self.number = model, module, next(_numbers)
        self.units = units
        """What its forward needs whole, outermost first. Units nested in it have entries of their own."""
        self.below = below
        """Those and the nested ones."""
        self.is_unit, self.cast = is_unit, cast
        self.recomputes = is_unit and model.options.recompute and module is not model.module
        self.is_active = False

    def wrap(self, inner: Callable[..., Any]) -> Callable[..., Any]:
        return update_wrapper(partial(_call, self, inner), inner)

    def is_ready(self) -> bool:
        """Whether an enclosing call has done all there is to do."""
        if self.is_unit or not self.units:
            return self.is_active
        for unit in self.units:  # noqa: SIM110 (It runs for every module, and a generator is slower.)
            if not unit.installed:
                return False
        return True

    @torch.compiler.disable
    def open(self) -> ExitStack:
        coordinator = self.model.coordinator
        with ExitStack() as stack:
            stack.enter_context(coordinator.forward(self))
            for unit in self.units:
                coordinator.hold(unit)
                unit.install()
                stack.callback(unit.uninstall)
            stack.enter_context(noting_weights(is_unit=self.is_unit))
            stack.callback(setattr, self, "is_active", False)
            self.is_active = True
            stack.push(self._check_unedited)
            return stack.pop_all()

    def _check_unedited(self, *_: object) -> None:
        for unit in self.units:
            if unit.take_edit():
                refuse_edit(f"a parameter of {unit.name}")


def _call(entry: Entry, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """torch.compile traces this for the modules within a compiled block, which are always ready."""
    if entry.cast is not None:
        args, kwargs = entry.cast(args, kwargs)
    if entry.is_ready():
        return inner(*args, **kwargs)
    return _enter(entry, inner, torch.compiler.is_compiling(), args, kwargs)


@torch.compiler.disable(recursive=False)
def _enter(entry: Entry, inner: Callable[..., Any], is_compiled: bool, args: Any, kwargs: Any) -> Any:
    entry.model.is_compiled |= is_compiled
    if entry.recomputes and torch.is_grad_enabled():
        return checkpointed(entry.module, partial(_run, entry, inner), args, kwargs)
    return _run(entry, inner, args, kwargs)


@torch.compiler.disable(recursive=False)
def _run(entry: Entry, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    opened = entry.open()
    try:
        output = inner(*args, **kwargs)
    except BaseException as error:
        _close(opened, error)
        raise
    _close(opened, None)
    return output


@torch.compiler.disable
def _close(opened: ExitStack, error: BaseException | None) -> None:
    opened.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)
