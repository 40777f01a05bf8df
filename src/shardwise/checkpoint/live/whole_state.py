"""Loading the state of per-tensor optimizers. Each parameter's owner reads all of it, and no other rank reads any."""

from typing import Any

import torch
from torch.optim import Optimizer

from shardwise.checkpoint.live.matching import Fill, Match, ParameterState
from shardwise.checkpoint.live.statefuls import stored_dtype
from shardwise.checkpoint.schema.contents import Key, Metadata
from shardwise.engine import Ownership, PackedState, library_of, master_dtype, ownership_of, sharded_params_in


def choose_owners(match: Match) -> dict[Optimizer, Ownership]:
    """Drafts, which change nothing until `adopt_owners`."""
    drafts = {}
    for optimizer in dict.fromkeys(entry.optimizer for entry in match.states):
        if ownership := ownership_of(optimizer):
            entries = [each for each in match.states if each.optimizer is optimizer and (each.tensors or each.scalars)]
            drafts[optimizer] = ownership.draft(sharded_params_in(each.owned.piece.parameter for each in entries))
    return drafts


def adopt_owners(drafts: dict[Optimizer, Ownership]) -> None:
    for optimizer, draft in drafts.items():
        if ownership := ownership_of(optimizer):
            ownership.adopt(draft)


def prepare_whole_state(
    entry: ParameterState, owners: Ownership | None, saved: Metadata, fills: list[Fill]
) -> dict[str, Any]:
    """The parameter's new state on this rank, whose tensors are added to `fills`."""
    piece, device = entry.owned.piece, entry.owned.piece.values.device
    if owners is not None and owners.is_elsewhere(piece.parameter):
        return {}
    live, tensors = PackedState.of(entry.optimizer.state.get(piece.parameter, {})).tensors, {}
    for key in entry.tensors:
        form = saved.specs[key].shape, _dtype_for(key, entry, saved), device
        tensor = live.get(key.state_key)
        # Live memory is reused, unless other parameters may share it, as they do bitsandbytes' table of codes.
        is_own = type(tensor) is torch.Tensor and tensor.shape == piece.shape and tensor.is_contiguous()
        if not (tensor is not None and is_own and (tensor.shape, tensor.dtype, tensor.device) == form):
            tensor = torch.empty(form[0], dtype=form[1], device=device)
        tensors[key.state_key] = tensor
        fills.append(Fill(key, 0, tensor))
    # Some formats keep a tensor of another shape than its parameter's as plain data.
    rest = PackedState.of(entry.scalars).to(device, copy=True)
    counts_on_device = entry.group.get("fused") or entry.group.get("capturable")
    counters_on = (piece.mesh.device if piece.mesh else device) if counts_on_device else None
    return PackedState(tensors | rest.tensors, rest.outline).unpack(counters_on)


def _dtype_for(key: Key, entry: ParameterState, saved: Metadata) -> torch.dtype:
    """State that had its weight's dtype follows the weight. That of bitsandbytes and transformers is always fp32."""
    stored, piece = saved.specs[key].dtype, entry.owned.piece
    weight = saved.specs.get(Key(entry.owned.section, piece.names[0]))
    follows = weight is not None and weight.dtype == stored and ":" not in key.state_key
    is_frozen = piece.mesh is not None and not piece.parameter.requires_grad  # It gets a master when it is unfrozen.
    if not follows or library_of(entry.optimizer) in ("bitsandbytes", "transformers"):
        return stored
    return master_dtype(stored_dtype(piece)) if is_frozen else stored_dtype(piece)
