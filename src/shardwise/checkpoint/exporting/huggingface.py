"""Safetensors files as the Hugging Face libraries lay them out, written one tensor at a time by one process.

safetensors' own writer takes a whole file's tensors at once. Here all shapes are known beforehand, so the headers are
written first, and each tensor goes to its place as it arrives.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint.exporting.destination import MODEL, refuse_other_kind, weight_file_pattern
from shardwise.checkpoint.live.finite import Finiteness, finiteness, not_finite
from shardwise.checkpoint.schema.contents import bytes_of
from shardwise.checkpoint.storage.replacing import replacing
from shardwise.checkpoint.storage.staging import Staging
from shardwise.comm import HostGroup
from shardwise.errors import CheckpointError
from shardwise.object_store import AnyPath, PathLike, locate
from shardwise.weights.files import DTYPE_NAMES, encode_header, header_entry

Specs = Mapping[str, tuple[torch.Size, torch.dtype]]

MAX_FILE_BYTES = 5 * 10**9

_METADATA = {"format": "pt", "writer": "shardwise"}
_CHUNK_ELEMENTS = 2**21
# With a new file of each of these names, the old files go that a library would read in its place or in addition to it.
_SUPERSEDED = {
    "config.json": r"generation_config\.json",
    "tokenizer_config.json": r"(tokenizer|special_tokens_map|added_tokens)\.json|chat_template\.jinja"
    r"|additional_chat_templates/.*",
    "preprocessor_config.json": r"processor_config\.json",
    "processor_config.json": r"((video_)?preprocessor_config|chat_template)\.json",
}


def write_folder(
    path: PathLike,
    specs: Specs,
    tensors: Iterable[tuple[str, Tensor]],
    *,
    max_file_bytes: int = MAX_FILE_BYTES,
    config: dict[str, Any] | None = None,
    generation_config: dict[str, Any] | None = None,
) -> None:
    """Write `model.safetensors`, or numbered files and their index, in place of those in the folder `path`.

    `tensors` gives each tensor of `specs` once, in any order, on any device; it is cast to its spec's dtype and is not
    used after the next is asked for. Each config that is given becomes its JSON file. An error leaves the folder be.
    """
    with replacing_weights(locate(path), MODEL) as staging:
        if config is not None:
            (staging.local_folder() / "config.json").write_text(_json(config))
        if generation_config is not None:
            (staging.local_folder() / "generation_config.json").write_text(_json(generation_config))
        write_weights(staging, MODEL, specs, tensors, max_file_bytes)


@contextmanager
def replacing_weights(folder: AnyPath, stem: str) -> Iterator[Staging]:
    """`replacing`, in this process alone, for the weight files that begin with `stem`."""
    refuse_other_kind(folder, stem)
    with replacing(folder, HostGroup.alone(), marker=f"{stem}.safetensors", owns=weight_file_pattern(stem)) as staging:
        yield staging
        small_files = staging.local_folder()
        staging.owns += "".join(f"|{old}" for name, old in _SUPERSEDED.items() if (small_files / name).exists())


def write_weights(
    staging: Staging, stem: str, specs: Specs, tensors: Iterable[tuple[str, Tensor]], max_file_bytes: int
) -> None:
    """Write the weight files, and their index if there are several."""
    metadata = _METADATA | staging.stamp
    groups = _split(specs, max_file_bytes, metadata)
    places: dict[str, _WeightFile] = {}
    for number, group in enumerate(groups, 1):
        suffix = f"-{number:05d}-of-{len(groups):05d}" if len(groups) > 1 else ""
        file = _WeightFile(staging, f"{stem}{suffix}.safetensors", group, metadata)
        places |= dict.fromkeys(group, file)
    if len(groups) > 1:
        staging.marker = f"{stem}.safetensors.index.json"
        totals = {
            "total_parameters": sum(shape.numel() for shape, _ in specs.values()),
            "total_size": sum(shape.numel() * dtype.itemsize for shape, dtype in specs.values()),
        }
        weight_map = {name: file.name for name, file in places.items()}
        staging.write(staging.marker, _json({"metadata": totals | staging.stamp, "weight_map": weight_map}).encode())

    with ExitStack() as open_files:
        if not specs:
            file.open(open_files)
        for name, tensor in tensors:
            if name not in places or tensor.shape != specs[name][0]:
                shape = tuple(tensor.shape)
                raise CheckpointError(f"Tensor {name!r} of shape {shape} came twice, or was not announced.")
            places.pop(name).add(name, _chunks(name, tensor, specs[name][1]), open_files)
        for name in places:
            raise CheckpointError(f"Tensor {name!r} was announced but never came, so nothing was written.")


class _WeightFile:
    """It is open from its first tensor to its last."""

    def __init__(self, staging: Staging, name: str, specs: Specs, metadata: dict[str, str]) -> None:
        self.name, self._staging = name, staging
        self._size = sum(shape.numel() * dtype.itemsize for shape, dtype in specs.values())
        widest_first = sorted(((name, *spec) for name, spec in specs.items()), key=lambda each: -each[2].itemsize)
        self._header, self._offsets = encode_header(widest_first, metadata)
        self._file: Any = None

    def open(self, open_files: ExitStack) -> None:
        self._file = open_files.enter_context(self._staging.create(self.name, self._size))
        self._file.write(self._header)

    def add(self, name: str, chunks: Iterable[memoryview], open_files: ExitStack) -> None:
        if self._file is None:
            self.open(open_files)
        offset = self._offsets.pop(name)
        for chunk in chunks:
            self._file.seek(offset)
            offset += self._file.write(chunk)
        if not self._offsets:
            # File by file: the other ranks would time out waiting for a whole model to reach the disk.
            self._file.close()
            self._staging.make_durable(self.name)


def _split(specs: Specs, max_file_bytes: int, metadata: dict[str, str]) -> list[Specs]:
    """Fill files in order, headers counted. A tensor that is over the limit gets a file to itself."""
    if max_file_bytes < 1:
        raise CheckpointError(f"max_file_bytes must be a positive number of bytes, not {max_file_bytes!r}.")
    groups: list[dict[str, tuple[torch.Size, torch.dtype]]] = [{}]
    size = empty = len(encode_header([], metadata)[0]) + 8
    for name, (shape, dtype) in specs.items():
        if dtype not in DTYPE_NAMES:
            raise CheckpointError(f"safetensors cannot hold {name!r}, which is {dtype}. Give it another dtype.")
        widest_entry = json.dumps({name: header_entry(shape, dtype, max_file_bytes)})
        needed = shape.numel() * dtype.itemsize + len(widest_entry)
        if groups[-1] and size + needed > max_file_bytes:
            groups.append({})
            size = empty
        groups[-1][name] = shape, dtype
        size += needed
    return list(groups)


def _chunks(name: str, tensor: Tensor, dtype: torch.dtype) -> Iterator[memoryview]:
    """The tensor's bytes. Casts and downloads go in chunks, so they never double a large tensor."""
    if not tensor.numel():
        return
    for chunk in tensor.detach().reshape(-1).split(_CHUNK_ELEMENTS):
        cast = chunk.to(dtype)
        if (found := finiteness([cast])) == Finiteness.NAN:
            raise not_finite(name)
        if found and (cast.isinf() & chunk.isfinite()).any():
            name_of_dtype = str(dtype).removeprefix("torch.")
            raise CheckpointError(f"{name!r} has values too large for {name_of_dtype}. Export it in a wider dtype.")
        yield bytes_of(cast.cpu().contiguous())


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, sort_keys=True) + "\n"
