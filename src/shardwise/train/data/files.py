"""One file to rows: picks the reader, and reads the two formats that need no parsing, plain text and Parquet."""

import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from shardwise.errors import ShardwiseError
from shardwise.train.data.columns import COLUMNS, Columns
from shardwise.train.data.decoding import BYTE_ORDER_MARK, DECOMPRESSORS, TextFile, open_text, refuse_lfs_pointer
from shardwise.train.data.json_reader import read_json
from shardwise.train.data.rows import Document, Place, Reading, Row, Tally, printable
from shardwise.train.data.table_reader import parse_header, read_table

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "JSON"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    ".arrow": "Arrow",
}
ARROW_BATCH_ROWS = 64

_SNIFFED_CHARS = 4096
_JSON_ROW = re.compile(rf'\s*\[?\s*\{{\s*(".*)?"({"|".join(COLUMNS)})"\s*:', re.IGNORECASE | re.DOTALL)

T = TypeVar("T")


def format_by_name(path: Path) -> str | None:
    if path.suffix.lower() in DECOMPRESSORS:
        path = path.with_suffix("")
    return FORMATS.get(path.suffix.lower())


def read_file(path: Path, reading: Reading) -> Iterator[Row]:
    return _guarded(path, _read_file(path, reading))


def _guarded(path: Path | str, items: Iterator[T]) -> Iterator[T]:
    try:
        yield from items
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise unreadable(path, error) from error


def unreadable(path: Path | str, error: Exception) -> ShardwiseError:
    reason = printable(getattr(error, "strerror", None) or error).rstrip(".")
    return Place(str(path)).error(f"cannot read this ({reason}). Check that it is complete and that you may read it.")


def arrow_rows(name: str, batches: Iterable[pa.RecordBatch | pa.Table], columns: Columns) -> Iterator[Row]:
    number = 0
    for batch in batches:
        for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            number += 1
            yield Row.of(Place(name, row=number), zip(batch.schema.names, cells, strict=True), columns)


def _read_file(path: Path, reading: Reading) -> Iterator[Row]:
    tally, columns, encoding = reading.tally, reading.columns, reading.encoding
    with path.open("rb") as binary:
        head = binary.read(64)
    refuse_lfs_pointer(path, head)
    named = format_by_name(path)
    if named == "Parquet" or head.startswith(b"PAR1\x15"):
        # Without a buffer size, and with pre-buffering, Arrow loads a whole row group, which may be the whole file.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as parquet:
            yield from arrow_rows(str(path), parquet.iter_batches(ARROW_BATCH_ROWS, use_threads=False), columns)
    elif named == "Arrow":
        yield from arrow_rows(str(path), _arrow_batches(path, random_access=head.startswith(b"ARROW1")), columns)
    else:
        found = named if named == "JSON" else _format_by_content(path, columns, encoding) or named or "text"
        if named not in (None, found):
            tally.count(f"Read {{}} as {found} rows, going by content rather than name", Place(str(path)), noun="file")
        with open_text(path, encoding) as file:
            yield from {"JSON": read_json, "table": read_table, "text": _read_text}[found](file, columns, tally)


def _arrow_batches(path: Path, *, random_access: bool) -> Iterator[pa.RecordBatch]:
    with pa.memory_map(str(path)) as mapped:
        if random_access:
            reader = pa.ipc.open_file(mapped)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(mapped)
        for batch in batches:
            for start in range(0, batch.num_rows, ARROW_BATCH_ROWS):
                yield batch.slice(start, ARROW_BATCH_ROWS)


def _format_by_content(path: Path, columns: Columns, encoding: str | None) -> str | None:
    """Rows under another name would be trained on as prose. Notepad adds `.txt`, and so does Excel's "Unicode Text"."""
    with open_text(path, encoding) as file:
        head = file.read(_SNIFFED_CHARS).lstrip(BYTE_ORDER_MARK + "\n")
    if _JSON_ROW.match(head):
        return "JSON"
    # A spreadsheet fills a title's line with tabs, which tells it from prose that goes on to quote a table.
    for line in head.split("\n"):
        if (header := parse_header(line, columns)) and header.is_unmistakable:
            return "table"
        if line and not line.endswith("\t"):
            break
    return None


def _read_text(file: TextFile, columns: Columns, tally: Tally) -> Iterator[Row]:
    parts = _trimmed(line for _, line in file.lines())
    first = next(parts, None)
    # The rest is read by whoever consumes the row, outside `read_file`'s guard.
    text = "" if first is None else Document(_guarded(file.name, chain([first], parts)))
    yield Row(Place(file.name), {"text": text})


def _trimmed(lines: Iterator[str]) -> Iterator[str]:
    """The text without blank lines before it and white space after it, which depend on the editor."""
    held: list[str] = []
    for line in lines:
        if content := line.rstrip():
            yield "".join(held) + content
            held = [line[len(content) :]]
        elif held:
            held.append(line)
