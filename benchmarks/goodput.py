"""Useful time under one kill a minute: `Elastic` with respawns, against torchrun restarting FSDP2 from DCP.

The step is that of `step`. Each job runs for three minutes from the end of its first step. The last rank gets SIGKILL
after 30, 90 and 150 seconds, wherever it is. Useful time is the steps that the job has to show at the end, times its
own median step on all its ranks, as a share of those three minutes. The peer saves every 12 seconds, which is about the
best interval for a save of 1.3 s and a fault a minute (the square root of twice their product), and its saves do not
count in its median step.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import count
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardwise as sw
from benchmarks.contenders import Shardwise
from benchmarks.processes import BenchmarkError
from benchmarks.recovery import LAUNCHERS, PEER, fsdp2_state, gradients, launch, start_fsdp2
from benchmarks.settings import Settings, build_model
from benchmarks.table import Table, seconds
from shardwise.elastic import Step

_KILLS_AT, _SECONDS, _SAVE_SECONDS = (30, 90, 150), 180, 12
_LABELS = {"shardwise": "`Elastic` with `--respawn`", "fsdp2": PEER}


def run(settings: Settings) -> Iterator[Table]:
    table = Table("One kill a minute, for three minutes", ["", "A step", "Steps done", "Useful time"])
    for name, label in _LABELS.items():
        table.samples[name] = steps = _run_and_kill(name, settings)
        step = median(each["seconds"] for each in steps[1:] if each["ranks"] == settings.ranks)
        done = max(each["index"] for each in steps if each["end"] <= steps[0]["end"] + _SECONDS)
        table.rows.append([label, seconds(step), str(done), f"{done * step / _SECONDS:.0%}"])
    yield table


def _run_and_kill(name: str, settings: Settings) -> list[dict[str, float]]:
    print(f"running {name} under kills", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder, Path(folder, "log").open("w") as log:
        steps, (*launcher, nproc) = Path(folder, "steps"), LAUNCHERS[name]
        program = ["-m", "benchmarks.goodput", name, folder, json.dumps(asdict(settings))]
        with launch([*launcher, "--max-restarts=9", nproc, str(settings.ranks), *program], settings, log) as job:
            try:
                while job.poll() is None and not steps.exists():
                    time.sleep(0.01)
                began = time.monotonic()
                for moment in (*_KILLS_AT, _SECONDS):
                    time.sleep(max(0, began + moment - time.monotonic()))
                    if job.poll() is not None:
                        raise BenchmarkError(f"{name}: {Path(folder, 'log').read_text()[-2000:]}")
                    if moment in _KILLS_AT:
                        os.kill(int(Path(folder, "victim").read_text()), signal.SIGKILL)
            finally:
                job.terminate()
        return list(map(json.loads, steps.read_text().splitlines()))


def _record(folder: Path, settings: Settings, index: int, began: float) -> None:
    if dist.get_rank() == settings.ranks - 1:
        (folder / "victim.draft").write_text(str(os.getpid()))
        (folder / "victim.draft").replace(folder / "victim")
    if dist.get_rank() == 0:
        entry = {"index": index, "end": time.time(), "seconds": time.time() - began, "ranks": dist.get_world_size()}
        with (folder / "steps").open("a") as file:
            print(json.dumps(entry), file=file)


def _shardwise_job(settings: Settings, folder: Path) -> None:
    contender, began = Shardwise(build_model(settings), sw.init()), [0.0]

    def compute(step: Step) -> None:
        began[0] = time.time()
        gradients(contender, settings, step.index)

    elastic = sw.Elastic(contender.model, contender.optimizer)
    elastic.run(compute, after_step=lambda step: _record(folder, settings, step.index, began[0]))


def _fsdp2_job(settings: Settings, folder: Path) -> None:
    last = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    contender, saved_at = start_fsdp2(settings, folder / str(last) if last else None), time.time()
    for index in count(last):
        began = time.time()
        gradients(contender, settings, index)
        contender.update()
        _record(folder, settings, index, began)
        dist.broadcast(is_due := torch.tensor(time.time() > saved_at + _SAVE_SECONDS), 0)
        if is_due:
            dcp.save(fsdp2_state(contender), checkpoint_id=folder / str(index + 1))
            if dist.get_rank() == 0:
                shutil.rmtree(folder / str(last), ignore_errors=True)
            last, saved_at = index + 1, time.time()


if __name__ == "__main__":
    job = {"shardwise": _shardwise_job, "fsdp2": _fsdp2_job}[sys.argv[1]]
    job(Settings(**json.loads(sys.argv[3])), Path(sys.argv[2]))
