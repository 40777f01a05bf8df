"""Time to save, load and gather a model with its AdamW state: Shardwise against FSDP2 with DCP.

Each contender runs in fresh processes and takes one step, so that there is optimizer state. It then repeats this cycle;
a figure is the median, over the cycles after the warm-up, of the slowest rank's time.

1. Save to a new folder. Both call fsync; Shardwise also computes checksums. DCP's time includes `get_state_dict`.
2. Save to another folder in the background, and take a training step. "Held up" is the time in the call, plus any wait
   for the copy before the update: Shardwise lets the copy overlap the forward and backward passes. "With the next step"
   runs from the call to the end of that step, so it also shows what the writer takes from the training thread.
3. Load, in turn, the first or the second of these checkpoints, from the page cache. Its files are read once before, as
   the system may have evicted some. Every rank's weights and optimizer state, which the step changed, must then hash to
   what they were at the save.
4. Gather every weight on every rank, one at a time. Afterwards, untimed, the gathered weights are checked.

DCP gets cached plans and a process group of its own for the background. It runs twice: with `async_save`'s default
stager, which the limits refer to, and with one that reuses its memory and overlaps the copy as Shardwise does.
"""

import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor, nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.tensor import DTensor

import shardwise as sw
from benchmarks.contenders import Fsdp2, Shardwise
from benchmarks.meters import Stopwatch, slowest
from benchmarks.processes import BenchmarkError, run_ranks
from benchmarks.settings import Settings, batch, build_model
from benchmarks.table import Table, ratio, seconds
from shardwise.engine import models_of, sharded_params_in

# What is timed, and against which peer.
ROWS = {
    "Save": ("save", "dcp"),
    "Load": ("load", "dcp"),
    "Caller held up by a background save": ("held", "dcp"),
    "Caller held up, with DCP's overlapping stager": ("held", "dcp-overlapping"),
    "A background save and the next step": ("overlapped", "dcp"),
    "A background save and the next step, with DCP's overlapping stager": ("overlapped", "dcp-overlapping"),
    "Gather every weight (`full_tensors` with `reuse`)": ("gather", "dcp"),
}
_LIMITS = {"save": 0.7, "load": 0.4, "held": 0.25, "gather": 0.5}
# In torch 2.11 a stager closes itself after one use, and fails on the next.
_STAGER_IS_REUSABLE = torch.__version__ >= "2.13"


class Native(Shardwise):
    def save(self, path: Path) -> None:
        sw.save(path, self.model, self.optimizer)

    def start_save(self, path: Path) -> Any:
        return sw.save(path, self.model, self.optimizer, wait=False)

    def wait_for_copy(self) -> None:
        # The optimizer's step would do this; here it can be timed apart.
        for each in models_of(sharded_params_in(self.model.parameters())):
            each.before_update()

    def load(self, path: Path) -> None:
        sw.load(path, self.model, self.optimizer)

    def gather(self) -> Iterator[tuple[str, Tensor]]:
        return sw.full_tensors(self.model, reuse=True)

    def local(self, tensor: Tensor) -> Tensor:
        return sw.local(tensor)


class Dcp(Fsdp2):
    stager: DefaultStager | None = None

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__(model, device)
        self.background_group = dist.new_group(backend="gloo")

    def save(self, path: Path) -> None:
        writer = dcp.FileSystemWriter(path, sync_files=True)
        dcp.save(self.state(), storage_writer=writer, planner=dcp.DefaultSavePlanner(enable_plan_caching=True))

    def start_save(self, path: Path) -> Any:
        return dcp.async_save(
            self.state(),
            storage_writer=dcp.FileSystemWriter(path, sync_files=True),
            async_stager=self.stager,
            planner=dcp.DefaultSavePlanner(enable_plan_caching=True),
            process_group=self.background_group,
        )

    def wait_for_copy(self) -> None:
        """`async_save` returns only once it has copied."""

    def reader(self, path: Path) -> dcp.StorageReader:
        return dcp.FileSystemReader(path)

    def load(self, path: Path) -> None:
        state = self.state()
        dcp.load(state, storage_reader=self.reader(path))
        self.set_state(state)

    def gather(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.model.state_dict().items():
            yield name, tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class OverlappingDcp(Dcp):
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__(model, device)
        gpu = device.type == "cuda"
        self.staging = StagingOptions(use_pinned_memory=gpu, use_shared_memory=False, use_non_blocking_copy=gpu)

    def start_save(self, path: Path) -> Any:
        if self.stager is None or not _STAGER_IS_REUSABLE:
            self.stager = DefaultStager(self.staging)
        self.response = super().start_save(path)
        return self.response.upload_completion

    def wait_for_copy(self) -> None:
        self.response.staging_completion.result()


SAVERS: dict[str, type[Native | Dcp]] = {"shardwise": Native, "dcp": Dcp, "dcp-overlapping": OverlappingDcp}


def take_turns(
    settings: Settings, names: Sequence[str], cycle: Callable[[str], list[dict[str, list[float]]]]
) -> dict[str, dict[str, list[float]]]:
    """Each contender's seconds for each job, over all rounds. `cycle(name)` gives one round's, by rank."""
    times: dict[str, dict[str, list[float]]] = {name: {} for name in names}
    for turn in range(settings.rounds):
        for name in reversed(names) if turn % 2 else names:
            by_rank = cycle(name)
            for job in by_rank[0]:
                times[name].setdefault(job, []).extend(slowest([each[job][settings.warmup :] for each in by_rank]))
    return times


def run(settings: Settings) -> Iterator[Table]:
    def cycle(name: str) -> list[dict[str, list[float]]]:
        with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
            return run_ranks(f"checkpoints of {name}", _cycle, settings, name, Path(folder))

    times = take_turns(settings, list(SAVERS), cycle)
    table = Table("Checkpoints", ["", "FSDP2 + DCP", "Shardwise", "Ratio"], samples=times)
    for label, (job, peer) in ROWS.items():
        theirs, ours = (median(times[name][job]) for name in (peer, "shardwise"))
        table.rows.append([label, seconds(theirs), seconds(ours), ratio(ours, theirs)])
        if peer == "dcp" and job in _LIMITS:
            table.limit(label, ours, theirs, _LIMITS[job])
        if what := {"save": "Saving a checkpoint", "load": "Loading a checkpoint"}.get(job):
            table.headline(what, "checkpoints", table.columns[1], ours, theirs)
    table.notes.append("Every load gave back the saved weights and optimizer state, bit for bit.")
    if not _STAGER_IS_REUSABLE:
        table.notes.append("Before torch 2.13, DCP's overlapping stager is made anew for each save, with new memory.")
    yield table


def _cycle(settings: Settings, device: torch.device, name: str, folder: Path) -> dict[str, list[float]]:
    saver, watch = SAVERS[name](build_model(settings), device), Stopwatch(device)
    inputs = batch(settings.tokens[0], 0, dist.get_rank(), device)
    saver.step(inputs)
    saved = fingerprint(saver)
    for cycle in range(settings.warmup + settings.steps):
        paths = folder / f"foreground-{cycle}", folder / f"background-{cycle}"
        with watch.time("save"):
            saver.save(paths[0])
        with watch.time("overlapped"):
            with watch.time("call", barrier=False):
                future: Future[Any] = saver.start_save(paths[1])
            saver.gradients(inputs)
            with watch.time("wait", barrier=False):
                saver.wait_for_copy()
            saver.update()
        future.result()
        if fingerprint(saver) == saved:
            raise BenchmarkError("The step changed nothing, so the load cannot be checked.")
        if dist.get_rank() == 0:
            _fill_page_cache(paths[cycle % 2])
        with watch.time("load"):
            saver.load(paths[cycle % 2])
        if fingerprint(saver) != saved:
            raise BenchmarkError(f"{paths[cycle % 2].name} did not load as it was saved.")
        with watch.time("gather"):
            for _ in saver.gather():
                pass
        if dist.get_rank() == 0:
            for path in paths:
                shutil.rmtree(path)
    _check_gather(saver, device)
    held = [call + wait for call, wait in zip(watch.seconds["call"], watch.seconds["wait"], strict=True)]
    return {**watch.seconds, "held": held}


def _fill_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file, Path(os.devnull).open("wb") as nowhere:
            shutil.copyfileobj(file, nowhere)


def fingerprint(saver: Native | Dcp) -> int:
    digest = xxhash.xxh3_64()
    for parameter in saver.model.parameters():
        state = saver.optimizer.state[parameter]
        for tensor in (parameter, *(state[key] for key in sorted(state))):
            digest.update(saver.local(tensor).detach().reshape(-1).cpu().numpy().data)
    return digest.intdigest()


@torch.no_grad()
def _check_gather(saver: Native | Dcp, device: torch.device) -> None:
    parameters = dict(saver.model.named_parameters())
    sums = torch.stack([saver.local(p).abs().sum(dtype=torch.float64) for p in parameters.values()]).to(device)
    dist.all_reduce(sums)
    gathered = {name: tensor.abs().sum(dtype=torch.float64).item() for name, tensor in saver.gather()}
    for name, expected in zip(parameters, sums.tolist(), strict=True):
        if not math.isclose(gathered[name], expected, rel_tol=1e-9):
            raise BenchmarkError(f"The gathered {name} is not the sum of its shards.")
