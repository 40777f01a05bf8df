"""What a rank is told about its job: torchrun's variables, for one host that listens on loopback only."""

import os
import socket
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = "127.0.0.1"


def launched_world_size() -> int | None:
    """The world size, if a launcher started this process as a rank."""
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def default_nproc() -> int:
    return torch.cuda.device_count() or 1


def open_store() -> dist.TCPStore:
    """The rendezvous store. Left to itself TCPStore listens on every interface, so it is handed a bound socket."""
    listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def rank_environments(nproc: int, store_port: int) -> list[dict[str, str]]:
    interface = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "OMP_NUM_THREADS": str(max(1, _usable_cores() // nproc)),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    }
    job = {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store_port),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(nproc)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    shared = {**defaults, **os.environ, **job}
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)) for rank in range(nproc)]


def _usable_cores() -> int:
    cores = torch.get_num_threads()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # No cgroup, or a quota of "max".
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(quota) // int(period))
    return cores
