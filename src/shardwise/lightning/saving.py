"""From the dict that Lightning makes on every rank, whose tensors are sharded, to a file or a folder."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from torch import Tensor, nn

from shardwise.checkpoint.formats import FILE
from shardwise.checkpoint.live import require_equal_ignored
from shardwise.comm import world
from shardwise.engine import (
    ShardedTensor,
    is_ignored,
    read_full,
    require_host_memory,
    sharded_state,
    sharded_tensors_in,
    sync_point,
)
from shardwise.errors import CheckpointError, ShardwiseError
from shardwise.lightning.checkpoint_io import AUTO, ShardwiseCheckpointIO

_USE_FOLDERS = 'Save folders, with ShardwiseStrategy(ckpt_format="native") and no other CheckpointIO.'


@dataclass(frozen=True)
class Save:
    """One save by a strategy. All ranks take part, as under DDP, where a barrier follows it."""

    strategy: Any
    modules: Sequence[tuple[nn.Module, Mapping[str, Any]]]
    """Each module in the checkpoint, with what its `state_dict` returned."""
    half: torch.dtype | None
    """The dtype to which Lightning would have cast the modules."""

    def run(self, checkpoint: dict[str, Any], as_folder: Callable[[], dict[str, Any]], path: Any, options: Any) -> None:
        """`as_folder` gives the checkpoint with a `Live` in place of the models and optimizers."""
        # If only some ranks save, as after an exception, this raises where the broadcast would hang.
        sync_point([module for module, _ in self.modules], "save_checkpoint")
        # A name may hold a metric that differs between ranks.
        path, plugin = self.strategy.broadcast(os.fspath(path)), self.strategy.checkpoint_io
        is_file = self._is_file(checkpoint, plugin.format if isinstance(plugin, ShardwiseCheckpointIO) else FILE)
        checkpoint = checkpoint if is_file else as_folder()
        with world().raise_on_all_ranks(CheckpointError, f"Could not save to {path}"):
            if self.strategy.is_global_zero:
                require_host_memory(_sharded_bytes(checkpoint))
                checkpoint = self._with_full_tensors(checkpoint)
                if is_file:
                    plugin.save_checkpoint(checkpoint, path, storage_options=options)
        if not is_file:
            plugin.save_checkpoint(checkpoint, path, storage_options=options)

    def _is_file(self, checkpoint: dict[str, Any], format: str) -> bool:
        if format not in (AUTO, FILE):
            return False
        obstacle = self._memory_obstacle(checkpoint) or self._ignored_obstacle(is_strict=format == AUTO)
        if obstacle and format == FILE:
            raise CheckpointError(f"{obstacle} {_USE_FOLDERS}")
        if obstacle:
            rank_zero_warn(
                f"{obstacle} So checkpoints are folders, which a Trainer or Fabric opens only with this strategy. "
                'Pass ckpt_format="native" to choose that yourself, and see `shardwise checkpoint convert`.'
            )
        return not obstacle

    def _memory_obstacle(self, checkpoint: dict[str, Any]) -> str | None:
        obstacle = None
        if self.strategy.is_global_zero:
            try:
                require_host_memory(nbytes := _sharded_bytes(checkpoint))
            except ShardwiseError:
                obstacle = f"A single file of {nbytes / 1e9:.1f} GB does not fit in rank 0's host memory."
        return self.strategy.broadcast(obstacle)

    def _ignored_obstacle(self, *, is_strict: bool) -> str | None:
        """With `is_strict`, also what only may come to differ, so that a run's checkpoints have one format."""
        modules = [module for module, _ in self.modules]
        ignores = self.strategy.options.get("ignore") is not None
        ignores = ignores or any(is_ignored(param) for module in modules for param in module.parameters())
        if world().size == 1 or not self.strategy.reduce_boolean_decision(ignores, all=False):
            return None
        states, consequence = map(sharded_state, modules), "A single file has room for one."
        try:
            require_equal_ignored(world(), states, consequence, buffers=is_strict, frozen=is_strict)
        except ShardwiseError as error:
            return str(error)
        return None

    def _with_full_tensors(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Plain tensors on the host, so that a plugin may keep them, or write them from a thread."""
        parameters: dict[int, Tensor | None] = {}
        for module, state in self.modules:
            named = dict(module.named_parameters(remove_duplicate=False))
            parameters |= {id(value): named.get(name) for name, value in state.items()}
        done: dict[int, Tensor] = {}

        def read(tensor: Tensor) -> Tensor:
            dtype = self.half if id(tensor) in parameters and tensor.is_floating_point() else None
            if not isinstance(tensor, ShardedTensor):
                return tensor if dtype is None else tensor.to(dtype)
            if id(tensor) not in done:
                full = read_full(tensor, dtype)
                if (parameter := parameters.get(id(tensor))) is not None:  # A tied weight is stored once.
                    first = done.setdefault(id(parameter), full)
                    full = first if first.dtype == full.dtype and torch.equal(first, full) else full
                done[id(tensor)] = full
            return done[id(tensor)]

        return _map_tensors(read, checkpoint)


def _sharded_bytes(checkpoint: dict[str, Any]) -> int:
    distinct = {id(tensor): tensor for tensor in sharded_tensors_in(checkpoint)}
    return sum(tensor.numel() * tensor.dtype.itemsize for tensor in distinct.values())


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Containers keep their class and attributes, such as a `state_dict`'s versions. Pickling reads the rest."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) is tuple:
        return tuple(_map_tensors(function, child) for child in value)
    mapped = value
    for key, child in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ()):
        if (new := _map_tensors(function, child)) is not child:
            mapped = copy.copy(value) if mapped is value else mapped
            mapped[key] = new
    return mapped
