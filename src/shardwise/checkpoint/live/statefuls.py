"""The live things that `save` and `load` are given, sorted into sections and named as a checkpoint names them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.checkpoint.schema.contents import EXTRA_STATE, MODEL, OPTIMIZER, Key, Metadata, Spec
from shardwise.comm import HostGroup
from shardwise.engine import (
    EMA,
    Counters,
    Piece,
    ShardedState,
    innermost,
    library_of,
    ownership_of,
    plain_name,
    sharded_state,
    stepped_by,
    take_in_changes,
)
from shardwise.errors import CheckpointError
from shardwise.optim import Muon

Models = nn.Module | Sequence[nn.Module]
Optimizers = Optimizer | Sequence[Optimizer] | None


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class OwnedParam(NamedTuple):
    """A parameter, and the model that it belongs to."""

    section: str
    model: ShardedState
    piece: Piece

    @property
    def names(self) -> list[str]:
        """What an optimizer's section may call it. A save uses the first."""
        return [name if self.section == MODEL else f"{self.section}:{name}" for name in self.piece.names]


class Statefuls:
    """Making one is local, unless a model has a change to take in. It fails only on arguments of the wrong type."""

    def __init__(self, model: Models, optimizer: Optimizers, state: Mapping[str, Stateful] | None) -> None:
        modules = _numbered(MODEL, model, nn.Module)
        if not modules:
            raise CheckpointError("The sequence of models is empty. Pass at least one.")
        self.main_sections = set(modules)
        others = _checked_state(state)
        modules |= {f"state.{name}": item for name, item in others.items() if isinstance(item, nn.Module)}
        self.modules: list[nn.Module] = list(modules.values())
        take_in_changes(parameter for module in self.modules for parameter in module.parameters())
        self.models = {section: sharded_state(module) for section, module in modules.items()}
        self.averages = averages = {f"state.{name}": item for name, item in others.items() if isinstance(item, EMA)}
        self.host_group: HostGroup = max((each.host_group for each in self.models.values()), key=attrgetter("size"))

        self._owned: dict[int, OwnedParam] = {}
        for section, listed in self.models.items():
            for piece in listed.pieces:
                self._owned.setdefault(id(piece.parameter), OwnedParam(section, listed, piece))

        self.optimizers: dict[str, Optimizer] = _numbered(OPTIMIZER, optimizer, Optimizer)
        self.objects: dict[str, Stateful] = {}
        for name, item in others.items():
            # An optimizer of loose parameters, such as a learned temperature, is saved as any other object.
            if isinstance(item, Optimizer) and any(id(param) in self._owned for param in stepped_by(item)):
                self.optimizers[f"state.{name}"] = item
            elif not isinstance(item, nn.Module | EMA):
                self.objects[name] = item
        unknown = {section: each for section, each in self.optimizers.items() if kind_of(each) is None}
        self.objects |= {f"{section}_counters": _SharedState(innermost(each)) for section, each in unknown.items()}
        for section, listed in self.models.items():
            self.objects |= {f"{section}:{name}": item for name, item in _extra_states(listed.module)}
        self.models |= {section: average.sharded_state() for section, average in averages.items()}
        self.modules += [average.model for average in averages.values()]

    @cached_property
    def ignored(self) -> set[tuple[str, str]]:
        """Each section and name under which something from `shard(ignore=...)`, or its optimizer state, may be."""
        found = {(section, name) for section, model in self.models.items() for name in model.ignored}
        owners = [owned for owned in self._owned.values() if owned.piece.names[0] in owned.model.ignored]
        return found | {(section, name) for section in self.optimizers for owned in owners for name in owned.names}

    def owner(self, param: torch.Tensor, optimizer_section: str) -> OwnedParam:
        if id(param) not in self._owned:
            raise CheckpointError(
                f"{optimizer_section} holds a parameter of shape {tuple(param.shape)} that is in none of the models, "
                "so it has no name. Pass the module that owns it too, in a list of models or in state=."
            )
        return self._owned[id(param)]

    def writes(self, piece: Piece) -> bool:
        """Whether this rank's copy is the one to save. One model may have plain parts, and parts sharded otherwise."""
        if piece.mesh is not None and piece.mesh.host_group.size > 1:
            return piece.mesh.replica == 0
        return self.host_group.rank == 0

    def writes_whole(self, piece: Piece, owner: int | None) -> bool:
        """As `writes`, for state that only the parameter's `owner` has."""
        return self.writes(piece) and (piece.mesh is None or piece.mesh.shard == (owner or 0))

    def metadata(self) -> Metadata:
        """The weights and buffers."""
        specs = {}
        for section, model in self.models.items():
            for piece in model.pieces:
                dtype = stored_dtype(piece)
                spec = Spec(piece.shape, dtype, tuple(piece.names[1:]), None if piece.dtype == dtype else piece.dtype)
                specs[Key(section, piece.names[0])] = spec
            specs |= {Key(section, name): Spec(buffer.shape, buffer.dtype) for name, buffer in model.buffers.items()}
        first = self.models[MODEL].module
        return Metadata(specs, _config_of(first), generation_config_of(first))

    def require_values(self) -> None:
        for section, model in self.models.items():
            for name, tensor in [*((piece.names[0], piece.values) for piece in model.pieces), *model.buffers.items()]:
                if tensor.is_meta:
                    raise CheckpointError(
                        f"{Key(section, name)} is on the meta device, where it has no values. "
                        "Give the model memory first, for example with to_empty()."
                    )


def is_sharded(piece: Piece) -> bool:
    return piece.mesh is not None


def stored_dtype(piece: Piece) -> torch.dtype:
    """That of its master, which is what a checkpoint holds."""
    return piece.values.dtype if piece.residual is None else torch.float32


def kind_of(optimizer: Optimizer) -> str | None:
    """The stock optimizer whose state this one keeps, if it is or derives from one."""
    if isinstance(innermost(optimizer), Muon):  # It derives from AdamW, but keeps other state for most parameters.
        return "Muon with AdamW"
    if (library := library_of(optimizer)) not in (None, "torch"):
        return f"{library}'s"
    stock = (cls for cls in reversed(type(optimizer).__mro__) if cls.__module__.startswith("torch.optim."))
    return next((cls.__name__ for cls in stock if cls is not Optimizer), None)


class _ExtraState(NamedTuple):
    """A module's `get_extra_state`, which `state_dict` would include."""

    module: nn.Module

    def state_dict(self) -> Any:
        return self.module.get_extra_state()

    def load_state_dict(self, state: Any) -> None:
        self.module.set_extra_state(state)


class _SharedState(NamedTuple):
    """What an optimizer keeps for all its parameters together, outside its groups."""

    optimizer: Optimizer
    is_optional_state: bool = True

    def state_dict(self) -> dict[str, Any]:
        optimizer, ownership = self.optimizer, ownership_of(self.optimizer)
        states: dict[Any, Any] = optimizer.state
        return {
            "state": {name: value for name, value in states.items() if isinstance(name, str)},
            "attributes": Counters(optimizer).values_at(ownership.counted) if ownership else [],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.state.update(state.get("state", {}))
        if ownership := ownership_of(self.optimizer):
            counters = Counters(self.optimizer)
            counters.merge(state.get("attributes", []))
            counters.advance()
            ownership.counted.update(counters.changed_attributes)


def _extra_states(root: nn.Module) -> Iterator[tuple[str, _ExtraState]]:
    for prefix, module in root.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield plain_name(f"{prefix}.{EXTRA_STATE}".lstrip(".")), _ExtraState(module)


def _config_of(module: nn.Module) -> dict[str, Any] | None:
    config: Any = getattr(module, "config", None)
    if not hasattr(config, "model_type") or not hasattr(config, "to_json_string"):
        return None
    try:
        fields = json.loads(config.to_json_string(use_diff=False))
    except (TypeError, ValueError):
        return None  # Resuming does not need the config, so an attribute that is not JSON must not stop a save.
    return fields | {"architectures": fields.get("architectures") or [type(module).__name__]}


def generation_config_of(module: nn.Module) -> dict[str, Any] | None:
    """Not by `save_pretrained`, which refuses leftovers that load well, such as a temperature without sampling."""
    generation: Any = getattr(module, "generation_config", None)
    if not hasattr(generation, "to_json_string"):
        return None
    generation = copy(generation)
    generation.compile_config = None
    try:
        return json.loads(generation.to_json_string())
    except (TypeError, ValueError):
        return None


def _numbered(section: str, given: Any, kind: type) -> dict[str, Any]:
    items = [] if given is None else given if isinstance(given, Sequence) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise CheckpointError(
                f"The argument `{section}` takes a {kind.__name__} or a sequence of them, not a {type(item).__name__}."
            )
    return {f"{section}.{index}" if index else section: item for index, item in enumerate(items)}


def _checked_state(state: Mapping[str, Stateful] | None) -> Mapping[str, Stateful]:
    if state is None:
        return {}
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise CheckpointError('`state` takes a dict with string keys, such as {"scheduler": scheduler}.')
    for name, item in state.items():
        if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise CheckpointError(
                f"state[{name!r}] is a {type(item).__name__}, which lacks state_dict or load_state_dict. "
                "Pass plain data as extra= or per_rank=."
            )
    return state
