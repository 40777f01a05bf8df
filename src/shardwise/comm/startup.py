"""Joining the job: the default process group, this rank's device and the timeout."""

import atexit
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise.errors import ShardwiseError

_DEFAULT_TIMEOUT = 600.0
_chosen_timeout: float | None = None


def init(*, timeout: float | timedelta | None = None) -> torch.device:
    """Return this rank's device. Uses the process group if there is one, else joins the launcher's, else makes a
    world of one.

    `timeout` is how long, in seconds, a rank waits for the others. It defaults to `SHARDWISE_TIMEOUT`, or 600.
    """
    global _chosen_timeout
    if timeout is not None:
        _chosen_timeout = as_seconds(timeout)
    _prefer_loopback()
    device = _own_device()
    if not dist.is_initialized():
        _join(device)
    return device


def default_timeout() -> float:
    return _chosen_timeout or as_seconds(os.environ.get("SHARDWISE_TIMEOUT", _DEFAULT_TIMEOUT))


def as_seconds(timeout: float | str | timedelta) -> float:
    try:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)
    except (TypeError, ValueError):
        seconds = 0.0
    if not 0 < seconds < 1e9:
        raise ShardwiseError(f"A timeout (or SHARDWISE_TIMEOUT) is a positive number of seconds, not {timeout!r}.")
    return seconds


def _launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _prefer_loopback() -> None:
    """A job on one host opens no port to the network."""
    size = str(dist.get_world_size()) if dist.is_initialized() else os.environ.get("WORLD_SIZE", "1")
    local_master = os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")
    if size in ("1", os.environ.get("LOCAL_WORLD_SIZE")) or (local_master and "LOCAL_WORLD_SIZE" not in os.environ):
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
        if loopback:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)


def _own_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # A program that made its own group and chose a device keeps it. Device 0 may just be the default.
    chosen = dist.is_initialized() and torch.cuda.is_initialized() and torch.cuda.current_device() != 0
    if not chosen and ("LOCAL_RANK" in os.environ or dist.is_initialized()):
        # torch.multiprocessing.spawn sets no LOCAL_RANK.
        index = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else dist.get_rank()
        torch.cuda.set_device(index % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def default_backend(nccl: bool) -> str:
    return "cpu:gloo,cuda:nccl" if nccl else "gloo"


def _join(device: torch.device) -> None:
    # NCCL refuses two ranks on one GPU. Slurm may show each rank just its own GPU, which is not that case.
    shared_gpu = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > torch.cuda.device_count()
    nccl = (
        device.type == "cuda" and dist.is_nccl_available() and ("SLURM_GPUS_PER_TASK" in os.environ or not shared_gpu)
    )
    backend = default_backend(nccl)
    # Ranks start at different speeds, so a short timeout for training must not also bound the start.
    timeout = timedelta(seconds=max(default_timeout(), 60))
    try:
        if _launched() and (restarts := os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) != "0":
            # torchrun's store may still hold the addresses of the ranks before its restart.
            store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
            store = dist.PrefixStore(f"restart/{restarts}", store)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        elif _launched():
            dist.init_process_group(backend, timeout=timeout)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    except (RuntimeError, ValueError) as error:
        raise ShardwiseError(
            f"Rank {os.environ.get('RANK', 0)} could not join the job: {error}\n"
            "Check that every rank started, and that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT are the launcher's."
        ) from error
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
