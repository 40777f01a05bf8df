"""Rows of a Parquet or Arrow file, which `arrow_worker` unpacks under a limit on its memory."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from shardwise.train.data import arrow_worker
from shardwise.train.data.columns import COLUMNS, TRAINING_COLUMNS, Columns
from shardwise.train.data.json_reader import DECODER
from shardwise.train.data.rows import MAX_ROW_CHARS, Origin, Row, check_containers

_MOST_MIB = 300
# Allocators that reserve address space in advance would take the limit for a lack of memory.
_ENVIRONMENT = {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "1", "OMP_NUM_THREADS": "1"}
_MOST_LINE_CHARS = MAX_ROW_CHARS * 5 // 4  # JSON spells a line break or a quote with two characters.


def read_arrow(path: Path, name: str, columns: Columns) -> Iterator[Row]:
    command = [sys.executable, "-P", arrow_worker.__file__, str(path), str(_MOST_MIB << 20)]
    pipe, origin = subprocess.PIPE, Origin(name, row=1)
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=errors, encoding="utf-8", env=os.environ | _ENVIRONMENT
        ) as worker,
    ):
        assert worker.stdin is not None and worker.stdout is not None
        try:
            if names := json.loads(worker.stdout.readline() or "[]"):
                Row.of(origin, ((column, "") for column in names), columns)  # Refuses a repeated column.
                print(json.dumps(_request(names, columns)), file=worker.stdin, flush=True)
            worker.stdin.close()
            while (cells := _cells(origin, worker.stdout)) is not None:
                yield Row.of(origin, ((column, cells.get(column)) for column in names), columns)
                origin = origin._replace(row=(origin.row or 0) + 1)
            code = worker.wait()
        finally:
            worker.kill()
        if code == arrow_worker.TOO_LARGE or code < 0:  # C++ aborts where it does not expect memory to run out.
            raise origin.error(
                f"this takes more than the limit of {_MOST_MIB} MiB to unpack. Split rows of over {MAX_ROW_CHARS:,} "
                "characters. If there are none, save the file again with fewer rows in a row group."
            )
        if code:
            errors.seek(0)
            raise OSError(errors.read().strip())


def _request(names: list[str], columns: Columns) -> list[list[str]]:
    wanted = [name for name in names if columns.needs(columns.name_of(name))] or names[:1]
    return [
        wanted,
        *([name for name in names if columns.name_of(name) in ours] for ours in (TRAINING_COLUMNS, COLUMNS)),
    ]


def _cells(origin: Origin, lines: IO[str]) -> dict[str, object] | None:
    line = lines.readline(_MOST_LINE_CHARS)
    if len(line) == _MOST_LINE_CHARS:
        raise origin.too_large("Split it.")
    if not line.endswith("\n"):
        return None
    check_containers(origin, line)
    return DECODER.decode(line)
