"""What it costs that ranks agree on each pass: the default against `lockstep=True`, in the step of `step`.

Separate runs differ by more than the limit from noise alone. So one model steps with and without `lockstep` in turn, by
the switch that the option sets, with the order reversed in every other pair. The figure is the median of the pairs'
ratios, with a 95% interval from their order statistics. It is taken at few tokens, where a cost per step weighs most.
"""

import math
from collections.abc import Iterator
from statistics import median

import torch
import torch.distributed as dist

from benchmarks.contenders import Shardwise
from benchmarks.meters import Stopwatch, slowest
from benchmarks.processes import run_ranks
from benchmarks.settings import Settings, batch, build_model
from benchmarks.table import TIMES, Table, seconds
from shardwise.comm import world
from shardwise.engine.runtime.coordinator import Coordinator

_LIMIT = 1.03


def run(settings: Settings) -> Iterator[Table]:
    by_rank = run_ranks("default and lockstep in turn", _take_turns, settings)
    times = {name: slowest([result[name] for result in by_rank]) for name in ("default", "lockstep")}
    ratios = [default / lockstep for default, lockstep in zip(*times.values(), strict=True)]
    low, high = median_interval(ratios)
    interval = f"{low:.3f} to {high:.3f}" if math.isfinite(high) else "too few pairs"
    table = Table(
        f"Default against `lockstep=True`, {settings.tokens[0]} tokens per rank",
        ["Pairs", "Default", "`lockstep=True`", "Ratio", "95% interval"],
        [
            [
                str(len(ratios)),
                *(seconds(median(own)) for own in times.values()),
                f"{median(ratios):.3f}{TIMES}",
                interval,
            ]
        ],
        samples=times,
    )
    table.limit("The interval's lower end", low, 1, _LIMIT)
    yield table


def _take_turns(settings: Settings, device: torch.device) -> dict[str, list[float]]:
    contender = Shardwise(build_model(settings), device)
    channel, names, watch = Coordinator.of(world()).channel, ["default", "lockstep"], Stopwatch(device)
    for step in range(settings.warmup + settings.pairs):
        inputs = batch(settings.tokens[0], step, dist.get_rank(), device)
        for name in names:
            channel.lockstep = name == "lockstep"
            with watch.time(name):
                contender.step(inputs)
        names.reverse()
    return {name: samples[settings.warmup :] for name, samples in watch.seconds.items()}


def median_interval(samples: list[float]) -> tuple[float, float]:
    """Bounds that hold the true median with at least 95% confidence, whatever the distribution (the sign test)."""
    ordered = [-math.inf, *sorted(samples), math.inf]
    outside, chance = 0, 0.0
    while (chance := chance + math.comb(len(samples), outside) / 2 ** len(samples)) <= 0.025:
        outside += 1
    return ordered[outside], ordered[-1 - outside]
