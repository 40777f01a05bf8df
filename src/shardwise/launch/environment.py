"""What a rank is told about its job: torchrun's variables, and the rendezvous store's address."""

import json
import os
from contextlib import suppress
from pathlib import Path

import torch

from shardwise.comm.loopback import INTERFACE_VARIABLES, is_loopback
from shardwise.comm.tasks import export_task, is_launched
from shardwise.launch.rendezvous import (
    ADDRESS_VARIABLE,
    HOSTS_VARIABLE,
    LOOPBACK,
    MEMBER_VARIABLE,
    STANDBY_VARIABLE,
    RendezvousStore,
)


def launched_world_size() -> int | None:
    """The world size, if a launcher started this process as a rank. srun and mpirun count, with several tasks."""
    export_task()
    return int(os.environ["WORLD_SIZE"]) if is_launched() else None


def default_nproc() -> int:
    return torch.cuda.device_count() or 1


def rank_environment(store: RendezvousStore, local_rank: int) -> dict[str, str]:
    """For one of the ranks that the job starts with."""
    sizes = [count for _, count in store.hosts]
    rank = sum(sizes[: store.node.node_rank]) + local_rank
    environment = _environment(store, local_rank, store.node.address, store.port, rank, sum(sizes))
    return environment | {HOSTS_VARIABLE: json.dumps(store.hosts)}


def joiner_environment(store: RendezvousStore, local_rank: int, name: str, own_port: int) -> dict[str, str]:
    """A joiner starts as a world of one, on a store of its own."""
    environment = _environment(store, local_rank, LOOPBACK, own_port, 0, 1)
    return environment | {"SHARDWISE_JOIN": "1", MEMBER_VARIABLE: name}


def _environment(
    store: RendezvousStore, local_rank: int, address: str, port: int, rank: int, size: int
) -> dict[str, str]:
    interface = store.interface()
    interfaces = dict.fromkeys(INTERFACE_VARIABLES, interface) if interface else {}
    defaults = {
        **interfaces,
        "OMP_NUM_THREADS": str(max(1, _usable_cores() // store.nproc)),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    }
    job = {
        **(interfaces if is_loopback(store.node.address) else {}),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        **dict.fromkeys(("RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size)),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(store.nproc),
        "GROUP_RANK": str(store.node.node_rank),
        "GROUP_WORLD_SIZE": str(store.node.nnodes),
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": store.run_id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "SHARDWISE_JOIN": "0",
        ADDRESS_VARIABLE: store.address,
        STANDBY_VARIABLE: store.standby,
    }
    return {**defaults, **os.environ, **job}


def _usable_cores() -> int:
    cores = torch.get_num_threads()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # No cgroup, or a quota of "max".
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(quota) // int(period))
    return cores
