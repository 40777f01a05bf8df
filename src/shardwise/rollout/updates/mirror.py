"""The server's side: a copy of the published tensors in the host's memory, brought up to date while it serves."""

import math
import mmap
import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from shardwise.checkpoint.storage import file_timeout, size_seen, wait_until
from shardwise.errors import DamagedError
from shardwise.object_store import AnyPath, ObjectPath, in_parallel
from shardwise.rollout.updates import changes
from shardwise.rollout.updates.manifest import Label, Manifest, Range, Spec
from shardwise.rollout.updates.recipes import dtype_named

_READERS, _READ_BYTES, _ALIGNMENT = 8, 8 << 20, 64


class Mirror:
    """Its memory is a file with no name, so the host's other workers can map it, and it goes when they do."""

    def __init__(self) -> None:
        self.label: str | None = None
        """Of the version that it holds, whole and checked. None in between."""
        self.manifest = Manifest({}, {}, [])
        self.tensors: dict[str, Tensor] = {}
        self._descriptor: int | None = None
        self._checksums: dict[tuple[str, int, int], int] = {}

    @property
    def path(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def fetch(self, folder: AnyPath, chain: Sequence[Sequence[Any]]) -> None:
        """Reach the last version of `chain`, from the one that it holds if that is in the chain."""
        labels = [label for label, *_ in chain]
        for label, checksum, *_ in chain[labels.index(self.label) + 1 if self.label in labels else 0 :]:
            _wait_for(folder / f"{label}.json", 1, labels[-1])
            manifest = _read_manifest(folder / f"{label}.json", checksum)
            manifest.require_coverage()
            self.label = None
            if manifest.tensors != self.manifest.tensors:
                self._allocate(manifest.tensors)
            if label == labels[0]:
                self._checksums.clear()
            self.manifest = manifest
            in_parallel(partial(self._read_rank, folder, label, labels[-1]), range(len(manifest.ranges)), _READERS)
            self.label = label

    def _allocate(self, specs: Mapping[str, Spec]) -> None:
        self.tensors = {}
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = os.memfd_create("shardwise-weights")
        os.ftruncate(self._descriptor, _offsets(specs)[-1])
        self.tensors = mapped(self.path, specs)

    def _read_rank(self, folder: AnyPath, label: str, last: str, rank: int) -> None:
        path, ranges = folder / f"{label}.rank{rank}", self.manifest.ranges[rank]
        _wait_for(path, sum(each.size for each in ranges), last)
        with path.open("rb", _READ_BYTES) as file:
            for each in ranges:
                if self._read_range(file, each) != each.checksum:
                    raise DamagedError(f"{path} is damaged: its part of {each.tensor} fails its checksum.")

    def _read_range(self, file: Any, part: Range) -> int:
        """Returns the checksum of the range's values."""
        key = part.tensor, part.start, part.stop
        values = changes.bits_of(self.tensors[part.tensor].view(-1)[part.start : part.stop])
        if part.size == values.nbytes:
            file.readinto(values.data.cast("B"))
        elif part.size:
            changes.apply(file.read(part.size), values)
        if part.size or key not in self._checksums:
            self._checksums[key] = xxhash.xxh3_64_intdigest(values.data)
        return self._checksums[key]


def mapped(path: str, specs: Mapping[str, Spec]) -> dict[str, Tensor]:
    """The tensors of the mirror whose `path` this is."""
    with open(path, "r+b") as file:
        memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    return {
        name: memory[offset : offset + _size(spec)].view(dtype_named(spec.dtype)).view(tuple(spec.shape))
        for (name, spec), offset in zip(specs.items(), _offsets(specs), strict=False)
    }


def _size(spec: Spec) -> int:
    return math.prod(spec.shape) * dtype_named(spec.dtype).itemsize


def _offsets(specs: Mapping[str, Spec]) -> list[int]:
    """Where each tensor begins, and then where the last one ends."""
    offsets = [0]
    for spec in specs.values():
        offsets.append(offsets[-1] + -(-_size(spec) // _ALIGNMENT) * _ALIGNMENT)
    return offsets


def _read_manifest(path: AnyPath, checksum: int) -> Manifest:
    if xxhash.xxh3_64_intdigest(data := path.read_bytes()) != checksum:
        raise DamagedError(f"{path} is damaged: it fails its checksum.")
    return Manifest.from_bytes(data)


def _wait_for(path: AnyPath, size: int, last: str) -> None:
    """A shared file system may show a file late. A bucket does not. `last` is the version that is being fetched."""
    if isinstance(path, ObjectPath):
        return

    def is_whole() -> bool:
        return (seen := size_seen(path)) is not None and seen >= size

    wait_until(lambda: is_whole() or _is_overtaken(path.parent, last), time.monotonic() + file_timeout())
    if not is_whole():
        raise DamagedError(
            f"{path} is missing or cut short. `via` must be a bucket, or a folder that the servers see at that path."
        )


def _is_overtaken(folder: Path, last: str) -> bool:
    """If the trainer has published a later version, a missing file is one that it has deleted."""
    own, others = Label.parse(last), (Label.parse(path.name) for path in folder.glob("*.json"))
    return any(own and each and each.run == own.run and each.version > own.version for each in others)
