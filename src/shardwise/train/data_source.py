"""One entry of `data`: where it is, how to read it, and its share of a mixture. It imports no torch."""

import codecs
import math
import os
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.object_store import is_url
from shardwise.train.locations import checked

HUB_SCHEME = "hf://"
"""Not refused as unknown: `open_source` says how to name a data set on the hub."""


@dataclass(frozen=True)
class DataSource:
    path: str
    weight: float | None = None
    columns: Mapping[str, str | None] = field(default_factory=dict)
    """From our name to the source's. With None, the column of our name is left out."""
    encoding: str | None = None

    def plain(self) -> str | dict[str, Any]:
        """As a config file has it."""
        given = {name: value for name, value in vars(self).items() if value}
        return given if len(given) > 1 else self.path


_OneSource = str | os.PathLike[str] | Mapping[str, Any] | DataSource
Sources = _OneSource | Iterable[_OneSource]


def sources_of(given: Sources) -> tuple[DataSource, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    return tuple(map(_source, given if several else [given]))  # type: ignore[arg-type]


def weights_of(sources: Iterable[DataSource]) -> list[float] | None:
    """None if the sources are simply joined."""
    weights = [source.weight for source in sources]
    return [weight or 1.0 for weight in weights] if any(weights) and len(weights) > 1 else None


def is_bucket_url(path: str) -> bool:
    return is_url(path) and not path.startswith(HUB_SCHEME)


def _path(given: str | os.PathLike[str]) -> str:
    return path if (path := os.fspath(given)).startswith(HUB_SCHEME) else checked(path)


def _source(given: Any) -> DataSource:
    if isinstance(given, DataSource):
        return given
    if isinstance(given, str | os.PathLike):
        return DataSource(_path(given))
    keys = [each.name for each in fields(DataSource)]
    if not (isinstance(given, Mapping) and isinstance(given.get("path"), str | os.PathLike)):
        raise ShardwiseError(
            f"The source {reprlib.repr(given)} is neither a path nor a mapping with `path`. Write it as one."
        )
    path = _path(given["path"])
    if unknown := [key for key in given if key not in keys]:
        raise ShardwiseError(f"The source {path!r} has the unknown key {unknown[0]!r}. The keys are {', '.join(keys)}.")
    weight, columns, encoding = map(given.get, keys[1:])
    return DataSource(path, _weight(path, weight), _columns(path, columns), _encoding(path, encoding))


def _weight(path: str, given: Any) -> float | None:
    if given is None:
        return None
    try:
        if 0 < (weight := float(given)) < math.inf and not isinstance(given, bool):
            return weight
    except (ValueError, TypeError):
        pass
    raise ShardwiseError(f"The source {path!r} has the weight {reprlib.repr(given)}. Give a number above 0.")


def _columns(path: str, given: Any) -> dict[str, str | None]:
    if given is None:
        return {}
    if not (isinstance(given, Mapping) and all(isinstance(name, str | None) for name in given.values())):
        raise ShardwiseError(
            f"The source {path!r} has the columns {reprlib.repr(given)}. Write them as {{prompt: Question}}"
        )
    columns = {str(ours).strip().lower(): theirs for ours, theirs in given.items()}
    taken = [theirs.strip().lower() for theirs in columns.values() if theirs is not None]
    if len(set(taken)) < len(taken):
        raise ShardwiseError(f"The source {path!r} gives one column two names in {reprlib.repr(given)}. Choose one.")
    return columns


def _encoding(path: str, given: Any) -> str | None:
    try:
        return None if given is None else "".encode(given).decode(given) or codecs.lookup(given).name
    except (LookupError, TypeError, ValueError):
        raise ShardwiseError(
            f"The source {path!r} has the unknown encoding {reprlib.repr(given)}. Give a name such as cp1252."
        ) from None
