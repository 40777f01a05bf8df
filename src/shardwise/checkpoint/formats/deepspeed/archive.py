"""A folder of `torch.save` files. Each is an uncompressed zip, so any range of a tensor can be read in place.

Files are only opened, sought and read, which an object in a store also allows.
"""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch

from shardwise.checkpoint.formats.deepspeed.pickles import SavedTensor, decode, with_tensors
from shardwise.checkpoint.schema.contents import bytes_of
from shardwise.checkpoint.storage.disk import blaming, raise_if_transient
from shardwise.checkpoint.storage.open_files import OpenFiles
from shardwise.errors import CheckpointError
from shardwise.object_store import AnyPath

_BLOCK_BYTES = 16 << 20
_BUFFER_BYTES = 16 << 10
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Member(NamedTuple):
    """One storage, or the pickle, within a file."""

    file: str
    header: int
    size: int
    crc: int


class Span(NamedTuple):
    """Consecutive elements of a storage."""

    member: Member
    offset: int
    numel: int


class Files:
    """Keeps the files of a folder open, and remembers where their members begin and which are sound."""

    def __init__(self, folder: AnyPath) -> None:
        self.folder = folder
        self.starts: dict[Member, int] = {}
        self.faults: dict[Member, str | None] = {}
        """For each member that has been checked, here or on another rank, what is wrong with it."""
        self._open = OpenFiles[io.BufferedReader](lambda file: file.close())

    def archive(self, name: str) -> "Archive":
        with self.blaming(name):
            file = self._file(name)
            try:
                with zipfile.ZipFile(file) as zipped:
                    listed = zipped.infolist()
            except zipfile.BadZipFile as error:
                raise_if_transient(error)
                file.seek(0)
                if file.read(2) == b"\x80\x02":
                    raise CheckpointError(
                        f"{self.folder / name} has torch's format from before 1.6, which cannot be read in parts. "
                        'Save it again without "checkpoint_serialization": false.'
                    ) from None
                raise ValueError("it is cut short, or torch.save did not write it") from error
            length, members = file.seek(0, io.SEEK_END), {}
            for each in listed:
                if each.compress_type != zipfile.ZIP_STORED or not 0 <= each.header_offset <= length - each.file_size:
                    raise ValueError("it is compressed, or claims to hold more bytes than it has")
                members[each.filename.partition("/")[2]] = Member(name, each.header_offset, each.file_size, each.CRC)
            if "byteorder" in members and members["byteorder"].size != len("little"):
                raise ValueError("it was written on a big-endian machine")
            tree = decode(b"".join(self._checked_blocks(members["data.pkl"])))
            return Archive(self, name, listed[0].filename.partition("/")[0], members, tree)

    def check(self, member: Member) -> str | None:
        """What is wrong with the member, by the CRC that `torch.save` writes and `torch.load` never reads."""
        if member not in self.faults:
            try:
                for _ in self._checked_blocks(member):
                    pass
                self.faults[member] = None
            except ValueError as error:
                self.faults[member] = str(error)
        return self.faults[member]

    def verify(self, member: Member) -> None:
        with self.blaming(member.file):
            if fault := self.check(member):
                raise ValueError(fault)

    def read(self, span: Span, start: int, out: torch.Tensor) -> None:
        """Fill `out`, which is contiguous and has the stored dtype, with the span's elements from `start` on."""
        with self.blaming(span.member.file):
            position = self._start(span.member) + (span.offset + start) * out.itemsize
            self._read_into(span.member.file, position, bytes_of(out))

    def read_whole(self, span: Span, saved: SavedTensor) -> torch.Tensor:
        stored = torch.empty(span.numel, dtype=saved.dtype, device="cpu")
        self.verify(span.member)
        self.read(span, 0, stored)
        return stored.as_strided(saved.shape, saved.strides)

    def close(self) -> None:
        self._open.close()

    def blaming(self, name: str) -> AbstractContextManager[None]:
        return blaming(self.folder / name)

    def _checked_blocks(self, member: Member) -> Iterator[bytearray]:
        start, crc = self._start(member), 0
        for done in range(0, member.size, _BLOCK_BYTES):
            block = bytearray(min(_BLOCK_BYTES, member.size - done))
            self._read_into(member.file, start + done, memoryview(block))
            crc = zlib.crc32(block, crc)
            yield block
        if member.crc not in (crc, 0):  # It is 0 after torch.serialization.set_crc32_options(False).
            raise ValueError("its CRC is wrong")

    def _start(self, member: Member) -> int:
        if member not in self.starts:
            header = bytearray(_LOCAL_HEADER.size)
            self._read_into(member.file, member.header, memoryview(header))
            signature, *lengths = _LOCAL_HEADER.unpack(header)
            if signature != b"PK\x03\x04":
                raise ValueError("a header of its zip is wrong")
            self.starts[member] = member.header + len(header) + sum(lengths)
        return self.starts[member]

    def _read_into(self, name: str, position: int, view: memoryview) -> None:
        file = self._file(name)
        file.seek(position)
        while len(view):
            if not (count := file.readinto(view)):
                raise ValueError("it is cut short")
            view = view[count:]

    def _file(self, name: str) -> io.BufferedReader:
        return self._open.get(name, lambda: cast(io.BufferedReader, (self.folder / name).open("rb", _BUFFER_BYTES)))


@dataclass
class Archive:
    """One file, with its pickle decoded and none of its tensors read."""

    files: Files
    name: str
    saved_as: str
    """The stem of the name that `torch.save` was given, if it was given one."""
    members: dict[str, Member]
    tree: Any

    def span(self, saved: Any) -> Span:
        """All that lies between a tensor's first element and its last."""
        if not isinstance(saved, SavedTensor):
            raise ValueError(f"it has {getattr(saved, 'name', type(saved).__name__)} in the place of a tensor")
        member = self.members[f"data/{saved.storage}"]
        if saved.numel and (saved.offset + saved.reach) * saved.dtype.itemsize > member.size:
            raise ValueError("a tensor has fewer bytes than its shape needs")
        return Span(member, saved.offset, saved.reach)

    def with_tensors(self, value: Any) -> Any:
        """A copy of a part of `tree`, with its tensors verified and read."""
        with self.files.blaming(self.name):
            return with_tensors(value, lambda saved: self.files.read_whole(self.span(saved), saved))
