"""Megatron-Core's `torch_dist` format, as Megatron-LM and NeMo use it: a DCP folder with Megatron's keys."""

import warnings
from collections import defaultdict
from dataclasses import replace

from shardwise.checkpoint.formats.dcp.reader import StoreReader
from shardwise.checkpoint.formats.dcp.sidecar import ItemRef
from shardwise.checkpoint.formats.dcp.store import Store
from shardwise.checkpoint.formats.dcp.tree import split_owner, top_key
from shardwise.checkpoint.formats.dcp.writer import Naming, write_folder
from shardwise.checkpoint.formats.megatron.common import small_files
from shardwise.checkpoint.formats.megatron.foreign import open_foreign
from shardwise.checkpoint.formats.megatron.names import ModelKeys, Spelling, extra_state_item, wrapper_prefix
from shardwise.checkpoint.formats.megatron.optimizer import MASTER_STATE_KEYS
from shardwise.checkpoint.schema.contents import EXTRA_STATE, MODEL, Contents, Key, Metadata, Plain, Spec
from shardwise.comm import HostGroup
from shardwise.object_store import AnyPath


def write(folder: AnyPath, contents: Contents, host_group: HostGroup) -> None:
    if host_group.rank == 0 and contents.metadata.config:
        warnings.warn(
            "This is a transformers model. Its tensors keep their names and layout, so Megatron's GPTModel will not "
            "load them: the format does not convert between architectures.",
            stacklevel=2,
        )
    write_folder(folder, contents, host_group, _name_items)


def open_reader(folder: AnyPath, host_group: HostGroup, target: Metadata | None) -> StoreReader:
    store = Store(folder, host_group)
    wanted = [
        name
        for key, spec in (target.specs if target else {}).items()
        if key.section == MODEL
        for name in (key.name, *spec.aliases)
    ]
    if store.sidecar and not wanted:
        return StoreReader.from_sidecar(store)
    return _respelled(StoreReader.from_sidecar(store) if store.sidecar else open_foreign(store), wanted)


def _name_items(contents: Contents, with_plain: bool) -> Naming:
    specs = contents.metadata.specs
    sections = {key.section for key in specs}
    # The tensors that may be stacked together, by section, state key and the model that names them.
    families: dict[tuple[str, str, str], dict[str, Key]] = defaultdict(dict)
    for key, spec in specs.items():
        if key.state_key:
            owner, name = split_owner(key.name, sections)
            families[key.section, key.state_key, owner][name] = key
        else:
            families[key.section, "", key.section] |= dict.fromkeys((key.name, *spec.aliases), key)

    def specs_of(family: dict[str, Key]) -> dict[str, Spec]:
        return {name: specs[key] for name, key in family.items()}

    naming = Naming({key: [] for key in specs}, files=small_files(contents.plain) if with_plain else {})
    optimizers = {owner: section for section, state_key, owner in reversed(families) if state_key}
    for (section, state_key, owner), family in families.items():
        model = "" if owner == MODEL else f"{top_key(owner)}."
        prefixes = [f"{top_key(section)}.state.{state_key}.{model}" if state_key else model]
        if not state_key and owner in optimizers:
            # What we store as the weight is the master, so these further items take no further bytes.
            prefixes += [f"{top_key(optimizers[owner])}.state.{master}.{model}" for master in MASTER_STATE_KEYS]
        weights = specs_of(families.get((owner, "", owner), family))
        # Megatron knows the GPTModel, and not the module around it.
        wrapper = wrapper_prefix(weights)
        for name, stacked in ModelKeys(weights).stack(specs_of(family)).items():
            key_item, position = stacked.ref.item.removeprefix(wrapper), stacked.ref.position
            naming.refs[family[name]] += [ItemRef(prefix + key_item, position) for prefix in prefixes]
            if with_plain and not state_key and (item := extra_state_item(stacked)):
                extra_state = f"{section}:{name.removesuffix('weight')}{EXTRA_STATE}"
                naming.values[model + item.removeprefix(wrapper)] = [contents.plain.objects.get(extra_state)]
    return naming


def _respelled(reader: StoreReader, wanted: list[str]) -> StoreReader:
    """The same checkpoint, with the first model's names spelled as in `wanted`."""
    specs = reader.metadata.specs
    spelling = Spelling([key.name for key in specs if key.section == MODEL], wanted)
    names = {name: spelling(name) for key in specs if key.section == MODEL for name in (key.name, *specs[key].aliases)}

    def spell(name: str) -> str:
        return names.get(name, name)

    def spell_object(name: str) -> str:
        section, _, extra_state = name.partition(":")
        return f"{MODEL}:{spelling(extra_state)}" if section == MODEL and extra_state else name

    def read_plain() -> Plain:
        found = reader.plain()
        for data in found.optimizers.values():
            data.groups = [group | {"params": list(map(spell, group["params"]))} for group in data.groups]
            data.scalars = {spell(name): param_state for name, param_state in data.scalars.items()}
        found.objects = {spell_object(name): value for name, value in found.objects.items()}
        return found

    respelled = StoreReader(reader.store, replace(reader.metadata, specs={}), {}, read_plain)
    for key, spec in specs.items():
        new_key = key._replace(name=spell(key.name)) if key.state_key or key.section == MODEL else key
        aliases = tuple(map(spell, spec.aliases)) if key.section == MODEL else spec.aliases
        respelled.metadata.specs[new_key] = replace(spec, aliases=aliases)
        respelled.refs[new_key] = reader.refs[key]
    return respelled
