"""What it costs to watch for stuck and slow ranks and for NaNs: one job takes `step`'s step with and without, by turns.

Only one step in seven is timed by the diagnosis, so a sample is the sum of seven steps of a kind. The figure is the
median, over `pairs` such samples, of the slowest rank's time with it over that without. While it is off, the engine
still sets a few attributes for each unit, as it does with SHARDWISE_DIAGNOSIS=0.
"""

from collections.abc import Iterator
from statistics import median

import torch
import torch.distributed as dist

from benchmarks.contenders import Shardwise
from benchmarks.meters import Stopwatch, slowest
from benchmarks.processes import BenchmarkError, run_ranks
from benchmarks.settings import Settings, batch, build_model
from benchmarks.table import Table, seconds
from shardwise.comm import activity
from shardwise.diagnosis.recorder import TIMED_EVERY, recorder
from shardwise.engine import sharded_param_of

_LIMIT = 0.01


def run(settings: Settings) -> Iterator[Table]:
    by_rank = run_ranks("diagnosis on and off", _take_turns, settings)
    times = {kind: slowest([each[kind] for each in by_rank]) for kind in ("off", "on")}
    off, on = (
        [sum(steps[start : start + TIMED_EVERY]) / TIMED_EVERY for start in range(0, len(steps), TIMED_EVERY)]
        for steps in times.values()
    )
    costs = [ours / theirs - 1 for ours, theirs in zip(on, off, strict=True)]
    cost = f"{median(costs):+.1%}"
    table = Table("Cost of the diagnosis", ["Step without", "Step with", "Cost", "Range of the samples"])
    table.samples = times
    table.limit("The step with the diagnosis", 1 + median(costs), 1, 1 + _LIMIT)
    table.rows.append([seconds(median(off)), seconds(median(on)), cost, f"{min(costs):+.1%} to {max(costs):+.1%}"])
    yield table


def _take_turns(settings: Settings, device: torch.device) -> dict[str, list[float]]:
    contender, watch = Shardwise(build_model(settings), device), Stopwatch(device)
    if not recorder.is_on:
        raise BenchmarkError("The diagnosis is off. Leave out SHARDWISE_DIAGNOSIS=0.")
    context = sharded_param_of(next(contender.model.parameters())).context
    timeline, samples = None, context.samples
    for turn in range(settings.warmup + TIMED_EVERY * settings.pairs):
        tokens = batch(settings.tokens[0], turn, dist.get_rank(), device)
        for kind in ("off", "on") if turn % 2 else ("on", "off"):
            recorder.is_on, context.samples = kind == "on", samples if kind == "on" else None
            activity.timeline = timeline if recorder.is_on else None  # A step's timing is set up by the step before.
            with watch.time(kind):
                contender.step(tokens)
            timeline = activity.timeline if recorder.is_on else timeline
    return {kind: steps[settings.warmup :] for kind, steps in watch.seconds.items()}
