"""The model that is trained, as a rollout needs it.

Nothing about the ranks is kept: after a recovery the model has other ones.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import HostGroup, Mesh, trim_heap
from shardwise.engine import (
    Precision,
    ShardedState,
    compute_dtype,
    full_parameters,
    is_sharded,
    mesh_of,
    options_of,
    release_buffers,
    version_of,
)
from shardwise.errors import ShardwiseError
from shardwise.weights.quantized.format import dtype_in, parts_in, quantized_in
from shardwise.weights.wrappers import adapter_settings, base_of, unwrap


class Trainer:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise ShardwiseError(f"Rollout takes the model that is trained, not a {type(model).__name__}.")
        self.module = unwrap(model)
        self.base: Any = base_of(self.module)[1]
        """The language model within any PEFT wrapper."""
        self.vocabulary = _embedding(self.base).num_embeddings

    @property
    def mesh(self) -> Mesh | None:
        return mesh_of(self.module)

    @property
    def host_group(self) -> HostGroup:
        return mesh.host_group if (mesh := self.mesh) else HostGroup.alone()

    @property
    def device(self) -> torch.device:
        return mesh.device if (mesh := self.mesh) else next(self.module.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """What most of it computes in."""
        sizes: Counter[torch.dtype] = Counter()
        parts = parts_in(self.module)
        for param in self.module.parameters():
            if param not in parts:
                sizes[compute_dtype(param)] += param.shape.numel()
        compute = options_of(self.module).get("precision", Precision()).compute
        for layer in self.module.modules():
            for format, _ in quantized_in(layer).values():
                own = (dtype := dtype_in(layer, format)), getattr(layer, "compute_dtype", None) or dtype
                sizes[compute or min(own, key=lambda dtype: dtype.itemsize)] += format.shape.numel()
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
        return tuple(map(repr, adapter_settings(self.module.modules())))

    def version(self) -> Hashable:
        """It differs after any change to a sharded weight, a buffer of the `state_dict`, or the active adapters."""
        versions = tuple(map(version_of, self.module.parameters()))
        buffers = tuple(
            (id(buffer), version_of(buffer))
            for module in self.module.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        )
        return versions, buffers, self.adapters()

    def counts_every_change(self) -> bool:
        """A plain parameter changes unseen through `.data`, and in fused optimizers."""
        return all(map(is_sharded, self.module.parameters()))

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
        release_buffers(self.module)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        else:
            trim_heap()

    def kept_in_fp32(self, state: ShardedState) -> set[str]:
        """The weights that a 16-bit model computes in fp32. Rounding a router's, for one, would change its choices."""
        # prepare_model_for_kbit_training makes all but the quantized weights fp32, which singles out none.
        is_upcast = parts_in(self.module) and compute_dtype(_embedding(self.base).weight) == torch.float32
        if self.dtype.itemsize > 2 or is_upcast:
            return set()
        return {
            name for piece in state.pieces if compute_dtype(piece.parameter) == torch.float32 for name in piece.names
        }

    def tensors(self, state: ShardedState, dtype: torch.dtype, exact: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Every `state_dict` key with its full tensor. Collective, after a sync point.

        Weights come in `dtype`, but for those with a name in `exact` and any that travel with them.
        """
        names: dict[Tensor, tuple[str, ...]] = {piece.parameter: piece.names for piece in state.pieces}
        uncast = {param for param, own in names.items() if any(name in exact for name in own)}
        for param, tensor in full_parameters(names, dtype, exact=uncast):
            yield from ((name, tensor) for name in names[param])
        for param, own in names.items():
            if not is_sharded(param):
                casts = param.is_floating_point() and param not in uncast
                tensor = param.detach().to(self.device, dtype if casts else None)
                yield from ((name, tensor) for name in own)
        mesh = self.mesh
        for name, buffer in state.buffers.items():
            tensor = buffer.detach().clone(memory_format=torch.contiguous_format)
            if mesh is not None and name not in state.ignored:  # Rank 0's running statistics are the model's.
                mesh.broadcast(tensor, f"for rank 0's {name}")
            yield name, tensor


def _embedding(model: Any) -> nn.Embedding:
    found = [model.get_input_embeddings()] if hasattr(model, "get_input_embeddings") else []
    for module in (inner for root in (*found, model) for inner in root.modules()):
        if isinstance(module, nn.Embedding):
            return module
    raise ShardwiseError(f"Rollout takes a causal language model, and {type(model).__name__} has no token embedding.")
