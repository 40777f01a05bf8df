"""Finds the model, the optimizer and the plain data in a checkpoint that Megatron wrote."""

import re
import warnings
from typing import Any

import torch

from shardwise.checkpoint.formats.dcp.reader import StoreReader
from shardwise.checkpoint.formats.dcp.sidecar import ItemRef
from shardwise.checkpoint.formats.dcp.store import Store
from shardwise.checkpoint.formats.megatron.common import check_backend, read_common
from shardwise.checkpoint.formats.megatron.names import extra_state_name, unstack
from shardwise.checkpoint.formats.megatron.optimizer import MASTER_STATE_KEYS, SHARDING, take_optimizer
from shardwise.checkpoint.schema import plain
from shardwise.checkpoint.schema.contents import EXTRA_STATE, MODEL, OPTIMIZER, Key, Metadata, Plain
from shardwise.errors import CheckpointError

_STATE_ITEM = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.([^.]+)\.(.+)")
_OPTIMIZER_ITEM = re.compile(r"(chained_\d+\.)?optimizer\..+")


def open_foreign(store: Store) -> StoreReader:
    check_backend(store)
    reader = StoreReader(store, Metadata({}), {}, lambda: _read_plain(reader))
    state: dict[Key, ItemRef] = {}
    for item, stored in store.index.tensors.items():
        if match := _STATE_ITEM.fullmatch(item):
            state |= {Key(OPTIMIZER, name, match[1]): ItemRef(item, at) for name, at in unstack(match[2], stored.shape)}
        elif not _OPTIMIZER_ITEM.fullmatch(item):
            for name, position in unstack(item, stored.shape):
                reader.add(Key(MODEL, name), ItemRef(item, position))
    for key, ref in state.items():
        weight, stored = Key(MODEL, key.name), store.index.tensors[ref.item]
        spec = reader.metadata.specs.get(weight)
        if key.state_key not in MASTER_STATE_KEYS:
            reader.add(key, ref)
        elif spec and (stored.dtype, stored.shape[len(ref.position) :]) == (torch.float32, spec.shape):
            # Megatron keeps the fp32 master with the optimizer; for us it is the weight.
            reader.add(weight, ref, model_dtype=None if spec.dtype == torch.float32 else spec.dtype)
    return reader


def _read_plain(reader: StoreReader) -> Plain:
    store, specs = reader.store, reader.metadata.specs
    common, found = read_common(store), Plain()
    if names := list(dict.fromkeys(key.name for key in specs if key.section == OPTIMIZER)):
        found.optimizers[OPTIMIZER] = take_optimizer(common, names, str(store.folder))
    elif any(_OPTIMIZER_ITEM.fullmatch(item) for item in (*store.index.tensors, *store.index.values)):
        warnings.warn(
            f"The optimizer state in {store.folder} is cut by Megatron's buckets, not by parameter, so it is left out. "
            f"To load it, save it with distrib_optim_sharding_type={SHARDING!r}.",
            stacklevel=2,
        )
    # This describes the layout of these files, so it would be wrong in any other save.
    common.pop("content_metadata", None)
    found.objects = {key: value for key, value in common.items() if isinstance(key, str) and isinstance(value, dict)}
    found.objects |= {f"{MODEL}:{name}": value for name, value in _extra_states(reader).items()}
    found.extra = common or None
    return found


def _extra_states(reader: StoreReader) -> dict[str, Any]:
    # GPTModel asserts that its output layer's is None, and leaves it out.
    heads = (re.fullmatch(r"(.*)decoder\.final_layernorm\.weight", key.name) for key in reader.metadata.specs)
    store, states = reader.store, dict.fromkeys(f"{head[1]}output_layer.{EXTRA_STATE}" for head in heads if head)
    for item in store.index.values:
        if name := extra_state_name(item):
            data = store.read_value(item)
            try:
                states[name] = plain.loads(data, f"{item} in {store.folder}")[0]
            except CheckpointError as error:
                warnings.warn(f"{name!r} is left out. {error}", stacklevel=2)
    return states
