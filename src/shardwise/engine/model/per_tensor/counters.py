"""The numbers that an optimizer keeps for all its tensors together, such as a count of steps in each group.

One step calls the optimizer once for each round, on several ranks. Each call must start from the same numbers, and all
must end at the same ones. If they do not, the numbers depend on the tensors, and so the optimizer couples those.
"""

from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.engine.spec.optimizers import coupling_error

Place = tuple[str, str | int]
"""The path of a dict, a list or an object's attributes, and a key in that."""
Change = tuple[str, str | int, Any, str | None]
"""A place, its new value, and that value's dtype if it is a tensor."""

_ATTRIBUTES = "self"
_DEPTH = 5  # Enough for a scheduler within a helper, and the groups of that scheduler's own optimizer.


class Counters:
    """As they are when this is made."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._tables: dict[str, Any] = {f"group {number}": each for number, each in enumerate(optimizer.param_groups)}
        self._tables["state"] = optimizer.state
        self._find_tables(vars(optimizer), _ATTRIBUTES, {*map(id, self._tables.values())}, _DEPTH)
        self._before = dict(self._entries())
        self._tensors = {
            place: (value._version, value.clone()) for place, value in self._before.items() if isinstance(value, Tensor)
        }
        self._changes: dict[Place, Change] = {}

    def _find_tables(self, value: Any, path: str, seen: set[int], depth: int) -> None:
        if isinstance(value, Tensor | ModuleType) or callable(value):
            return
        table = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
        if table is not None and id(table) not in seen and depth:
            seen.add(id(table))
            self._tables[path] = table
            for key, item in _items(table):
                self._find_tables(item, f"{path}.{key}", seen, depth - 1)

    def _entries(self) -> Iterator[tuple[Place, Any]]:
        for path, table in self._tables.items():
            for key, value in _items(table):
                if value is None or isinstance(value, int | float) or (type(value) is Tensor and value.numel() == 1):
                    yield (path, key), value

    def rewind(self) -> None:
        """Note what a call has changed, and undo it."""
        changes = []
        for place, value in list(self._entries()):
            table, (version, original) = self._tables[place[0]], self._tensors.get(place, (None, None))
            is_same = value is self._before.get(place, self) and (original is None or value._version == version)
            if is_same or (isinstance(table, list) and place not in self._before):
                continue
            changes.append(_change(place, value))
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
    def changed_attributes(self) -> list[Place]:
        """The places that have changed, and that are neither in a group nor in the state."""
        return [place for place in self._changes if place[0].startswith(_ATTRIBUTES)]

    def values_at(self, places: Collection[Place]) -> list[Change]:
        return [_change(place, value) for place, value in self._before.items() if place in places]

    def merge(self, changes: list[Any]) -> None:
        for change in map(tuple, changes):
            if repr(self._changes.setdefault(change[:2], change)) != repr(change):
                raise coupling_error(self._optimizer, f"its {change[1]!r} depends on which of them it has updated")

    def advance(self) -> None:
        for path, key, value, dtype in self._changes.values():
            if dtype is not None:
                value = torch.tensor(value, dtype=getattr(torch, dtype.removeprefix("torch.")), device="cpu")
                if isinstance(old := self._before.get((path, key)), Tensor):
                    value = old.copy_(value)
            if (path, key) in self._before or isinstance(self._tables.get(path), dict):
                self._tables[path][key] = value


def _items(table: Any) -> list[tuple[Any, Any]]:
    """Keys that are not strings stand for tensors, and may differ by rank."""
    return (
        list(enumerate(table)) if isinstance(table, list) else [each for each in table.items() if type(each[0]) is str]
    )


def _change(place: Place, value: Any) -> Change:
    return (*place, value.tolist(), str(value.dtype)) if isinstance(value, Tensor) else (*place, value, None)
