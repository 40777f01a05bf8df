"""Fresh processes for each measurement. They meet through a file and talk over the loopback interface."""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from transformers.utils import logging

from benchmarks.settings import Settings

# Ranks are forked from a server that has imported these and done nothing else, which saves seconds per start.
_PRELOAD = ["benchmarks.contenders", "torch._dynamo", "transformers.models.llama.modeling_llama"]


class BenchmarkError(Exception):
    """A measurement that failed, or whose result was wrong."""


def run_ranks(label: str, function: Callable[..., Any], settings: Settings, *args: Any) -> list[Any]:
    """Call `function(settings, device, *args)` on new ranks and return their results."""
    print(f"running {label}", file=sys.stderr, flush=True)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    multiprocessing.set_forkserver_preload(_PRELOAD)
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.start_processes(
                _rank_main, (Path(folder), function, settings, args), settings.ranks, start_method="forkserver"
            )
        except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
            raise BenchmarkError(f"{label}: {error}") from None
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(settings.ranks)]


def run_alone(label: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(*args)` in a new process on the CPU, with no process group."""
    return run_ranks(label, _without_a_group, Settings(ranks=1), function, args)[0]


def _without_a_group(settings: Settings, device: torch.device, function: Callable[..., Any], args: tuple) -> Any:
    dist.destroy_process_group()
    gc.freeze()  # No collection then spends time on the imports.
    result = function(*args)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return result


def _rank_main(rank: int, folder: Path, function: Callable[..., Any], settings: Settings, args: tuple) -> None:
    os.dup2(2, 1)  # Standard output is for the tables.
    size = str(settings.ranks)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    if settings.device == "cuda":
        gpus = torch.cuda.device_count()  # NCCL refuses two ranks on one GPU.
        device, backend = torch.device("cuda", rank % gpus), "nccl" if settings.ranks <= gpus else "gloo"
        torch.cuda.set_device(device)
    else:
        device, backend = torch.device("cpu"), "gloo"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    dist.init_process_group(backend, init_method=(folder / "store").as_uri(), rank=rank, world_size=settings.ranks)
    (folder / str(rank)).write_bytes(pickle.dumps(function(settings, device, *args)))
    dist.barrier()
    dist.destroy_process_group()
