"""DeepSpeed's ZeRO checkpoints, which are read and never written.

Each saving rank has a file with its *partition* of every *group*: parameters laid end to end, as master weights and
again for each moment. A model file names the parameters and holds the rest. Opening goes from `folder` (which files)
through `archive` and `pickles` (what one file holds) and `partitions` (where a parameter lies) to `reader`.
"""

from shardwise.checkpoint.formats.deepspeed.folder import holds_deepspeed
from shardwise.checkpoint.formats.deepspeed.reader import ZeroReader
from shardwise.checkpoint.schema.contents import Contents, Metadata
from shardwise.comm import HostGroup
from shardwise.errors import CheckpointError
from shardwise.object_store import AnyPath

__all__ = ["NAME", "READ_ONLY", "holds_deepspeed", "open_reader", "write"]

NAME = "deepspeed"
READ_ONLY = (
    "Shardwise reads DeepSpeed's checkpoints and does not write them. Choose native, dcp or megatron. To go back to "
    "DeepSpeed, export the weights and load them before deepspeed.initialize."
)


def write(folder: AnyPath, contents: Contents, host_group: HostGroup) -> None:
    raise CheckpointError(READ_ONLY)


def open_reader(folder: AnyPath, host_group: HostGroup, target: Metadata | None) -> ZeroReader:
    return ZeroReader(folder, host_group)
