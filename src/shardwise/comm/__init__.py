"""Groups, collectives, agreement between ranks, streams and buffer reuse. No other package does any of these."""

from shardwise.comm.activity import Work, activity
from shardwise.comm.agreement import Channel, Phase
from shardwise.comm.buffers import BufferPool, return_memory, trim_heap
from shardwise.comm.exchanges import InBarrierError, counting_barriers
from shardwise.comm.host_group import HostGroup, host_group_of, world
from shardwise.comm.host_memory import available_host_memory
from shardwise.comm.joiner import PlaceholderMesh, joining
from shardwise.comm.mesh import Grid, Mesh, PartMesh, grid_of
from shardwise.comm.monitoring import publish_failure
from shardwise.comm.parallel_group import EXPERT, ParallelGroup, digest_of
from shardwise.comm.pinned import host_empty, host_scratch
from shardwise.comm.recordings import Recordings
from shardwise.comm.shard_server import NotPublishedError, ShardServer
from shardwise.comm.startup import as_seconds, init
from shardwise.comm.streams import (
    AsyncOp,
    CommStream,
    ComputeStream,
    Pending,
    Shared,
    Stopwatch,
    download,
    finish,
    written_event,
)

__all__ = [
    "EXPERT",
    "AsyncOp",
    "BufferPool",
    "Channel",
    "CommStream",
    "ComputeStream",
    "Grid",
    "HostGroup",
    "InBarrierError",
    "Mesh",
    "NotPublishedError",
    "ParallelGroup",
    "PartMesh",
    "Pending",
    "Phase",
    "PlaceholderMesh",
    "Recordings",
    "ShardServer",
    "Shared",
    "Stopwatch",
    "Work",
    "activity",
    "as_seconds",
    "available_host_memory",
    "counting_barriers",
    "digest_of",
    "download",
    "finish",
    "grid_of",
    "host_empty",
    "host_group_of",
    "host_scratch",
    "init",
    "joining",
    "publish_failure",
    "return_memory",
    "trim_heap",
    "world",
    "written_event",
]
