"""One file to rows: picks the reader, and reads the format that needs no parsing, plain text."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path, PurePath
from typing import TypeVar

from shardwise.errors import ShardwiseError
from shardwise.object_store import AnyPath
from shardwise.train.data.arrow_reader import read_arrow
from shardwise.train.data.columns import COLUMNS, Columns
from shardwise.train.data.decoding import BYTE_ORDER_MARK, TextFile, open_text
from shardwise.train.data.downloads import on_this_host
from shardwise.train.data.json_reader import read_json
from shardwise.train.data.rows import MAX_ROW_CHARS, DataWarnings, Document, Origin, Reading, Row, printable
from shardwise.train.data.table_reader import parse_header, read_table

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "JSON"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".parquet", ".pq", ".arrow"), "Arrow"),
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_FOREIGN = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), "an archive"),
    **dict.fromkeys((".xlsx", ".xls", ".docx", ".doc", ".ods", ".odt"), "an Office file"),
    ".pdf": "a PDF file",
}
_SNIFFED_CHARS = 4096
_JSON_KEY = r'\s*\[?\s*\{{\s*(".*)?"({})"\s*:'

T = TypeVar("T")


def uncompressed(path: PurePath) -> PurePath:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def format_by_name(path: PurePath) -> str | None:
    return FORMATS.get(uncompressed(path).suffix.lower())


def read_file(path: AnyPath, reading: Reading) -> Iterator[Row]:
    return _guarded(str(path), _read_file(on_this_host(path), Origin(str(path)), reading))


def _guarded(path: str, items: Iterator[T]) -> Iterator[T]:
    try:
        yield from items
    except ShardwiseError:
        raise
    except Exception as error:  # Each decompressor raises its own.
        raise unreadable(path, error) from error


def unreadable(path: AnyPath | str, error: Exception) -> ShardwiseError:
    reason = printable(getattr(error, "strerror", None) or error).rstrip(".")
    return Origin(str(path)).error(f"cannot read this ({reason}). Check that it is complete and that you may read it.")


def _read_file(path: Path, origin: Origin, reading: Reading) -> Iterator[Row]:
    named = format_by_name(path)
    with path.open("rb") as binary:
        head = binary.read(64)
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise origin.error("this is a Git LFS pointer, not the data. Run: git lfs pull")
    if kind := "a Rich Text file" if head.startswith(b"{\\rtf1") else _FOREIGN.get(uncompressed(path).suffix.lower()):
        raise origin.error(f"this is {kind}. Unpack it, or save it as text, CSV or JSON Lines.")
    if named == "Arrow" or head.startswith(b"PAR1\x15"):
        yield from read_arrow(path, origin.file, reading.columns)
        return
    found = named if named == "JSON" else _format_by_content(path, origin, reading) or named or "text"
    if named not in (None, found):
        reading.warnings.count(f"Read {{}} as {found} rows, going by content rather than name", origin, noun="file")
    with open_text(path, reading.encoding, origin.file) as file:
        read = {"JSON": read_json, "table": read_table, "text": _read_text}[found]
        yield from read(file, reading.columns, reading.warnings)


def _format_by_content(path: Path, origin: Origin, reading: Reading) -> str | None:
    """Rows under another name would be trained on as prose. Notepad adds `.txt`, and so does Excel's "Unicode Text"."""
    with open_text(path, reading.encoding, origin.file) as file:
        head = file.read(_SNIFFED_CHARS).lstrip(BYTE_ORDER_MARK + "\n")
    keys = [*COLUMNS, *map(re.escape, filter(None, reading.columns.renamed.values()))]
    if re.match(_JSON_KEY.format("|".join(keys)), head, re.IGNORECASE | re.DOTALL):
        return "JSON"
    # A spreadsheet fills a title's line with tabs, which tells it from prose that goes on to quote a table.
    for line in head.split("\n"):
        if (header := parse_header(line, reading.columns)) and header.is_unmistakable:
            return "table"
        if line and not line.endswith("\t"):
            break
    return None


def _read_text(file: TextFile, columns: Columns, warnings: DataWarnings) -> Iterator[Row]:
    parts = _trimmed(file)
    first = next(parts, None)
    # The rest is read by whoever consumes the row, outside `read_file`'s guard.
    text = "" if first is None else Document(_guarded(file.name, chain([first], parts)))
    yield Row(Origin(file.name), {"text": text})


def _trimmed(file: TextFile) -> Iterator[str]:
    """The text without blank lines before it and white space after it, which depend on the editor."""
    held: list[str] | None = None
    held_chars = 0
    for block in file.blocks():
        if content := block.rstrip():
            if held_chars > MAX_ROW_CHARS:
                raise Origin(file.name).error(
                    f"this has over {MAX_ROW_CHARS:,} blank characters in a row. Remove them."
                )
            first_line = content.rfind("\n", 0, len(content) - len(content.lstrip())) + 1
            yield content[first_line:] if held is None else "".join(held) + content
            held, held_chars = [block[len(content) :]], 0
        elif held is not None and held_chars <= MAX_ROW_CHARS:
            held.append(block)
            held_chars += len(block)
