"""The model that is trained, as a rollout needs it. No other module here knows the engine's units.

Nothing about the ranks is kept: after a recovery the model has other ones.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import Mesh, Team, trim_heap
from shardwise.engine import Inventory, Piece, unwrap
from shardwise.engine.flat import Flat, flats_of
from shardwise.engine.lookup import slots_in
from shardwise.engine.model import models_of
from shardwise.engine.resting import slot_of
from shardwise.engine.whole import whole_masters
from shardwise.errors import ShardwiseError
from shardwise.weights.wrappers import base_of


class Trainer:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise ShardwiseError(f"Rollout takes the model that is trained, not a {type(model).__name__}.")
        self.module = unwrap(model)
        self.base: Any = base_of(self.module)[1]
        """The language model within any PEFT wrapper."""
        self.vocabulary = _vocabulary(self.base)

    @property
    def mesh(self) -> Mesh | None:
        return next((slot.model.mesh for param in self.module.parameters() if (slot := slot_of(param))), None)

    @property
    def team(self) -> Team:
        return mesh.team if (mesh := self.mesh) else Team.alone()

    @property
    def device(self) -> torch.device:
        return mesh.device if (mesh := self.mesh) else next(self.module.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """What most of it computes in."""
        sizes: Counter[torch.dtype] = Counter()
        for param in self.module.parameters():
            slot = slot_of(param)
            sizes[slot.flat.compute if slot else param.dtype] += slot.shape.numel() if slot else param.numel()
        return sizes.most_common(1)[0][0]

    @property
    def end_tokens(self) -> list[int]:
        for config in ("generation_config", "config"):
            ids = getattr(getattr(self.base, config, None), "eos_token_id", None)
            if ids is not None:
                return [token for token in ([ids] if isinstance(ids, int) else ids) if token < self.vocabulary]
        return []

    def adapters(self) -> Hashable:
        """The switches on PEFT's layers, which change the merged weights and no tensor."""
        return tuple(
            repr(
                [vars(layer).get(key) for key in ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")]
            )
            for layer in self.module.modules()
            if "_disable_adapters" in vars(layer)
        )

    def version(self) -> Hashable:
        """It differs after any change to a sharded weight, a buffer of the `state_dict`, or the active adapters."""
        tensors = [slot.values if (slot := slot_of(param)) else param for param in self.module.parameters()]
        versions = tuple([_version(tensor) for tensor in tensors])
        buffers = tuple(
            (id(buffer), _version(buffer))
            for module in self.module.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        )
        return versions, buffers, self.adapters()

    def counts_every_change(self) -> bool:
        """A plain parameter changes unseen through `.data`, and in fused optimizers."""
        return all(map(slot_of, self.module.parameters()))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Afterwards each module has its own mode again, whatever `train` would make of it."""
        modes = {module: module.training for module in self.module.modules()}
        try:
            for module in modes:
                vars(module)["training"] = False
            yield
        finally:
            for module, mode in modes.items():
                vars(module)["training"] = mode

    def return_cached_memory(self) -> None:
        """Unlike `comm.return_memory` it collects no garbage, which takes longer than a small model's transfer."""
        for model in models_of(slots_in(self.module.parameters())):
            model.pool.clear()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        else:
            trim_heap()

    def kept_in_fp32(self, held: Inventory) -> set[str]:
        """The weights that a 16-bit model computes in fp32. Rounding a router's, for one, would change its choices."""
        if self.dtype.itemsize > 2:
            return set()
        computes = {
            piece: slot.flat.compute if (slot := slot_of(piece.param)) else piece.dtype for piece in held.pieces
        }
        return {name for piece, dtype in computes.items() if dtype == torch.float32 for name in piece.names}

    def tensors(self, held: Inventory, dtype: torch.dtype, exact: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Every `state_dict` key with its whole tensor. Collective, after a meeting.

        Weights are cast to `dtype` before they travel, but for those that share a buffer with a name in `exact`.
        A reader still holds one tensor when it asks for the next. So a small one comes last from each buffer, as a
        copy, and the next gather can have that buffer again.
        """
        pieces: dict[Tensor, Piece] = {piece.param: piece for piece in held.pieces}
        for flat in _small_first(list(flats_of(slots_in(pieces)))):
            names = {slot: pieces[slot.param].names for slot in flat.slots if slot.param in pieces}
            keeps = any(name in exact for own in names.values() for name in own)
            last = min(names, key=lambda slot: slot.shape.numel())
            slots = [*(slot for slot in names if slot is not last), last]
            for slot, tensor in whole_masters(slots, None if keeps else dtype):
                if slot is last and 8 * tensor.numel() <= flat.layout.numel:
                    tensor = tensor.clone()
                yield from ((name, tensor) for name in names[slot])
        for piece in held.pieces:
            if not slot_of(piece.param):
                casts = piece.dtype.is_floating_point and not any(name in exact for name in piece.names)
                tensor = piece.param.detach().to(self.device, dtype if casts else None)
                yield from ((name, tensor) for name in piece.names)
        mesh = self.mesh
        for name, buffer in held.buffers.items():
            tensor = buffer.detach().clone(memory_format=torch.contiguous_format)
            if mesh is not None:  # Running statistics differ by rank, and rank 0's are the model's.
                mesh.broadcast(tensor, f"for rank 0's {name}")
            yield name, tensor


def _small_first(flats: list[Flat]) -> list[Flat]:
    """Within each unit. Adapters then wait, as copies, for the weights that they merge into, and not the reverse."""
    units = {name: index for index, name in enumerate(dict.fromkeys(flat.unit.name for flat in flats))}
    return sorted(flats, key=lambda flat: (units[flat.unit.name], flat.layout.numel))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _vocabulary(model: Any) -> int:
    found = [model.get_input_embeddings()] if hasattr(model, "get_input_embeddings") else []
    for module in (inner for root in (*found, model) for inner in root.modules()):
        if isinstance(module, nn.Embedding):
            return module.num_embeddings
    raise ShardwiseError(f"Rollout takes a causal language model, and {type(model).__name__} has no token embedding.")
