"""The trainer's side: all ranks write a version, and rank 0 deletes those that no server can still need."""

import json
import secrets
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import xxhash

from shardwise.checkpoint.live import require_equal_ignored
from shardwise.engine import ShardedState, sharded_state
from shardwise.object_store import AnyPath, ObjectPath
from shardwise.rollout.trainer import Trainer
from shardwise.rollout.transfer import WeightConverter
from shardwise.rollout.updates.manifest import Label, Manifest, Range
from shardwise.rollout.updates.ranges import RangeWriter
from shardwise.rollout.updates.sources import GatheredWeights, OwnShards, source_for

# A server that starts late reads a whole version and all changes since. These limits bound that work, and the storage.
_MOST_CHANGES, _MOST_VERSIONS = 2.0, 500


class Link(NamedTuple):
    """A published version. A chain of them begins with a whole one."""

    label: str
    checksum: int
    """Of its manifest."""
    size: int


class Publisher:
    def __init__(self, trainer: Trainer, folder: AnyPath, dtype: torch.dtype) -> None:
        self.folder, self.run = folder, secrets.token_hex(8)
        self.chain: list[Link] = []
        self._trainer, self._converter = trainer, WeightConverter(trainer, dtype, checkpoint_names=True)
        self._source: OwnShards | GatheredWeights
        self._writer = RangeWriter()
        self._layout: Hashable = None
        """What `_source` and `_writer` were made for. None if their copies may not be those of the last version."""
        self._whole_versions: list[int] = []

    def publish(self, version: int, *, whole: bool = False) -> None:
        """Collective, after a sync point. A version that fails halfway has no manifest, so no server reads it."""
        trainer, host_group = self._trainer, self._trainer.host_group
        state = sharded_state(trainer.module)
        require_equal_ignored(host_group, [state], "The servers hold one model for all ranks.", frozen=True)
        with host_group.raise_on_all_ranks():
            self._converter = self._converter.current(trainer)
        layout, old_layout, self._layout = _layout_of(state, self._converter), self._layout, None
        if whole := host_group.any(whole or layout != old_layout or self._is_chain_long(), "to publish the weights"):
            self.run = host_group.broadcast_bytes(self.run.encode()).decode()
            self._writer = RangeWriter()
        label, failed = Label(self.run, version), f"Could not publish the weights in {self.folder}"
        with host_group.raise_on_all_ranks(doing=failed):
            if layout != old_layout:
                self._source = source_for(trainer, self._converter, state)
        self._write_ranges(state, self.folder / f"{label}.rank{host_group.rank}", failed)
        parts = host_group.gather_bytes(json.dumps(self._writer.ranges).encode())
        link = None
        with host_group.raise_on_all_ranks(doing=failed):
            if parts is not None:
                link = self._write_manifest(label, [[Range(*each) for each in json.loads(part)] for part in parts])
        link = Link(*json.loads(host_group.broadcast_bytes(json.dumps(link).encode())))
        self.chain, self._layout = [link] if whole else [*self.chain, link], layout
        self._whole_versions += [version] * whole

    def prune(self, oldest: int) -> None:
        """Keep what a server needs to reach version `oldest` or a later one. An earlier trainer's files go too."""
        if passed := [version for version in self._whole_versions if version <= oldest]:
            del self._whole_versions[: len(passed)]
            delete_versions(self.folder, self.run, before=passed[-1], others=True)

    def _is_chain_long(self) -> bool:
        sizes = [link.size for link in self.chain]
        return not 0 < len(sizes) < _MOST_VERSIONS or sum(sizes[1:]) >= _MOST_CHANGES * sizes[0]

    def _write_ranges(self, state: ShardedState, path: AnyPath, failed: str) -> None:
        host_group = state.host_group
        file: Any = None
        with host_group.raise_on_all_ranks(doing=failed):  # All have a file before any begins to gather.
            if isinstance(path, ObjectPath):
                elements = sum(tensor.numel() for tensor in self._converter.outline.tensors.values())
                file = path.upload(4 * elements)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                file = path.open("wb")
        with host_group.raise_on_all_ranks(doing=failed), file, torch.no_grad():
            self._writer.begin(file)
            self._source.write(state, self._writer)

    def _write_manifest(self, label: Label, ranges: list[list[Range]]) -> Link:
        assert self._source.recipes is not None
        data = Manifest(self._source.tensors, self._source.recipes, ranges).to_bytes()
        (self.folder / f"{label}.json").write_bytes(data)
        size = len(data) + sum(each.size for own in ranges for each in own)
        return Link(str(label), xxhash.xxh3_64_intdigest(data), size)


def delete_versions(folder: AnyPath, run: str, *, before: float, others: bool) -> None:
    """Only files that are named as ours are. One that cannot be deleted costs room, and is no reason to stop a job."""

    def is_old(name: str) -> bool:
        label = Label.parse(name)
        return label is not None and (label.version < before if label.run == run else others)

    with suppress(OSError):
        if isinstance(folder, ObjectPath):
            folder.delete(filter(is_old, folder.files()))
            unfinished = folder.unfinished_uploads() if others else {}
            folder.abort(upload for upload, name in unfinished.items() if is_old(name))
        else:
            for path in folder.iterdir():
                if is_old(path.name):
                    path.unlink(missing_ok=True)


def _layout_of(state: ShardedState, converter: WeightConverter) -> Hashable:
    pieces = tuple((p.names, p.start, p.stop, p.values.dtype, p.residual is None) for p in state.pieces)
    buffers = tuple((name, buffer.shape, buffer.dtype) for name, buffer in state.buffers.items())
    return state.host_group.ranks, state.host_group.rank, converter, pieces, buffers
