"""The time of one `shardwise.AdamW` step with each way of keeping state, beside torch's fused AdamW on fp32 weights.

One rank updates a stack of square matrices, far larger than any cache, from fixed gradients. Each contender's steps
alternate with torch's, and the figures are medians. The masters must end bit-identical to torch's, unless a GPU's share
was updated on the host, which rounds differently.
"""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Any

import torch
from torch import nn

import shardwise as sw
from benchmarks.meters import Stopwatch
from benchmarks.processes import run_ranks
from benchmarks.settings import TINY, Settings
from benchmarks.table import Table, ratio, seconds
from shardwise.optim.update import kernel_for

CPU_LIMIT = 1.3
CONTENDERS: dict[str, tuple[dict[str, Any], float]] = {
    "`residual=True`": ({"residual": True}, 0.0),
    "`residual=True, grad=torch.bfloat16`": ({"residual": True, "grad": torch.bfloat16}, 0.0),
    "`grad=torch.bfloat16`": ({"grad": torch.bfloat16}, 0.0),
    "`residual=True`, `offload_state=0.5`": ({"residual": True}, 0.5),
    "`residual=True`, `offload_state=1.0`": ({"residual": True}, 1.0),
}
"""Each has its options for `Precision`, and its `offload_state`."""


def run(settings: Settings) -> Iterator[Table]:
    ((results, has_kernel),) = run_ranks("AdamW's kernels", _measure_all, replace(settings, ranks=1))
    depth, width = _size(settings)
    table = Table(
        f"One AdamW step on {depth * width**2:,} parameters",
        ["Option", "Shardwise", "torch", "Ratio"],
        samples=results,
    )
    for name, result in results.items():
        ours, theirs = median(result["shardwise"]), median(result["torch"])
        table.rows.append([name, seconds(ours), seconds(theirs), ratio(ours, theirs)])
        if not CONTENDERS[name][1]:
            table.limit(f"With {name}, the time", ours, theirs, CPU_LIMIT)
        if not result["agrees"]:
            table.failures.append(f"With {name}, the masters differ from torch's.")
    if not has_kernel:
        table.notes.append("The one-pass kernel was off, so these are times of the chunked path.")
    yield table


def _size(settings: Settings) -> tuple[int, int]:
    return (2, 128) if settings.model == TINY else (16, 4096 if settings.device == "cuda" else 2048)


def _measure_all(settings: Settings, device: torch.device) -> tuple[dict[str, Any], bool]:
    results = {name: _measure(settings, device, *options) for name, options in CONTENDERS.items()}
    return results, kernel_for(device) is not None


def _matrices(settings: Settings, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    depth, width = _size(settings)
    return nn.Sequential(*(nn.Linear(width, width, bias=False, device=device) for _ in range(depth)))


def _measure(settings: Settings, device: torch.device, options: dict[str, Any], share: float) -> dict[str, Any]:
    plain, precision = _matrices(settings, device), sw.Precision(compute=torch.bfloat16, **options)
    model = sw.shard(_matrices(settings, device), precision=precision, device=device)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        ours.grad = theirs.grad = torch.randn_like(theirs, dtype=torch.bfloat16).float()
    optimizers = {
        "shardwise": sw.AdamW(model.parameters(), offload_state=share),
        "torch": torch.optim.AdamW(plain.parameters(), fused=True),
    }
    watch = Stopwatch(device)
    for _ in range(settings.warmup + settings.steps):
        for name, optimizer in optimizers.items():
            with watch.time(name, barrier=False):
                optimizer.step()
    errors = [(master - plain.get_parameter(name).detach()).abs().max() for name, master in sw.full_tensors(model)]
    agrees = all(error <= (1e-6 if share and device.type != "cpu" else 0) for error in errors)
    sw.free(model)
    return {name: samples[settings.warmup :] for name, samples in watch.seconds.items()} | {"agrees": agrees}
