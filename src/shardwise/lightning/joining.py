"""The process group and the mesh, from what Lightning knows of the job."""

import atexit
import math
import os
import socket
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _init_dist_connection
from torch.distributed.device_mesh import init_device_mesh

from shardwise.comm import grid_of, world
from shardwise.errors import ShardwiseError

_LOOPBACK = "127.0.0.1"


def join_job(strategy: Any, backend: str, seconds: float) -> None:
    """Use the process group if there is one. Else make it, on the caller's store if any, and destroy it at exit."""
    cluster, device = strategy.cluster_environment, strategy.root_device
    if not dist.is_initialized():
        store = strategy.store
        if strategy.num_nodes == 1:
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
        # Ranks start at different speeds, so a short timeout for training must not also bound the start.
        timeout = timedelta(seconds=max(seconds, 60))
        store = _private_store(strategy, timeout) if store is None else store
        device_id = device if device.type == "cuda" else None
        _init_dist_connection(cluster, backend, store=store, timeout=timeout, device_id=device_id)
        atexit.register(_leave)
    if (dist.get_rank(), dist.get_world_size()) != (strategy.global_rank, strategy.world_size):
        raise ShardwiseError(
            f"This is rank {dist.get_rank()} of {dist.get_world_size()} in the process group that already exists, and "
            f"rank {strategy.global_rank} of {strategy.world_size} to Lightning. Leave making the group to the "
            "strategy, so call neither shardwise.init nor shard before it starts, or set `devices` to match."
        )
    world()  # From here on, a rank's uncaught exception reaches the others with its message.


def _private_store(strategy: Any, timeout: timedelta) -> dist.Store | None:
    """For a job on one host whose launcher has no store. torch's own would listen on every interface."""
    cluster = strategy.cluster_environment
    if strategy.world_size == 1:
        return dist.HashStore()
    has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if has_store or strategy.num_nodes > 1 or cluster.main_address not in (_LOOPBACK, "localhost"):
        return None
    port, size = cluster.main_port, strategy.world_size
    if strategy.global_rank:
        return dist.TCPStore(_LOOPBACK, port, size, timeout=timeout)
    listener = socket.create_server((_LOOPBACK, port), backlog=socket.SOMAXCONN)
    return dist.TCPStore(_LOOPBACK, port, size, is_master=True, timeout=timeout, master_listen_fd=listener.detach())


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def mesh_for(mesh: Any, device: torch.device) -> Any:
    """Collective. `shard`'s `mesh`, which here may also be the sizes `(replicate, shard)` or `(shard,)`."""
    size = dist.get_world_size()
    if isinstance(mesh, tuple | list):
        are_sizes = len(mesh) in (1, 2) and all(isinstance(length, int) and length > 0 for length in mesh)
        if not are_sizes or math.prod(mesh) != size:
            raise ShardwiseError(
                f"mesh={mesh!r} does not fit {size} ranks. Give (replicate, shard): two sizes whose product is {size}."
            )
        return init_device_mesh(device.type, tuple(mesh), mesh_dim_names=("replicate", "shard")[-len(mesh) :])
    if len(grid_of(mesh).ranks) != size:
        raise ShardwiseError(f"Lightning divides the data among all {size} ranks, so the mesh must have them all.")
    return mesh
