"""Handing new weights to an inference engine, beside gathering FSDP2's full state dict and loading that.

Both fill Shardwise's embedded engine, which is awake already, so its weights are not in the memory figure. The weights
change before each sync, and all contenders must leave the engine with the same ones. The peer checks nothing. With
verification, one sync in 50 also runs a forward of the trainer and one of the engine, and its row has a share of that.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from statistics import median

import torch
import xxhash
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import shardwise as sw
from benchmarks.contenders import Fsdp2
from benchmarks.meters import PeakMemory, Stopwatch, highest, slowest
from benchmarks.processes import run_ranks
from benchmarks.settings import Settings, build_model
from benchmarks.table import Table, beside, seconds
from shardwise.rollout import Engine, probe

_OURS, _VERIFIED, _PEER = "`Rollout(verify=False)`", "`Rollout`", "FSDP2's full state dict"
_LIMITS = 0.6, 0.5  # Of time and of memory.


def run(settings: Settings) -> Iterator[Table]:
    table = Table("Weight sync", ["", "Time", "Ratio", "Extra peak memory", "Ratio"])
    figures, digests = {}, {}
    for label in (_OURS, _VERIFIED, _PEER):
        by_rank = run_ranks(f"weight sync: {label}", _measure, settings, label)
        times, probes, peaks, digests[label] = zip(*by_rank, strict=True)
        table.samples[label] = slowest(list(times))
        figures[label] = median(table.samples[label]) + max(probes) / probe.PERIOD, highest(list(peaks))
        if label == _VERIFIED:
            table.notes.append(f"A probe takes {seconds(max(probes))}.")
    for what, *compared in zip(("time", "memory"), figures[_VERIFIED], figures[_PEER], _LIMITS, strict=True):
        table.limit(f"A verified sync's {what}", *compared)
    table.headline("Weight sync, verified", "weight-sync", _PEER, figures[_VERIFIED][0], figures[_PEER][0])
    for label, cost in figures.items():
        table.rows.append([label, *beside(cost, figures[_PEER])])
        if digests[label] != digests[_PEER]:
            table.failures.append(f"{label} left the engine with other weights than FSDP2 did.")
    yield table


def _measure(settings: Settings, device: torch.device, label: str) -> tuple[list[float], float, float | None, str]:
    model, probing = build_model(settings), 0.0
    with ExitStack() as stack:
        if label == _PEER:
            engine, sync = _fsdp2(model, device)
        else:
            rollout = stack.enter_context(sw.Rollout(sw.shard(model, device=device), verify=label == _VERIFIED))
            engine, sync = rollout.engine, rollout.sync
            probing = sum(cost.seconds for phase, cost in rollout.costs.items() if phase.startswith("probe"))
        memory, watch = PeakMemory(device), Stopwatch(device)
        for _ in range(settings.warmup + settings.steps):
            with torch.no_grad():
                for param in model.parameters():
                    param.mul_(1.001)
            with watch.time("sync"):
                sync()
        peak, digest = memory.peak(), xxhash.xxh64()
        for weight in engine.model.parameters():
            digest.update(weight.cpu().numpy())
    return watch.seconds["sync"][settings.warmup :], probing, peak, digest.hexdigest()


def _fsdp2(model: nn.Module, device: torch.device) -> tuple[Engine, Callable[[], None]]:
    engine = sw.Rollout(model).engine
    Fsdp2(model, device)
    engine.wake_weights()

    @torch.no_grad()
    def sync() -> None:
        whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        engine.load(iter(whole.items()))
        engine.wake_cache()

    sync()  # As for the others, so that the engine's pages are resident before memory is counted.
    return engine, sync
