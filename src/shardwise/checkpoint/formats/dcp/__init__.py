"""PyTorch's Distributed Checkpoint (DCP), with the keys that FSDP2's `get_state_dict` gives.

`index`, `archive`, `sidecar`, `writer`, `store` and `reader` know the files, which Megatron-Core's format shares.
`tree` and `foreign` know the names.
"""

from shardwise.checkpoint.formats.dcp.foreign import open_foreign
from shardwise.checkpoint.formats.dcp.reader import StoreReader
from shardwise.checkpoint.formats.dcp.store import Store
from shardwise.checkpoint.formats.dcp.tree import name_items
from shardwise.checkpoint.formats.dcp.writer import write_folder
from shardwise.checkpoint.schema.contents import Contents, Metadata
from shardwise.comm import HostGroup
from shardwise.object_store import AnyPath


def write(folder: AnyPath, contents: Contents, host_group: HostGroup) -> None:
    write_folder(folder, contents, host_group, name_items)


def open_reader(folder: AnyPath, host_group: HostGroup, target: Metadata | None) -> StoreReader:
    store = Store(folder, host_group)
    return StoreReader.from_sidecar(store) if store.sidecar else open_foreign(store, target)
