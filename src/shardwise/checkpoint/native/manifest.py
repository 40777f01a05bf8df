"""The manifest, and a parser that trusts none of it.

What `parse` returns is consistent: files lie in the folder, ranges tile each tensor exactly once, and each file's size
is the sum of its ranges. So once the sizes on disk are checked, no tensor can be larger than the files that hold it.
"""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import xxhash

from shardwise.checkpoint.contents import Catalogue, Key, Spec
from shardwise.checkpoint.folder import TOKEN
from shardwise.errors import CheckpointError
from shardwise.layout.planner import Span, UncoveredError, plan
from shardwise.weights.files import DTYPES

NAME = "shardwise.json"
VERSION = 1
OPENING = b'{"checksum":"'
MAX_BYTES = 1 << 30
DATA_FILE = rf"shardwise-{TOKEN}-(rank[0-9]{{1,9}}\.safetensors|plain\.pt)"
CHUNK_BYTES = 4 << 20
CHECKSUM_CHARS = 16

_DTYPES_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
_NAMES_BY_DTYPE = {dtype: name for name, dtype in _DTYPES_BY_NAME.items()}
_LARGEST = 1 << 62

T = TypeVar("T")


class Place(NamedTuple):
    """Where a range is stored: the holder of a `Span` in `Manifest.spans`."""

    file: str
    offset: int
    checksums: str


class File(NamedTuple):
    size: int
    head_bytes: int
    """How much of it `head_checksum` covers: the header of a file of ranges, all of the file of plain data."""
    head_checksum: str


@dataclass
class Manifest:
    catalogue: Catalogue
    chunk_bytes: int
    files: dict[str, File]
    plain_file: str
    spans: list[Span]


def checksum(data: bytes | bytearray | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def render(catalogue: Catalogue, chunk_bytes: int, files: list[dict[str, Any]], plain: dict[str, Any]) -> bytes:
    tensors = []
    for key, spec in catalogue.specs.items():
        entry: dict[str, Any] = {"key": key, "shape": spec.shape, "dtype": _NAMES_BY_DTYPE[spec.dtype]}
        if spec.aliases:
            entry["aliases"] = spec.aliases
        if spec.model_dtype is not None:
            entry["model_dtype"] = _NAMES_BY_DTYPE[spec.model_dtype]
        tensors.append(entry)
    body = {"chunk_bytes": chunk_bytes, "config": catalogue.config, "tensors": tensors, "files": files, "plain": plain}
    return seal({"format": "shardwise", "version": VERSION, **body})


def seal(document: dict[str, Any]) -> bytes:
    """The document as JSON whose first member is the checksum of all the bytes after that member."""
    rest = json.dumps(document, separators=(",", ":")).encode()[1:]
    return _seal_for(rest) + rest


def parse(data: bytes, source: str) -> Manifest:
    try:
        document = _typed(json.loads(data), dict, "the manifest")
        _require(document["format"] == "shardwise", "it is not a Shardwise manifest")
        seal_bytes = len(_seal_for(b""))
        is_intact = data[:seal_bytes] == _seal_for(data[seal_bytes:])
        _require(is_intact, "its checksum does not match (editing or reformatting it has that effect, too)")
        if _integer(document["version"], "the version", 1) > VERSION:
            raise CheckpointError(
                f"{source} has format version {document['version']}, and this release reads up to {VERSION}. "
                "Run: pip install --upgrade shardwise"
            )
        return _parse_body(document)
    except (ValueError, KeyError, RecursionError, UncoveredError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CheckpointError(f"{source} is damaged: {reason[:300]}. Use another checkpoint.") from error


def _seal_for(rest: bytes) -> bytes:
    return OPENING + checksum(rest).encode() + b'",'


def _parse_body(document: dict[str, Any]) -> Manifest:
    chunk_bytes = _integer(document["chunk_bytes"], "chunk_bytes", 1, 64 << 20)
    config = None if document["config"] is None else _typed(document["config"], dict, "the config")
    tensors = [_parse_tensor(_typed(entry, dict, "a tensor")) for entry in _typed(document["tensors"], list, "tensors")]
    names = [key._replace(name=name) for key, spec in tensors for name in (key.name, *spec.aliases)]
    _require(len(set(names)) == len(names), "two tensors have the same name")

    plain = _typed(document["plain"], dict, "plain")
    plain_file, plain_bytes = _file_name(plain["name"]), _integer(plain["size"], "a size", 1)
    files = {plain_file: File(plain_bytes, plain_bytes, _checksums(plain["checksum"], 1))}
    spans: list[Span] = []
    for entry in _typed(document["files"], list, "files"):
        name = _file_name(_typed(entry, dict, "a file")["name"])
        _require(name not in files, f"it lists {name} twice")
        offset = header_bytes = _integer(entry["header_bytes"], "a header's size", 8, 100_000_000)
        for stored in _typed(entry["ranges"], list, "ranges"):
            index, start, stop, checksums = _typed(stored, list, "a range")
            key, spec = tensors[_integer(index, "a tensor's index", 0, len(tensors) - 1)]
            start = _integer(start, f"the start of a range of {key}")
            size = (_integer(stop, f"the end of a range of {key}", start + 1, spec.numel) - start) * spec.dtype.itemsize
            spans.append(Span(key, start, stop, Place(name, offset, _checksums(checksums, -(-size // chunk_bytes)))))
            offset += size
        _require(_integer(entry["size"], "a size") == offset, f"the ranges of {name} do not add up to its size")
        files[name] = File(offset, header_bytes, _checksums(entry["header_checksum"], 1))

    plan(spans, (Span(key, 0, spec.numel) for key, spec in tensors))
    stored_elements = sum(span.stop - span.start for span in spans)
    _require(stored_elements == sum(spec.numel for _, spec in tensors), "some ranges overlap")
    return Manifest(Catalogue(dict(tensors), config), chunk_bytes, files, plain_file, spans)


def _parse_tensor(entry: dict[str, Any]) -> tuple[Key, Spec]:
    section, name, slot = _strings(entry["key"], "a key")
    key = Key(section, name, slot)
    shape = [_integer(size, f"the shape of {key}") for size in _typed(entry["shape"], list, f"the shape of {key}")]
    # An empty tensor takes no room on disk, so the sizes of the files do not bound its other dimensions.
    _require(len(shape) <= 64 and math.prod(size or 1 for size in shape) <= _LARGEST, f"{key} is impossibly large")
    model_dtype = _dtype(entry["model_dtype"]) if "model_dtype" in entry else None
    aliases = _strings(entry.get("aliases", []), "aliases")
    return key, Spec(torch.Size(shape), _dtype(entry["dtype"]), aliases, model_dtype)


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _typed(value: Any, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        raise ValueError(f"{what} is not of type {kind.__name__}")
    return value


def _integer(value: Any, what: str, least: int = 0, most: int = _LARGEST) -> int:
    _require(least <= _typed(value, int, what) <= most, f"{what} is out of range")
    return value


def _strings(value: Any, what: str) -> tuple[str, ...]:
    strings = tuple(_typed(item, str, what) for item in _typed(value, list, what))
    "".join(strings).encode()  # JSON lets lone surrogates through, and nothing could print them.
    return strings


def _dtype(name: Any) -> torch.dtype:
    _require(_typed(name, str, "a dtype") in _DTYPES_BY_NAME, f"there is no dtype {name!r}")
    return _DTYPES_BY_NAME[name]


def _file_name(name: Any) -> str:
    _require(re.fullmatch(DATA_FILE, _typed(name, str, "a file's name")), f"{name!r} is not a data file of its folder")
    return name


def _checksums(text: Any, count: int) -> str:
    _require(len(_typed(text, str, "a checksum")) == count * CHECKSUM_CHARS, "it has the wrong number of checksums")
    return text
