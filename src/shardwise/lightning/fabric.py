"""The strategy for Lightning Fabric."""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.fabric.plugins import HalfPrecision, Precision
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl, _validate_keys_for_strict_loading
from torch import nn
from torch.optim import Optimizer

from shardwise.checkpoint.formats import SECTIONS
from shardwise.checkpoint.schema import MODEL, OPTIMIZER
from shardwise.engine import is_sharded, no_sync, stepped_by
from shardwise.errors import CheckpointError, ShardwiseError
from shardwise.lightning.base import SharedStrategy
from shardwise.lightning.checkpoint_io import ShardwiseCheckpointIO
from shardwise.lightning.contents import LIVE, SAVED, Live, Saved
from shardwise.lightning.masters import WithMasters
from shardwise.lightning.preparing import HALF_DTYPES, clip_by_norm, trains_ignored
from shardwise.lightning.saving import Save


class _HalfWithMasters(HalfPrecision):
    def convert_module(self, module: nn.Module) -> nn.Module:
        """Lightning's would round what is to be the masters."""
        return module


class _NoSync(_BackwardSyncControl):
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return no_sync(module) if enabled else nullcontext()


class ShardwiseFabricStrategy(SharedStrategy, DDPStrategy):
    """What a `ShardwiseStrategy` becomes when Fabric is given one. See `SharedStrategy` for the options."""

    def _adopt_precision(self, plugin: Any) -> None:
        if not (self.ckpt_save_optimizer and self.ckpt_load_optimizer):
            raise ShardwiseError(
                "ckpt_save_optimizer and ckpt_load_optimizer are for the Trainer. With Fabric, leave the optimizer "
                "out of the state that you save or load."
            )
        self.precision = plugin
        self._backward_sync_control = _NoSync()

    @property
    def precision(self) -> Any:
        return self._precision or Precision()

    @precision.setter
    def precision(self, plugin: Any) -> None:
        self._precision = _HalfWithMasters(plugin.precision) if type(plugin) is HalfPrecision else plugin

    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        self._process_group_backend = self._get_process_group_backend()
        self._set_up_process_group(self._process_group_backend)

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        precision = self.precision.module_init_context()
        stack = ExitStack()
        stack.enter_context(self._building_context(empty_init))
        stack.enter_context(precision)
        return stack

    def module_to_device(self, module: nn.Module) -> None:
        """`shard` moves only this rank's part."""

    def setup_module(self, module: nn.Module) -> nn.Module:
        """Parameters keep their identity, so an optimizer that already exists needs no change."""
        self._prepare(module, self.precision.precision)
        return module

    def clip_gradients_norm(
        self, module: nn.Module, optimizer: Optimizer, max_norm: float, norm_type: float = 2.0, **options: Any
    ) -> torch.Tensor:
        if not trains_ignored(module):
            return super().clip_gradients_norm(module, optimizer, max_norm, norm_type, **options)
        self.precision.unscale_gradients(optimizer)
        norm = clip_by_norm(optimizer, max_norm, norm_type)
        if options.get("error_if_nonfinite", True) and not norm.isfinite():
            raise RuntimeError("The norm of the gradients is non-finite. Pass error_if_nonfinite=False to clip anyway.")
        return norm

    def save_checkpoint(
        self,
        path: Any,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        half = HALF_DTYPES.get(self.precision.precision)
        given = {key: WithMasters(item, bool(half)) if _steps_shards(item) else item for key, item in state.items()}
        checkpoint = self._convert_stateful_objects_in_state(given, filter or {})
        modules = [(item, checkpoint.get(key, {})) for key, item in state.items() if isinstance(item, nn.Module)]
        as_folder = partial(_as_folder, state, checkpoint, filter or {})
        Save(self, modules, half).run(checkpoint, as_folder, path, storage_options)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        torch.cuda.empty_cache()
        if isinstance(self.checkpoint_io, ShardwiseCheckpointIO):
            self.checkpoint_io.wait()  # Before the broadcast, as rank 0 may be saving alone.
        path = self.broadcast(os.fspath(path))
        checkpoint = self.checkpoint_io.load_checkpoint(path, weights_only=weights_only)
        if (saved := checkpoint.pop(SAVED, None)) is not None:
            return _load_folder(saved, checkpoint, state, strict)
        if not isinstance(state, Mapping):
            if state is not None:
                _load_into(state, checkpoint, strict)
            return checkpoint if state is None else {}
        _validate_keys_for_strict_loading(state.keys(), checkpoint.keys(), strict=strict)
        # Optimizers come last, as their masters are loaded on top of the weights.
        for key in sorted(state, key=lambda key: isinstance(state[key], Optimizer)):
            if key in checkpoint and _is_stateful(state[key]):
                _load_into(state[key], checkpoint.pop(key), strict)
            elif key in checkpoint:
                state[key] = checkpoint.pop(key)  # type: ignore[index]
        return checkpoint


def _is_stateful(item: Any) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def _steps_shards(item: Any) -> bool:
    return isinstance(item, Optimizer) and any(map(is_sharded, stepped_by(item)))


def _load_into(item: Any, state: Any, strict: bool) -> None:
    if isinstance(item, nn.Module):
        item.load_state_dict(state, strict=strict)
    else:
        (WithMasters(item) if isinstance(item, Optimizer) else item).load_state_dict(state)


def _as_folder(state: dict[str, Any], checkpoint: dict[str, Any], filtered: Collection[str]) -> dict[str, Any]:
    sections = _sections_for(state)
    live = _live(state, sections)
    for key in sections.keys() & set(filtered):
        if not isinstance(state[key], nn.Module):
            raise CheckpointError(f"For a folder, filter takes modules and dicts, and {key!r} is neither.")
        live.kept[sections[key]] = set(checkpoint.get(key, ()))
    return {key: item for key, item in checkpoint.items() if key not in sections} | {SECTIONS: sections, LIVE: live}


def _load_folder(saved: Saved, rest: dict[str, Any], state: Any, strict: bool) -> dict[str, Any]:
    if isinstance(state, nn.Module):
        Live(state, []).load(saved.path, strict=strict)
        return {}
    if isinstance(state, Optimizer):
        raise CheckpointError(f"{saved.path} names an optimizer's state by its model. Give both to fabric.load.")
    if not state:
        return saved.read_all()
    sections = _sections_for(state)
    stored = rest.pop(SECTIONS, sections)
    sections = {key: stored[key] for key in sections if key in stored}
    _validate_keys_for_strict_loading(state.keys(), [*rest, *sections], strict=strict)
    _live(state, sections).load(saved.path, strict=strict)
    state.update({key: rest.pop(key) for key in state if key in rest and key not in sections})
    return rest


def _sections_for(state: Mapping[str, Any]) -> dict[str, str]:
    """For each object that has a state. One model and one optimizer go where `shardwise.load` looks for them."""
    sections = {key: f"state.{key}" for key, item in state.items() if _is_stateful(item)}
    for section, kind in ((MODEL, nn.Module), (OPTIMIZER, Optimizer)):
        if keys := [key for key in sections if isinstance(state[key], kind)]:
            sections[section if section in keys else keys[0]] = section
    return sections


def _live(state: Mapping[str, Any], sections: Mapping[str, str]) -> Live:
    items = {section: state[key] for key, section in sections.items()}
    model, optimizer = items.pop(MODEL, None), items.pop(OPTIMIZER, None)
    others = {section.removeprefix("state."): item for section, item in items.items()}
    return Live(model, [] if optimizer is None else [optimizer], others)
