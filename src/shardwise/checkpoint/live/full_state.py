"""Between a checkpoint's sections and ordinary `state_dict`s, whose tensors are unsharded and in memory."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise.checkpoint.formats.lightning_file import MASTERS, sections_of, with_master
from shardwise.checkpoint.live.statefuls import Statefuls
from shardwise.checkpoint.schema.contents import EXTRA_STATE, MODEL, Key, Metadata, OptimizerData, Plain, Spec
from shardwise.checkpoint.schema.rank_names import refuse_rank_names
from shardwise.engine import COUNTERS, plain_name
from shardwise.errors import CheckpointError

Fetch = Callable[[Key], torch.Tensor]
"""Gives a full tensor, flattened."""


def state_dicts(metadata: Metadata, plain: Plain, fetch: Fetch) -> dict[str, Any]:
    """By section, what the plain model, optimizer or object would give from `state_dict()`."""
    _require_one_copy(metadata, plain)
    states: dict[str, Any] = {}
    per_element: dict[str, dict[str, dict[str, torch.Tensor]]] = {}
    for key, spec in metadata.specs.items():
        tensor = fetch(key).view(spec.shape)
        if key.state_key:
            per_element.setdefault(key.section, {}).setdefault(key.name, {})[key.state_key] = tensor
        else:
            states.setdefault(key.section, {}).update(dict.fromkeys((key.name, *spec.aliases), tensor))
    for section, data in plain.optimizers.items():
        states[section] = _numbered(data, per_element.get(section, {}))
    for name, state in plain.objects.items():
        section, _, key_name = name.partition(":")
        if key_name.endswith(EXTRA_STATE):
            states.setdefault(section, {})[key_name] = state
        else:
            states[f"state.{name}"] = state
    return states


def _require_one_copy(metadata: Metadata, plain: Plain) -> None:
    with_scalars = (name for data in plain.optimizers.values() for name in data.scalars)
    names = [*(key.name for key in metadata.specs), *with_scalars]
    refuse_rank_names(names, "A state_dict has room for one. Keep to a folder in one of Shardwise's formats.")


def _numbered(data: OptimizerData, tensors: dict[str, dict[str, torch.Tensor]]) -> dict[str, Any]:
    numbers = {name: number for number, name in enumerate(name for group in data.groups for name in group["params"])}
    states = {number: data.scalars.get(name, {}) | tensors.get(name, {}) for name, number in numbers.items()}
    return {
        "state": {number: state for number, state in states.items() if state},
        "param_groups": [group | {"params": [numbers[name] for name in group["params"]]} for group in data.groups],
    }


class FileReader:
    """Reads the dict that Lightning saves. An optimizer's state only numbers its parameters, so a live one names them.

    Without `statefuls` it has the weights alone.
    """

    def __init__(self, checkpoint: Mapping[str, Any], statefuls: Statefuls | None = None) -> None:
        states, extra = sections_of(checkpoint)
        self._tensors: dict[Key, torch.Tensor] = {}
        self._masters: dict[Key, torch.Tensor] = {}
        self._plain = Plain(extra=extra)
        for section, state in states.items():
            if section == MODEL:
                self._add_model(section, state)
            elif statefuls and section in statefuls.optimizers:
                self._add_optimizer(section, state, statefuls.optimizers[section], statefuls)
        self.metadata = Metadata({key: Spec(tensor.shape, tensor.dtype) for key, tensor in self._tensors.items()})
        for key, master in self._masters.items():
            self.metadata.specs[key] = Spec(master.shape, master.dtype, model_dtype=self._tensors[key].dtype)

    def _add_model(self, section: str, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            if name.endswith(EXTRA_STATE):
                self._plain.objects[f"{section}:{plain_name(name)}"] = value
            elif isinstance(value, torch.Tensor):
                self._tensors[Key(section, plain_name(name))] = value.detach()

    def _add_optimizer(
        self, section: str, state: Mapping[str, Any], optimizer: Optimizer, statefuls: Statefuls
    ) -> None:
        saved, live = ([len(g["params"]) for g in groups] for groups in (state["param_groups"], optimizer.param_groups))
        if saved != live:
            raise CheckpointError(
                f"The groups of {section} have {saved} parameters in the checkpoint, and {live} here. "
                "Build the optimizer as it was when it was saved."
            )
        data = self._plain.optimizers[section] = OptimizerData([], {})
        for saved_group, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
            owners = [statefuls.owner(param, section) for param in group["params"]]
            data.groups.append(saved_group | {"params": [owned.names[0] for owned in owners]})
            for number, owned in zip(saved_group["params"], owners, strict=True):
                if (master := state.get(MASTERS, {}).get(number)) is not None:
                    keys = (Key(owned.section, name) for name in owned.piece.names)
                    self._masters |= {key: master for key in keys if key in self._tensors}
                for state_key, value in state["state"].get(number, {}).items():
                    is_tensor = isinstance(value, torch.Tensor) and state_key not in COUNTERS
                    if is_tensor and (value.numel() > 1 or value.shape == owned.piece.shape):
                        self._tensors[Key(section, owned.names[0], state_key)] = value.detach()
                    else:
                        data.scalars.setdefault(owned.names[0], {})[state_key] = value

    def plain(self) -> Plain:
        return self._plain

    def verify(self, key: Key, start: int, stop: int) -> None:
        if self._tensors[key].is_meta:
            raise CheckpointError(f"{key} is on the meta device in the checkpoint, so it has no values to load.")

    def read(self, key: Key, start: int, out: torch.Tensor) -> None:
        region = slice(start, start + out.numel())
        values = self._tensors[key].reshape(-1)[region]
        out.copy_(with_master(values, self._masters[key].reshape(-1)[region]) if key in self._masters else values)

    def close(self) -> None:
        self._tensors.clear()
        self._masters.clear()
