"""Read a native checkpoint. On a disk, chunks are verified in the page cache, and then read into place."""

import mmap
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, cast

import torch

from shardwise.checkpoint.formats.native import manifest
from shardwise.checkpoint.formats.native.manifest import CHECKSUM_CHARS, Manifest, RangeLocation
from shardwise.checkpoint.schema import plain
from shardwise.checkpoint.schema.contents import Key, Metadata, Plain, bytes_of, checksum
from shardwise.checkpoint.storage.bucket_files import BucketFiles
from shardwise.checkpoint.storage.disk import file_timeout, size_seen, wait_until
from shardwise.checkpoint.storage.open_files import OpenFiles
from shardwise.comm import HostGroup
from shardwise.errors import CheckpointError, DamagedError
from shardwise.layout.planner import Copy, Span
from shardwise.object_store import AnyPath, ObjectPath

# A file that no rank is known to see is more likely gone than late, so it gets only this share of the usual timeout.
_SHARE_OF_TIMEOUT = 0.05
_MADV_POPULATE_READ = 22


class _Chunk(NamedTuple):
    """The bytes that one checksum covers."""

    key: Key
    file: str
    offset: int
    size: int
    checksum: str


def open_reader(folder: AnyPath, host_group: HostGroup, target: Metadata | None) -> "NativeReader":
    doing = f"Could not read {folder}"
    while True:
        # Rank 0's manifest is the one that counts: a stale cache elsewhere could still show an earlier save's.
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            document = _read_manifest(folder) if host_group.rank == 0 else None
        document = host_group.broadcast_bytes(document)
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            reader: NativeReader
            if isinstance(folder, ObjectPath):
                reader = BucketReader(folder, document)
            else:
                reader = DiskReader(folder, document, leads=host_group.rank == 0)
            is_current = host_group.rank == 0 and reader.open_if_current()
        if host_group.exchange(is_current)[0]:
            return reader


def _read_manifest(folder: AnyPath) -> bytes:
    path = folder / manifest.NAME
    try:
        is_file = path.is_file()  # Before `stat`, so that one which goes between the two is not called damaged.
        if path.stat().st_size > manifest.MAX_BYTES or not is_file:
            raise DamagedError(f"{path} is not a manifest: it is no regular file, or far too large.")
        return path.read_bytes()
    except FileNotFoundError:
        raise CheckpointError(f"{path} is gone: another job has replaced or pruned it. Load again.") from None


class NativeReader(ABC):
    def __init__(self, folder: AnyPath, document: bytes) -> None:
        self._document = document
        self._folder = folder
        self._manifest: Manifest = manifest.parse(document, str(folder / manifest.NAME))
        self._checked_headers: set[str] = set()
        self.metadata = self._manifest.metadata

    def plain(self) -> Plain:
        name = self._manifest.plain_file
        return plain.decode(self._head(name), str(self._folder / name))

    def verify(self, key: Key, start: int, stop: int) -> None:
        for copy in self._manifest.copies(key, start, stop):
            for chunk in self._chunks(copy):
                self._require(chunk, self._checksum_at(chunk.file, chunk.offset, chunk.size))

    def open_if_current(self) -> bool:
        """Check that all files are there. False if a save by another process has just replaced them."""
        try:
            self._check_files()
        except (CheckpointError, FileNotFoundError):
            self.close()
            if _read_manifest(self._folder) == self._document:
                raise
            return False
        return True

    @abstractmethod
    def read(self, key: Key, start: int, out: torch.Tensor) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _check_files(self) -> None: ...

    @abstractmethod
    def _read_head(self, name: str, size: int) -> bytes: ...

    @abstractmethod
    def _checksum_at(self, name: str, offset: int, size: int) -> str: ...

    def _chunks(self, copy: Copy) -> Iterator[_Chunk]:
        """Those that hold the elements of `copy`."""
        key, step = cast(Key, copy.source.name), self._manifest.chunk_bytes
        itemsize, (offset, checksums) = self.metadata.specs[key].dtype.itemsize, self._locate(copy.source)
        size = (copy.source.stop - copy.source.start) * itemsize
        for index in range(copy.in_source.start * itemsize // step, -(-copy.in_source.stop * itemsize // step)):
            expected = checksums[index * CHECKSUM_CHARS : (index + 1) * CHECKSUM_CHARS]
            yield _Chunk(key, copy.source.holder, offset + index * step, min(step, size - index * step), expected)

    def _require(self, chunk: _Chunk, found: str) -> None:
        if found != chunk.checksum:
            raise self._damaged(chunk.file, f"the checksum of {chunk.key} does not match, at byte {chunk.offset}")

    def _locate(self, stored: Span) -> RangeLocation:
        name = stored.holder
        if name not in self._checked_headers:
            self._manifest.read_table(name, self._head(name), str(self._folder / name))
            self._checked_headers.add(name)
        if stored not in self._manifest.tables[name]:
            raise self._damaged(name, f"it lacks elements {stored.start} to {stored.stop} of {stored.name}")
        return self._manifest.tables[name][stored]

    def _head(self, name: str) -> bytes:
        file = self._manifest.files[name]
        data = self._read_head(name, file.head_bytes)
        if checksum(data) != file.head_checksum:
            raise self._damaged(name, f"the checksum of its first {file.head_bytes} bytes does not match")
        return data

    def _damaged(self, name: str, reason: str) -> DamagedError:
        return DamagedError(f"{self._folder / name} is damaged: {reason}. Use another checkpoint.")


class DiskReader(NativeReader):
    _folder: Path

    def __init__(self, folder: Path, document: bytes, *, leads: bool) -> None:
        super().__init__(folder, document)
        # Rank 0 checks first that all files are there. If another rank then misses one, its file system is behind.
        self._absent = DamagedError if leads else CheckpointError
        self._descriptors = OpenFiles[int](os.close)

    def read(self, key: Key, start: int, out: torch.Tensor) -> None:
        data, itemsize = bytes_of(out), out.dtype.itemsize
        for copy in self._manifest.copies(key, start, start + out.numel()):
            name, offset = copy.source.holder, self._locate(copy.source).offset
            into = data[copy.in_target.start * itemsize : copy.in_target.stop * itemsize]
            self._read_into(name, offset + copy.in_source.start * itemsize, into)

    def close(self) -> None:
        self._descriptors.close()

    def _check_files(self) -> None:
        deadline = time.monotonic() + file_timeout() * _SHARE_OF_TIMEOUT
        for name in self._manifest.files:
            self._descriptor(name, deadline)

    def _descriptor(self, name: str, deadline: float | None = None) -> int:
        return self._descriptors.get(name, lambda: self._open(name, deadline or time.monotonic() + file_timeout()))

    def _open(self, name: str, deadline: float) -> int:
        path, size = self._folder / name, self._manifest.files[name].size

        wait_until(lambda: (size_seen(path) or 0) >= size, deadline)
        found = size_seen(path)
        if found is None:
            raise self._absent(
                f"{path} is missing, or another save has just replaced the checkpoint. Copy the whole folder to a file "
                "system that all ranks share; if that is only slow, raise SHARDWISE_FILE_TIMEOUT."
            )
        if found != size:
            raise self._absent(*self._damaged(name, f"it has {found} bytes and should have {size}").args)
        return os.open(path, os.O_RDONLY)

    def _read_head(self, name: str, size: int) -> bytes:
        self._descriptor(name)  # Checks the size on disk, before that much is allocated.
        data = bytearray(size)
        self._read_into(name, 0, memoryview(data))
        return bytes(data)

    def _checksum_at(self, name: str, offset: int, size: int) -> str:
        if sys.platform == "linux":
            # Touching a mapped page that cannot be read kills the process. Populating first makes that an error, and
            # the plain read below then reports it; so it does on older kernels and where files cannot be mapped.
            skip, descriptor = offset % mmap.ALLOCATIONGRANULARITY, self._descriptor(name)
            with (
                suppress(OSError, ValueError),
                mmap.mmap(descriptor, skip + size, access=mmap.ACCESS_READ, offset=offset - skip) as window,
            ):
                window.madvise(mmap.MADV_SEQUENTIAL)  # The disk then reads the next chunk while this one is hashed.
                window.madvise(_MADV_POPULATE_READ)
                with memoryview(window)[skip:] as chunk:
                    return checksum(chunk)
        data = memoryview(bytearray(size))
        self._read_into(name, offset, data)
        return checksum(data)

    def _read_into(self, name: str, offset: int, into: memoryview) -> None:
        descriptor = self._descriptor(name)
        while into:
            try:
                count = os.preadv(descriptor, [into[: 1 << 30]], offset)
            except OSError as error:
                raise CheckpointError(
                    f"{self._folder / name} cannot be read at byte {offset} ({error}). Check the disk, and try again."
                ) from error
            if count == 0:
                raise self._damaged(name, f"it ends at byte {offset}")
            into, offset = into[count:], offset + count


class BucketReader(NativeReader):
    _folder: ObjectPath

    def __init__(self, folder: ObjectPath, document: bytes) -> None:
        super().__init__(folder, document)
        self._files = BucketFiles(folder)

    def expect(self, ranges: Iterable[tuple[Key, int, int]], *, twice: bool) -> None:
        copies = (copy for each in ranges for copy in self._manifest.copies(*each))
        chunks = (chunk for copy in copies for chunk in self._chunks(copy))
        self._files.expect(((chunk.file, chunk.offset, chunk.offset + chunk.size) for chunk in chunks), twice=twice)

    def read(self, key: Key, start: int, out: torch.Tensor) -> None:
        data, itemsize = bytes_of(out), out.dtype.itemsize
        for copy in self._manifest.copies(key, start, start + out.numel()):
            into = data[copy.in_target.start * itemsize : copy.in_target.stop * itemsize]
            position = self._locate(copy.source).offset + copy.in_source.start * itemsize
            for chunk in self._chunks(copy):
                # It may have been downloaded again since it was verified.
                stored = self._files.read(chunk.file, chunk.offset, chunk.offset + chunk.size)
                self._require(chunk, checksum(stored))
                wanted = stored[position - chunk.offset :][: len(into)]
                into[: len(wanted)] = wanted
                into, position = into[len(wanted) :], position + len(wanted)

    def close(self) -> None:
        self._files.close()

    def _check_files(self) -> None:
        found = self._folder.files()
        for name, file in self._manifest.files.items():
            if name not in found:
                raise DamagedError(f"{self._folder / name} is missing. Copy the whole folder, or use another one.")
            if found[name].st_size != file.size:
                raise self._damaged(name, f"it has {found[name].st_size} bytes and should have {file.size}")

    def _read_head(self, name: str, size: int) -> bytes:
        return bytes(self._files.read(name, 0, size))

    def _checksum_at(self, name: str, offset: int, size: int) -> str:
        return checksum(self._files.read(name, offset, offset + size))
