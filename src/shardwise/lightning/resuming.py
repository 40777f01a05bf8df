"""A Trainer's checkpoints. Lightning makes and restores its dict as under DDP, with all its hooks.

A folder's weights and optimizer state bypass that dict, as each rank writes and reads its own ranges. Weights that a
hook has changed go through it all the same.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import __version__ as lightning_version
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from torch import nn

from shardwise.checkpoint.formats import VERSION
from shardwise.checkpoint.schema import MODEL
from shardwise.engine import give_master, state_of
from shardwise.errors import CheckpointError
from shardwise.lightning.checkpoint_io import ShardwiseCheckpointIO
from shardwise.lightning.contents import LIVE, SAVED, Live, Saved, StoredTensor
from shardwise.lightning.masters import WithMasters
from shardwise.lightning.preparing import HALF_DTYPES, is_prepared, require_loaded
from shardwise.lightning.saving import Save
from shardwise.weights.quantized.format import is_packed

_SOURCE = "shardwise_source"


@dataclass(frozen=True)
class _Source:
    """A checkpoint as it was before any hook saw it."""

    path: str
    weights: dict[str, Any]
    optimizer_count: int | None
    """None if no Trainer saved it."""


class Resuming:
    lightning_module: Any
    checkpoint_io: Any
    precision_plugin: Any
    optimizers: list[torch.optim.Optimizer]
    options: dict[str, Any]
    ckpt_save_optimizer: bool
    ckpt_load_optimizer: bool
    broadcast: Any
    _listed: Mapping[str, Any] = {}
    """The module's `state_dict` for the save that is under way, before any hook saw it."""

    def _shard_module(self, *, will_be_loaded: bool = False) -> None:
        raise NotImplementedError

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = self.lightning_module.state_dict()
        self._listed = dict(state)
        return state

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return WithMasters(optimizer, self.precision_plugin.precision in HALF_DTYPES).state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        module, listed, self._listed = self.lightning_module, self._listed, {}
        if not self.ckpt_save_optimizer:  # Without the key, a plain Trainer refuses to resume too.
            checkpoint = {key: value for key, value in checkpoint.items() if key != "optimizer_states"}
        save = Save(self, [(module, listed)], HALF_DTYPES.get(self.precision_plugin.precision))
        save.run(checkpoint, partial(self._as_folder, checkpoint, listed), filepath, storage_options)
        is_running = module.trainer.state.status == TrainerStatus.RUNNING
        if isinstance(self.checkpoint_io, ShardwiseCheckpointIO) and not is_running:
            self.checkpoint_io.wait()  # No teardown is to come, and no step to overlap.

    def _as_folder(self, checkpoint: dict[str, Any], listed: Mapping[str, Any]) -> dict[str, Any]:
        module, rest = self.lightning_module, dict(checkpoint)
        state, live = rest.pop("state_dict", {}), state_of(module)
        kept = {name for name, value in state.items() if name in live and value is listed.get(name)}
        if changed := {name: value for name, value in state.items() if name not in kept}:
            rest["state_dict"] = changed
        optimizers = self.optimizers if rest.get("optimizer_states") else []
        if "optimizer_states" in rest:
            rest["optimizer_states"] = []
        return rest | {LIVE: Live(module, optimizers, kept={MODEL: kept})}

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        path = self.broadcast(os.fspath(checkpoint_path))
        checkpoint = super().load_checkpoint(path, weights_only=weights_only)  # type: ignore[misc]
        saved, is_run = checkpoint.get(SAVED), VERSION in checkpoint
        if saved is None and not is_run:
            raise CheckpointError(f"{path} was not saved by a Trainer. Load it into the module before the run starts.")
        if not is_run:  # There is no run to resume: only weights.
            checkpoint = {VERSION: lightning_version, SAVED: saved, "lr_schedulers": []}
        if not self.ckpt_load_optimizer:
            checkpoint.setdefault("lr_schedulers", [])
        if "lr_schedulers" in checkpoint:
            checkpoint.setdefault("optimizer_states", [])
        weights = {}
        if saved is not None:
            weights = saved.model_state()
            checkpoint["state_dict"] = weights | checkpoint.get("state_dict", {})
            if is_run and "optimizer_states" in checkpoint:
                checkpoint["optimizer_states"] = [{} for _ in saved.plain.optimizers]
        count = len(checkpoint.get("optimizer_states", ())) if is_run else None
        return checkpoint | {_SOURCE: _Source(path, weights, count)}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """After the module's `on_load_checkpoint`, which may rebuild it. The callbacks' come later, and may edit it."""
        module, state, saved = self.lightning_module, checkpoint["state_dict"], checkpoint.get(SAVED)
        lacking = {name for name, param in module.named_parameters() if param.is_meta}
        has_weights = self.options.get("weights") is not None
        by_ranges = (
            saved is not None and _is_untouched(state, checkpoint[_SOURCE].weights) and not _loads_itself(module)
        )
        is_only_source = bool(lacking) and not has_weights and strict and (by_ranges or lacking <= state.keys())
        # Otherwise a file goes into the plain module, as under DDP, where `load_state_dict` may still reshape it.
        if saved is not None or lacking or has_weights or is_prepared(module) or _is_quantized(module, state):
            self._shard_module(will_be_loaded=is_only_source)
        if saved is None:
            module.load_state_dict(state, strict=strict)
            return
        if module.trainer.state.fn == TrainerFn.FITTING:
            _give_masters(module, saved)
        if not by_ranges:
            with saved.streaming():
                module.load_state_dict(state, strict=strict)
            return
        missing = Live(module, []).load(saved.path, strict=strict).missing
        if is_only_source:
            require_loaded(missing, saved.path)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return self.ckpt_load_optimizer

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        source, states = checkpoint[_SOURCE], checkpoint["optimizer_states"]
        if source.optimizer_count is None:
            return
        if len(states) == source.optimizer_count < len(self.optimizers):
            raise CheckpointError(
                f"{source.path} has the state of {len(states)} optimizers, and the module has {len(self.optimizers)}. "
                "To resume with fresh ones, pass ShardwiseStrategy(ckpt_load_optimizer=False)."
            )
        if SAVED in checkpoint and not any(states):
            self._load_optimizers_by_ranges(checkpoint[SAVED], self.optimizers[: len(states)])
            return
        for optimizer, state in zip(self.optimizers, states, strict=False):
            WithMasters(optimizer).load_state_dict(state)

    def _load_optimizers_by_ranges(self, saved: Saved, optimizers: list[Any]) -> None:
        loaded = Live(self.lightning_module, optimizers).load(saved.path, strict=False, weights=False)
        misfits = [
            name for name in (*loaded.missing, *loaded.unexpected) if name.startswith("optimizer") and "/" in name
        ]
        if misfits and self.lightning_module.strict_loading:
            raise CheckpointError(
                f"The optimizer state in {saved.path} does not fit, first at {misfits[0]}. Build the optimizers as "
                "they were saved, or pass ShardwiseStrategy(ckpt_load_optimizer=False)."
            )


def _is_untouched(state: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
    is_read = any(isinstance(value, StoredTensor) and value.kept is not None for value in stored.values())
    return not is_read and state.keys() == stored.keys() and all(state[name] is stored[name] for name in stored)


def _is_quantized(module: nn.Module, state: Mapping[str, Any]) -> bool:
    """Only a sharded module has parameters for the scales and other parts of a quantized weight."""
    return any(map(is_packed, module.parameters())) or any(key.endswith(".absmax") for key in state)


def _loads_itself(module: nn.Module) -> bool:
    kind, methods = type(module), ("load_state_dict", "_load_from_state_dict")
    is_overridden = any(getattr(kind, name) is not getattr(nn.Module, name) for name in methods)
    return is_overridden or bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def _give_masters(module: nn.Module, saved: Saved) -> None:
    """A 16-bit weight that was trained and is now frozen needs its master back to resume."""
    trained = {key.name for key, spec in saved.metadata.specs.items() if key.state_key or spec.model_dtype}
    for name, value in state_of(module).items():
        if name in trained:
            give_master(value)
