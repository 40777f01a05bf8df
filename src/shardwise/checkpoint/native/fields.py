"""Checks on the members of a JSON document. Each raises `ValueError`, which the parser reports as damage."""

from typing import Any, TypeVar

LARGEST = 1 << 62

T = TypeVar("T")


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def typed(value: Any, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        raise ValueError(f"{what} is not of type {kind.__name__}")
    return value


def integer(value: Any, what: str, least: int = 0, most: int = LARGEST) -> int:
    require(least <= typed(value, int, what) <= most, f"{what} is out of range")
    return value


def strings(value: Any, what: str) -> tuple[str, ...]:
    items = tuple(typed(item, str, what) for item in typed(value, list, what))
    "".join(items).encode()  # JSON lets lone surrogates through, and nothing could print them.
    return items
