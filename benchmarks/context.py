"""One long sequence on one rank, and split over 2 and 4.

The model is cut to `--layers`, and takes its own loss on `--tokens`. A step is forward, backward and AdamW. Its time is
the slower rank's median over `--steps`, after one of warm-up, which also has the probe. Ranks that have to share cores
or GPUs give their memory and no time.

Activations are the bytes that autograd holds when forward ends, on the rank that has most. The peak is a rank's
memory during the timed steps, above its level between steps. So that also counts gathered weights and gradients.
"""

import os
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import shardwise as sw
from benchmarks.meters import PeakMemory, Stopwatch, highest, slowest
from benchmarks.processes import run_ranks
from benchmarks.settings import Settings, batch, build_model
from benchmarks.step import check_losses
from benchmarks.table import Table, mebibytes, ratio, seconds


class Way(NamedTuple):
    ranks: int
    options: dict[str, Any]
    limits: tuple[float, ...] = ()
    """Of activations and of time, against one rank's."""


WAYS = {
    "One rank": Way(1, {}),
    "`context=2`": Way(2, {}, (0.55, 0.65)),
    "`context=4`": Way(4, {}, (0.30,)),
    "One rank, `tile_tokens=1024`": Way(1, {"tile_tokens": 1024}),
}


def run(settings: Settings) -> Iterator[Table]:
    tokens = settings.tokens[0]
    table = Table(
        f"One sequence of {tokens:,} tokens",
        ["", "Time", "Against one rank", "Activations", "Against one rank", "Peak", "Against one rank"],
    )
    devices = torch.cuda.device_count() if settings.device == "cuda" else os.cpu_count() or 1
    losses, first = [], None
    for label, way in WAYS.items():
        results = run_ranks(label, _measure, replace(settings, ranks=way.ranks), tokens, way.options)
        times, saved, peaks, own_losses = zip(*results, strict=True)
        time = statistics.median(slowest(list(times))) if way.ranks <= devices else None
        figures = time, max(saved), highest(list(peaks))
        first = first or figures
        cells = zip((seconds, mebibytes, mebibytes), figures, first, strict=True)
        table.rows.append([label, *(text for show, *own in cells for text in (show(own[0]), ratio(*own)))])
        for what, index, limit in zip(("memory for activations", "time"), (1, 0), way.limits, strict=False):
            table.limit(f"With {label}, the {what}", figures[index], first[index], limit)
        table.samples[label] = results
        losses.append((label, own_losses[0]))
    check_losses(table, losses)
    yield table


def _measure(settings: Settings, device: torch.device, tokens: int, options: dict[str, Any]) -> tuple[Any, ...]:
    model: Any = build_model(settings)
    del model.model.layers[settings.layers :]
    sw.shard(model, parallel=sw.Parallel(context=settings.ranks), device=device, **options)
    optimizer, stopwatch = sw.AdamW(model.parameters(), lr=1e-5), Stopwatch(device)
    storages: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def step(number: int) -> float:
        ids = batch(tokens, number, 0, device)
        storages.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    losses, memory = [step(0)], PeakMemory(device)
    for number in range(settings.steps):
        with stopwatch.time("step"):
            losses.append(step(1 + number))
    return stopwatch.seconds["step"], sum(storages.values()) / 2**20, memory.peak(), losses
