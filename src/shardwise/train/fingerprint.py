"""Telling whether MODEL is still the one that a run began from, wherever its files lie."""

import json
import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import xxhash

from shardwise.checkpoint.storage import exclusively
from shardwise.object_store import PART_BYTES, AnyPath, ObjectPath
from shardwise.train.data.downloads import reporting_store_failures, unchanged, version_key
from shardwise.train.data.store import cache_folder
from shardwise.train.folder import replace_text

_CHUNK_BYTES = 8 << 20
_CLOCK_TICK_NS = 2 * 10**9  # The coarsest that file systems have.


def fingerprint(files: Iterable[AnyPath]) -> str:
    """Of every byte of these files, and their names."""
    digests = [[path.name, _file_digest(path) if isinstance(path, Path) else _object_digest(path)] for path in files]
    return xxhash.xxh3_128_hexdigest(json.dumps(digests).encode())


def _object_digest(path: ObjectPath) -> str:
    """That of a file with the same bytes. One process of a host reads them, once for each ETag, and keeps none."""
    note = cache_folder() / "digests" / version_key([path])
    with ExitStack() as turn:
        with suppress(OSError, ValueError):
            note.parent.mkdir(parents=True, exist_ok=True)
            turn.enter_context(exclusively(note.with_suffix(".lock")))
            return json.loads(note.read_text())
        with reporting_store_failures():
            digest = _digest_of(unchanged(path), min(4 * PART_BYTES, path.stat().st_size + 1))
        with suppress(OSError):
            replace_text(note, json.dumps(digest))
    return digest


def _digest_of(path: AnyPath, chunk_bytes: int) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(chunk_bytes):
            digest.update(chunk)
    return digest.hexdigest()


def _file_digest(path: Path) -> str:
    """A file is read once. Its digest is then remembered for as long as its size and times stay the same."""
    stamp, began = _stamp(path), time.time_ns()
    note = cache_folder() / "digests" / xxhash.xxh3_128_hexdigest(os.fsencode(path.resolve()))
    with suppress(OSError, ValueError, TypeError):
        noted_stamp, noted = json.loads(note.read_text())
        if noted_stamp == stamp:
            return noted
    digest = _digest_of(path, _CHUNK_BYTES)
    # A file that was written within the last tick could be written again with no change to its times.
    if stamp == _stamp(path) and stamp[-1] < began - _CLOCK_TICK_NS:
        with suppress(OSError):  # Without a cache it is only slower.
            note.parent.mkdir(parents=True, exist_ok=True)
            replace_text(note, json.dumps([stamp, digest]))
    return digest


def _stamp(path: Path) -> list[int]:
    """A copy or an editor can put the time of modification back, but not the time of change."""
    status = path.stat()
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def version_1_fingerprint(config: Path, weight_files: list[AnyPath]) -> str:
    """What a run folder of version 1 has on record: of a file over 64 MiB, only 1024 evenly spaced blocks."""
    digest, block = xxhash.xxh3_128(config.read_bytes()), 64 * 1024
    for path in weight_files:
        size = path.stat().st_size
        digest.update(str(size).encode())
        with (path if isinstance(path, Path) else unchanged(path)).open("rb") as file:
            for offset in range(0, size, max(block, size // 1024)):
                file.seek(offset)
                digest.update(file.read(block))
    return digest.hexdigest()
