"""The nested state dict that FSDP2's users save: `{"model": ..., "optimizer": ...}`, as `get_state_dict` gives them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from shardwise.checkpoint.formats.dcp.index import TreePath
from shardwise.checkpoint.formats.dcp.sidecar import ItemRef
from shardwise.checkpoint.formats.dcp.writer import Naming
from shardwise.checkpoint.schema.contents import EXTRA_STATE, MODEL, OPTIMIZER, Contents
from shardwise.errors import CheckpointError

EXTRA = "extra"


def top_key(section: str) -> str:
    """The top-level key of a section. `model.1` would clash with the first model's own names, so it is `model_1`."""
    return section.removeprefix("state.") if section.startswith("state.") else section.replace(".", "_")


def section_of(key: str) -> str:
    """The inverse of `top_key`."""
    return key.replace("_", ".") if re.fullmatch(rf"({MODEL}|{OPTIMIZER})(_\d+)?", key) else f"state.{key}"


def split_owner(name: str, sections: set[str]) -> tuple[str, str]:
    """The model's section, and the name within that model, of a parameter as an optimizer's section calls it."""
    owner, _, rest = name.partition(":")
    return (owner, rest) if rest and owner in sections else (MODEL, name)


def name_items(contents: Contents, with_plain: bool) -> Naming:
    specs, naming = contents.metadata.specs, Naming()
    sections = {key.section for key in specs}
    owners: dict[str, set[str]] = {}
    for key in specs:
        if key.state_key:
            owners.setdefault(key.section, set()).add(split_owner(key.name, sections)[0])

    def parameter(section: str, name: str) -> str:
        # Only an optimizer that spans models has to say whose parameter it means.
        return split_owner(name, sections)[1] if len(owners.get(section, ())) == 1 else name

    def claim(path: TreePath) -> str:
        item = ".".join(map(str, path))
        if item in naming.paths:
            raise CheckpointError(f"DCP joins nested keys with dots, so two things would be called {item}. Rename one.")
        naming.paths[item] = path
        return item

    for key, spec in specs.items():
        top = top_key(key.section)
        paths: list[TreePath] = [(top, name) for name in (key.name, *spec.aliases)]
        if key.state_key:
            paths = [(top, "state", parameter(key.section, key.name), key.state_key)]
        naming.refs[key] = [ItemRef(claim(path)) for path in paths]
    if with_plain:
        trees = [(_object_path(name, sections), state) for name, state in contents.plain.objects.items()]
        for section, data in contents.plain.optimizers.items():
            state = {parameter(section, name): param_state for name, param_state in data.scalars.items()}
            groups = [
                group | {"params": [parameter(section, name) for name in group["params"]]} for group in data.groups
            ]
            trees.append(((top_key(section),), {"state": state, "param_groups": groups}))
        if contents.plain.extra is not None:
            trees.append(((EXTRA,), contents.plain.extra))
        naming.values = {claim(path): value for root, tree in trees for path, value in _leaves(root, tree)}
    return naming


def _object_path(name: str, sections: set[str]) -> TreePath:
    section, _, key = name.partition(":")
    return (top_key(section), key) if section in sections and key.endswith(EXTRA_STATE) else (name,)


def _leaves(path: TreePath, value: Any) -> Iterator[tuple[TreePath, Any]]:
    """Flatten as DCP does, or its loader would ask for other keys."""
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _leaves((*path, str(key)), child)
    elif isinstance(value, list) and _is_opened(value):
        for position, child in enumerate(value):
            yield from _leaves((*path, position), child)
    else:
        yield path, value


def _is_opened(values: list[Any]) -> bool:
    return any(isinstance(v, Mapping | torch.Tensor) or (isinstance(v, list) and _is_opened(v)) for v in values)
