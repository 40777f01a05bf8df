"""Offloaded training and inference beside FSDP2's `CPUOffloadPolicy`. Meant for GPUs.

Each contender runs in fresh processes, from the same fp32 weights and on the same tokens, with fused AdamW and no
clipping. Inference is one forward of the frozen model. Time and memory are read as in the step benchmark, and the
losses must agree.

On the CPU this only shows that the code runs: the copies are between host buffers, and FSDP2 leaves its own out.
"""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean, median
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

import shardwise as sw
from benchmarks.contenders import ADAMW, shard_with_fsdp2
from benchmarks.meters import PeakMemory, Stopwatch, highest, slowest
from benchmarks.processes import run_ranks
from benchmarks.settings import Settings, batch, build_model
from benchmarks.step import check_losses
from benchmarks.table import Table, beside

MakeOptimizer = Callable[..., torch.optim.Optimizer]


def _shardwise(model: nn.Module, device: torch.device, *, offload: bool = False, state: float = 0.0) -> MakeOptimizer:
    sw.shard(model, device=device, offload=offload)
    return partial(sw.AdamW, offload_state=state)


def _fsdp2(model: nn.Module, device: torch.device) -> MakeOptimizer:
    shard_with_fsdp2(model, device, offload_policy=CPUOffloadPolicy(pin_memory=device.type == "cuda"))
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    return torch.optim.AdamW


_PEER, _STATE = "FSDP2, `CPUOffloadPolicy`", "Shardwise, `offload_state=1.0`"
_CONTENDERS: dict[str, Any] = {
    "Shardwise, no offload": _shardwise,
    _STATE: partial(_shardwise, state=1.0),
    "Shardwise, `offload=True`": partial(_shardwise, offload=True),
    _PEER: _fsdp2,
}


def run(settings: Settings) -> Iterator[Table]:
    yield _compare(settings, training=True)
    yield _compare(settings, training=False)


def _compare(settings: Settings, *, training: bool) -> Table:
    title = f"Offloaded {'training' if training else 'inference'}, {settings.tokens[0]} tokens per rank"
    table = Table(title, ["", "Time", "Against FSDP2", "Peak memory", "Against FSDP2"])
    figures, curves = {}, []
    for label in (label for label in _CONTENDERS if training or label != _STATE):
        times, peaks, losses = zip(*run_ranks(f"{title}: {label}", _measure, settings, label, training), strict=True)
        table.samples[label] = slowest(list(times))
        figures[label] = median(table.samples[label]), highest(list(peaks))
        curves.append((label, [fmean(step) for step in zip(*losses, strict=True)]))
    table.rows = [[label, *beside(cost, figures[_PEER])] for label, cost in figures.items()]
    check_losses(table, curves)
    if settings.device == "cpu":
        table.notes.append("On the CPU nothing crosses to a device, so these figures say nothing about offloading.")
    return table


def _measure(
    settings: Settings, device: torch.device, label: str, training: bool
) -> tuple[list[float], float | None, list[float]]:
    memory, watch, losses = PeakMemory(device), Stopwatch(device), []
    model = build_model(settings).requires_grad_(training).train(training)
    make_optimizer = _CONTENDERS[label](model, device)
    optimizer = make_optimizer(model.parameters(), **ADAMW) if training else None
    memory.restart()
    for step in range(settings.warmup + settings.steps):
        tokens = batch(settings.tokens[0], step, dist.get_rank(), device)
        with watch.time("step"), torch.set_grad_enabled(training):
            loss = model(input_ids=tokens, labels=tokens).loss
            if optimizer:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        losses.append(loss.item())
    return watch.seconds["step"][settings.warmup :], memory.peak(), losses
