"""Copies of a bucket's objects in this host's cache, for readers that open only files.

A copy is found by its object's URL and ETag, so an object that has been replaced is downloaded again.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import xxhash

from shardwise.checkpoint.storage import exclusively
from shardwise.errors import ShardwiseError
from shardwise.object_store import PART_BYTES, AnyPath, ObjectPath, StoreError
from shardwise.train.data.rows import Origin, printable
from shardwise.train.data.store import cache_folder

_FILES_AT_ONCE = 8


def objects_in(folder: ObjectPath, *, recursive: bool = False) -> dict[str, ObjectPath]:
    """By relative name, each pinned as it was listed."""
    return {name: (folder / name).pinned(stat) for name, stat in folder.files(recursive=recursive).items()}


def version_key(objects: Iterable[ObjectPath]) -> str:
    """Changes whenever the bytes of one may have. Pinned objects need no request."""
    stats = ((str(path), path.stat()) for path in objects)
    # A listing need not put an ETag in quotes, as a reply's header does.
    stamps = [(url, stat.st_size, (stat.version.e_tag or "").strip('"') or stat.st_mtime) for url, stat in stats]
    return xxhash.xxh3_128_hexdigest(ascii(stamps).encode())


def download_folder(objects: Iterable[ObjectPath]) -> Path:
    return cache_folder() / "downloads" / version_key(objects)


def on_this_host(path: AnyPath) -> Path:
    """A file with the name and the bytes of `path`."""
    if isinstance(path, Path):
        return path
    with reporting_store_failures():
        path = path.pinned()
    return download(path, download_folder([path]) / path.name)


def prefetch(paths: Iterable[AnyPath]) -> None:
    """Many small objects would otherwise each wait for the one before."""
    pool = ThreadPoolExecutor(_FILES_AT_ONCE)
    try:
        list(pool.map(on_this_host, (path for path in paths if isinstance(path, ObjectPath))))
    finally:
        pool.shutdown(cancel_futures=True)


def download(path: ObjectPath, target: Path) -> Path:
    """`path` is pinned. Any number of processes may call this at once: one downloads, and the others wait."""

    def is_whole() -> bool:
        return target.is_file() and target.stat().st_size == path.stat().st_size

    # Not named after the target, whose name may be as long as a name can be.
    partial = target.with_name(f".{xxhash.xxh3_64_hexdigest(os.fsencode(target.name))}.partial")
    try:
        if not is_whole():
            target.parent.mkdir(parents=True, exist_ok=True)
            with exclusively(partial.with_suffix(".lock")):
                if not is_whole():
                    _copy(path, partial, target)
    except OSError as error:
        raise Origin(str(target.parent)).error(
            f"cannot keep a copy of {printable(path)} here ({printable(error.strerror or error)}). "
            "Make room, or set HF_DATASETS_CACHE to another folder."
        ) from error
    return target


def unchanged(path: ObjectPath) -> ObjectPath:
    """`path`, ready to be read, if it is still as it was listed."""
    now = path.parent / path.name
    try:
        if version_key([now := now.pinned()]) == version_key([path]):
            return now
    except FileNotFoundError:
        pass
    raise Origin(str(path)).error("this changed while it was being read. Run again once it is complete.")


@contextmanager
def reporting_store_failures() -> Iterator[None]:
    """Readers take any other `OSError` for a fault of the file or of the disk."""
    try:
        yield
    except StoreError as error:
        raise ShardwiseError(str(error)) from error


def _copy(path: ObjectPath, partial: Path, target: Path) -> None:
    try:
        with reporting_store_failures(), unchanged(path).open("rb") as source, partial.open("wb") as file:
            shutil.copyfileobj(source, file, min(2 * PART_BYTES, path.stat().st_size + 1))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
