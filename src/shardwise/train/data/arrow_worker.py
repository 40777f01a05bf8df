"""A program that writes a Parquet or Arrow file's rows as JSON Lines. `arrow_reader` runs it; it imports none of ours.

A file of a few hundred bytes can unpack to gigabytes, and Arrow has no way to refuse that. A process can be given a
limit on its memory, so the unpacking happens in one.
"""

import json
import os
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, time
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

UNREADABLE, TOO_LARGE = 3, 4
"""Exit codes."""

_BATCH_ROWS = 64
_BATCH_BYTES = 4 << 20
_PART_TYPES = ("text", "thinking", "reasoning", "image", "image_url", "audio", "video")
_TEXT_KEYS = ("content", "value", "text", "prompt", "completion", "instruction", "output", "response", "system")


class _File:
    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            head = file.read(6)
        self._parquet = self._arrow = None
        if head.startswith(b"PAR1") or path.lower().endswith((".parquet", ".pq")):
            # Without a buffer size, and with pre-buffering, Arrow loads a whole row group, which may be the whole file.
            self._parquet = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
            self.schema = self._parquet.schema_arrow
        else:
            self._arrow, self._is_stream = pa.memory_map(path), head != b"ARROW1"
            self.schema = self._open_arrow(None).schema

    def rows(self, columns: list[str]) -> Iterator[dict[str, Any]]:
        done = 0
        with suppress(MemoryError):  # The rows may fit one at a time.
            for row in self._rows(columns, _BATCH_ROWS):
                yield row
                done += 1
            return
        yield from islice(self._rows(columns, 1), done, None)

    def _rows(self, columns: list[str], size: int) -> Iterator[dict[str, Any]]:
        for batch in self._batches(columns, size):
            for start in range(0, batch.num_rows, size):
                part = batch.slice(start, size)
                step = size if part.nbytes <= _BATCH_BYTES else 1
                for first in range(0, part.num_rows, step):
                    yield from part.slice(first, step).to_pylist()

    def _batches(self, columns: list[str], size: int) -> Iterator[pa.RecordBatch]:
        if self._parquet is not None:
            return self._parquet.iter_batches(size, columns=columns, use_threads=False)
        reader = self._open_arrow([at for at, name in enumerate(self.schema.names) if name in columns])
        return iter(reader) if self._is_stream else map(reader.get_batch, range(reader.num_record_batches))

    def _open_arrow(self, fields: list[int] | None) -> Any:
        assert self._arrow is not None
        self._arrow.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        return (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(self._arrow, options=options)


def _restorer(kind: pa.DataType, key: str, *, tidy: bool) -> Callable[[Any], Any] | None:
    """What undoes the changes that `datasets` makes to fit JSON into a column, or None if it makes none.

    It keeps mixed types as JSON text. With `tidy`, the rest is undone too: it gives an object the keys of all others as
    nulls, and makes fractions of whole numbers that stand beside fractions.
    """
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: _from_json(text, key)
    if pa.types.is_struct(kind):
        members = {field.name: _restorer(field.type, field.name, tidy=tidy) for field in kind}
        return lambda struct: {
            name: _restored(members[name], value) for name, value in struct.items() if value is not None or not tidy
        }
    if pa.types.is_map(kind):
        restore = _restorer(kind.item_type, key, tidy=tidy)
        return lambda pairs: {str(name): _restored(restore, value) for name, value in pairs}
    if pa.types.is_nested(kind) and (item := _restorer(kind.field(0).type, "", tidy=tidy)):
        return lambda values: [_restored(item, value) for value in values]
    if pa.types.is_floating(kind) and tidy:
        # The shortest spelling of a 32-bit 0.1 has one digit, and that of its exact value has seventeen.
        digits = {16: 3, 32: 7}.get(kind.bit_width, 17)
        return lambda number: (
            int(number) if number.is_integer() and abs(number) < 2**53 else float(f"{number:.{digits}g}")
        )
    return None


def _restored(restore: Callable[[Any], Any] | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)


def _from_json(text: str, key: str) -> Any:
    """`datasets` stores a string as it is if it happens to be JSON, so text stays text unless it is a list of parts."""
    try:
        value = json.loads(text)
    except ValueError:
        return text
    parts = [part for part in value if isinstance(part, dict)] if isinstance(value, list) else []
    is_parts = any("role" in part or str(part.get("type")).endswith(_PART_TYPES) for part in parts)
    return value if key.lower() not in _TEXT_KEYS or isinstance(value, str | None) or is_parts else text


def _class_names(schema: pa.Schema, column: str) -> Callable[[Any], Any] | None:
    with suppress(ValueError, KeyError, TypeError):
        feature = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"][column]
        if feature["_type"] == "ClassLabel":
            return dict(enumerate(feature["names"])).get
    return None


def _as_text(value: Any) -> str:
    if isinstance(value, datetime):  # Arrow reads the JSON string "2024-05-01" as that day's midnight.
        return value.date().isoformat() if value.time() == time() else value.isoformat()
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)


def _limit_memory(more_bytes: int) -> None:
    if sys.platform == "linux":
        with open("/proc/self/statm") as sizes:
            wanted = int(sizes.read().split()[0]) * resource.getpagesize() + more_bytes
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (wanted if hard < 0 else min(wanted, hard), hard))


def main(path: str, most_bytes: int) -> None:
    """Writes the column names. Is told which to read, which to tidy and which hold text, and writes the rows."""
    file = _File(path)
    print(json.dumps(file.schema.names), flush=True)
    wanted, tidied, texts = json.loads(sys.stdin.readline())
    restorers = {
        field.name: (field.name in texts and _class_names(file.schema, field.name))
        or _restorer(field.type, field.name, tidy=field.name in tidied)
        for field in file.schema
    }
    json.dumps(pa.array([0], pa.timestamp("ns")).to_pylist(), default=str)  # Arrow imports some libraries on first use.
    _limit_memory(most_bytes)
    for row in file.rows(wanted):
        restored = {name: _restored(restorers[name], value) for name, value in row.items()}
        print(json.dumps(restored, ensure_ascii=False, default=_as_text, separators=(",", ":")))


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        main(sys.argv[1], int(sys.argv[2]))
        code = 0
    except MemoryError:
        code = TOO_LARGE
    except Exception as error:
        print(getattr(error, "strerror", None) or str(error)[:1000], file=sys.stderr, flush=True)
        code = UNREADABLE
    sys.stdout.flush()
    os._exit(code)
