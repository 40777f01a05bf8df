"""The optimizer's step alone: Muon beside `torch.optim.Muon` on FSDP2, and AdamW with 8-bit moments beside fp32 ones.

Every contender steps a random model from the same fixed gradients. Muon takes the blocks' matrices, and AdamW the rest.
Times are medians of the slowest rank's. Collectives are counted in one more step, and again for each of `--depths`
that is less than the model's. Shardwise's few small messages between hosts, with which ranks agree, are not among them.

The first block's update is compared with that of torch's optimizers in one process.
"""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.optim import Optimizer
from transformers import AutoModelForCausalLM

import shardwise as sw
from benchmarks.contenders import Fsdp2
from benchmarks.meters import Stopwatch, slowest
from benchmarks.processes import run_ranks
from benchmarks.settings import TINY, Settings, model_config
from benchmarks.table import Table, ratio, seconds
from shardwise.comm.communicators import Communicator
from shardwise.engine import own_part

MUON_LIMIT, BYTES_LIMIT = 0.6, 2.1
TOLERANCE = 1e-4
OPTIONS: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.1}


def _blocks(model: nn.Module) -> nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def _stock(model: Any) -> list[Optimizer]:
    hidden = {param for param in _blocks(model).parameters() if param.ndim == 2}
    matrices, rest = ([p for p in model.parameters() if (p in hidden) == is_hidden] for is_hidden in (True, False))
    return [
        torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **OPTIONS),
        torch.optim.AdamW(rest, fused=True, **OPTIONS),
    ]


PEER, OURS = "`torch.optim.Muon` on FSDP2", "`sw.Muon`"
MUONS: dict[str, Callable[[nn.Module], list[Optimizer]]] = {
    PEER: _stock,
    "`torch.optim.Muon` on Shardwise": _stock,
    OURS: lambda model: [sw.Muon(model, **OPTIONS)],
}


def run(settings: Settings) -> Iterator[Table]:
    settings = replace(settings, layers=settings.layers or model_config(settings).num_hidden_layers)
    yield _compare_muons(settings)
    yield _compare_moments(settings)


def _has_limits(settings: Settings) -> bool:
    return settings.has_limits and settings.layers == model_config(settings).num_hidden_layers


def _compare_muons(settings: Settings) -> Table:
    samples = {name: run_ranks(name, _measure_muon, settings, name) for name in MUONS}
    times = {name: median(slowest([each["seconds"] for each in by_rank])) for name, by_rank in samples.items()}
    depths = ", ".join(map(str, samples[PEER][0]["collectives"]))
    columns = ["", "Time", "Against FSDP2", f"Collectives at {depths} layers", "Update's distance from one process's"]
    table = Table(f"A step of Muon and AdamW, {settings.layers} layers", columns, samples=samples)
    for name, (first, *_) in samples.items():
        against = ratio(times[name], times[PEER], MUON_LIMIT if name == OURS and _has_limits(settings) else None)
        counts = ", ".join(f"{count:,}" for count in first["collectives"].values())
        table.rows.append([name, seconds(times[name]), against, counts, f"{first['error']:.2%}"])
        if name != PEER and not first["error"] <= TOLERANCE:
            table.failures.append(f"The update of {name} is {first['error']:.2%} from one process's.")
    return table


def _compare_moments(settings: Settings) -> Table:
    by_rank = run_ranks("AdamW's moments", _measure_moments, settings)
    table = Table(
        f"A step of `sw.AdamW`, {settings.layers} layers",
        ["", "State, in bytes a parameter", "Time", "Against 32 bits"],
        samples={str(bits): [each[bits] for each in by_rank] for bits in by_rank[0]},
    )
    times = {bits: median(slowest([each["seconds"] for each in found])) for bits, found in table.samples.items()}
    for bits, found in table.samples.items():
        size = sum(each["bytes"] for each in found)
        limit = f" (limit {BYTES_LIMIT}: {'met' if size <= BYTES_LIMIT else 'MISSED'})"
        text = f"{size:.3f}" + limit * (bits == "8" and settings.model != TINY)
        table.rows.append([f"`moment_bits={bits}`", text, seconds(times[bits]), ratio(times[bits], times["32"])])
    return table


def _build(settings: Settings, layers: int | None) -> Any:
    config = model_config(settings)
    config.num_hidden_layers = layers
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def _give_gradients(model: nn.Module) -> None:
    """A parameter's depends on its position alone, so the first block's are the same at any depth."""
    for index, param in enumerate(model.parameters()):
        grad = torch.randn(param.shape, generator=torch.Generator().manual_seed(index)).to(param.device)
        is_dtensor = isinstance(param, DTensor)
        param.grad = distribute_tensor(grad, param.device_mesh, param.placements) if is_dtensor else grad


def _step(optimizers: list[Optimizer]) -> None:
    for optimizer in optimizers:
        optimizer.step()


def _count_collectives(name: str, step: Callable[[], None]) -> int:
    if name == PEER:
        with CommDebugMode() as mode:
            step()
        return mode.get_total_counts()
    # Shardwise calls its back ends past the dispatcher.
    with mock.patch.object(Communicator, "_run", autospec=True, side_effect=Communicator._run) as started:
        step()
    return started.call_count


def _first_block(model: nn.Module) -> list[Tensor]:
    """Copies of its whole weights."""
    block = _blocks(model)[0]
    with sw.gathered(block):
        weights = [param.detach() for param in block.parameters()]
        return [(each.full_tensor() if isinstance(each, DTensor) else each).clone() for each in weights]


def _error(settings: Settings, device: torch.device, before: list[Tensor], after: list[Tensor], steps: int) -> float:
    """The distance from one process's change to the first block, as a share of that change."""
    plain = _build(settings, 1).to(device)
    for param, weight in zip(_blocks(plain)[0].parameters(), before, strict=True):
        param.detach().copy_(weight)
    _give_gradients(plain)
    optimizers = _stock(plain)
    for _ in range(steps):
        _step(optimizers)
    start, ours, theirs = map(nn.utils.parameters_to_vector, (before, after, _first_block(plain)))
    return ((ours - theirs).norm() / (theirs - start).norm()).item()


def _measure_muon(settings: Settings, device: torch.device, name: str) -> dict[str, Any]:
    watch, collectives, error = Stopwatch(device), {}, None
    for layers in sorted({*(depth for depth in settings.depths if depth < settings.layers), settings.layers}):
        model = _build(settings, layers)
        model = Fsdp2(model, device).model if name == PEER else sw.shard(model, device=device)
        _give_gradients(model)
        before, step = _first_block(model), partial(_step, MUONS[name](model))
        step()
        collectives[layers] = _count_collectives(name, step)
        if layers == settings.layers:
            error = _error(settings, device, before, _first_block(model), 2)
            for _ in range(max(0, settings.warmup - 2)):  # Those two steps were the first of the warm-up.
                step()
            for _ in range(settings.steps):
                with watch.time("step"):
                    step()
        del model, step
        gc.collect()
    return {"seconds": watch.seconds["step"], "collectives": collectives, "error": error}


def _measure_moments(settings: Settings, device: torch.device) -> dict[int, dict[str, Any]]:
    """The two take turns on one model. Bytes are of every storage that this rank's state views."""
    model, watch = sw.shard(_build(settings, settings.layers), device=device), Stopwatch(device)
    _give_gradients(model)
    optimizers = {bits: sw.AdamW(model.parameters(), moment_bits=bits, **OPTIONS) for bits in (32, 8)}
    for _ in range(settings.warmup + settings.steps):
        for bits, optimizer in optimizers.items():
            with watch.time(str(bits)):
                optimizer.step()
    results = {}
    for bits, optimizer in optimizers.items():
        storages = {own_part(each).untyped_storage() for state in optimizer.state.values() for each in state.values()}
        size = sum(storage.nbytes() for storage in storages) / model.num_parameters()
        results[bits] = {"bytes": size, "seconds": watch.seconds[str(bits)][settings.warmup :]}
    return results
