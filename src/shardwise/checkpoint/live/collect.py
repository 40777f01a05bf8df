"""Turn live models, optimizers and objects into the `Contents` of a save."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.checkpoint.live.ignored import differing, digest_of
from shardwise.checkpoint.live.statefuls import OwnedParam, Statefuls, is_sharded, kind_of
from shardwise.checkpoint.schema import plain
from shardwise.checkpoint.schema.contents import (
    Contents,
    Key,
    Metadata,
    OptimizerData,
    Part,
    Plain,
    Spec,
    bytes_of,
    checksum,
)
from shardwise.checkpoint.schema.rank_names import rank_name, with_aliases
from shardwise.engine import (
    Ownership,
    PackedState,
    Piece,
    ShardedState,
    innermost,
    is_per_block,
    join_master,
    optimizers_within,
    own_part,
    ownership_of,
    shard_state,
    state_segments,
    stepped_by,
)
from shardwise.errors import CheckpointError
from shardwise.layout.flat import blocks_in


class LiveRange(NamedTuple):
    """A live range that this rank has to write."""

    key: Key
    start: int
    tensors: tuple[torch.Tensor, ...]
    """1-D: the range in one or more segments, or else the two halves of its masters."""
    guard: nn.Module | None
    """The sharded model whose `before_update` comes before any change to it; None if it may change at any time."""
    is_halves: bool = False

    @property
    def numel(self) -> int:
        return self.tensors[0].numel() if self.is_halves else sum(tensor.numel() for tensor in self.tensors)

    def part(self) -> Part:
        return Part(self.key, self.start, self.start + self.numel, self._fetch)

    def _fetch(self) -> torch.Tensor:
        tensors = [_on_host(tensor) for tensor in self.tensors]
        if self.is_halves:
            return join_master(*tensors)
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


@dataclass
class Collected:
    """Only the sources refer to live memory; the rest is a private copy."""

    metadata: Metadata
    sources: list[LiveRange]
    plain: Plain

    def contents(self, parts: list[Part]) -> Contents:
        return Contents(self.metadata, parts, self.plain)


class Collector:
    """Making one is local, and is where a save refuses what it could not load. `agree` is collective."""

    def __init__(self, statefuls: Statefuls, extra: Any, per_rank: Any, trainable_only: bool) -> None:
        statefuls.require_values()
        for optimizer in filter(ownership_of, statefuls.optimizers.values()):
            shard_state(optimizer)
        self._statefuls, self._host_group = statefuls, statefuls.host_group
        self._metadata = statefuls.metadata()
        self._sources: list[LiveRange] = []
        self._plain = Plain(trainable_only=trainable_only)
        self._buffers: dict[str, torch.Tensor] = {}
        for section, model in statefuls.models.items():
            self._add_model(section, model, trainable_only and section in statefuls.main_sections)
        for section, optimizer in statefuls.optimizers.items():
            self._plain.optimizers[section] = self._add_optimizer(section, optimizer)
        self._objects = {
            name: plain.dumps_checked(item.state_dict(), f"The state of {name!r}")
            for name, item in statefuls.objects.items()
        }
        self._ignored_digests = self._digest_ignored()
        self._per_rank = plain.dumps_checked(per_rank, "`per_rank`")
        if self._host_group.rank == 0:
            self._plain.extra = _safe_copy(extra, "`extra`")
            self._plain.objects = {name: plain.loads(data, name) for name, data in self._objects.items()}

    def agree(self) -> Collected:
        """Bring every rank's plain data to rank 0, and make the metadata the same on all ranks."""
        host_group = self._host_group
        self._rename_ignored(set(differing(host_group, self._ignored_digests)))
        groups = {section: data.groups for section, data in self._plain.optimizers.items()}
        digests = {
            "buffers": {name: checksum(bytes_of(_on_host(b))) for name, b in self._buffers.items()},
            "objects": {name: checksum(data) for name, data in self._objects.items()},
            "groups": {section: checksum(plain.dumps(each)) for section, each in groups.items()},
        }
        sent = host_group.broadcast_bytes(plain.dumps(digests) if host_group.rank == 0 else None)
        first = plain.loads(sent, "rank 0's digests")
        overrides = {
            kind: {name: values[name] for name, digest in digests[kind].items() if first[kind].get(name) != digest}
            for kind, values in (("buffers", self._buffers), ("objects", self._objects), ("groups", groups))
        }
        scalars = {section: data.scalars for section, data in self._plain.optimizers.items()}
        listing = repr((self._metadata.specs, {section: list(names) for section, names in scalars.items()}))
        if len(set(host_group.exchange(checksum(listing.encode())))) > 1:
            self._merge_metadata()
        report = plain.dumps({"per_rank": self._per_rank, "overrides": overrides})
        for rank, data in enumerate(host_group.gather_bytes(report) or ()):
            self._take_report(rank, plain.loads(data, f"What rank {rank} sent"))
        return Collected(self._metadata, self._sources, self._plain)

    def _take_report(self, rank: int, report: dict[str, Any]) -> None:
        self._plain.per_rank.append(plain.loads(report["per_rank"], "`per_rank`"))
        buffers, objects, groups = (report["overrides"][kind] for kind in ("buffers", "objects", "groups"))
        if buffers or objects or groups:
            objects = {name: plain.loads(data, name) for name, data in objects.items()}
            overrides = {"buffers": buffers, "objects": objects}
            self._plain.rank_overrides[rank] = overrides | {"groups": groups} if groups else overrides

    def _digest_ignored(self) -> dict[str, str]:
        """One for each ignored tensor, and for each one's state. A buffer's values go in `rank_overrides` instead."""
        ignored = self._statefuls.ignored
        found: dict[str, list[str]] = {_entry(Key(*each)): [] for each in sorted(ignored)}
        for key, spec in self._metadata.specs.items():
            if key[:2] in ignored:
                found[_entry(key)].append(f"{key.state_key} {spec}")
        for source in self._sources:
            if source.key[:2] in ignored and str(source.key) not in self._buffers:
                found[_entry(source.key)] += map(digest_of, source.tensors)
        for section, data in self._plain.optimizers.items():
            for name in (name for name in data.scalars if (section, name) in ignored):
                found[_entry(Key(section, name))].append(checksum(plain.dumps(data.scalars[name])))
        return {entry: checksum(repr(terms).encode()) for entry, terms in found.items()}

    def _rename_ignored(self, own: set[str]) -> None:
        """Each rank saves the entries in `own` under names of its own. Rank 0 saves the other ignored ones for all."""
        rename = partial(rank_name, rank=self._host_group.rank, size=self._host_group.size)

        def stored(key: Key) -> Key:
            return key._replace(name=rename(key.name)) if _entry(key) in own else key

        self._metadata.specs = {
            stored(key): with_aliases(spec, rename) if _entry(key) in own else spec
            for key, spec in self._metadata.specs.items()
        }
        self._sources = [
            source._replace(key=stored(source.key))
            for source in self._sources
            if self._host_group.rank == 0 or source.key[:2] not in self._statefuls.ignored or _entry(source.key) in own
        ]
        self._buffers = {name: buffer for name, buffer in self._buffers.items() if name not in own}
        for section, data in self._plain.optimizers.items():
            data.scalars = {stored(Key(section, name)).name: state for name, state in data.scalars.items()}

    def _merge_metadata(self) -> None:
        """A rank may lack the optimizer state of a parameter of which it has nothing. Any other gap is an error."""
        specs: dict[Key, Spec] = {}
        scalars: dict[tuple[str, str], Any] = {}
        own_specs = dict(self._metadata.specs)
        optimizers = self._plain.optimizers
        own_scalars = {(section, name): s for section, data in optimizers.items() for name, s in data.scalars.items()}
        # In turn, the first rank that has something new tells the others. So each entry travels once, not once a rank.
        while (rank := self._first_rank_with(own_specs or own_scalars)) is not None:
            rows = [(tuple(key), *vars(spec).values()) for key, spec in own_specs.items()]
            news = plain.dumps((rows, own_scalars)) if rank == self._host_group.rank else None
            rows, new_scalars = plain.loads(self._host_group.broadcast_bytes(news, rank), f"What rank {rank} sent")
            for fields, *description in rows:
                key, spec = Key(*fields), Spec(*description)
                if specs.setdefault(key, spec) != spec:
                    raise CheckpointError(f"Ranks disagree on {key}: {specs[key]}, but {spec} on rank {rank}.")
            scalars |= new_scalars
            own_specs = {key: spec for key, spec in own_specs.items() if specs.get(key) != spec}
            own_scalars = {name: param_state for name, param_state in own_scalars.items() if name not in scalars}
        for (section, name), param_state in scalars.items():
            if section in optimizers:
                optimizers[section].scalars.setdefault(name, param_state)
        held = {source.key: source.numel for source in self._sources}
        totals = self._host_group.sum([held.get(key, 0) for key in specs])
        for (key, spec), total in zip(specs.items(), totals, strict=True):
            if total != spec.numel:
                raise CheckpointError(
                    f"The ranks hold {int(total)} of the {spec.numel} elements of {key}. Pass the same models, "
                    "optimizers and options to save on every rank, after the same number of steps."
                )
        self._metadata.specs = specs

    def _first_rank_with(self, news: object) -> int | None:
        rank, size = self._host_group.rank, self._host_group.size
        first = int(self._host_group.combine(np.array([rank if news else size]), np.minimum, "to list the tensors")[0])
        return first if first < size else None

    def _add_model(self, section: str, model: ShardedState, trainable_only: bool) -> None:
        # A parameter with optimizer state was trained before it was frozen, so the base model does not have its values.
        trained = {id(p) for opt in self._statefuls.optimizers.values() for p in stepped_by(opt) if _has_state(opt, p)}
        for piece in model.pieces:
            key = Key(section, piece.names[0])
            if trainable_only and not piece.parameter.requires_grad and id(piece.parameter) not in trained:
                del self._metadata.specs[key]
            elif piece.residual is None:
                self._add_source(key, piece, (piece.values,), model)
            else:
                self._add_source(key, piece, (piece.values, piece.residual), model, is_halves=True)
        for name, buffer in model.buffers.items():
            self._buffers[str(Key(section, name))] = buffer.detach()
            if (self._host_group.rank == 0 or name in model.ignored) and buffer.numel():
                self._sources.append(LiveRange(Key(section, name), 0, (buffer.detach().reshape(-1),), None))

    def _add_source(
        self,
        key: Key,
        piece: Piece,
        tensors: tuple[torch.Tensor, ...],
        model: ShardedState,
        *,
        start: int | None = None,
        is_halves: bool = False,
    ) -> None:
        may_write = self._statefuls.writes(piece) or key[:2] in self._statefuls.ignored
        if may_write and (tensors := tuple(each.detach() for each in tensors if each.numel())):
            guard = model.module if is_sharded(piece) else None
            self._sources.append(LiveRange(key, piece.start if start is None else start, tensors, guard, is_halves))

    def _add_optimizer(self, section: str, optimizer: Optimizer) -> OptimizerData:
        saved = set(map(innermost, self._statefuls.optimizers.values()))
        for inner in (each for each in optimizers_within(innermost(optimizer)) if each.state and each not in saved):
            if inner.state is not optimizer.state:
                raise CheckpointError(
                    f"{type(optimizer).__name__} wraps a {type(inner).__name__} with state of its own, which would be "
                    "lost. Pass both to save and load, as a list of optimizers."
                )
        groups, scalars, ownership = [], {}, ownership_of(optimizer)
        add_state = partial(self._add_whole_state, ownership) if ownership else self._add_state
        for group in optimizer.param_groups:
            owners = [self._statefuls.owner(param, section) for param in group["params"]]
            options = {name: value for name, value in group.items() if name not in ("params", "param_names")}
            names = [owned.names[0] for owned in owners]
            groups.append(_safe_copy(options, f"A group of {section}") | {"params": names})
            for name, owned in zip(names, owners, strict=True):
                if param_state := add_state(section, owned, optimizer.state.get(owned.piece.parameter, {})):
                    scalars[name] = param_state
        return OptimizerData(groups, scalars, kind_of(optimizer))

    def _add_whole_state(
        self, ownership: Ownership, section: str, owned: OwnedParam, state: dict[str, Any]
    ) -> dict[str, Any]:
        """List the tensors of a per-tensor optimizer's state, whatever their shapes, and return a copy of the rest."""
        packed, piece = PackedState.of(state), owned.piece
        writes = self._statefuls.writes_whole(piece, ownership.owner_of(piece.parameter))
        for state_key, tensor in packed.tensors.items():
            key = Key(section, owned.names[0], state_key)
            self._metadata.specs[key] = Spec(tensor.shape, tensor.dtype)
            if (writes or key[:2] in self._statefuls.ignored) and tensor.numel():
                guard = owned.model.module if is_sharded(piece) else None
                self._sources.append(LiveRange(key, 0, (tensor.reshape(-1),), guard))
        return _safe_copy(packed.outline, str(Key(section, owned.names[0])))

    def _add_state(self, section: str, owned: OwnedParam, state: dict[str, Any]) -> dict[str, Any]:
        """List one parameter's per-element state, and return a copy of the rest."""
        piece, scalars = owned.piece, {}
        for state_key, value in state.items():
            key = Key(section, owned.names[0], state_key)
            is_tensor = isinstance(value, torch.Tensor)
            if segments := state_segments(piece.parameter, state_key, value):
                per_block = is_per_block(value, piece.parameter)
                shape, start = (value.shape, blocks_in(piece.start)) if per_block else (piece.shape, piece.start)
                self._metadata.specs[key] = Spec(shape, segments[0].dtype)
                self._add_source(key, piece, segments, owned.model, start=start)
            elif is_tensor and value.numel() == 1:
                scalars[state_key] = own_part(value).detach().to("cpu", copy=True)
            elif is_tensor and is_sharded(piece):
                raise CheckpointError(
                    f"{key} has shape {tuple(value.shape)}, which is neither one number nor one per element, so it "
                    "cannot be split among other ranks. Pass the optimizer to shardwise.per_tensor."
                )
            else:
                scalars[state_key] = value if type(value) in (int, float, bool) else _safe_copy(value, str(key))
        return scalars


def _has_state(optimizer: Optimizer, parameter: torch.Tensor) -> bool:
    """The answer is the same on every rank, though only one may have the state."""
    ownership = ownership_of(optimizer)
    return bool(optimizer.state.get(parameter)) or (ownership is not None and ownership.owner_of(parameter) is not None)


def _entry(key: Key) -> str:
    """A parameter's state in one optimizer is compared, and named, as a whole."""
    return str(Key(key.section, key.name))


def _safe_copy(value: Any, what: str) -> Any:
    return plain.loads(plain.dumps_checked(value, what), what)


def _on_host(values: torch.Tensor) -> torch.Tensor:
    return values.cpu().contiguous()
