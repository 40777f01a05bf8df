"""Write a native checkpoint: each rank hashes its ranges and writes them from where they lie, with no copy between."""

import ctypes
import json
import re
from collections.abc import Container, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch

from shardwise.checkpoint.formats.native import manifest
from shardwise.checkpoint.schema import plain
from shardwise.checkpoint.schema.contents import Contents, Key, Part, Spec, bytes_of, checksum
from shardwise.checkpoint.storage.replacing import replacing
from shardwise.checkpoint.storage.staging import Staging
from shardwise.comm import HostGroup, abort
from shardwise.errors import CheckpointError
from shardwise.layout.flat import Placement
from shardwise.object_store import AnyPath
from shardwise.weights.files import DTYPES, encode_header

_WRITEBACK_BYTES = 16 << 20
_SYNC_FILE_RANGE_WRITE = 2


def write(folder: AnyPath, contents: Contents, host_group: HostGroup) -> None:
    for key, spec in contents.metadata.specs.items():
        if spec.dtype not in DTYPES:
            raise CheckpointError(f"{key} has the dtype {spec.dtype}, which a checkpoint cannot hold. Cast it first.")
    placements = _agree_on_placements(contents, host_group)
    with replacing(folder, host_group, marker=manifest.NAME, owns=manifest.DATA_FILE) as staging:
        entry = None
        with host_group.raise_on_all_ranks(CheckpointError, f"Could not save to {folder}"):
            if host_group.rank == 0:
                _refuse_foreign_manifest(folder / manifest.NAME)
            if contents.parts:
                name = f"shardwise-{staging.token}-rank{host_group.rank}.safetensors"
                entry = _write_ranges(staging, name, contents, placements)
        reports = host_group.gather_bytes(json.dumps(entry).encode())
        if reports is not None:
            data, name = plain.encode(contents.plain), f"shardwise-{staging.token}-plain.pt"
            staging.write(name, data)
            files = [file for file in map(json.loads, reports) if file]
            plain_file = {"name": name, "size": len(data), "checksum": checksum(data)}
            document = manifest.render(contents.metadata, placements, files, plain_file)
            # A save that would not load must not replace one that does.
            manifest.parse(document, f"The new manifest for {folder}")
            staging.write(manifest.NAME, document)


def _refuse_foreign_manifest(path: AnyPath) -> None:
    """A damaged manifest may be replaced. It is told from a user's file of that name by the data files beside it."""
    if not path.exists() or any(re.fullmatch(manifest.DATA_FILE, each.name) for each in path.parent.iterdir()):
        return
    with path.open("rb") as file:
        if file.read(len(manifest.OPENING)) != manifest.OPENING:
            raise CheckpointError(f"{path} is not a checkpoint's, and a save would replace it. Choose another folder.")


def _write_ranges(staging: Staging, name: str, contents: Contents, placements: Container[Key]) -> dict[str, Any]:
    """Write this rank's file, and return its entry in the manifest."""
    specs = contents.metadata.specs
    indices = {key: index for index, key in enumerate(specs)}
    parts = sorted(contents.parts, key=lambda part: -specs[part.key].dtype.itemsize)  # See `encode_header`.
    described = [(part, specs[part.key]) for part in parts]
    ranges = [[indices[part.key], part.start, part.stop] for part in parts]
    sizes = [(part.stop - part.start) * spec.dtype.itemsize for part, spec in described]
    with staging.create(name, sum(sizes)) as file:
        if staging.can_rewrite:
            # The header holds the checksums, so it is written last. Its length is known, as theirs are.
            blanks = ["0" * manifest.CHECKSUM_CHARS * -(-size // manifest.CHUNK_BYTES) for size in sizes]
            output = _Output(file)
            output.append(memoryview(blank := _header(described, ranges, blanks)))
            header = _header(described, ranges, ["".join(map(output.append, _chunks_of(part))) for part in parts])
            assert len(header) == len(blank)
            file.seek(0)
            file.write(header)
        else:
            checksums = ["".join(map(checksum, _chunks_of(part))) for part in parts]
            file.write(header := _header(described, ranges, checksums))
            for part, expected in zip(parts, checksums, strict=True):
                _write_checked(file, part, expected)
    return {
        "name": name,
        "size": len(header) + sum(sizes),
        "header_bytes": len(header),
        "header_checksum": checksum(header),
        "ranges": [stored for stored, part in zip(ranges, parts, strict=True) if part.key not in placements],
    }


def _header(parts: list[tuple[Part, Spec]], ranges: list[list[int]], checksums: list[str]) -> bytes:
    table = [[*stored, joined] for stored, joined in zip(ranges, checksums, strict=True)]
    tensors = []
    for part, spec in parts:
        dtype = spec.dtype if DTYPES[spec.dtype] else torch.uint8
        length = (part.stop - part.start) * spec.dtype.itemsize // dtype.itemsize
        tensors.append((f"{part.key}[{part.start}:{part.stop}]", [length], dtype))
    return encode_header(tensors, {"ranges": json.dumps(table, separators=(",", ":"))}, alignment=64)[0]


def _chunks_of(part: Part) -> Iterator[memoryview]:
    data, step = bytes_of(part.fetch()), manifest.CHUNK_BYTES
    for start in range(0, len(data), step):
        abort.raise_if_aborted("to write a checkpoint")  # It can no longer be completed, and a recovery waits for it.
        yield data[start : start + step]


def _write_checked(file: Any, part: Part, expected: str) -> None:
    """The part is fetched a second time, after its checksums have been sent."""
    found = []
    for chunk in _chunks_of(part):
        found.append(checksum(chunk))
        file.write(chunk)
    if "".join(found) != expected:
        raise CheckpointError(
            f"{part.key} changed while it was being saved. Let no other thread edit it during a save."
        )


class _Output:
    """Appends to a file, and keeps the disk busy meanwhile so that little is left for the final fsync."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._written_back = 0
        self._size = 0

    def append(self, data: memoryview) -> str:
        digest = checksum(data)
        self._size += len(data)
        self._file.write(data)
        if self._size - self._written_back >= _WRITEBACK_BYTES and (start_writeback := _sync_file_range()):
            # Whole pages only: appending to a page that is on its way to the disk may have to wait for it.
            length = (self._size - self._written_back) & -(2 << 20)
            start_writeback(self._file.fileno(), self._written_back, length, _SYNC_FILE_RANGE_WRITE)
            self._written_back += length
        return digest


@cache
def _sync_file_range() -> Any:
    """Linux's call that starts writeback without waiting, or None. It is only a hint: fsync reports the errors."""
    function = getattr(ctypes.CDLL(None), "sync_file_range", None)
    if function is not None:
        function.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
    return function


def _agree_on_placements(contents: Contents, host_group: HostGroup) -> dict[Key, Placement]:
    """Collective. The tensors of which each rank has just what a placement gives it. Others need their ranges listed.

    The holder of a tensor's first element and its longest range fix the only placement that can fit. Each rank then
    checks that against what it has.
    """
    specs = contents.metadata.specs
    own: dict[Key, list[tuple[int, int]]] = {key: [] for key in specs}
    for part in contents.parts:
        own[part.key].append((part.start, part.stop))
    if not specs:
        return {}
    claims = np.zeros((len(specs), 3), np.int64)
    for claim, ranges in zip(claims, own.values(), strict=True):
        for start, stop in ranges:
            np.maximum(claim, (stop - start, *((host_group.rank, stop) if start == 0 else (0, 0))), out=claim)
    claims = host_group.combine(claims, np.maximum, "to describe the checkpoint")

    guesses = {
        key: Placement((first_rank + 1) * piece - first_stop, spec.numel, piece)
        for (key, spec), (piece, first_rank, first_stop) in zip(specs.items(), claims.tolist(), strict=True)
        if first_stop
    }
    if not guesses:
        return {}
    fits = np.array([_fits(guess, own[key], host_group) for key, guess in guesses.items()], np.uint8)
    fits = host_group.combine(fits, np.minimum, "to describe the checkpoint")
    return {key: guess for (key, guess), all_fit in zip(guesses.items(), fits, strict=True) if all_fit}


def _fits(guess: Placement, ranges: list[tuple[int, int]], host_group: HostGroup) -> bool:
    start, stop = guess.range_on(host_group.rank)
    return guess.ranks_holding(0, guess.numel).stop <= host_group.size and ranges == [(start, stop)] * (start < stop)
