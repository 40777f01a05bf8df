"""The optimizer's step alone: Muon beside `torch.optim.Muon` on FSDP2.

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
from benchmarks.settings import Settings, model_config
from benchmarks.table import Table, ratio, seconds
from shardwise.comm.communicators import Communicator

MUON_LIMIT = 0.6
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
    samples = {name: run_ranks(name, _measure_muon, settings, name) for name in MUONS}
    times = {name: median(slowest([each["seconds"] for each in by_rank])) for name, by_rank in samples.items()}
    depths = " and ".join(", ".join(map(str, samples[PEER][0]["collectives"])).rsplit(", ", 1))
    columns = ["", "Time", "Against FSDP2", f"Collectives at {depths} layers"]
    columns.append("The update's distance from one process's")
    table = Table(f"A step of Muon and AdamW, {settings.layers} layers", columns, samples=samples)
    for name, (first, *_) in samples.items():
        counts = ", ".join(f"{count:,}" for count in first["collectives"].values())
        table.rows.append(
            [name, seconds(times[name]), ratio(times[name], times[PEER]), counts, f"{first['error']:.2%}"]
        )
        if name != PEER and not first["error"] <= TOLERANCE:
            table.failures.append(f"The update of {name} is {first['error']:.2%} from one process's.")
    table.limit(f"The time of {OURS}", times[OURS], times[PEER], MUON_LIMIT)
    yield table


def random_model(settings: Settings, layers: int | None) -> Any:
    config = model_config(settings)
    config.num_hidden_layers = layers or config.num_hidden_layers
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def give_gradients(model: nn.Module) -> None:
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
    plain = random_model(settings, 1).to(device)
    for param, weight in zip(_blocks(plain)[0].parameters(), before, strict=True):
        param.detach().copy_(weight)
    give_gradients(plain)
    optimizers = _stock(plain)
    for _ in range(steps):
        _step(optimizers)
    start, ours, theirs = map(nn.utils.parameters_to_vector, (before, after, _first_block(plain)))
    return ((ours - theirs).norm() / (theirs - start).norm()).item()


def _measure_muon(settings: Settings, device: torch.device, name: str) -> dict[str, Any]:
    watch, collectives, error = Stopwatch(device), {}, None
    for layers in sorted({*(depth for depth in settings.depths if depth < settings.layers), settings.layers}):
        model = random_model(settings, layers)
        model = Fsdp2(model, device).model if name == PEER else sw.shard(model, device=device)
        give_gradients(model)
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
