"""Megatron-Core's `torch_dist` format, as Megatron-LM and NeMo use it: a DCP folder with Megatron's keys."""

import re
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from shardwise.checkpoint.contents import MODEL, OPTIMIZER, Catalogue, Contents, Key, OptimizerData, Plain, Spec
from shardwise.checkpoint.dcp.reader import StoreReader
from shardwise.checkpoint.dcp.seal import Place
from shardwise.checkpoint.dcp.store import Store
from shardwise.checkpoint.dcp.tree import split_owner, top_key
from shardwise.checkpoint.dcp.writer import Naming, write_folder
from shardwise.checkpoint.megatron.common import check_backend, read_common, small_files, take_optimizer
from shardwise.checkpoint.megatron.names import ModelKeys, Spelling, extra_state_item, unstack

if TYPE_CHECKING:
    from shardwise.comm import Team

_STATE_ITEM = re.compile(r"optimizer\.state\.([^.]+)\.(.+)")
_RANK_BOUND_ITEM = re.compile(r"(chained_\d+\.)?optimizer\..+")
_MASTER_SLOTS = ("fp32_param", "param")


def write(folder: Path, contents: Contents, team: "Team") -> None:
    write_folder(folder, contents, team, _name_items)


def open_reader(folder: Path, team: "Team", target: Catalogue | None) -> StoreReader:
    store = Store(folder, team)
    wanted = [
        name
        for key, spec in (target.specs if target else {}).items()
        if key.section == MODEL
        for name in (key.name, *spec.aliases)
    ]
    if store.seal and not wanted:
        return StoreReader.of_sealed(store)
    return _respelled(StoreReader.of_sealed(store) if store.seal else _open_foreign(store), wanted)


def _name_items(contents: Contents, with_plain: bool) -> Naming:
    specs = contents.catalogue.specs
    sections = {key.section for key in specs}
    # By the section and slot that hold them and the model that names them, the tensors that may be stacked together.
    families: dict[tuple[str, str, str], dict[str, Key]] = defaultdict(dict)
    for key, spec in specs.items():
        if key.slot:
            owner, name = split_owner(key.name, sections)
            families[key.section, key.slot, owner][name] = key
        else:
            families[key.section, "", key.section] |= dict.fromkeys((key.name, *spec.aliases), key)

    def specs_of(family: dict[str, Key]) -> dict[str, Spec]:
        return {name: specs[key] for name, key in family.items()}

    naming = Naming({key: [] for key in specs}, files=small_files(contents.plain) if with_plain else {})
    for (section, slot, owner), family in families.items():
        prefix = (f"{top_key(section)}.state.{slot}." if slot else "") + (
            "" if owner == MODEL else f"{top_key(owner)}."
        )
        model_keys = ModelKeys(specs_of(families.get((owner, "", owner), family)))
        for name, stacked in model_keys.stack(specs_of(family)).items():
            naming.places[family[name]].append(Place(prefix + stacked.place.item, stacked.place.position))
            if with_plain and not slot and (item := extra_state_item(stacked)):
                naming.values[prefix + item] = [None]
    return naming


def _open_foreign(store: Store) -> StoreReader:
    check_backend(store)
    reader = StoreReader(store, Catalogue({}), {}, lambda: _foreign_plain(reader))
    state: dict[Key, Place] = {}
    for item, stored in store.index.tensors.items():
        if match := _STATE_ITEM.fullmatch(item):
            state |= {Key(OPTIMIZER, name, match[1]): Place(item, at) for name, at in unstack(match[2], stored.shape)}
        elif not _RANK_BOUND_ITEM.fullmatch(item):
            for name, position in unstack(item, stored.shape):
                reader.add(Key(MODEL, name), Place(item, position))
    for key, place in state.items():
        weight, stored = Key(MODEL, key.name), store.index.tensors[place.item]
        spec = reader.catalogue.specs.get(weight)
        if key.slot not in _MASTER_SLOTS:
            reader.add(key, place)
        elif spec and (stored.dtype, stored.shape[len(place.position) :]) == (torch.float32, spec.shape):
            # Megatron keeps the fp32 master with the optimizer; for us it is the weight.
            reader.add(weight, place, model_dtype=None if spec.dtype == torch.float32 else spec.dtype)
    return reader


def _foreign_plain(reader: StoreReader) -> Plain:
    store, keys = reader.store, reader.catalogue.specs
    common, found = read_common(store), Plain()
    names = list(dict.fromkeys(key.name for key in keys if key.section == OPTIMIZER))
    groups, step = take_optimizer(common, names)
    if names:
        if step is None and any(key.slot == "exp_avg_sq" for key in keys):
            step = next((common[key] for key in ("iteration", "global_step") if key in common), 0)
            warnings.warn(f"{store.folder} does not give the optimizer's step, so it is taken as {step}.", stacklevel=2)
        steps = {name: {} if step is None else {"step": torch.tensor(float(step))} for name in names}
        found.optimizers[OPTIMIZER] = OptimizerData(groups, steps)
    elif any(_RANK_BOUND_ITEM.fullmatch(item) for item in store.index.tensors):
        warnings.warn(
            f"The optimizer state in {store.folder} is cut by Megatron's buckets, not by parameter, so it is left out. "
            "To load it, save it with distrib_optim_sharding_type='fully_reshardable'.",
            stacklevel=2,
        )
    found.objects = {key: value for key, value in common.items() if isinstance(key, str) and isinstance(value, dict)}
    found.extra = common or None
    return found


def _respelled(reader: StoreReader, wanted: list[str]) -> StoreReader:
    """The same checkpoint, with the first model's names spelled as in `wanted`."""
    specs = reader.catalogue.specs
    spelling = Spelling([key.name for key in specs if key.section == MODEL], wanted)
    names = {name: spelling(name) for key in specs if key.section == MODEL for name in (key.name, *specs[key].aliases)}

    def spell(name: str) -> str:
        return names.get(name, name)

    def read_plain() -> Plain:
        found = reader.plain()
        for data in found.optimizers.values():
            data.groups = [group | {"params": list(map(spell, group["params"]))} for group in data.groups]
            data.scalars = {spell(name): slots for name, slots in data.scalars.items()}
        return found

    respelled = StoreReader(reader.store, Catalogue({}, reader.catalogue.config), {}, read_plain)
    for key, spec in specs.items():
        new_key = key._replace(name=spell(key.name)) if key.slot or key.section == MODEL else key
        aliases = tuple(map(spell, spec.aliases)) if key.section == MODEL else spec.aliases
        respelled.catalogue.specs[new_key] = replace(spec, aliases=aliases)
        respelled.places[new_key] = reader.places[key]
    return respelled
