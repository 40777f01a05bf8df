"""Groups, collectives, agreement between ranks, streams and buffer reuse. No other package does any of these."""

from shardwise.comm.absence import publish_failure
from shardwise.comm.agreement import Channel, Phase
from shardwise.comm.buffers import BufferPool, return_memory, trim_heap
from shardwise.comm.joining import VacantMesh, joining
from shardwise.comm.mesh import Grid, Mesh, grid_of
from shardwise.comm.pinned import host_empty, host_scratch
from shardwise.comm.startup import as_seconds, init
from shardwise.comm.streams import ComputeStream, Job, Lane, Pending, Shared, download, finish
from shardwise.comm.team import Team, team_of, world

__all__ = [
    "BufferPool",
    "Channel",
    "ComputeStream",
    "Grid",
    "Job",
    "Lane",
    "Mesh",
    "Pending",
    "Phase",
    "Shared",
    "Team",
    "VacantMesh",
    "as_seconds",
    "download",
    "finish",
    "grid_of",
    "host_empty",
    "host_scratch",
    "init",
    "joining",
    "publish_failure",
    "return_memory",
    "team_of",
    "trim_heap",
    "world",
]
