"""Safetensors files: headers, and reading by range. Nothing is mapped, as that would count as this process's memory."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
import xxhash
from torch import Tensor

from shardwise.errors import CheckpointError
from shardwise.object_store import PART_BYTES, AnyPath, ObjectPath, StoreError

FIRST_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
)
"""What transformers and diffusers look for in a folder, each in its own order."""

CHUNK = 2**18
"""How many elements at most pass through a scratch buffer at once."""

# Each dtype that can be saved, with its name in a safetensors header. Those with none appear there as bytes.
DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e4m3fnuz: None,
    torch.float8_e5m2fnuz: None,
    torch.float8_e8m0fnu: None,
    torch.complex64: None,
    torch.complex128: None,
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPE_NAMES = {dtype: name for dtype, name in DTYPES.items() if name} | {torch.complex64: "C64"}

_SAMPLES, _SAMPLE_BYTES = 16, 256
_LARGEST_HEADER = 100_000_000  # safetensors' own limit.


class Entry(NamedTuple):
    file: AnyPath
    offset: int
    shape: torch.Size
    dtype: torch.dtype


def weight_files(path: AnyPath) -> list[AnyPath]:
    """The safetensors files that `path` stands for, which may be none."""
    if path.is_file():
        return [path] if path.suffix == ".safetensors" else []
    for name in FIRST_FILES:
        if (first := path / name).is_file():
            return [path / part for part in indexed_names(first)] if first.suffix == ".json" else [first]
    return []


def indexed_names(index: AnyPath) -> list[str]:
    """The files that an index refers to, all of which lie beside it."""
    places = read_json(index).get("weight_map")
    if not (isinstance(places, dict) and places and all(isinstance(name, str) for name in places.values())):
        raise CheckpointError(f"{index} has no weight_map from tensors to files. Download or export it again.")
    names = sorted(set(places.values()))
    if outside := [name for name in names if Path(name).name != name]:
        raise CheckpointError(f"{index} names {outside[0]!r}, which is not in its folder.")
    return names


def read_json(path: AnyPath) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Could not read {path}: {error}") from error
    if not isinstance(document, dict):
        raise CheckpointError(f"{path} does not hold a JSON object.")
    return document


def read_entries(files: Iterable[AnyPath]) -> dict[str, Entry]:
    """Where each tensor lies. Of several files with one name, the last counts, as in transformers."""
    return {name: entry for file in files for name, entry in _entries_of(file).items()}


def _entries_of(file: AnyPath) -> dict[str, Entry]:
    try:
        file = file.pinned() if isinstance(file, ObjectPath) else file
        with file.open("rb") as stream:
            length = int.from_bytes(prefix := stream.read(8), "little")
            text = stream.read(min(length, _LARGEST_HEADER))
        _check_header(file, prefix + text)
        header = json.loads(text)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise _damaged(file, error) from error
    header.pop("__metadata__", None)
    dtypes = {name: dtype for dtype, name in DTYPE_NAMES.items()}
    entries = {}
    for name, fields in header.items():
        if fields["dtype"] not in dtypes:
            raise CheckpointError(f"{name} in {file} has the unsupported dtype {fields['dtype']}.")
        offset = 8 + length + fields["data_offsets"][0]
        entries[name] = Entry(file, offset, torch.Size(fields["shape"]), dtypes[fields["dtype"]])
    return entries


def _check_header(file: AnyPath, head: bytes) -> None:
    """The library checks the header against the file's size, but does not tell the offsets, and opens only paths."""
    if isinstance(file, Path):
        with safetensors.safe_open(file, "numpy"):
            return
    with open(os.memfd_create("header"), "wb") as sparse:
        sparse.write(head)
        sparse.truncate(file.stat().st_size)
        with safetensors.safe_open(f"/proc/self/fd/{sparse.fileno()}", "numpy"):
            return


def header_entry(shape: Sequence[int], dtype: torch.dtype, start: int) -> dict[str, Any]:
    stop = start + math.prod(shape) * dtype.itemsize
    return {"dtype": DTYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [start, stop]}


def encode_header(
    tensors: Iterable[tuple[str, Sequence[int], torch.dtype]], metadata: Mapping[str, str], alignment: int = 8
) -> tuple[bytes, dict[str, int]]:
    """The header of a file that holds `tensors` in this order, and where in that file each one starts.

    The format allows padding only after the header, so only giving the widest dtypes first keeps all tensors aligned.
    """
    entries, stop = {}, 0
    for name, shape, dtype in tensors:
        entries[name] = header_entry(shape, dtype, stop)
        stop = entries[name]["data_offsets"][1]
    text = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % alignment)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}


def read_range(entry: Entry, start: int, out: Tensor) -> None:
    """Fill the 1-D `out`, of any dtype and on any device, with the elements from `start` on."""
    is_direct = out.dtype == entry.dtype and out.is_cpu and out.is_contiguous()
    # From a bucket each read is a request, and a large one is several at once.
    step = CHUNK if isinstance(entry.file, Path) else 4 * PART_BYTES // entry.dtype.itemsize
    stream: Any
    try:
        with entry.file.open("rb", buffering=0 if isinstance(entry.file, ObjectPath) else -1) as stream:
            stream.seek(entry.offset + start * entry.dtype.itemsize)
            for part in out.split(step) if out.numel() else ():
                landing = part if is_direct else torch.empty(part.numel(), dtype=entry.dtype, device="cpu")
                if stream.readinto(landing.view(torch.uint8).numpy().data) != landing.nbytes:
                    raise OSError("it ends before its tensors do")
                if not is_direct:
                    part.copy_(landing)
    except OSError as error:
        raise _damaged(entry.file, error) from error


def sample_digest(files: Iterable[AnyPath]) -> str:
    """Tells apart the files of two models, from their sizes and a few kilobytes of each, or in a bucket their ETags."""
    digest = xxhash.xxh3_128()
    for file in files:
        if isinstance(file, ObjectPath):
            found = file.stat()
            digest.update(f"{found.st_size} {found.version.e_tag}".encode())
            continue
        with file.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            digest.update(str(size).encode())
            for sample in range(_SAMPLES):
                digest.update(os.pread(stream.fileno(), _SAMPLE_BYTES, size * sample // _SAMPLES))
    return digest.hexdigest()


def _damaged(file: AnyPath, error: Exception) -> CheckpointError:
    if isinstance(error, StoreError):
        return CheckpointError(str(error))
    if isinstance(error, OSError) and error.errno is not None and not isinstance(error, FileNotFoundError):
        return CheckpointError(f"Could not read {file}: {error}. Check the disk and the file's permissions.")
    return CheckpointError(f"{file} is missing or damaged: {error}. Download or export it again.")
