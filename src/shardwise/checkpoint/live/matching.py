"""Match what a checkpoint holds with the live models, optimizers and objects, by name. Nothing is changed here."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from shardwise.checkpoint.live.group_pairing import saved_options
from shardwise.checkpoint.live.statefuls import OwnedParam, Statefuls, is_sharded, kind_of
from shardwise.checkpoint.schema.contents import MODEL, Key, Metadata, OptimizerData, Plain
from shardwise.checkpoint.schema.rank_names import shared_name
from shardwise.checkpoint.schema.unlisted_groups import shared_options, unlisted_in
from shardwise.engine import ShardedState, innermost, is_per_block, is_per_tensor
from shardwise.errors import CheckpointError
from shardwise.optim import CODED, AdamW
from shardwise.weights.quantized.keys import foreign_part

# These say how and where an update is computed, not what it is, so the live optimizer's choice stays.
_IMPLEMENTATION = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class Fill(NamedTuple):
    """`values`, flattened, gets the elements of the stored tensor `key` from `start` on."""

    key: Key
    start: int
    values: torch.Tensor
    residual: torch.Tensor | None = None
    """If there is one, it gets the low halves, and `values` the high ones."""


class ParameterState(NamedTuple):
    """All the state that one parameter is to have in one optimizer, which may be none."""

    optimizer: Optimizer
    group: dict[str, Any]
    owned: OwnedParam
    tensors: list[Key]
    scalars: dict[str, Any]
    is_whole: bool
    """Its tensors may have any shapes, and one rank gets all of each."""


@dataclass
class Match:
    fills: list[Fill] = field(default_factory=list)
    ties: list[tuple[Fill, Key]] = field(default_factory=list)
    """Fills of tied weights, each with a key that the checkpoint stores apart for another name of that weight."""
    own_buffers: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    """Live buffers, each with the value that this rank saved where it differed from rank 0's."""
    states: list[ParameterState] = field(default_factory=list)
    groups: list[tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=list)
    """Live groups, each with its saved options."""
    objects: dict[str, Any] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """Missing, but on purpose: the frozen parameters of a save with `trainable_only`, and optional objects."""


class Matcher:
    def __init__(self, statefuls: Statefuls, saved: Metadata, plain: Plain, strict: bool, trainable_only: bool) -> None:
        self._statefuls, self._specs, self._plain = statefuls, saved.specs, plain
        self._strict, self._trainable_only = strict, trainable_only
        # What differed between ranks goes back to the same ranks, if there are as many as there were.
        same_ranks = len(plain.per_rank) == statefuls.host_group.size
        self._own = plain.rank_overrides.get(statefuls.host_group.rank, {}) if same_ranks else {}
        self._match = Match()

    def match(self) -> Match:
        statefuls, match = self._statefuls, self._match
        for section, model in statefuls.models.items():
            self._match_model(section, model)
        for section, optimizer in statefuls.optimizers.items():
            if section in self._plain.optimizers:
                saved = self._plain.optimizers[section]
                groups = self._own.get("groups", {}).get(section, saved.groups)
                self._match_optimizer(section, optimizer, replace(saved, groups=groups))
            else:
                match.missing.append(section)
        saved_objects = self._plain.objects | self._own.get("objects", {})
        match.objects = {name: saved_objects[name] for name in statefuls.objects if name in saved_objects}
        for name, item in statefuls.objects.items():
            if name not in saved_objects:
                (match.left_out if getattr(item, "is_optional_state", False) else match.missing).append(name)
        return match

    def _match_model(self, section: str, model: ShardedState) -> None:
        match, is_main = self._match, section in self._statefuls.main_sections
        saved = {
            name: key
            for key, spec in self._specs.items()
            if key.section == section and not key.state_key
            for name in (key.name, *spec.aliases)
        }
        theirs = {name: self._specs[key].dtype for name, key in saved.items()}
        ours = {name: piece.dtype for piece in model.pieces for name in piece.names}
        if not self._trainable_only and (name := foreign_part(theirs, ours) or foreign_part(ours, theirs)):
            raise CheckpointError(
                f"The checkpoint and the model are not quantized alike: only one has {name}. Quantize the model as "
                "it was when it was saved, or pass trainable_only=True to load an adapter alone."
            )
        skipped: set[str] = set()
        for piece in model.pieces:
            may_be_left_out = is_main and not piece.parameter.requires_grad
            keys = [saved.pop(name) for name in piece.names if name in saved]
            if may_be_left_out and self._trainable_only:
                skipped.update(piece.names)
                continue
            if keys:
                first, *others = dict.fromkeys(keys)
                for key in (first, *others):
                    self._require_fit(key, piece.shape, piece.values.dtype)
                values = piece.values if is_sharded(piece) else piece.parameter.detach()
                match.fills.append(Fill(first, piece.start, values, piece.residual))
                match.ties += [(match.fills[-1], key) for key in others]
            else:
                absent = match.left_out if may_be_left_out and self._plain.trainable_only else match.missing
                absent.extend(_label(section, name) for name in piece.names)
        for name, buffer in model.buffers.items():
            if name not in saved:
                match.missing.append(_label(section, name))
                continue
            key = saved.pop(name)
            self._require_fit(key, buffer.shape, buffer.dtype)
            own = self._own.get("buffers", {}).get(str(key))
            if isinstance(own, torch.Tensor) and own.shape == buffer.shape:
                match.own_buffers.append((buffer.detach(), own))
            else:
                match.fills.append(Fill(key, 0, buffer.detach()))
        match.unexpected += [_label(section, name) for name in saved if shared_name(name) not in skipped]

    def _match_optimizer(self, section: str, optimizer: Optimizer, saved: OptimizerData) -> None:
        match, kind = self._match, kind_of(optimizer)
        if saved.kind and kind and saved.kind != kind:
            raise CheckpointError(
                f"{section} was saved from an optimizer like {saved.kind}, and this is one like {kind}. "
                "Build the same kind, or pass no optimizer to load the weights alone."
            )
        tensors: dict[str, list[Key]] = defaultdict(list)
        for key in self._specs:
            if key.section == section and key.state_key:
                tensors[key.name].append(key)
        if not isinstance(innermost(optimizer), AdamW) and any(
            key.state_key in CODED for own in tensors.values() for key in own
        ):
            raise CheckpointError(f"{section} has 8-bit moments, which only shardwise.AdamW reads. Build one of those.")
        if isinstance(innermost(optimizer), AdamW) and any(
            group.get("decoupled_weight_decay") is False and group.get("weight_decay") for group in saved.groups
        ):
            warnings.warn(
                f"{section} added weight decay to the gradient, and shardwise.AdamW always decouples it. To go on as "
                "before, build torch.optim.Adam.",
                stacklevel=2,
            )
        group_of = {name: index for index, group in enumerate(saved.groups) for name in group["params"]}
        with_state = dict.fromkeys([*tensors, *(name for name, param_state in saved.scalars.items() if param_state)])
        known, claimed = with_state.keys() | group_of.keys(), set()
        unlisted, to_pair = unlisted_in(saved.groups), {}
        for position, group in enumerate(optimizer.param_groups):
            origins = set()
            for param in group["params"]:
                owned = self._statefuls.owner(param, section)
                name = next((name for name in owned.names if name in known), None)
                if name is None:
                    if param.requires_grad:
                        match.missing.append(f"{section}/{owned.names[0]}")
                    continue
                claimed.add(name)
                if name in group_of:
                    origins.add(group_of[name])
                entry = optimizer, group, owned, tensors[name], saved.scalars.get(name, {})
                match.states.append(ParameterState(*entry, self._is_whole(optimizer, owned, tensors[name])))
            if not group["params"] and position < len(saved.groups) and not saved.groups[position]["params"]:
                origins.add(position)
            label = f"{section}/param_groups/{position}"
            if unlisted and origins:
                to_pair[label] = group
            else:
                self._match_group(label, group, [saved.groups[i] for i in sorted(origins)])
        if to_pair:
            self._pair_groups(section, to_pair, unlisted)
        match.unexpected += [f"{section}/{name}" for name in with_state if name not in claimed]

    def _is_whole(self, optimizer: Optimizer, owned: OwnedParam, keys: list[Key]) -> bool:
        """In one plain process, an optimizer takes its state back with no call of `per_tensor`."""
        parameter, weight = owned.piece.parameter, self._specs.get(Key(owned.section, owned.piece.names[0]))
        odd = [key for key in keys if not is_per_block(self._specs[key], parameter)]
        odd = [key for key in odd if self._specs[key].shape != owned.piece.shape]
        if weight is not None and weight.shape != owned.piece.shape:
            self._require_fit(Key(owned.section, owned.piece.names[0]), owned.piece.shape, None)
        if odd and is_sharded(owned.piece) and not is_per_tensor(optimizer):
            raise CheckpointError(
                f"{odd[0]} has shape {tuple(self._specs[odd[0]].shape)} in the checkpoint, and its parameter has "
                f"{tuple(owned.piece.shape)}. Build the model as it was when it was saved, and if the optimizer was "
                "passed to shardwise.per_tensor, do that before you load."
            )
        return bool(odd) or is_per_tensor(optimizer)

    def _match_group(self, label: str, group: dict[str, Any], origins: list[dict[str, Any]]) -> None:
        """A group takes the options of the saved groups that its parameters were in, provided that those agree."""
        options = [{k: v for k, v in origin.items() if k not in _IMPLEMENTATION} for origin in origins]
        if len({repr(sorted(entry.items())) for entry in options}) == 1:
            self._match.groups.append((group, options[0]))
        elif options and self._strict:
            raise CheckpointError(
                f"{label} holds parameters that were saved in {len(options)} groups with different options. "
                "Group them as they were, or pass strict=False to keep this group's options."
            )
        elif options:
            self._match.missing.append(label)

    def _pair_groups(self, section: str, groups: dict[str, dict[str, Any]], saved: list[dict[str, Any]]) -> None:
        paired = saved_options(self._statefuls, section, list(groups.values()), saved, self._strict)
        if paired is None:
            self._match.missing += groups
            paired = [shared_options(saved)] * len(groups)
        for (label, group), options in zip(groups.items(), paired, strict=True):
            self._match_group(label, group, [options])

    def _require_fit(self, key: Key, shape: torch.Size, dtype: torch.dtype | None) -> None:
        spec = self._specs[key]
        if spec.shape != shape:
            raise CheckpointError(
                f"{key} has shape {tuple(spec.shape)} in the checkpoint and {tuple(shape)} in the model. "
                "Build the model as it was when it was saved."
            )
        if dtype is not None and not torch.can_cast(spec.dtype, dtype):
            raise CheckpointError(
                f"{key} is {spec.dtype} in the checkpoint, which the model's {dtype} cannot hold. "
                "Build the model as it was when it was saved."
            )


def _label(section: str, name: str) -> str:
    return name if section == MODEL else f"{section}/{name}"
