"""Predicting the collectives of a pass. A wrong prediction costs time, and never changes a result."""

from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import ParallelGroup, Phase
from shardwise.engine.runtime.unit import PartUnit, Unit
from shardwise.engine.storage.context import Collective, ModelContext
from shardwise.engine.storage.flat import FlatParam, ShardedParam
from shardwise.engine.storage.parts import PartParam
from shardwise.errors import ShardwiseError

_MOST_TRACES = 256
_MOST_FORWARDS = 32


Target = Unit | FlatParam | Collective
"""What an operation acts on. A unit is gathered, and a flat is reduced."""


@dataclass(eq=False)
class EntryPoint:
    """A module through which a forward can start."""

    context: ModelContext
    module: nn.Module
    number: int
    units: list[Unit]
    """What its forward needs unsharded, outermost first. Units nested in it have entry points of their own."""
    below: list[Unit]
    """Those and the nested ones."""


@dataclass
class Pass:
    """An outermost forward or backward, with whatever runs within it."""

    phase: Phase
    key: Hashable
    """Passes with equal keys are expected to want the same operations."""
    trace: list[int] = field(default_factory=list)
    """The operations that this rank wanted."""
    used: list[int] = field(default_factory=list)
    """The units that were used, as their gather operations."""
    touched: list[ShardedParam] = field(default_factory=list)
    """The parameters that have been given a gradient."""
    end_callback: Callable[[], Any] = lambda: True
    """None once autograd has dropped a backward pass that failed."""
    last_unsharded: Unit | None = None
    repeated: Container[int] = ()
    """The units that forward used more than once, whose gradients come in parts."""
    awaiting_hooks: dict[ShardedParam, Tensor] = field(default_factory=dict)
    """Sums of such parts. A hook must see all of the sum, so they wait for the end of the pass."""
    groups: list[ParallelGroup] = field(default_factory=list)
    """The groups whose ranks run this pass together."""

    def join(self, group: ParallelGroup) -> None:
        self.groups.append(group)
        group.has_joined = True

    def keep_together(self, event: str) -> None:
        """Call before whatever may wait for other ranks. One of the group's may be about to wait for this one."""
        for group in self.groups:
            if group.is_together:
                group.check(event)

    def leave_groups(self) -> None:
        for group in self.groups:
            group.has_joined = False

    def apply_hooks(self, grads: dict[ShardedParam, Tensor]) -> dict[ShardedParam, Tensor]:
        """The gradients that can go on now."""
        ready = {}
        for param, grad in grads.items():
            if not param.hooks:
                ready[param] = grad
            elif param.flat.gather_operation in self.repeated:
                self.awaiting_hooks[param] = self.awaiting_hooks[param] + grad if param in self.awaiting_hooks else grad
            else:
                ready[param] = self.hooked(param, grad)
        return ready

    def hooked(self, param: ShardedParam, grad: Tensor) -> Tensor:
        """The user's hooks see the gradient of a whole batch, of which each rank of a group has only an addend."""
        group = next((each for each in self.groups if each.shares_batch), None)
        part = param if isinstance(param, PartParam) else None
        if part is not None and (group is None or part.is_of_experts):
            raise ShardwiseError(
                f"A hook on {param.name} would need this rank's own gradient, and the ranks that have its experts add "
                "up all ranks' tokens at once. Change .grad after backward, or leave out expert parallelism."
            )
        if group is None:
            return param.apply_hooks(grad)

        def total(own: Tensor) -> Tensor:
            addend = own.to_dense().clone(memory_format=torch.contiguous_format) if part is None else part.in_whole(own)
            group.sum_into(addend, addend, f"a hook on {param.name}")
            return addend

        result = param.whole.apply_hooks(total(grad) / group.size)
        return result if part is None else part.of_whole(result * (group.size / total(torch.ones_like(grad))))


class Schedules:
    """Remembers what each kind of pass asked for, and guesses for a kind that it has not seen."""

    def __init__(self, find: Callable[[int], Target | None]) -> None:
        self._find = find
        self._traces: dict[Hashable, list[int]] = {}
        self._forwards: deque[Pass] = deque(maxlen=_MOST_FORWARDS)
        """Those that the next backward may go through."""

    def forward(self, entry: EntryPoint, phase: Phase) -> tuple[Pass, list[int]]:
        expected = [unit for unit in entry.below if unit.is_expected]
        current = [unit for unit in expected if unit.is_current()]
        divided = tuple([unit.operation for unit in expected if isinstance(unit, PartUnit)])
        started = Pass(phase, (entry.number, phase, entry.module.training, divided, *(u.operation for u in current)))
        kept = {unit for unit in current if unit.is_resident or unit in entry.units}
        guess = (unit.operation for unit in expected if unit not in kept and entry.context.options.gathers)
        return started, self._predict(started, guess)

    def backward(self, first: Unit, held: list[Unit], put_off: Iterable[FlatParam]) -> tuple[Pass, list[int]]:
        """`put_off` are the flats that have a bucket already, so that this pass's gradients make a sum."""
        forwards, self._forwards = self._forwards, deque(maxlen=_MOST_FORWARDS)
        used = tuple(operation for forward in forwards for operation in forward.used)
        units = [unit for unit in map(self._find, reversed(used)) if isinstance(unit, Unit)]
        deferring = tuple([flat.defers_reduce for unit in (first, *units) for flat in unit.flats])
        kept = *[unit.operation for unit in held], *[flat.operation for flat in put_off]
        key = first.operation, used, deferring, kept
        started = Pass(Phase.BACKWARD, key, repeated={gather for gather, uses in Counter(used).items() if uses > 1})
        return started, self._hoist_gathers(self._predict(started, _guess_backward(units, set(held), set(put_off))))

    def remember(self, ended: Pass) -> None:
        self._traces.pop(ended.key, None)
        self._traces[ended.key] = ended.trace
        if len(self._traces) > _MOST_TRACES:
            del self._traces[next(iter(self._traces))]
        if ended.phase != Phase.BACKWARD and torch.is_grad_enabled():
            self._forwards.append(ended)

    def forget_forwards(self) -> None:
        self._forwards.clear()

    def _predict(self, started: Pass, guess: Iterator[int]) -> list[int]:
        return [operation for operation in self._traces.get(started.key, guess) if self._find(operation)]

    def _hoist_gathers(self, trace: list[int]) -> list[int]:
        """Move each gather ahead of the reduces just before it, so that it starts a whole unit early."""
        schedule, reduces = [], []
        for operation in trace:
            if isinstance(self._find(operation), FlatParam):
                reduces.append(operation)
            else:
                schedule += [operation, *reduces]
                reduces = []
        return schedule + reduces


def _guess_backward(units: list[Unit], held: set[Unit], put_off: set[FlatParam]) -> Iterator[int]:
    trainable = {flat for unit in units for flat in unit.flats if any(p.parameter.requires_grad for p in flat.params)}
    trained = {flat.context for flat in trainable}
    for unit in units:
        if unit not in held and not unit.is_resident and unit.context in trained:
            yield unit.operation
        held.discard(unit)
        for flat in unit.flats:
            if flat in trainable and not flat.defers_reduce:
                yield flat.narrow_operation if flat.narrow_dtype and flat not in put_off else flat.operation
                put_off.discard(flat)
