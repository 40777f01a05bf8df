"""The `torch.save` archives that lie end to end in DCP's data files, one for each chunk or other item.

An archive is an uncompressed zip, so once its headers are known, any part of its tensor can be read in place.
"""

import io
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, cast

import torch
import xxhash

from shardwise.checkpoint.formats.dcp.index import Extent
from shardwise.checkpoint.schema.contents import bytes_of
from shardwise.layout.boxes import Box
from shardwise.object_store import Upload

_BLOCK_BYTES = 1 << 22
_LOCAL_HEADER = struct.Struct("<26xHH")


class ArchiveWriter:
    """Appends archives to one data file, and keeps their checksums by offset."""

    def __init__(self, file: IO[bytes] | Upload, name: str) -> None:
        self.checksums: dict[int, str] = {}
        self._file, self._name = file, name
        self._hash = xxhash.xxh3_64()
        self._error: OSError | None = None

    def add_tensor(self, elements: torch.Tensor, sizes: tuple[int, ...]) -> Extent:
        # torch.save writes all of a view's storage. This gives the elements one of their own, with no copy.
        alone = torch.frombuffer(bytes_of(elements), dtype=elements.dtype)
        return self.add(alone.view(sizes))

    def add(self, value: Any) -> Extent:
        offset = self._file.tell()
        self._hash.reset()
        torch.save(value, cast(IO[bytes], self))
        if self._error:
            raise self._error
        self.checksums[offset] = self._hash.hexdigest()
        return Extent(self._name, offset, self._file.tell() - offset)

    def write(self, data: bytes) -> int:
        # Raised from here, an error such as a full disk would reach the user as a failed assertion in torch's C++.
        if not self._error:
            self._hash.update(data)
            try:
                self._file.write(data)
            except OSError as error:
                self._error = error
        return len(data)

    def flush(self) -> None:
        pass


class StoredTensor(NamedTuple):
    """Where the elements of a chunk lie within its archive."""

    position: int
    strides: tuple[int, ...]
    dtype: torch.dtype


class Archive(io.RawIOBase):
    """One archive as a file of its own. Its methods raise `ValueError`, among others, if it is damaged."""

    def __init__(self, read_at: Callable[[memoryview, int], int], extent: Extent) -> None:
        """`read_at` fills a buffer from an offset in the data file, and returns the count of bytes."""
        self._read_at, self._extent, self._position = read_at, extent, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._extent.length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._extent.length - self._position)]
        done = 0
        while done < len(view):
            count = self._read_at(view[done:], self._extent.offset + self._position + done)
            if not count:
                raise ValueError("the file is cut short")
            done += count
        self._position += done
        return done

    def verify(self, checksum: str | None) -> None:
        """Compare with our checksum if there is one, else with the CRCs that `torch.save` writes and never reads."""
        if checksum is not None:
            actual = xxhash.xxh3_64()
            for block in self._blocks(0, self._extent.length):
                actual.update(block)
            if actual.hexdigest() != checksum:
                raise ValueError("its checksum is wrong")
            return
        for member, position in self._members():
            if member.CRC:  # It is 0 after torch.serialization.set_crc32_options(False).
                crc = 0
                for block in self._blocks(position, member.file_size):
                    crc = zlib.crc32(block, crc)
                if crc != member.CRC:
                    raise ValueError("its CRC is wrong")

    def contents(self) -> bytes:
        return b"".join(self._blocks(0, self._extent.length))

    def locate(self, sizes: tuple[int, ...]) -> StoredTensor:
        """Read the headers of an archive that should hold a tensor of these sizes."""
        members = {member.filename.partition("/")[2]: (at, member.file_size) for member, at in self._members()}
        if "byteorder" in members and b"".join(self._blocks(*members["byteorder"])) != b"little":
            raise ValueError("it was written on a big-endian machine")
        tensor = self._load_on_meta()
        if (
            not isinstance(tensor, torch.Tensor)
            or tensor.layout != torch.strided
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            raise ValueError("it does not hold a plain tensor")
        if tensor.squeeze().shape != tuple(size for size in sizes if size != 1):
            raise ValueError(f"it has shape {tuple(tensor.shape)} where {sizes} is listed")
        strides = tensor.view(sizes).stride()
        position, length = members["data/0"]
        first = int(tensor.storage_offset())
        if (first + _reach(sizes, strides)) * tensor.itemsize > length:
            raise ValueError("it has fewer bytes than its shape needs")
        return StoredTensor(position + first * tensor.itemsize, strides, tensor.dtype)

    def read_box(self, stored: StoredTensor, chunk: Box, wanted: Box, out: torch.Tensor) -> None:
        """Copy `wanted`, a box within `chunk`, to `out`, which has its sizes."""
        axes = zip(wanted.within(chunk), stored.strides, strict=True)
        self.seek(stored.position + sum(part.start * stride for part, stride in axes) * stored.dtype.itemsize)
        reach = _reach(wanted.sizes, stored.strides)
        layout = torch.empty_strided(wanted.sizes, stored.strides, device="meta")
        in_place = out.dtype == stored.dtype and out.is_contiguous() and layout.is_contiguous()
        landing = out.view(-1) if in_place else torch.empty(reach, dtype=stored.dtype, device="cpu")
        self.readinto(bytes_of(landing))
        if not in_place:
            out.copy_(landing.as_strided(wanted.sizes, stored.strides))

    def _load_on_meta(self) -> Any:
        self.seek(0)
        try:
            return torch.load(cast(IO[bytes], self), map_location="meta", weights_only=True)
        except Exception as error:
            if "weights_only" in str(error):  # torch advises weights_only=False, which is not on offer.
                raise ValueError("it holds more than a tensor") from error
            raise

    def _members(self) -> Iterator[tuple[zipfile.ZipInfo, int]]:
        """Each member of the zip, and where its data begins."""
        with zipfile.ZipFile(self) as archive:
            members = archive.infolist()
        for member in members:
            self.seek(member.header_offset)
            position = member.header_offset + _LOCAL_HEADER.size
            position += sum(_LOCAL_HEADER.unpack(self.read(_LOCAL_HEADER.size)))
            if member.compress_type != zipfile.ZIP_STORED or not 0 < position <= self._extent.length - member.file_size:
                raise ValueError("it claims to hold more bytes than it has")
            yield member, position

    def _blocks(self, position: int, length: int) -> Iterator[bytearray]:
        for start in range(0, length, _BLOCK_BYTES):
            block = bytearray(min(_BLOCK_BYTES, length - start))
            self.seek(position + start)
            self.readinto(block)
            yield block


def _reach(sizes: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many stored elements there are from the first of a box to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
