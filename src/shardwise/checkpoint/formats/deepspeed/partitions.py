"""Where each element of a parameter lies in the saving ranks' partitions.

Stages 1 and 2 lay a group's parameters end to end, pad the whole to a multiple of twice the ranks, and cut it evenly.
Stage 3 pads and cuts each parameter, and lays a rank's cuts end to end. It splits large groups into sub-groups, which
are groups here.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardwise.checkpoint.formats.deepspeed.archive import Archive, Member, Span
from shardwise.checkpoint.formats.deepspeed.folder import OPTIMIZER_FILE, PARALLEL_CURE, Listing, mixed
from shardwise.checkpoint.formats.deepspeed.names import model_archive
from shardwise.checkpoint.formats.deepspeed.optimizer import SavedOptimizer, saved_optimizer
from shardwise.checkpoint.formats.deepspeed.pickles import SavedTensor
from shardwise.checkpoint.formats.stand_ins import counts
from shardwise.errors import CheckpointError

MASTER = ""
"""The state key of a weight itself."""

_MASTERS = {False: "single_partition_of_fp32_groups", True: "fp32_flat_groups"}


class Placement(NamedTuple):
    """Element `i` is number `base + (skip + i) % stride` in the partition of rank `(skip + i) // stride`."""

    stride: int
    skip: int = 0
    base: int = 0

    def cuts(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """For elements `[start, stop)`: each rank that has some, where they begin in its partition, and how many."""
        while start < stop:
            rank, within = divmod(self.skip + start, self.stride)
            count = min(stop - start, self.stride - within)
            yield rank, self.base + within, count
            start += count


@dataclass
class Group:
    shapes: dict[str, tuple[int, ...]]
    placements: dict[str, Placement] = field(default_factory=dict)
    stride: int = 0
    """The length of a partition, with its padding."""
    used: int = 0
    """The length of all partitions together, less the padding at the end, which a file may leave out."""


class Layout:
    """The groups and frozen parameters, as rank 0's two files describe them. All other files must agree."""

    def __init__(self, listing: Listing, model: Archive, first: Archive) -> None:
        self._listing, self._model, self._first = listing, model, first
        with first.files.blaming(first.name):
            state = first.tree["optimizer_state_dict"]
            self.is_stage3 = _MASTERS[True] in state
            self.stage = state.get("zero_stage", 1)
            ranks = set(counts(count if isinstance(count := state["partition_count"], list) else [count]))
            if len(ranks) > 1 or state.get("ds_zero_partition_groups"):
                raise CheckpointError(f"{listing.folder} was saved with expert parallelism. {PARALLEL_CURE}")
            (self.ranks,) = ranks
            if self.is_stage3 != model.name.startswith("zero"):
                raise mixed(listing.folder, f"{model.name} and {first.name} are of different ZeRO stages")
            listing.require_ranks(self.ranks, self.is_stage3)
        with model.files.blaming(model.name):
            self.groups = [Group(_shapes(shapes)) for shapes in model.tree["param_shapes"]]
            self.frozen = _shapes(model.tree.get("frozen_param_shapes") or {}) if self.is_stage3 else {}
            if model.tree["ds_version"] != first.tree.get("ds_version"):
                raise mixed(listing.folder, f"{model.name} and {first.name} are from different releases")
        with first.files.blaming(first.name):
            masters, gaps = state[_MASTERS[self.is_stage3]], state.get("param_alignment_paddings")
            if len(masters) != len(self.groups):
                raise mixed(listing.folder, f"{model.name} and {first.name} have different groups")
            for index, group in enumerate(self.groups):
                self._place(group, counts(gaps[index]) if gaps else (0,) * len(group.shapes))
            self.optimizer = self._optimizer_in(first)
            self.dtypes = {label: _dtype_of(saved) for label, saved in self._partitions(first, self.optimizer).items()}
        with model.files.blaming(model.name):
            self.dtypes |= {label: _dtype_of(saved) for label, saved in self._fragments(model).items()}

    def spans_of(self, rank: int) -> list[Span]:
        """Read the headers of one saving rank's files, and give its partitions in the order of `dtypes`."""
        files = self._first.files
        archive = files.archive(self._listing.optimizers[rank]) if rank else self._first
        with files.blaming(archive.name):
            origin = OPTIMIZER_FILE.fullmatch(f"{archive.saved_as}.pt")
            if origin and int(origin[1]) != rank:
                raise ValueError(f"it was saved as {origin[0]}, by another rank")
            optimizer = self._optimizer_in(archive) if rank else self.optimizer
            self._require_same(
                self._first, archive, _identity(self._first, self.optimizer), _identity(archive, optimizer)
            )
            spans = self._spans(archive, self._partitions(archive, optimizer), rank)
        if self.is_stage3:
            archive = model_archive(files, self._listing.models[rank]) if rank else self._model
            with files.blaming(archive.name):
                self._require_same(self._model, archive, _model_identity(self._model), _model_identity(archive))
                spans |= self._spans(archive, self._fragments(archive), rank)
        if spans.keys() != self.dtypes.keys():
            raise mixed(files.folder, f"ranks 0 and {rank} hold different tensors")
        return [spans[label] for label in self.dtypes]

    def frozen_placement(self, name: str) -> Placement:
        return Placement(-(-math.prod(self.frozen[name]) // self.ranks))

    def _place(self, group: Group, gaps: tuple[int, ...]) -> None:
        sizes = {name: math.prod(shape) for name, shape in group.shapes.items()}
        if self.is_stage3:
            for name, size in sizes.items():
                group.placements[name] = Placement(-(-size // self.ranks), base=group.stride)
                group.stride += group.placements[name].stride
            group.used = group.stride * self.ranks
            return
        if len(gaps) != len(sizes):
            raise mixed(self._listing.folder, f"{self._model.name} and {self._first.name} have different groups")
        group.stride = 2 * -(-(sum(sizes.values()) + sum(gaps)) // (2 * self.ranks))
        for (name, size), gap in zip(sizes.items(), gaps, strict=True):
            group.placements[name] = Placement(group.stride, skip=group.used)
            group.used += size + gap

    def _optimizer_in(self, archive: Archive) -> SavedOptimizer:
        return saved_optimizer(archive, [group.stride for group in self.groups])

    def _partitions(self, archive: Archive, optimizer: SavedOptimizer) -> dict[tuple[int | str, str], Any]:
        """By group and state key."""
        masters = archive.tree["optimizer_state_dict"][_MASTERS[self.is_stage3]]
        found: dict[tuple[int | str, str], Any] = {(index, MASTER): saved for index, saved in enumerate(masters)}
        return found | {
            (index, key): saved for index, own in enumerate(optimizer.moments) for key, saved in own.items()
        }

    def _fragments(self, archive: Archive) -> dict[tuple[int | str, str], Any]:
        """By frozen parameter, for those that have elements."""
        fragments = archive.tree.get("frozen_param_fragments")
        return {(name, MASTER): fragments[name] for name, shape in self.frozen.items() if math.prod(shape)}

    def _spans(self, archive: Archive, found: dict[tuple[int | str, str], Any], rank: int) -> dict[Any, Span]:
        spans = {label: archive.span(saved) for label, saved in found.items()}
        for label, saved in found.items():
            if isinstance(owner := label[0], str):
                least = most = self.frozen_placement(owner).stride
            else:
                most = self.groups[owner].stride
                least = min(most, self.groups[owner].used - rank * most)
            if not (least <= saved.numel <= most and saved.is_contiguous and saved.dtype == self.dtypes.get(label)):
                raise mixed(archive.files.folder, f"a partition in {archive.name} does not fit {self._model.name}")
        return spans

    def _require_same(self, first: Archive, other: Archive, expected: dict[str, Any], found: dict[str, Any]) -> None:
        if what := next((what for what in expected if repr(expected[what]) != repr(found[what])), None):
            raise mixed(self._listing.folder, f"{first.name} and {other.name} differ in {what}")


def span_from_json(fields: list[Any]) -> Span:
    return Span(Member(*fields[0]), *fields[1:])


def _identity(archive: Archive, optimizer: SavedOptimizer) -> dict[str, Any]:
    """What all optimizer files of one save have in common."""
    state = archive.tree["optimizer_state_dict"]
    return {
        "the release": archive.tree.get("ds_version"),
        "the number of ranks": state["partition_count"],
        "the ZeRO stage": state.get("zero_stage"),
        "their padding": state.get("param_alignment_paddings"),
        "the count of steps": optimizer.steps(),
        "the learning rate": optimizer.rates(),
    }


def _model_identity(archive: Archive) -> dict[str, Any]:
    keys = ("ds_version", "global_steps", "dp_world_size", "param_shapes", "frozen_param_shapes")
    return {key: archive.tree.get(key) for key in keys}


def _shapes(shapes: dict[Any, Any]) -> dict[str, tuple[int, ...]]:
    return {str(name): counts(shape) for name, shape in shapes.items()}


def _dtype_of(saved: Any) -> torch.dtype:
    if not isinstance(saved, SavedTensor):
        raise ValueError(f"it has {getattr(saved, 'name', type(saved).__name__)} in the place of a partition")
    return saved.dtype
