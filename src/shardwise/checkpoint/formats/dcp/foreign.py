"""Finds the models, the optimizers and the plain data in a DCP checkpoint that Shardwise did not write."""

import warnings
from functools import partial
from typing import Any

from shardwise.checkpoint.formats.dcp.index import METADATA
from shardwise.checkpoint.formats.dcp.reader import StoreReader
from shardwise.checkpoint.formats.dcp.sidecar import ItemRef
from shardwise.checkpoint.formats.dcp.store import Store
from shardwise.checkpoint.formats.dcp.tree import EXTRA, section_of, top_key
from shardwise.checkpoint.schema import plain
from shardwise.checkpoint.schema.contents import EXTRA_STATE, MODEL, OPTIMIZER, Key, Metadata, OptimizerData, Plain
from shardwise.engine import COUNTERS, plain_name
from shardwise.errors import CheckpointError

Tree = dict[Any, Any]
"""The nested state dict, with item names for leaves. A list is a dict with integer keys."""


class _UnsafeItemError(CheckpointError):
    """An item is whole, but holds more than plain data."""


def open_foreign(store: Store, target: Metadata | None) -> StoreReader:
    tree = _tree_of(store)
    optimizers: dict[str, tuple[Tree, str]] = {}
    extra_states: Tree = {}
    reader = StoreReader(store, Metadata({}), {}, partial(_read_plain, store, tree, optimizers, extra_states))
    wanted = {key.section for key in target.specs} if target else set()
    for top, node in list(tree.items()):
        section = section_of(top)
        if isinstance(node, dict) and (section in (MODEL, *wanted) or _is_model(store, node)):
            for name, item in _flat(tree.pop(top)).items():
                if name.endswith(EXTRA_STATE):
                    extra_states[f"{section}:{name}"] = item
                elif item in store.index.tensors:
                    reader.add(Key(section, name), ItemRef(item))
    for top in [top for top, node in tree.items() if _is_optimizer(node)]:
        optimizers[section_of(top)] = _take_optimizer(reader, top, tree.pop(top))
    return reader


def _tree_of(store: Store) -> Tree:
    """The state dict, rearranged if need be so that it has the top-level keys `model` and `optimizer`."""
    tree: Tree = {}
    for item in (*store.index.tensors, *store.index.values):
        *branches, leaf = store.index.paths.get(item, (item,))
        node: Any = tree
        for branch in branches:
            node = node.setdefault(branch, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict) or leaf in node:
            raise CheckpointError(f"{store.folder / METADATA} is damaged: {item} has another item's place.")
        node[leaf] = item
    # PyTorch's tutorials wrap both in one stateful object, as in {"app": {"model": ..., "optim": ...}}.
    wrapper = next((top for top, node in tree.items() if isinstance(node, dict) and _has_branch(node, MODEL)), None)
    if wrapper is not None and MODEL not in tree:
        tree |= tree.pop(wrapper)
    if MODEL not in tree and _has_branch(tree, "state_dict"):
        tree[MODEL] = tree.pop("state_dict")
    if MODEL not in tree:
        bare = [top for top, node in tree.items() if isinstance(node, str) and node in store.index.tensors]
        tree[MODEL] = {top: tree.pop(top) for top in bare}
    tree = {top: _unflattened(node) if _is_flat_optimizer(node) else node for top, node in tree.items()}
    found = [top for top, node in tree.items() if _is_optimizer(node)]
    if len(found) == 1 and OPTIMIZER not in tree and str(found[0]).startswith("opt"):
        tree[OPTIMIZER] = tree.pop(found[0])
    return {str(top): node for top, node in tree.items()}


def _has_branch(node: Tree, key: str) -> bool:
    return isinstance(node.get(key), dict)


def _is_model(store: Store, node: Tree) -> bool:
    tensors = all(isinstance(item, str) and item in store.index.tensors for item in node.values())
    return tensors and any(str(name).endswith("weight") for name in node)


def _is_optimizer(node: Any) -> bool:
    return isinstance(node, dict) and _has_branch(node, "param_groups") and isinstance(node.get("state", {}), dict)


def _is_flat_optimizer(node: Any) -> bool:
    kinds = {str(key).partition(".")[0] if "." in str(key) else "" for key in node} if isinstance(node, dict) else set()
    return "param_groups" in kinds and kinds <= {"state", "param_groups"}


def _unflattened(node: Tree) -> Tree:
    """Undo `flatten_optimizer_state_dict`. Its keys: `state.<name>.<state_key>` and `param_groups.<name>.<option>`.

    That leaves a group for each parameter, under its name.
    """
    nested: Tree = {"state": {}, "param_groups": {}}
    for key, child in node.items():
        kind, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        nested[kind].setdefault(name, {})[field] = child
    return nested


def _flat(node: Tree, prefix: str = "") -> Tree:
    """A model's entries by `state_dict` key. Extra state may be a tree itself."""
    flat: Tree = {}
    for key, child in node.items():
        name = plain_name(f"{prefix}{key}")
        flat |= (
            _flat(child, f"{name}.") if isinstance(child, dict) and not name.endswith(EXTRA_STATE) else {name: child}
        )
    return flat


def _take_optimizer(reader: StoreReader, top: str, node: Tree) -> tuple[Tree, str]:
    """Move the per-element state from `node` to `reader`. Returns the rest, and the prefix of its parameters' names."""
    state, specs, tensors = node.get("state", {}), reader.metadata.specs, reader.store.index.tensors
    models = dict.fromkeys(key.section for key in specs if not key.state_key)
    fitting = [section for section in models if all(Key(section, name) in specs for name in state)] or [MODEL]
    # Among models with the same names, `critic_optimizer` belongs to `critic` and `optimizer_1` to `model_1`.
    owner = max(fitting, key=lambda section: section != MODEL and top_key(section).removeprefix(MODEL) in top)
    prefix = "" if owner == MODEL else f"{owner}:"
    if all(str(name).isdecimal() for name in state):  # By position, so the state cannot be told whose it is.
        return node, prefix
    for name, param_state in state.items():
        weight = specs.get(Key(owner, name))
        for state_key, item in list(param_state.items()) if isinstance(param_state, dict) else ():
            if isinstance(item, str) and item in tensors and state_key not in COUNTERS:
                shape = tensors[item].shape
                if weight.shape == shape if weight else shape:
                    reader.add(Key(section_of(top), f"{prefix}{name}", str(state_key)), ItemRef(item))
                    del param_state[state_key]
    return node, prefix


def _read_plain(store: Store, rest: Tree, optimizers: dict[str, tuple[Tree, str]], extra_states: Tree) -> Plain:
    found = Plain()
    for section, (node, prefix) in optimizers.items():
        groups = _value_of(store, node["param_groups"])
        if isinstance(groups, dict):
            groups = _merged(groups)
        if not (isinstance(groups, list) and all(_lists_names(group) for group in groups)):
            warnings.warn(
                f"The {section} in {store.folder} does not list its parameters by name, so it is left out. Save the "
                "state dict that torch.distributed.checkpoint.state_dict.get_state_dict gives, not its state_dict().",
                stacklevel=2,
            )
            continue
        found.optimizers[section] = OptimizerData(
            groups=[group | {"params": [prefix + name for name in group["params"]]} for group in groups],
            scalars={f"{prefix}{name}": _value_of(store, each) for name, each in node.get("state", {}).items()},
        )
    others = _safe_values(store, rest)
    found.objects = {top: value for top, value in others.items() if isinstance(value, dict) and top != EXTRA}
    found.objects |= _safe_values(store, extra_states)
    if isinstance(others.get(EXTRA), dict):
        others |= others.pop(EXTRA)
    found.extra = others or None
    return found


def _merged(options_by_name: Tree) -> list[dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for name, options in options_by_name.items():
        groups.setdefault(repr(sorted(options.items())), options | {"params": []})["params"].append(name)
    return list(groups.values())


def _safe_values(store: Store, tree: Tree) -> Tree:
    """An object that we may not unpickle, such as a data loader's state, must not keep the weights from loading."""
    values = {}
    for key, node in tree.items():
        try:
            values[key] = _value_of(store, node)
        except _UnsafeItemError as error:
            warnings.warn(f"{key!r} is left out. {error}", stacklevel=2)
    return values


def _lists_names(group: Any) -> bool:
    names = group.get("params") if isinstance(group, dict) else None
    return isinstance(names, list) and all(isinstance(name, str) for name in names)


def _value_of(store: Store, node: Tree | str) -> Any:
    if isinstance(node, str):
        if node in store.index.tensors:
            return store.read_full_tensor(node)
        data = store.read_value(node)
        try:
            return plain.loads(data, f"{node} in {store.folder}")
        except CheckpointError as error:
            raise _UnsafeItemError(*error.args) from error
    values = {key: _value_of(store, child) for key, child in node.items()}
    if values and all(isinstance(key, int) for key in values):
        return [values[position] for position in sorted(values)]
    # DCP turns keys into strings. Left so, the milestones of a scheduler would silently never be reached.
    if all(str(key).isdecimal() for key in values):
        return {int(key): value for key, value in values.items()}
    return values
