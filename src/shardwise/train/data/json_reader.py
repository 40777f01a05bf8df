"""Rows of a JSON file: one per line, pretty-printed in sequence, or in an array, whatever the extension says."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.train.data.columns import COLUMNS, Columns
from shardwise.train.data.decoding import BYTE_ORDER_MARK, TextFile
from shardwise.train.data.rows import MAX_ROW_CHARS, DataWarnings, Origin, Row, check_containers, listed, quoted

_BLOCK_CHARS = 1 << 16
# A value that is cut off by the end of the buffer fails at most this far from the end (`-Infinity`, `\ud83d\ude00`).
_LONGEST_LITERAL = 16
_BETWEEN_ROWS = re.compile(rf"[\s,{BYTE_ORDER_MARK}]*")
_REMARKS = ("//", "#", "```")  # comments, and the fence that comes along when rows are copied from a page
_OPENS_A_LIST = re.compile(r'\{[^\[]{0,1000}"(?!messages|conversations)\w+"\s*:\s*\[\s*\{')


class _SpelledFloat(float):
    """A number that prints as the file spelled it: the answer `1.10` must not be taught as `1.1`."""

    __slots__ = ("_spelling",)

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


@lru_cache(maxsize=1 << 16)  # Short spellings are few, and a row may hold millions of them.
def _number(spelling: str) -> float:
    return number if repr(number := float(spelling)) == spelling else _SpelledFloat(spelling)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The `json` module would silently keep the last of two values."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value and key in COLUMNS | {"role", "content"}:
            raise ValueError(f"the key `{key}` appears twice in one object")
        members[key] = value
    return members


DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_without_repeats)


def encoded(value: Any) -> str:
    """JSON that `DECODER` reads back with each number spelled as it was, which `json.dumps` would not keep."""
    if isinstance(value, _SpelledFloat):
        return str(value)
    if isinstance(value, dict):
        return "{" + ",".join([f"{json.dumps(str(key))}:{encoded(each)}" for key, each in value.items()]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(encoded, value)) + "]"
    return json.dumps(value if isinstance(value, int | float | None) else str(value))


def read_json(file: TextFile, columns: Columns, warnings: DataWarnings) -> Iterator[Row]:
    scanner = _Scanner(file, warnings)
    while first := scanner.peek():
        if first == "[":
            yield from _array_rows(scanner, columns)
        else:
            origin = scanner.origin
            yield from _object_rows(origin, scanner.value(origin), columns, warnings)


def _array_rows(scanner: "_Scanner", columns: Columns) -> Iterator[Row]:
    opening = scanner.origin
    scanner.advance(1)
    number = 0
    while (first := scanner.peek()) != "]":
        if not first:
            raise opening.error("the array that opens here has no closing `]`. The file may be cut short.")
        number += 1
        origin = scanner.origin._replace(row=number)
        yield _row(origin, scanner.value(origin), columns)
    scanner.advance(1)


def _object_rows(origin: Origin, value: Any, columns: Columns, warnings: DataWarnings) -> Iterator[Row]:
    """The row that `value` is, or the rows in it if it is a wrapper such as `{"data": [...]}`."""
    if isinstance(value, str):
        raise origin.error(f'{quoted(value)} is a bare string. Write each row as an object: {{"text": "..."}}')
    row = _row(origin, value, columns)
    members = {} if COLUMNS & row.fields.keys() or value is None else value
    lists = [key for key in members if _holds_rows(members[key], columns)]
    if not lists:
        del value, members  # The columns that are not needed go before the next row is parsed.
        yield row
    elif len(lists) > 1:
        raise origin.error(f"there are rows under each of {listed(lists)}. Put the ones to use in a file of their own.")
    else:
        warnings.count(f"Took the rows under {quoted(lists[0])} in {{}}", origin, noun="JSON object")
        for number, member in enumerate(members[lists[0]], 1):
            yield _row(origin._replace(row=number), member, columns)


def _holds_rows(value: Any, columns: Columns) -> bool:
    members = value if isinstance(value, list) else []
    return any(isinstance(member, dict) and COLUMNS & set(map(columns.name_of, member)) for member in members)


def _row(origin: Origin, value: Any, columns: Columns) -> Row:
    if isinstance(value, dict):
        return Row.of(origin, value.items(), columns)
    if value is None or isinstance(value, str):
        return Row(origin, {"text": value})
    raise origin.error(f'{quoted(value)} is not a row. Write each row as an object: {{"text": "..."}}')


class _Scanner:
    """Decodes one value at a time from a buffer that holds little more than that value."""

    def __init__(self, file: TextFile, warnings: DataWarnings) -> None:
        self._file = file
        self._warnings = warnings
        self._buffer = ""
        self._position = 0
        self._line = 1

    @property
    def origin(self) -> Origin:
        return Origin(self._file.name, self._line)

    def advance(self, chars: int) -> None:
        self._line += self._buffer.count("\n", self._position, self._position + chars)
        self._position += chars

    def peek(self) -> str:
        """Skip to the next value or bracket, and return its first character; nothing at the end of the file."""
        while True:
            gap = _BETWEEN_ROWS.match(self._buffer, self._position)
            assert gap is not None
            self.advance(gap.end() - gap.start())
            if len(self._buffer) - self._position < max(map(len, _REMARKS)) and self._refill():
                continue
            if not self._buffer.startswith(_REMARKS, self._position):
                return self._buffer[self._position : self._position + 1]
            self._warnings.count("Skipped {}", self.origin, noun="comment line")
            self._skip_line()

    def value(self, origin: Origin) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LONGEST_LITERAL
                if cut_off and len(self._buffer) - self._position > MAX_ROW_CHARS:
                    raise self._too_large(origin) from None
                if not (cut_off and self._refill()):
                    raise origin.error(self._describe(error)) from None
            except RecursionError:
                raise origin.error("this row is nested too deeply. Flatten or remove it.") from None
            except ValueError as error:
                raise origin.error(f"{error}. Mend or remove this row.") from None
            else:
                if end - self._position > MAX_ROW_CHARS:
                    raise self._too_large(origin)
                self.advance(end - self._position)
                return value

    def _skip_line(self) -> None:
        while (end := self._buffer.find("\n", self._position)) < 0:
            if len(self._buffer) - self._position > MAX_ROW_CHARS:
                raise self.origin.too_large()
            if not self._refill():
                end = len(self._buffer)
                break
        self.advance(end - self._position)

    def _too_large(self, origin: Origin) -> ShardwiseError:
        if _OPENS_A_LIST.match(self._buffer, self._position):
            return origin.too_large("If it wraps a list of rows, save that list alone: an array may be of any size.")
        return origin.too_large()

    def _refill(self) -> bool:
        # Doubling keeps the repeated attempts at a long value linear in its length.
        held = len(self._buffer) - self._position
        more = self._file.read(max(_BLOCK_CHARS, min(held, MAX_ROW_CHARS - held)))
        if more:
            self._buffer = self._buffer[self._position :] + more
            self._position = 0
            check_containers(self.origin, self._buffer)
        return bool(more)

    def _describe(self, error: json.JSONDecodeError) -> str:
        rest = self._buffer[error.pos : error.pos + 30]
        if not rest or error.msg.startswith("Unterminated"):
            return "the file ends in the middle of this row. Complete or remove it."
        line = self._line + self._buffer.count("\n", self._position, error.pos)
        elsewhere = f" on line {line}" if line != self._line else ""
        reason = error.msg.removesuffix(" at")
        return f"this is not valid JSON ({reason} at {quoted(rest)}{elsewhere}). Mend or remove this row."
