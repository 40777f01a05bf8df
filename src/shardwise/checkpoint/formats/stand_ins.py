"""Reading a foreign pickle. Inert classes stand in for those that it names, so that nothing is imported or run."""

import enum
import pickletools
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch

DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
"""By the name that a pickle gives, such as `torch.float32`."""


class StandIn:
    """Stands in for a class that a pickle names. It keeps the arguments and state it is given, and runs nothing."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def stand_in(name: str, base: type[StandIn] = StandIn) -> type[StandIn]:
    """A new class each time, as a pickle can set attributes on the classes that it names."""
    return type(name, (base,), {})


def check_memo(data: bytes) -> None:
    """Call this before unpickling. The unpickler would allocate a table as long as any number that it is given."""
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name in ("PUT", "LONG_BINPUT") and isinstance(argument, int) and argument > len(data):
            raise ValueError("it refers to more objects than it can hold")


def counts(values: Any) -> tuple[int, ...]:
    if not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError("a size or an offset is not a count")
    return tuple(values)


def leaves(value: Any) -> Iterator[Any]:
    """All in `value` that is no container, keys included. A container may hold itself."""
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if not isinstance(item, Mapping | list | tuple | set):
            yield item
        elif id(item) not in seen:
            seen[id(item)] = item  # Kept, so that no other takes its id.
            pending += [*item, *item.values()] if isinstance(item, Mapping) else item


def as_plain(value: Any) -> Any:
    """Objects become dicts of their attributes, enums their values and paths strings, so that all can be saved again.

    The objects are stand-ins, or real ones if their library has been imported and has marked them as safe.
    """
    return _as_plain(value, {})


def _as_plain(value: Any, done: dict[int, Any]) -> Any:
    if isinstance(value, enum.Enum):
        return _as_plain(value.value, done)
    if value is None or isinstance(value, int | float | str | bytes | torch.Tensor | torch.dtype | torch.Size):
        return value
    if id(value) not in done:
        done[id(value)] = None  # What refers to itself ends here.
        done[id(value)] = _container_as_plain(value, done)
    return done[id(value)]


def _container_as_plain(value: Any, done: dict[int, Any]) -> Any:
    if isinstance(value, dict):
        return {key if isinstance(key, int) else str(key): _as_plain(child, done) for key, child in value.items()}
    if isinstance(value, list | tuple | set):
        children = [_as_plain(child, done) for child in value]
        return tuple(children) if isinstance(value, tuple) else children
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, StandIn):
        if type(value).__name__.endswith("Path"):
            return str(PurePath(*map(str, value.arguments)))
        given = value.arguments[0] if len(value.arguments) == 1 else value.arguments
        return _as_plain(given if value.state is None else value.state, done)
    return _as_plain(vars(value), done) if hasattr(value, "__dict__") else str(value)
