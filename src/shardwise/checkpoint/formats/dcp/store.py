"""Reads a DCP folder by item name: ranges of its tensors, its other items and its small files."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate

import torch

from shardwise.checkpoint.formats.dcp.archive import Archive, StoredTensor
from shardwise.checkpoint.formats.dcp.files import InBucket, OnDisk
from shardwise.checkpoint.formats.dcp.index import METADATA, Chunk, Extent, TensorItem, decode_index
from shardwise.checkpoint.formats.dcp.sidecar import Sidecar, sidecar_name, token_of
from shardwise.checkpoint.schema.contents import checksum
from shardwise.checkpoint.storage.bucket_staging import PLACEHOLDER
from shardwise.checkpoint.storage.disk import blaming
from shardwise.comm import HostGroup
from shardwise.errors import CheckpointError, DamagedError
from shardwise.layout.boxes import Box, boxes_of
from shardwise.object_store import AnyPath, ObjectPath


class Store:
    """Opening it is collective. `sidecar` is None unless Shardwise wrote the checkpoint."""

    def __init__(self, folder: AnyPath, host_group: HostGroup) -> None:
        self.folder = folder
        self.sidecar: Sidecar | None = None
        self.token: str | None = None
        self._finders: dict[str, _ChunkFinder] = {}
        self._located: dict[Chunk, StoredTensor] = {}
        self._verified: set[Extent] = set()
        self._sizes: dict[str, int] = {}
        self._opened: object = None
        """The checksum of the metadata."""
        # Rank 0 says which save this is and that its files are there; the others give them time to show up.
        self._leads = host_group.rank == 0
        self._files = InBucket(folder, self._leads) if isinstance(folder, ObjectPath) else OnDisk(folder, self._leads)
        data = None
        with host_group.raise_on_all_ranks(CheckpointError, f"Could not read {folder}"):
            if host_group.rank == 0:
                with self._unless_replaced():
                    data = self._files.read_whole(METADATA)
                    self._parse(data)
                    self._files.check(self._sizes)
        data = host_group.broadcast_bytes(data)
        if host_group.rank != 0:
            self._parse(data)

    def read_file(self, name: str) -> bytes:
        with self._unless_replaced():
            data = self._files.read_whole(name)
            self._check_file(name, data)
        return data

    def read_value(self, name: str) -> bytes:
        extent = self.index.values[name]
        with self._archive(name, extent) as archive:
            self._verify(archive, extent)
            return archive.contents()

    def read_full_tensor(self, name: str) -> torch.Tensor:
        item = self.index.tensors[name]
        full = torch.empty(item.shape, dtype=item.dtype, device="cpu")
        self.verify(name, 0, full.numel())
        self.read(name, 0, full.view(-1))
        return full

    def expect(self, ranges: Iterable[tuple[str, int, int]], *, twice: bool) -> None:
        """As `Prefetching.expect`. A chunk is verified whole, so all of it is fetched."""
        if isinstance(self._files, InBucket):
            boxes = ((name, box) for name, *span in ranges for box in boxes_of(self.index.tensors[name].shape, *span))
            extents = (chunk.extent for name, box in boxes for chunk, _ in self._overlaps(name, box))
            self._files.expect(((file, offset, offset + length) for file, offset, length in extents), twice=twice)

    def verify(self, name: str, start: int, stop: int) -> None:
        for box in boxes_of(self.index.tensors[name].shape, start, stop):
            for chunk, _ in self._overlaps(name, box):
                if chunk not in self._located:
                    with self._archive(name, chunk.extent) as archive:
                        self._verify(archive, chunk.extent)
                        self._located[chunk] = archive.locate(chunk.box.sizes)

    def verify_unreferenced(self) -> None:
        """Verify what a save of ours holds only for other libraries: if they would fail on it, it is not whole."""
        assert self.sidecar
        if not self._leads:  # One rank is enough.
            return
        for name in self.sidecar.files.keys() & {"common.pt", "metadata.json"}:
            self.read_file(name)
        items = {ref.item for ref in self.sidecar.refs.values()}
        referenced = {chunk.extent for item in items for chunk in self.index.tensors[item].chunks}
        extents = [(name, chunk.extent) for name, item in self.index.tensors.items() for chunk in item.chunks]
        for name, extent in (*extents, *self.index.values.items()):
            if extent not in referenced:
                with self._archive(name, extent) as archive:
                    self._verify(archive, extent)

    def read(self, name: str, start: int, out: torch.Tensor) -> None:
        """Fill `out` with verified elements of the flattened item, from `start` on."""
        boxes = boxes_of(self.index.tensors[name].shape, start, start + out.numel())
        for box, elements in zip(boxes, out.detach().split([box.numel for box in boxes]), strict=True):
            for chunk, shared in self._overlaps(name, box):
                with self._archive(name, chunk.extent) as archive:
                    destination = elements.view(box.sizes)[shared.within(box)]
                    archive.read_box(self._located[chunk], chunk.box, shared, destination)

    def close(self) -> None:
        self._files.close()

    def _parse(self, data: bytes) -> None:
        self._opened = checksum(data)
        self.index = decode_index(data, str(self.folder / METADATA))
        for file, offset, length in self.index.extents():
            self._sizes[file] = max(self._sizes.get(file, 0), offset + length)
        self.token = token_of(self.index)
        if self.token:
            name = sidecar_name(self.token)
            self.sidecar = Sidecar.decode(self.read_file(name), self.index, str(self.folder / name))
            self._check_file(METADATA, data)

    def _check_file(self, name: str, data: bytes) -> None:
        if self.sidecar and self.sidecar.files.get(name) != checksum(data):
            raise DamagedError(f"{self.folder / name} is damaged: its checksum is wrong. Use another checkpoint.")

    @contextmanager
    def _unless_replaced(self) -> Iterator[None]:
        """In a bucket, files that are missing or do not match are no damage if another save has come meanwhile."""
        try:
            yield
        except DamagedError:
            if isinstance(self._files, InBucket):
                now = PLACEHOLDER
                with suppress(FileNotFoundError):
                    now = (self.folder / METADATA).read_bytes()
                if now == PLACEHOLDER or checksum(now) != self._opened:
                    raise CheckpointError(f"Another job has replaced or pruned {self.folder}. Load again.") from None
            raise

    @contextmanager
    def _archive(self, name: str, extent: Extent) -> Iterator[Archive]:
        read_at = self._files.reader_of(extent.file, self._sizes[extent.file])
        with blaming(f"{name} in {self.folder / extent.file}"):
            yield Archive(read_at, extent)

    def _verify(self, archive: Archive, extent: Extent) -> None:
        if extent not in self._verified:
            archive.verify(self.sidecar.archives[extent.file][str(extent.offset)] if self.sidecar else None)
            self._verified.add(extent)

    def _overlaps(self, name: str, box: Box) -> list[tuple[Chunk, Box]]:
        if name not in self._finders:
            self._finders[name] = _ChunkFinder(self.index.tensors[name])
        return self._finders[name].overlaps(box)


class _ChunkFinder:
    """Searches the chunks of an item, of which a stacked one has as many as layers times ranks."""

    def __init__(self, item: TensorItem) -> None:
        self._shape = item.shape
        self._chunks = sorted(item.chunks)
        spans = [chunk.box.span(item.shape) for chunk in self._chunks]
        self._starts = [start for start, _ in spans]
        self._furthest_stops = list(accumulate((stop for _, stop in spans), max))

    def overlaps(self, box: Box) -> list[tuple[Chunk, Box]]:
        start, stop = box.span(self._shape)
        near = self._chunks[bisect_right(self._furthest_stops, start) : bisect_left(self._starts, stop)]
        return [(chunk, shared) for chunk in near if (shared := chunk.box.intersect(box)) is not None]
