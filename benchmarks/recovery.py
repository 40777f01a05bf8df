"""What a lost rank costs, and what the copies cost until then.

Recovery: two real jobs of the same model, one under `shardwise run` and `Elastic`, the other under `torchrun --max-
restarts` with FSDP2. Each takes the warm-up and `--steps` ordinary steps, which are those of `step`. Then the last rank
kills itself with SIGKILL as a step starts. The time lost runs from that to the end of the first step after it, less the
median of the later steps. Under `Elastic` those are longer than ordinary ones, since fewer ranks share the batch. The
peer has every advantage but one. It saved with DCP just before the kill, so it loses no step, and it reads that from
the page cache into a model on the meta device. But its survivors get SIGTERM and start again.

Host 0: the same, with a launcher for each rank. Rank 0 kills its launcher, which holds the job's store, and itself. The
peer's figure is the one above, although torchrun would not outlive that.

Copies: a plain loop of that step and `Elastic(copies=2)` take turns, and the figure is the ratio of their median steps
after the warm-up. Each turn has fresh processes, or a plain loop would be spared its page faults by the heap that
copies leave. A machine's speed drifts between turns by more than the copies cost, so the table shows their range.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from statistics import median
from typing import IO, Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM

import shardwise as sw
from benchmarks.contenders import Fsdp2, Shardwise
from benchmarks.meters import PeakMemory, highest, slowest
from benchmarks.processes import BenchmarkError, run_ranks
from benchmarks.settings import Settings, batch, build_model, model_config
from benchmarks.table import Table, mebibytes, ratio, seconds
from shardwise.elastic import Step

RECOVERY_LIMIT, STEP_LIMIT = 0.25, 1.15
_PLAIN, _COPIES, PEER = "A plain loop", "`Elastic(copies=2)`", "torchrun restarting FSDP2 from DCP"
_LABELS = {"shardwise": "`Elastic`", "host 0": "`Elastic`, losing host 0", "fsdp2": PEER}
_HEADLINES = {"shardwise": "Time lost to a dead rank", "host 0": "Time lost to host 0's death"}
LAUNCHERS = {
    "shardwise": ["shardwise", "run", "--nproc"],
    "fsdp2": ["torch.distributed.run", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0",
              "--local-addr=127.0.0.1", "--nproc-per-node"],
}  # fmt: skip


class Recovered(NamedTuple):
    ordinary: float
    gap: float
    """From the kill to the end of the next step."""
    later: float
    losses: list[float]

    @property
    def lost(self) -> float:
        return self.gap - self.later


def run(settings: Settings) -> Iterator[Table]:
    if settings.ranks < 2:
        print("skipping recovery, which needs 2 ranks", file=sys.stderr)
        return
    yield _compare_recoveries(settings)
    yield _compare_steps(settings)


def _compare_recoveries(settings: Settings) -> Table:
    found = {name: _kill_and_time(name, settings) for name in _LABELS}
    columns = ["", "An ordinary step", "Kill to a step's end", "A step after the kill", "Time lost", "Ratio"]
    table, peer = Table(f"A kill, at {settings.tokens[0]} tokens per rank", columns, samples=found), found["fsdp2"]
    for name, own in found.items():
        times = own.ordinary, own.gap, own.later, own.lost
        table.rows.append([_LABELS[name], *map(seconds, times), ratio(own.lost, peer.lost)])
        if any(abs(ours - theirs) > 2e-3 * abs(theirs) for ours, theirs in zip(own.losses, peer.losses, strict=True)):
            table.failures.append(f"recovery: the losses of {name}, {own.losses}, are not the peer's, {peer.losses}")
    for name, what in _HEADLINES.items():
        table.limit(what, found[name].lost, peer.lost, RECOVERY_LIMIT)
        table.headline(what, "recovery", "torchrun + FSDP2 + DCP", found[name].lost, peer.lost)
    return table


def _killed_in(settings: Settings) -> int:
    return settings.warmup + settings.steps


def _all_steps(settings: Settings) -> int:
    return _killed_in(settings) + 1 + settings.steps


def _durations(ends: Sequence[float]) -> list[float]:
    return [after - before for before, after in pairwise(ends)]


def _kill_and_time(name: str, settings: Settings) -> Recovered:
    print(f"running the recovery of {name}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
        program = ["-m", "benchmarks.recovery", name, folder, json.dumps(asdict(settings))]
        flags = [[*LAUNCHERS[name], str(settings.ranks)]] if name in LAUNCHERS else _one_launcher_each(settings.ranks)
        with ExitStack() as stack:
            log = stack.enter_context(Path(folder, "log").open("w"))
            launchers = [stack.enter_context(launch([*each, *program], settings, log)) for each in flags]
        if launchers[-1].returncode:
            raise BenchmarkError(f"{name}: {Path(folder, 'log').read_text()[-2000:]}")
        ends, losses = zip(*map(json.loads, Path(folder, "steps").read_text().splitlines()), strict=True)
        killed = float(Path(folder, "killed").read_text())
    before, after = ends[settings.warmup - 1 : _killed_in(settings)], ends[_killed_in(settings) :]
    return Recovered(median(_durations(before)), after[0] - killed, median(_durations(after)), list(losses))


def launch(arguments: list[str], settings: Settings, log: IO[str]) -> subprocess.Popen[bytes]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if settings.device == "cpu" else {}
    command = [sys.executable, "-m", *arguments]
    return subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[1], stdout=log, stderr=log)


def _one_launcher_each(ranks: int) -> list[list[str]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = [f"--nnodes={ranks}", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    return [["shardwise", "run", "--nproc=1", *place, f"--node-rank={host}"] for host in range(ranks)]


def _die_if_due(settings: Settings, index: int, folder: Path, *, with_host: bool = False) -> None:
    victim = 0 if with_host else settings.ranks - 1
    if index == _killed_in(settings) and dist.get_rank() == victim and not (folder / "killed").exists():
        (folder / "killed").write_text(repr(time.time()))
        for pid in [os.getppid()] * with_host + [os.getpid()]:
            os.kill(pid, signal.SIGKILL)


def gradients(contender: Fsdp2 | Shardwise, settings: Settings, index: int) -> float:
    """The global batch is the same however many ranks are left."""
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), sw.init()
    rows = [batch(settings.tokens[0], index, row, device) for row in range(settings.ranks)]
    tokens = torch.cat(rows[rank::ranks])
    loss = contender.model(input_ids=tokens, labels=tokens).loss * len(tokens) * ranks / len(rows)
    loss.backward()
    contender.clip()
    dist.all_reduce(mean := loss.detach() / ranks)
    return mean.item()


def _record(folder: Path, loss: float) -> None:
    if dist.get_rank() == 0:
        with (folder / "steps").open("a") as file:
            print(json.dumps([time.time(), loss]), file=file)


def _shardwise_job(settings: Settings, folder: Path, *, with_host: bool = False) -> None:
    contender, losses = Shardwise(build_model(settings), sw.init()), []

    def compute(step: Step) -> None:
        _die_if_due(settings, step.index, folder, with_host=with_host)
        losses.append(gradients(contender, settings, step.index))

    elastic = sw.Elastic(contender.model, contender.optimizer, checkpoint_dir=folder / "saved" if with_host else None)
    elastic.run(compute, steps=_all_steps(settings), after_step=lambda _: _record(folder, losses[-1]))


def start_fsdp2(settings: Settings, checkpoint: Path | None) -> Fsdp2:
    device = sw.init()
    if checkpoint is None:
        return Fsdp2(build_model(settings), device)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(model_config(settings), dtype=torch.float32)
    model.config.use_cache = False
    contender = Fsdp2(model, device)
    model.to_empty(device=device)
    contender.optimizer.param_groups[0]["params"] = list(model.parameters())
    dcp.load(state := fsdp2_state(contender), checkpoint_id=checkpoint)
    contender.set_state(state)
    return contender


def fsdp2_state(contender: Fsdp2) -> dict[str, Any]:
    return contender.state() | {"buffers": dict(contender.model.named_buffers())}


def _fsdp2_job(settings: Settings, folder: Path) -> None:
    resumes = (folder / "killed").exists()
    contender = start_fsdp2(settings, folder / "saved" if resumes else None)
    for index in range(_killed_in(settings) * resumes, _all_steps(settings)):
        _die_if_due(settings, index, folder)
        loss = gradients(contender, settings, index)
        contender.update()
        _record(folder, loss)
        if index + 1 == _killed_in(settings):
            dcp.save(fsdp2_state(contender), checkpoint_id=folder / "saved")


def _compare_steps(settings: Settings) -> Table:
    columns = [f"{settings.tokens[0]} tokens per rank", "Time", "Ratio", "Range of the turns", "Peak memory"]
    table = Table("The cost of the copies", columns)
    turns: dict[str, list[list[float]]] = {_PLAIN: [], _COPIES: []}
    peaks: dict[str, list[float | None]] = {_PLAIN: [], _COPIES: []}
    for label in (_PLAIN, _COPIES, _COPIES, _PLAIN) * settings.rounds:
        by_rank, peak_by_rank = zip(*run_ranks(f"steps: {label}", _steps, settings, label), strict=True)
        turns[label].append(slowest(list(by_rank)))
        peaks[label] += peak_by_rank
    times = {label: median(chain(*own)) for label, own in turns.items()}
    for label, own in times.items():
        spread = " to ".join(seconds(pick(map(median, turns[label]))) for pick in (min, max))
        table.rows.append([label, seconds(own), ratio(own, times[_PLAIN]), spread, mebibytes(highest(peaks[label]))])
    table.samples = turns
    table.limit("The step with copies", times[_COPIES], times[_PLAIN], STEP_LIMIT)
    return table


def _steps(settings: Settings, device: torch.device, label: str) -> tuple[list[float], float | None]:
    Shardwise.import_library(device)
    memory, contender = PeakMemory(device), Shardwise(build_model(settings), device)
    count = settings.warmup + settings.steps
    batches = [batch(settings.tokens[0], step, dist.get_rank(), device) for step in range(count)]
    ends: list[float] = []
    memory.restart()
    if label == _PLAIN:
        for tokens in batches:
            contender.step(tokens).item()
            ends.append(time.perf_counter())
    else:
        sw.Elastic(contender.model, contender.optimizer).run(
            lambda step: contender.gradients(batches[step.index]).item(),
            steps=count,
            after_step=lambda _: ends.append(time.perf_counter()),
        )
    return _durations(ends[settings.warmup - 1 :]), memory.peak()


if __name__ == "__main__":
    jobs = {"shardwise": _shardwise_job, "host 0": partial(_shardwise_job, with_host=True), "fsdp2": _fsdp2_job}
    if sys.argv[1] == "host 0":  # Each launcher would give its one rank the first GPU.
        os.environ["LOCAL_RANK"] = os.environ["RANK"]
    job = jobs[sys.argv[1]]
    job(Settings(**json.loads(sys.argv[3])), Path(sys.argv[2]))
