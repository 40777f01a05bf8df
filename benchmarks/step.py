"""Time and peak memory of a training step.

Each contender runs in fresh processes, from the same weights and on the same tokens. With several rounds the order
rotates, so that a slow spell of the machine does not always fall on the same one.

Time: a step is forward, backward, clipping, the update and clearing the gradients. It starts at a barrier and counts
until the slowest rank is done. The figure is the median of all rounds' steps after the warm-up.

Memory: the highest of any rank during the steps, the warm-up's included. On the CPU it is the kernel's high-water mark
of the resident set, less the resident set after the imports (the contender's library too) and before the model exists.
So it holds weights, gradients, optimizer state, activations, communication buffers, what the allocator keeps of freed
memory, and library code first touched after the imports. It holds nothing of loading: the weights are copied out of
their file's mapping, and after sharding, freed memory goes back to the system and the mark is reset. On a GPU it is
the peak of torch's allocations over the same steps.

Losses: the mean over ranks must agree among all contenders at every step.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

import torch
import torch.distributed as dist

from benchmarks.contenders import CONTENDERS
from benchmarks.meters import PeakMemory, Stopwatch, highest, slowest
from benchmarks.processes import BenchmarkError, run_ranks
from benchmarks.settings import Settings, batch, build_model
from benchmarks.table import Cost, Table, beside

_NAMES = "shardwise", "fsdp2", "fsdp2-no-reshard", "deepspeed", "no-communication"
_LIMITS = {256: (0.55, 0.62), 32: (0.35, 0.55)}
"""Of time and of memory against FSDP2's, by tokens."""
LOSS_TOLERANCE = 2e-4


@dataclass
class Measured:
    seconds: list[float] = field(default_factory=list)
    peaks: list[float | None] = field(default_factory=list)
    losses: list[list[float]] = field(default_factory=list)  # By round, then step.


def run(settings: Settings) -> Iterator[Table]:
    table = Table("A training step", ["Tokens per rank", "", "Time", "Against FSDP2", "Peak memory", "Against FSDP2"])
    for tokens in settings.tokens:
        costs = measure(table, settings, _NAMES, tokens)
        ours, peer = costs.get("shardwise"), costs.get("fsdp2")
        table.rows += [[f"{tokens:,}", CONTENDERS[name].label, *beside(cost, peer)] for name, cost in costs.items()]
        if not (ours and peer):
            continue
        for what, *figures in zip(("Time", "Memory"), ours, peer, _LIMITS.get(tokens, ()), strict=False):
            table.limit(f"{what} at {tokens} tokens", *figures)
        peers = [name for name in costs if name not in ("shardwise", "no-communication")]
        for index, what in enumerate(["Step time", "Peak memory"][: 1 + (tokens == max(settings.tokens))]):
            best = min(peers, key=lambda name, index=index: costs[name][index] or 0)
            label, figures = CONTENDERS[best].label, [ours[index], costs[best][index]]
            table.headline(f"{what}, {tokens} tokens", "a-training-step", label, *figures)
    yield table


def _train(
    settings: Settings, device: torch.device, name: str, tokens: int
) -> tuple[list[float], float | None, list[float]]:
    CONTENDERS[name].import_library(device)
    memory, watch, losses = PeakMemory(device), Stopwatch(device), []
    contender = CONTENDERS[name](build_model(settings), device)
    memory.restart()
    for step in range(settings.warmup + settings.steps):
        inputs = batch(tokens, step, dist.get_rank(), device)
        with watch.time("step"):
            loss = contender.step(inputs)
        losses.append(loss.item())
    return watch.seconds["step"][settings.warmup :], memory.peak(), losses


def measure(table: Table, settings: Settings, contenders: Sequence[str], tokens: int) -> dict[str, Cost]:
    """The cost of each contender that `settings` allows. Samples, skips and failures are noted in `table`."""
    results: dict[str, Measured] = {}
    for name in (name for name in contenders if name in (settings.contenders or contenders)):
        if CONTENDERS[name].installed():
            results[name] = Measured()
        else:
            table.notes.append(f"Skipped {CONTENDERS[name].label}: not installed. Run: pip install -e '.[bench]'")

    for turn in range(settings.rounds):
        names = list(results)
        first = turn % max(len(names), 1)
        for name in names[first:] + names[:first]:
            try:
                by_rank = run_ranks(f"{name} at {tokens} tokens", _train, settings, name, tokens)
            except BenchmarkError as error:
                table.failures.append(str(error))
                table.notes.append(f"{CONTENDERS[name].label} FAILED.")
                del results[name]
                continue
            times, peaks, losses = zip(*by_rank, strict=True)
            results[name].seconds += slowest(list(times))
            results[name].peaks += peaks
            results[name].losses.append([fmean(step) for step in zip(*losses, strict=True)])

    table.samples[str(tokens)] = {name: vars(result) for name, result in results.items()}
    check_losses(table, [(name, curve) for name, result in results.items() for curve in result.losses])
    return {name: (median(result.seconds), highest(result.peaks)) for name, result in results.items()}


def check_losses(table: Table, curves: list[tuple[str, list[float]]]) -> None:
    """Note in `table` whether all of the named loss curves are the same, or record its failure."""
    curves = [(name, curve[:1] if name == "no-communication" else curve) for name, curve in curves]
    if len(curves) < 2:
        table.notes.append("Losses were not compared: that takes two contenders.")
        return
    reference_name, reference = max(curves, key=lambda named: len(named[1]))
    wrong = [
        f"{table.title}: the losses of {name}, {curve}, are not those of {reference_name}, {reference}"
        for name, curve in curves
        if not all(math.isclose(a, b, rel_tol=LOSS_TOLERANCE) for a, b in zip(curve, reference, strict=False))
    ]
    table.failures += wrong
    agreement = f"Losses agree within {LOSS_TOLERANCE:.2%}, from {reference[0]:.4f} to {reference[-1]:.4f}."
    table.notes.append("Losses DISAGREE." if wrong else agreement)
