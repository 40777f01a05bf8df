"""Types for options, which refuse a wrong value while the arguments are parsed."""

import argparse
import math
import re
from collections.abc import Callable
from datetime import date
from typing import TypeVar

from shardwise.errors import ShardwiseError
from shardwise.layout.strategies import strategy_named
from shardwise.object_store import AnyPath
from shardwise.train import locations

Number = TypeVar("Number", int, float)

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?", re.IGNORECASE | re.ASCII)


def _checked(kind: type[Number], accepts: Callable[[Number], bool], expected: str) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            value = kind(text)
            if math.isfinite(value) and accepts(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return parse


def strategy(text: str) -> str:
    try:
        return strategy_named(text)
    except ShardwiseError as error:
        raise argparse.ArgumentTypeError(f"invalid choice: {error}") from None


def tokens(text: str) -> int:
    """Such as 4096, 1e9 or 2.5B."""
    scale = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}.get(text[-1:].lower())
    try:
        if (total := round(float(text[:-1]) * scale if scale else float(text))) > 0:
            return total
    except (ValueError, OverflowError):
        pass
    raise argparse.ArgumentTypeError(f"expected a number of tokens, such as 4096, 500k or 2.5B, not {text!r}")


def size(text: str) -> int:
    """In bytes, from such as 4096, 80GB or 24GiB."""
    if not (found := _SIZE.fullmatch(text.strip())):
        raise argparse.ArgumentTypeError(f"expected a size, such as 0, 80GB or 24GiB, not {text!r}")
    amount, prefix, is_binary = found.groups()
    return round(float(amount) * (1024 if is_binary else 1000) ** " kmgt".index((prefix or " ").lower()))


def day(text: str) -> str:
    try:
        return date.fromisoformat(text).isoformat()
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a date, such as 2026-01-31, not {text!r}") from None


def trackers(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip() not in ("", "none")]
    if not {"wandb", "mlflow"}.issuperset(names):
        raise argparse.ArgumentTypeError(f"expected wandb, mlflow, wandb,mlflow or none, not {text!r}")
    return names


positive_int = _checked(int, lambda value: value > 0, "a whole number above 0")
count = _checked(int, lambda value: value >= 0, "a whole number, 0 or more")
seed = _checked(int, lambda value: 0 <= value < 2**32, f"a whole number from 0 to {2**32 - 1}")
positive = _checked(float, lambda value: value > 0, "a number above 0")
non_negative = _checked(float, lambda value: value >= 0, "a number, 0 or more")
number = _checked(float, lambda value: True, "a number")
at_least_one = _checked(float, lambda value: value >= 1, "a number, 1 or more")
probability = _checked(float, lambda value: 0 < value <= 1, "a number above 0, and at most 1")
share = _checked(float, lambda value: 0 <= value <= 1, "a number from 0 to 1")
fraction = _checked(float, lambda value: 0 <= value < 1, "a number from 0 up to, but not including, 1")


def location(text: str) -> AnyPath:
    """Its error is no `ArgumentTypeError`, as argparse would quote a URL that it refuses, password and all."""
    return locations.location(text)
