"""What all readers share: the row, where it came from, and how to tell the user about it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardwise.errors import ShardwiseError
from shardwise.terminal import counted
from shardwise.train.data.columns import COLUMNS, Columns

MAX_ROW_CHARS = 10_000_000
_MOST_CONTAINERS = 1_000_000  # Python takes some 200 bytes for each, however short it is in the file.

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class _Unread:
    def __repr__(self) -> str:
        return "(not read)"


UNREAD = _Unread()
"""The value of a column that is not needed. Its name stays in the row, so that an error can list what there is."""


def printable(text: object, limit: int = 300) -> str:
    """`text`, shortened, with control characters spelled out so that a file cannot drive the user's terminal."""
    whole = str(text)
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in whole[:limit])
    return shown + ("..." if len(whole) > limit else "")


def quoted(value: object) -> str:
    return f"`{printable(value, 60)}`"


def listed(names: Iterable[object], most: int = 8) -> str:
    shown = [quoted(name) for name in names]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


class Origin(NamedTuple):
    """Where a row starts. Lines and rows count from 1; `row` is set where a line does not single one out."""

    file: str
    line: int | None = None
    row: int | None = None

    def __str__(self) -> str:
        line = f", line {self.line}" if self.line else ""
        row = f", row {self.row}" if self.row else ""
        return f"{printable(self.file)}{line}{row}"

    def error(self, problem: str) -> ShardwiseError:
        return ShardwiseError(f"{self}: {problem}")

    def too_large(self, cure: str = "Split it, or look for a missing line break or closing quote.") -> ShardwiseError:
        return self.error(f"this row is longer than the limit of {MAX_ROW_CHARS:,} characters. {cure}")


def check_containers(origin: Origin, json_text: str) -> None:
    """Before it is parsed."""
    if sum(map(json_text.count, "[{")) > _MOST_CONTAINERS < sum(map(_JSON_STRING.sub("", json_text).count, "[{")):
        raise origin.error(f"this row has more than the limit of {_MOST_CONTAINERS:,} lists and objects. Split it.")


@dataclass(frozen=True)
class Document:
    """The `text` of a plain text file, in parts, because the file may not fit in memory."""

    parts: Iterator[str]


@dataclass(frozen=True)
class Row:
    """One record, keyed by `Columns.name_of`."""

    origin: Origin
    fields: dict[str, Any]
    spellings: dict[str, str] = field(default_factory=dict, compare=False)
    """The file's own names for the columns that it writes with capitals."""

    @classmethod
    def of(cls, origin: Origin, cells: Iterable[tuple[str, Any]], columns: Columns) -> "Row":
        fields: dict[str, Any] = {}
        spellings = {}
        for spelling, value in cells:
            if (name := columns.name_of(spelling)) is None:
                continue
            if spelling != name and name not in columns.renamed:
                spellings[name] = spelling.strip()
            if not columns.needs(name):
                fields[name] = UNREAD
            elif fields.get(name) is None:
                fields[name] = value
            elif name in COLUMNS and value is not None:
                raise origin.error(f"there are two columns named `{name}`. Remove or rename one.")
            elif columns.needed is None and value is not None and value != fields[name]:  # A reward may read either.
                raise origin.error(f"two columns are named `{name}`, capitals aside, and differ. Remove or rename one.")
        return cls(origin, fields, spellings)


class DataWarnings:
    """Counts what was skipped, cut or assumed, and where it first happened."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._first: dict[tuple[str, str], Origin] = {}

    def count(self, sentence: str, origin: Origin, *, noun: str = "row", times: int = 1) -> None:
        """The first `{}` in `sentence` stands for the number and the noun."""
        self._counts[sentence, noun] += times
        self._first.setdefault((sentence, noun), origin)

    def notes(self) -> list[str]:
        return [
            f"{sentence.replace('{}', counted(number, noun), 1)} "
            f"({'first: ' if number > 1 else ''}{self._first[sentence, noun]})."
            for (sentence, noun), number in self._counts.items()
        ]


@dataclass(frozen=True)
class Reading:
    """How to read a source's files, and where to count what was skipped or assumed."""

    warnings: DataWarnings
    columns: Columns
    encoding: str | None
