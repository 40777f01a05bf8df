"""The models, optimizers and objects that an elastic job looks after."""

import gc
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shardwise import comm
from shardwise.checkpoint.live import Models, Optimizers, Stateful, Statefuls, require_equal_ignored
from shardwise.checkpoint.schema import plain
from shardwise.engine import (
    EMA,
    averages,
    models_of,
    needs_other_ranks,
    sharded_param_of,
    sharded_params_in,
    sharded_state,
    sharded_tensors_in,
    stepped_by,
)
from shardwise.errors import ShardwiseError
from shardwise.optim import AdamW
from shardwise.weights.wrappers import is_a

_LOST_WITH_ITS_RANK = (
    "That would be lost with its rank, so Elastic takes only ignored tensors that are frozen and equal on all ranks. "
    "Leave it out of ignore=, or train without Elastic."
)


def _framework_of(item: object) -> str | None:
    """The library that has set up this model or optimizer for a loop of its own."""
    if vars(item).get("_is_accelerate_prepared") or is_a(item, "accelerate.optimizer", "AcceleratedOptimizer"):
        return "Accelerate or transformers' Trainer"
    if any(is_a(item, "lightning.fabric.wrappers", name) for name in ("_FabricModule", "_FabricOptimizer")):
        return "Lightning Fabric"
    is_attached = is_a(item, "lightning.pytorch.core.module", "LightningModule") and vars(item)["_trainer"]
    return "Lightning's Trainer" if is_attached else None


class TrackedState:
    """Every list is in the same order on all ranks and on joiners, so an index means the same everywhere."""

    def __init__(self, model: Models, optimizer: Optimizers, scheduler: Any, state: Mapping[str, Stateful] | None):
        self.schedulers = _listed(scheduler)
        named = {f"scheduler.{index}" if index else "scheduler": each for index, each in enumerate(self.schedulers)}
        if clash := next((name for name in named if (state or {}).get(name, named[name]) is not named[name]), None):
            raise ShardwiseError(f"The scheduler is saved as {clash!r}. Give state[{clash!r}] another name.")
        self.model, self.optimizer, self.state = model, optimizer, {**named, **(state or {})}
        statefuls = Statefuls(model, optimizer, self.state)

        self.stepped: list[Optimizer] = _listed(optimizer)
        """Those that `run` steps. They come first among the `optimizers`."""
        self.optimizers = list(statefuls.optimizers.values())
        self.emas = [each for each in self.state.values() if isinstance(each, EMA)]
        self.objects = statefuls.objects
        self.modules = list(dict.fromkeys(inner for root in statefuls.modules for inner in root.modules()))
        self.parameters = list(dict.fromkeys(p for root in statefuls.modules for p in root.parameters()))
        self.models = sorted(models_of(sharded_params_in(self.parameters)), key=lambda each: each.flats[0].operation)
        self.params = [param for each in self.models for param in each.params]
        self.indices = {param: index for index, param in enumerate(self.params)}
        self.stepped_by_user = [
            each for each in self.state.values() if isinstance(each, Optimizer) and each not in self.stepped
        ]
        loose = (parameter for optimizer in self.stepped_by_user for parameter in stepped_by(optimizer))
        self.plain_parameters = [p for p in dict.fromkeys([*self.parameters, *loose]) if not sharded_param_of(p)]
        self.roots = statefuls.modules
        self.has_ignored = bool(statefuls.ignored)
        self._ignored = [p for each in statefuls.models.values() for p in each.pieces if p.names[0] in each.ignored]
        self._check(statefuls)
        self.device: torch.device = next(
            (each.mesh.device for each in self.models if each.mesh.device.type != "cpu"), torch.device("cpu")
        )

    def _check(self, statefuls: Statefuls) -> None:
        if not self.models:
            raise ShardwiseError("Elastic takes a sharded model. Call shardwise.shard first, even in a single process.")
        if not self.stepped:
            raise ShardwiseError("Elastic steps the optimizer, so it needs one. Pass it as the second argument.")
        if framework := next(filter(None, map(_framework_of, (*_listed(self.model), *self.stepped))), None):
            raise ShardwiseError(
                f"Elastic cannot run under {framework}, whose loaders and whose idea of rank 0 would not follow a "
                "change of ranks. Use its own checkpoints with a restart, or give Elastic a model from shardwise.shard."
            )
        if any(isinstance(each, ReduceLROnPlateau) for each in self.schedulers):
            raise ShardwiseError(
                "ReduceLROnPlateau needs a metric, so Elastic cannot step it. Pass it in state={'plateau': scheduler}, "
                "and step it in after_step."
            )
        if any(each.mesh.host_group is not comm.world() for each in self.models):
            raise ShardwiseError("Elastic needs models that are sharded over all ranks of the job. Leave out mesh=.")
        if not {param.parameter for param in self.params} <= set(self.parameters):
            raise ShardwiseError("Elastic takes the model that was passed to shard, and this is only a part of it.")
        self.require_ignored_frozen()
        self.require_preparable()
        for section, optimizer in statefuls.optimizers.items():
            for parameter in stepped_by(optimizer):
                statefuls.owner(parameter, section)
        for name, item in self.objects.items():  # Now, and not when a joiner or an emergency checkpoint needs it.
            if sharded_tensors_in(state := item.state_dict()):
                raise ShardwiseError(
                    f"The state of {name!r} has copies of sharded weights, which would not survive a fault. For an "
                    "average, use shardwise.EMA. Make other copies inside shardwise.gathered(model)."
                )
            plain.dumps_checked(state, f"The state of {name!r}")
        if self._has_stray_ema() or self._has_stray_model():
            gc.collect()
        if self._has_stray_ema():
            raise ShardwiseError("An EMA of this model would not survive a fault. Pass it in state={'ema': ema}.")
        if self._has_stray_model():
            warnings.warn(
                "Another sharded model will be unusable once the ranks change. If it is needed, pass it to Elastic in "
                "state={'name': model}. If not, call shardwise.free on it.",
                stacklevel=4,
            )

    def require_ignored_frozen(self) -> None:
        for name in (piece.names[0] for piece in self._ignored if piece.parameter.requires_grad):
            raise ShardwiseError(f"{name} is in shard(ignore=...), so each rank trains its own. {_LOST_WITH_ITS_RANK}")

    def require_preparable(self) -> None:
        """An update that needs other ranks is worked out before the commit, so nothing after that may bear on it."""
        for optimizer in filter(needs_other_ranks, self.stepped):
            others = (parameter for each in self.stepped if each is not optimizer for parameter in stepped_by(each))
            if optimizer._optimizer_step_pre_hooks or not set(stepped_by(optimizer)).isdisjoint(others):
                raise ShardwiseError(
                    f"Under Elastic, {type(optimizer).__name__} works out its update before the step. So it can have "
                    "no hook before its step, and share no parameter with another optimizer. Do that work at the end "
                    "of the function given to Elastic.run."
                )

    def require_ignored_equal(self) -> None:
        """Collective."""
        require_equal_ignored(comm.world(), map(sharded_state, self.roots), _LOST_WITH_ITS_RANK, buffers=True)

    def _has_stray_ema(self) -> bool:
        return any(each not in self.emas and not self.indices.keys().isdisjoint(each.shadows) for each in averages)

    def _has_stray_model(self) -> bool:
        return not self.models[0].models_on_same_ranks() <= set(self.models)

    @property
    def host_shares(self) -> list[float]:
        """For each optimizer, the fraction of its state that it keeps on the host."""
        return [each.host_share if isinstance(each, AdamW) else 0.0 for each in self.optimizers]

    def clear_gradients(self) -> None:
        for optimizer in self.stepped:
            optimizer.zero_grad()


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
