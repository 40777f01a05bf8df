"""The numbers that an optimizer keeps for all its tensors together, such as a count of steps in each group.

One step calls the optimizer once for each batch, on several ranks. Each call must start from the same numbers, and all
must end at the same ones. If they do not, the numbers depend on the tensors, and so the optimizer couples those.
"""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.engine.spec.optimizers import coupling_error

Change = tuple[int, str, Any, str | None]
"""Which table, which name in it, the new value, and that value's dtype if it is a tensor."""


class Counters:
    """As they are when this is made."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._tables: list[MutableMapping[Any, Any]] = [vars(optimizer), optimizer.state, *optimizer.param_groups]
        self._before = dict(self._entries())
        self._tensors = {
            place: (value._version, value.clone()) for place, value in self._before.items() if isinstance(value, Tensor)
        }
        self._changes: dict[tuple[int, str], Change] = {}

    def _entries(self) -> Iterator[tuple[tuple[int, str], Any]]:
        for number, table in enumerate(self._tables):
            for name, value in list(table.items()):
                is_number = value is None or isinstance(value, int | float)
                if type(name) is str and (is_number or (type(value) is Tensor and value.numel() == 1)):
                    yield (number, name), value

    def rewind(self) -> None:
        """Note what a call has changed, and undo it."""
        changes: list[Change] = []
        for place, value in self._entries():
            version, original = self._tensors.get(place, (None, None))
            if value is self._before.get(place, self) and (original is None or value._version == version):
                continue
            changes.append(
                (*place, value.tolist(), str(value.dtype)) if isinstance(value, Tensor) else (*place, value, None)
            )
            table = self._tables[place[0]]
            if place in self._before:
                table[place[1]] = self._before[place]
            else:
                del table[place[1]]
            if original is not None:
                self._tensors[place] = self._before[place].copy_(original)._version, original
        self.merge(changes)

    @property
    def changes(self) -> list[Change]:
        return list(self._changes.values())

    @property
    def attributes(self) -> list[str]:
        """Those of the optimizer's own that have changed."""
        return [name for number, name in self._changes if number == 0]

    def merge(self, changes: list[Any]) -> None:
        for change in map(tuple, changes):
            if repr(self._changes.setdefault(change[:2], change)) != repr(change):
                raise coupling_error(self._optimizer, f"its {change[1]!r} depends on which of them it has updated")

    def advance(self) -> None:
        for number, name, value, dtype in self._changes.values():
            if dtype is not None:
                value = torch.tensor(value, dtype=getattr(torch, dtype.removeprefix("torch.")), device="cpu")
                if isinstance(old := self._before.get((number, name)), Tensor):
                    value = old.copy_(value)
            self._tables[number][name] = value
