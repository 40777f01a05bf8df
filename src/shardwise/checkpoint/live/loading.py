"""`load`: match, verify and allocate; agree that all ranks could; and only then change anything."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise.checkpoint import formats
from shardwise.checkpoint.live.background import finish_earlier_saves
from shardwise.checkpoint.live.full_state import FileReader
from shardwise.checkpoint.live.ignored import RankReader
from shardwise.checkpoint.live.matching import Fill, Match, Matcher, ParameterState
from shardwise.checkpoint.live.saving import require_agreement
from shardwise.checkpoint.live.statefuls import Models, Optimizers, Stateful, Statefuls, is_sharded, stored_dtype
from shardwise.checkpoint.live.whole_state import adopt_owners, choose_owners, prepare_whole_state
from shardwise.checkpoint.schema.contents import Key, Metadata
from shardwise.checkpoint.schema.rank_names import refuse_rank_names
from shardwise.comm import joining
from shardwise.engine import (
    Ownership,
    ShardedTensor,
    as_sharded,
    forget_past_steps,
    give_master,
    is_per_block,
    own_part,
    split_master,
    sync_point,
    writing,
)
from shardwise.errors import CheckpointError
from shardwise.layout.flat import blocks_in
from shardwise.object_store import AnyPath, PathLike, locate
from shardwise.optim import MOMENTS, AdamW, MomentPlacement, segments_of
from shardwise.terminal import first_few

_SCRATCH_BYTES = 32 << 20


@dataclass(frozen=True)
class Loaded:
    """What `load` returns."""

    extra: Any
    per_rank: list[Any]
    """By saving rank."""
    missing: list[str]
    """What the checkpoint had nothing for, and so is as it was."""
    unexpected: list[str]
    """What the checkpoint has for these models and optimizers, but they have no place for."""


def load(
    path: PathLike,
    model: Models,
    optimizer: Optimizers = None,
    *,
    state: Mapping[str, Stateful] | None = None,
    strict: bool = True,
    trainable_only: bool = False,
) -> Loaded:
    """Load the checkpoint in the folder `path`, whatever its format and the layout that it was saved from.

    Collective over the model's mesh; local for a plain model. If the checkpoint is damaged or does not fit, every rank
    raises `CheckpointError` and nothing has changed.

    Args:
        model, optimizer, state: As given to `save`. What is left out is not read.
        strict: If false, names that are missing or unexpected are reported in the result and are no error.
        trainable_only: Leave the frozen parameters of `model` as they are.
    """
    return load_with(open_folder, path, model, optimizer, state=state, strict=strict, trainable_only=trainable_only)


def open_folder(folder: AnyPath, statefuls: Statefuls) -> formats.Reader:
    """Collective."""
    host_group, found = statefuls.host_group, None
    with host_group.raise_on_all_ranks(CheckpointError, f"Could not load {folder}"):
        if host_group.rank == 0:
            found = (formats.FILE if formats.is_single_file(folder) else formats.detect(folder)).encode()
    if (name := host_group.broadcast_bytes(found).decode()) == formats.FILE:
        return FileReader(formats.read_file(folder, folder)[0], statefuls)
    return formats.by_name(name).open_reader(folder, host_group, statefuls.metadata())


def load_with(
    open_reader: Callable[[AnyPath, Statefuls], formats.Reader],
    path: PathLike,
    model: Models,
    optimizer: Optimizers,
    *,
    state: Mapping[str, Stateful] | None,
    strict: bool,
    trainable_only: bool = False,
) -> Loaded:
    """`load`, from whatever `open_reader` makes of `path`."""
    folder, statefuls = locate(path), Statefuls(model, optimizer, state)
    host_group, doing = statefuls.host_group, f"Could not load {folder}"
    sync_point(statefuls.modules, "load")
    forget_past_steps(statefuls.modules)
    require_agreement(host_group, "load", path)
    with host_group.raise_on_all_ranks(CheckpointError, doing):
        finish_earlier_saves()
        statefuls.require_values()

    # State made in inference mode could not be updated by the optimizer afterwards.
    with ExitStack() as cleanup, torch.inference_mode(False), torch.no_grad():
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            reader = RankReader(open_reader(folder, statefuls), statefuls)
            cleanup.callback(reader.close)
            plain = reader.plain()
            if joining():  # Its state comes from the job, which is further on.
                return Loaded(plain.extra, plain.per_rank, [], [])
            if statefuls.optimizers and _give_masters(statefuls, reader.metadata):
                statefuls = Statefuls(model, optimizer, state)
            match = Matcher(statefuls, reader.metadata, plain, strict, trainable_only).match()
            if strict:
                _require_complete(folder, match)
            owners = choose_owners(match)
            new_states = _prepare_states(match, reader, owners)
            ranges = [(key, start, start + values.numel()) for key, start, values, _ in match.fills if values.numel()]
            ties = match.ties if strict else ()
            tied = [(other, fill.start, fill.start + fill.values.numel()) for fill, other in ties]
            reader.expect(ranges + tied, twice=True)
            for each in ranges:
                reader.verify(*each)
            for fill, other in ties:
                _require_same_values(fill, other, reader)
        _load_objects(statefuls, match, doing)
        doing = f"Loading {folder} failed after it was verified, so load again before training"
        averaged = [pair for average in statefuls.averages.values() for pair in average.records()]
        filled = [fill.values for fill in match.fills]
        with (
            host_group.raise_on_all_ranks(CheckpointError, doing),
            writing(statefuls.modules, list(statefuls.optimizers.values()), averaged, replaced=filled),
        ):
            adopt_owners(owners)
            _apply(match, new_states, reader)
    return Loaded(plain.extra, plain.per_rank, match.missing + match.left_out, match.unexpected)


def _give_masters(statefuls: Statefuls, saved: Metadata) -> bool:
    """A 16-bit weight that was trained and is now frozen needs its master back to resume. No value changes."""
    frozen = [
        piece.parameter
        for section, model in statefuls.models.items()
        for piece in model.pieces
        if is_sharded(piece)
        and (spec := saved.specs.get(Key(section, piece.names[0])))
        and spec.model_dtype == stored_dtype(piece)
    ]
    for param in frozen:
        give_master(param)
    return bool(frozen)


def _require_complete(folder: AnyPath, match: Match) -> None:
    advice = "Load it on as many ranks, with the same ignore=, or pass strict=False to load the rest."
    refuse_rank_names(match.unexpected, advice)
    problems = [
        f"{what} {first_few(names, 5)}"
        for what, names in (("it lacks", match.missing), ("there is no place for its", match.unexpected))
        if names
    ]
    if problems:
        raise CheckpointError(
            f"The checkpoint in {folder} does not fit: {'; '.join(problems)}. "
            "Build the model and optimizer as they were saved, or pass strict=False to load what fits."
        )


def _require_same_values(fill: Fill, other: Key, reader: formats.Reader) -> None:
    """A weight that is tied in the model has room for one value, so a second that differs would be lost."""
    stop = fill.start + fill.values.numel()
    if stop > fill.start:
        reader.verify(other, fill.start, stop)
    step = _SCRATCH_BYTES // 8
    for start in range(fill.start, stop, step):
        windows = []
        for key in (fill.key, other):
            windows.append(torch.empty(min(step, stop - start), dtype=reader.metadata.specs[key].dtype, device="cpu"))
            reader.read(key, start, windows[-1])
        if not torch.equal(*(window.view(torch.uint8) for window in windows)):
            raise CheckpointError(
                f"{fill.key} and {other} differ in the checkpoint, but are one tied weight in the model. "
                "Untie them, or pass strict=False to keep the first."
            )


def _prepare_states(match: Match, reader: formats.Reader, owners: dict[Optimizer, Ownership]) -> list[dict[str, Any]]:
    placements: dict[Any, dict[torch.Tensor, MomentPlacement]] = {
        optimizer: optimizer.placements() if isinstance(optimizer, AdamW) else {}
        for optimizer in {entry.optimizer for entry in match.states}
    }
    return [
        prepare_whole_state(entry, owners.get(entry.optimizer), reader.metadata, match.fills)
        if entry.is_whole
        else _prepare_state(entry, placements[entry.optimizer].get(entry.owned.piece.parameter), reader, match.fills)
        for entry in match.states
    ]


def _prepare_state(
    entry: ParameterState, placement: MomentPlacement | None, reader: formats.Reader, fills: list[Fill]
) -> dict[str, Any]:
    """The parameter's new state, whose per-element tensors are added to `fills`. Live ones are reused, not touched."""
    piece = entry.owned.piece
    live = entry.optimizer.state.get(piece.parameter, {})
    state = dict(entry.scalars)
    if isinstance(step := state.get("step"), torch.Tensor):
        on_device = entry.group.get("fused") or entry.group.get("capturable")
        state["step"] = step.to(piece.values.device, torch.float32, copy=True) if on_device else step.clone()
    for state_key, value in state.items():
        if isinstance(value, torch.Tensor) and state_key != "step":
            state[state_key] = value.to(piece.values.device if value.ndim else "cpu", copy=True)
    for key in entry.tensors:
        if placement and key.state_key in MOMENTS:  # Straight to where it belongs: the device may have no room for it.
            state[key.state_key] = live[key.state_key] if placement.fits(live.get(key.state_key)) else placement.empty()
            start = piece.start
            for segment in segments_of(state[key.state_key]):
                fills.append(Fill(key, start, segment))
                start += segment.numel()
            continue
        if is_per_block(spec := reader.metadata.specs[key], piece.parameter):
            start, stop = blocks_in(piece.start), blocks_in(piece.stop)
            fills.append(Fill(key, start, piece.values.new_empty(stop - start, dtype=spec.dtype)))
            state[key.state_key] = as_sharded(fills[-1].values, piece.parameter, per_block=True)
            continue
        dtype, tensor = _state_dtype(entry, spec.dtype), live.get(key.state_key)
        if is_sharded(piece):
            values = own_part(tensor).view(-1) if isinstance(tensor, ShardedTensor) else None
            if values is None or (len(values), values.dtype) != (len(piece.values), dtype):
                values = torch.empty_like(piece.values, dtype=dtype)
            tensor = as_sharded(values, piece.parameter)
        elif not (type(tensor) is torch.Tensor and (tensor.shape, tensor.dtype) == (piece.shape, dtype)):
            tensor = torch.empty_like(piece.parameter, dtype=dtype)  # Fused optimizers need the parameter's strides.
        state[key.state_key] = tensor
        fills.append(Fill(key, piece.start, own_part(tensor)))
    return state


def _state_dtype(entry: ParameterState, stored: torch.dtype) -> torch.dtype:
    """As in `Optimizer.load_state_dict`, floating state takes its parameter's dtype."""
    piece = entry.owned.piece
    if not (stored.is_floating_point and piece.values.is_floating_point()):
        return stored
    if is_sharded(piece) and not piece.parameter.requires_grad:
        return torch.promote_types(piece.values.dtype, torch.float32)  # That of the master it gets when unfrozen.
    return stored_dtype(piece)


def _load_objects(statefuls: Statefuls, match: Match, doing: str) -> None:
    """Collective. Objects go first, since only they may still refuse, and they can be put back."""
    earlier: list[tuple[Stateful, Any]] = []
    try:
        with statefuls.host_group.raise_on_all_ranks(CheckpointError):
            for name, state in match.objects.items():
                item = statefuls.objects[name]
                try:
                    earlier.append((item, copy.deepcopy(item.state_dict())))
                    item.load_state_dict(state)
                except Exception as error:
                    raise CheckpointError(f"{doing}: {name!r} refused its saved state: {error!r}") from error
    except BaseException:
        for item, state in reversed(earlier):
            with suppress(Exception):  # The failure that led here is the one to report.
                item.load_state_dict(state)
        raise


def _apply(match: Match, new_states: list[dict[str, Any]], reader: formats.Reader) -> None:
    for fill in match.fills:
        _fill(fill, reader)
    for buffer, value in match.own_buffers:
        buffer.copy_(value)
    for entry, state in zip(match.states, new_states, strict=True):
        if state:
            entry.optimizer.state[entry.owned.piece.parameter] = state
        else:
            entry.optimizer.state.pop(entry.owned.piece.parameter, None)
    for group, options in match.groups:
        for name, value in options.items():
            if isinstance(group.get(name), torch.Tensor):
                group[name].copy_(torch.as_tensor(value, dtype=group[name].dtype))  # A captured graph may refer to it.
            else:
                group[name] = copy.deepcopy(value)


def _fill(fill: Fill, reader: formats.Reader) -> None:
    key, start, values, residual = fill
    stored = reader.metadata.specs[key].dtype
    if values.numel() == 0:
        pass
    elif not values.is_contiguous():
        full = torch.empty(values.shape, dtype=stored, device="cpu")
        reader.read(key, start, full.view(-1))
        values.copy_(full)
    elif values.is_cpu and values.dtype == stored and residual is None:
        reader.read(key, start, values.view(-1))
    else:
        flat = values.view(-1)
        scratch = torch.empty(min(flat.numel(), _SCRATCH_BYTES // stored.itemsize), dtype=stored, device="cpu")
        for offset in range(0, flat.numel(), scratch.numel()):
            window = scratch[: flat.numel() - offset]
            reader.read(key, start + offset, window)
            region = slice(offset, offset + window.numel())
            if residual is None:
                flat[region].copy_(window)
            else:
                split_master(window, flat[region], residual[region])
    # This is how the engine learns that its compute copies are stale. It goes for empty ranges too, so that all ranks
    # come to the same view of what to gather again.
    torch.autograd.graph.increment_version(values)
