"""Writes a DCP folder: one data file for each rank, and `.metadata` last.

`torch.distributed.checkpoint.save` is no use here. It runs collectives of its own, holds on to every tensor until
the end, and overwrites files in place.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from shardwise.checkpoint.formats.dcp.archive import ArchiveWriter
from shardwise.checkpoint.formats.dcp.index import (
    METADATA,
    Chunk,
    Extent,
    Index,
    TensorItem,
    TreePath,
    encode_index,
)
from shardwise.checkpoint.formats.dcp.sidecar import OWNED, ItemRef, Sidecar, data_name, plain_name, sidecar_name
from shardwise.checkpoint.schema import plain
from shardwise.checkpoint.schema.contents import Contents, Key, Part, Spec, checksum
from shardwise.checkpoint.storage.replacing import replacing
from shardwise.checkpoint.storage.staging import Staging
from shardwise.comm import HostGroup
from shardwise.errors import CheckpointError
from shardwise.layout.boxes import Box, boxes_of, tiles
from shardwise.object_store import AnyPath


@dataclass
class Naming:
    """What a format calls each thing. Only `refs` need be the same on every rank; the rest is rank 0's."""

    refs: dict[Key, list[ItemRef]] = field(default_factory=dict)
    """One for each name of a tied weight. They share their bytes."""
    values: dict[str, Any] = field(default_factory=dict)
    """Further items, each written whole."""
    paths: dict[str, TreePath] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    """Further files."""


def write_folder(
    folder: AnyPath, contents: Contents, host_group: HostGroup, name: Callable[[Contents, bool], Naming]
) -> None:
    """Collective. `name` is told whether this is rank 0, the one whose plain data counts."""
    with replacing(folder, host_group, marker=METADATA, owns=OWNED) as staging:
        with host_group.raise_on_all_ranks(CheckpointError, f"Could not save to {folder}"):
            naming = name(contents, host_group.rank == 0)
            index = _empty_index(contents, naming)
            report = _write_data(staging, data_name(host_group.rank, staging.token), contents, naming)
        reports = host_group.gather_bytes(json.dumps(report).encode())
        if reports is not None:
            _write_small_files(staging, contents, naming, index, [json.loads(report) for report in reports])


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized


def _empty_index(contents: Contents, naming: Naming) -> Index:
    index, taken = Index(paths=naming.paths), set()
    for key, spec in contents.metadata.specs.items():
        for ref in naming.refs[key]:
            if ref in taken or ref.item in naming.values:
                raise CheckpointError(f"{key} is not the only thing that would be saved as {ref.item}. Rename one.")
            taken.add(ref)
            stack = tuple(at + 1 for at in ref.position)
            known = index.tensors.get(ref.item)
            shape = (*map(max, stack, known.shape if known else stack), *spec.shape)
            index.tensors[ref.item] = TensorItem(shape, spec.dtype)
    for name, value in naming.values.items():
        if _is_dense(value):
            index.tensors[name] = TensorItem(tuple(value.shape), value.dtype)
    return index


def _write_data(staging: Staging, file_name: str, contents: Contents, naming: Naming) -> dict[str, Any]:
    """Write this rank's file, and return what rank 0 has to know of it."""
    chunks: list[tuple[str, Chunk]] = []
    values: dict[str, Extent] = {}
    size = sum((part.stop - part.start) * contents.metadata.specs[part.key].dtype.itemsize for part in contents.parts)
    with staging.create(file_name, size) as file:
        archives = ArchiveWriter(file, file_name)
        for name, value in naming.values.items():
            if not _is_dense(value):
                values[name] = archives.add(value)
            elif value.numel():
                full = Box((0,) * value.ndim, tuple(value.shape))
                alone = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
                chunks.append((name, Chunk(full, archives.add(alone))))
        for part in contents.parts:
            chunks += _write_part(archives, part, contents.metadata.specs[part.key], naming.refs[part.key])
    return {"file": file_name, "chunks": chunks, "values": values, "checksums": archives.checksums}


def _write_part(archives: ArchiveWriter, part: Part, spec: Spec, refs: list[ItemRef]) -> list[tuple[str, Chunk]]:
    boxes = boxes_of(spec.shape, part.start, part.stop)
    chunks = []
    for box, elements in zip(boxes, part.fetch().detach().split([box.numel for box in boxes]), strict=True):
        written: dict[tuple[int, ...], Extent] = {}
        for item, position in refs:
            sizes = (1,) * len(position) + box.sizes
            if sizes not in written:
                written[sizes] = archives.add_tensor(elements, sizes)
            chunks.append((item, Chunk(Box(position + box.offsets, sizes), written[sizes])))
    return chunks


def _write_small_files(
    staging: Staging, contents: Contents, naming: Naming, index: Index, reports: list[dict[str, Any]]
) -> None:
    index.save_id = f"shardwise-{staging.token}"
    for report in reports:
        for name, ((offsets, sizes), extent) in report["chunks"]:
            index.tensors[name].chunks.append(Chunk(Box(tuple(offsets), tuple(sizes)), Extent(*extent)))
        index.values |= {name: Extent(*extent) for name, extent in report["values"].items()}
    for name, item in index.tensors.items():
        if not tiles(item.shape, (chunk.box for chunk in item.chunks)):
            raise CheckpointError(f"The ranks do not hold {name} exactly once between them. Save one model on all.")
    files = naming.files | {METADATA: encode_index(index), plain_name(staging.token): plain.encode(contents.plain)}
    sidecar = Sidecar(
        contents.metadata,
        refs={key: refs[0] for key, refs in naming.refs.items()},
        files={name: checksum(data) for name, data in files.items()},
        archives={report["file"]: report["checksums"] for report in reports},
    )
    for name, data in (files | {sidecar_name(staging.token): sidecar.encode()}).items():
        staging.write(name, data)
