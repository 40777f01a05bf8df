"""DCP's `.metadata`, a pickle that lists the items of a checkpoint and says where their chunks lie."""

import io
import pickle
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import torch

from shardwise.checkpoint.formats.stand_ins import DTYPES, check_memo, counts, stand_in
from shardwise.checkpoint.storage.disk import blaming
from shardwise.layout.boxes import Box, tiles

METADATA = ".metadata"

TreePath = tuple[str | int, ...]
"""Where a value sat in the nested state dict: keys of dicts, and indices of lists."""

_MAX_AXES = 16
_DCP = "torch.distributed.checkpoint"
_PATHS = {"Path", "PosixPath", "PurePosixPath", "WindowsPath"}
_RECORDS = {
    f"{_DCP}.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    f"{_DCP}.filesystem": {"_StorageInfo", "_StoragePrefix"},
    f"{_DCP}.planner": {"BytesIOWriteData", "SavePlan", "TensorWriteData", "WriteItem", "WriteItemType"},
    "megatron.core.dist_checkpointing.strategies.torch": {"MCoreMetadata", "MCoreSavePlan"},
    "torch.serialization": {"_get_layout"},
    "pathlib": _PATHS,
    "pathlib._local": _PATHS,
}


class Extent(NamedTuple):
    """The bytes of one `torch.save` archive within a data file."""

    file: str
    offset: int
    length: int


class Chunk(NamedTuple):
    box: Box
    extent: Extent


@dataclass
class TensorItem:
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: list[Chunk] = field(default_factory=list)
    """They tile the tensor, and none is empty."""


@dataclass
class Index:
    """What `.metadata` says, by item name."""

    tensors: dict[str, TensorItem] = field(default_factory=dict)
    values: dict[str, Extent] = field(default_factory=dict)
    """The items that are not tensors, which DCP calls byte items."""
    paths: dict[str, TreePath] = field(default_factory=dict)
    save_id: str = ""

    def extents(self) -> list[Extent]:
        return [chunk.extent for item in self.tensors.values() for chunk in item.chunks] + list(self.values.values())


def encode_index(index: Index) -> bytes:
    # These take a second to import, and only writing needs them. The private name is part of the file format.
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    items: dict[str, Any] = {}
    storage = {}
    for name, item in index.tensors.items():
        boxes = [dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box, _ in item.chunks]
        items[name] = dcp.TensorStorageMetadata(dcp.TensorProperties(item.dtype), torch.Size(item.shape), boxes)
        for position, (box, extent) in enumerate(item.chunks):
            storage[dcp.MetadataIndex(name, box.offsets, position)] = _StorageInfo(*extent)
    for name, extent in index.values.items():
        items[name] = dcp.BytesStorageMetadata()
        storage[dcp.MetadataIndex(name)] = _StorageInfo(*extent)
    about = dcp.StorageMeta(save_id=index.save_id)
    return pickle.dumps(dcp.Metadata(items, index.paths or None, storage, about, version="1.0.0"), protocol=4)


def decode_index(data: bytes, source: str) -> Index:
    """Parse and check `.metadata`. `source` names it in errors."""
    with blaming(source):
        check_memo(data)
        return _index_of(_RestrictedUnpickler(io.BytesIO(data)).load().state)


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if dtype := DTYPES.get(f"{module}.{name}"):
            return dtype
        if (module, name) == ("torch", "Size"):
            return tuple
        if name in _RECORDS.get(module, ()):
            return stand_in(name)
        raise ValueError(f"it needs {module}.{name}, which is no part of the format")


def _index_of(fields: dict[str, Any]) -> Index:
    storage = {(at.state["fqn"], at.state.get("offset")): info.state for at, info in fields["storage_data"].items()}

    def extent(name: str, offsets: tuple[int, ...] | None) -> Extent:
        if (name, offsets) not in storage:
            raise ValueError(f"it does not say where {name} is stored")
        return _extent_of(name, storage[name, offsets])

    index = Index()
    for name, entry in fields["state_dict_metadata"].items():
        if not isinstance(name, str):
            raise ValueError("an item's name is not a string")
        if type(entry).__name__ == "BytesStorageMetadata":
            index.values[name] = extent(name, None)
            continue
        shape, properties = counts(entry.state["size"]), entry.state["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        boxes = [Box(counts(chunk.state["offsets"]), counts(chunk.state["sizes"])) for chunk in entry.state["chunks"]]
        if not isinstance(dtype, torch.dtype) or len(shape) > _MAX_AXES:
            raise ValueError(f"{name} has an impossible dtype or shape")
        if not tiles(shape, boxes):
            raise ValueError(f"the chunks of {name} do not cover its shape {shape} exactly once")
        chunks = [Chunk(box, extent(name, box.offsets)) for box in boxes if box.numel]
        # With the sizes of the files, this bounds what a shape can make a reader allocate.
        if any(chunk.box.numel > chunk.extent.length for chunk in chunks):
            raise ValueError(f"{name} has more elements than bytes")
        index.tensors[name] = TensorItem(shape, dtype, chunks)
    if isinstance(paths := fields.get("planner_data"), dict):
        index.paths = {name: path for name, path in paths.items() if _is_tree_path(path)}
    if about := fields.get("storage_meta"):
        index.save_id = str(about.state.get("save_id") or "")
    return index


def _extent_of(name: str, info: dict[str, Any]) -> Extent:
    if info.get("transform_descriptors"):
        raise ValueError(f"{name} was written through {info['transform_descriptors']}; save it with no extensions")
    file = PurePosixPath(info["relative_path"])
    if file.is_absolute() or ".." in file.parts or not file.parts or "\0" in str(file):
        raise ValueError(f"the path {str(file)!r} of {name} points outside the folder")
    return Extent(str(file), *counts((info["offset"], info["length"])))


def _is_tree_path(path: Any) -> bool:
    return isinstance(path, tuple) and bool(path) and all(type(step) in (str, int) for step in path)
