"""The files of a DCP folder, on a disk or in a bucket. `leads` is true on rank 0, which looks at them first."""

import os
import stat
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from shardwise.checkpoint.storage.bucket_files import BucketFiles
from shardwise.checkpoint.storage.disk import file_timeout, size_seen, wait_until
from shardwise.checkpoint.storage.open_files import OpenFiles
from shardwise.errors import CheckpointError, DamagedError
from shardwise.object_store import PART_BYTES, AnyPath, ObjectPath


class OnDisk:
    def __init__(self, folder: Path, leads: bool) -> None:
        self._folder, self._leads = folder, leads
        self._descriptors = OpenFiles[int](os.close)

    def check(self, needed: Mapping[str, int]) -> None:
        for name, size in needed.items():
            os.close(self._open(name, size))

    def read_whole(self, name: str) -> bytes:
        with open(self._open(name, 0), "rb") as file:
            return file.read()

    def reader_of(self, name: str, needed: int) -> Callable[[memoryview, int], int]:
        descriptor = self._descriptors.get(name, lambda: self._open(name, needed))
        return lambda into, offset: os.preadv(descriptor, [into], offset)

    def close(self) -> None:
        self._descriptors.close()

    def _open(self, name: str, needed: int) -> int:
        path = self._folder / name
        if not self._leads:
            wait_until(lambda: (size_seen(path) or 0) >= max(needed, 1), time.monotonic() + file_timeout())
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            raise _absent(path, "is missing", self._leads) from None
        found = os.fstat(descriptor)
        if stat.S_ISREG(found.st_mode) and found.st_size >= needed:
            return descriptor
        os.close(descriptor)
        fault = _cut_short(found.st_size, needed) if stat.S_ISREG(found.st_mode) else "is no file"
        raise _absent(path, fault, self._leads)


class InBucket(BucketFiles):
    def __init__(self, folder: ObjectPath, leads: bool) -> None:
        super().__init__(folder)
        self._leads = leads

    def check(self, needed: Mapping[str, int]) -> None:
        found = self._folder.files(recursive=any("/" in name for name in needed))
        for name, size in needed.items():
            if name not in found or found[name].st_size < size:
                fault = _cut_short(found[name].st_size, size) if name in found else "is missing"
                raise _absent(self._folder / name, fault, self._leads)

    def read_whole(self, name: str) -> bytes:
        try:
            return (self._folder / name).read_bytes()
        except FileNotFoundError:
            raise _absent(self._folder / name, "is missing", self._leads) from None

    def reader_of(self, name: str, needed: int) -> Callable[[memoryview, int], int]:
        def read_at(into: memoryview, offset: int) -> int:
            data = self.read(name, offset, offset + min(len(into), PART_BYTES))
            into[: len(data)] = data
            return len(data)

        return read_at


def _cut_short(found: int, needed: int) -> str:
    return f"is cut short: it has {found} bytes of {needed}"


def _absent(path: AnyPath, fault: str, leads: bool) -> CheckpointError:
    """If only another rank misses a file, its file system may be behind."""
    kind = DamagedError if leads else CheckpointError
    return kind(f"{path} {fault}. Copy the whole folder again, or use another checkpoint.")
