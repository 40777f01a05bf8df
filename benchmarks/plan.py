"""How far `shardwise plan` is from real runs, in activations and in a step's peak. Nothing is timed.

Both are counted on the CPU, for models with random weights, with the loss that `shardwise train` takes.

Activations: the bytes that autograd saves in one forward on one rank, without the weights. The first row is `--model`
on `--tokens`, and the others are small models of other families.

Peak: the most bytes that a rank's tensors hold at once in a step of AdamW, in fp32, with microbatches of `--tokens`.
Idle buffers are freed at once, as they are on a GPU. What a kernel borrows inside one operation is not counted.
"""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

import shardwise as sw
from benchmarks.meters import LiveBytes
from benchmarks.processes import run_ranks
from benchmarks.settings import Settings, model_config
from benchmarks.table import Table, megabytes
from shardwise.comm import BufferPool
from shardwise.engine import own_part
from shardwise.plan.footprint import Choice
from shardwise.plan.request import Request
from shardwise.plan.search import Planner
from shardwise.plan.skeleton import Skeleton, read_config
from shardwise.train.data import Sample
from shardwise.train.loss import TokenLoss
from shardwise.train.optimizers import make_optimizer
from shardwise.train.packing import can_pack
from shardwise.train.pretrained import add_lora
from shardwise.train.settings import Settings as Run

SMALL = {
    "vocab_size": 1001,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_FAMILIES: list[tuple[str, str, dict[str, int]]] = [
    ("qwen3", "fp32", {}),
    ("gemma2", "fp32", {}),
    ("opt", "fp32", {"ffn_dim": 200}),
    ("mixtral", "bf16", {}),
    ("mixtral", "fp32", {}),
    ("qwen3_moe", "fp32", {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
    ("jetmoe", "fp32", {"kv_channels": 24}),
]
_WAYS = [("full", False), ("full", True), ("grads", False)]
"""A strategy, and whether all blocks are recomputed."""


def run(settings: Settings) -> Iterator[Table]:
    settings = replace(settings, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        yield _compare_activations(settings, Path(folder))
        yield _compare_peaks(settings, Path(folder))


def planner_of(config: Any, folder: Path, **options: Any) -> Planner:
    config.save_pretrained(folder)
    request = Request(model=str(folder), **options)
    return Planner(Skeleton(read_config(request), request), request)


def real_model(run: Run) -> nn.Module:
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(run.model))
    return add_lora(model, run) if run.lora_rank else model


def microbatch(model: nn.Module, shape: tuple[int, int]) -> tuple[TokenLoss, Any]:
    """The loss as `train` takes it, and samples in which every token has a label."""
    ids = np.arange(shape[1] + 1)
    loss = TokenLoss(model, torch.device("cpu"), packs=can_pack(model.config, shape[1]))
    return loss, loss.upload([Sample(ids, ids)] * shape[0])


def saved_bytes(run: Run, precision: sw.Precision, shape: tuple[int, int], recompute: int, **options: Any) -> int:
    """What autograd saves in a forward, but for gathered weights."""
    model, saved = real_model(run), set()
    loss, samples = microbatch(model, shape)
    sw.shard(model, precision=precision, recompute=recompute, **options)

    def note(tensor: Tensor) -> Tensor:
        saved.add(tensor.untyped_storage())
        return tensor

    with loss.running(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss(samples)
    return sum(storage.nbytes() for storage in saved if not hasattr(storage, "_shardwise_flat"))


def peak_bytes(run: Run, precision: sw.Precision, shape: tuple[int, int], microbatches: int, **options: Any) -> int:
    """The most that this rank's tensors hold at once in its second step, which starts with the optimizer's state."""
    model = real_model(run)
    loss, samples = microbatch(model, shape)
    sw.shard(model, precision=precision, quantize=run.quantize, **options)
    optimizer = make_optimizer(model, run)

    def step() -> None:
        with loss.running():
            for _ in range(microbatches):
                loss(samples)[0].backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    state = [value for each in optimizer.state.values() for value in each.values()]
    held = [own_part(each) for each in (*model.parameters(), *state)]
    with LiveBytes(held) as live:
        step()
    return live.peak + sum(storage.nbytes() for storage in live.seen)


def without_a_pool() -> AbstractContextManager[Any]:
    """As on a GPU, whose allocator takes back each buffer that is idle."""
    return patch.object(BufferPool, "take", lambda _, numel, dtype, **options: torch.empty(numel, dtype=dtype))


def _compare_activations(settings: Settings, folder: Path) -> Table:
    table = Table("Activations", ["Model", "Method", "Planned", "Measured", "The plan is off by"])
    models = [(settings.model.rpartition("/")[2], "fp32", model_config(settings))]
    models += [(f"Small `{name}`", dtype, AutoConfig.for_model(name, **SMALL | own)) for name, dtype, own in _FAMILIES]
    for name, dtype, config in models:
        planner = planner_of(config, folder, ranks=1, precision=dtype, **_lengths(settings))
        (measured,) = run_ranks(f"activations of {name}", _saved, replace(settings, ranks=1), _job(planner))
        planned, method = planner.activations.saved[0], "Traced" if planner.activations.traced else "Rough"
        error = f"{planned / measured - 1:+z.1%}"
        table.rows.append([f"{name}, {dtype}", method, megabytes(planned), megabytes(measured), error])
    return table


def _compare_peaks(settings: Settings, folder: Path) -> Table:
    table = Table("Peak", ["Flags", "Microbatches", "Planned", "Measured", "The plan is off by"])
    for strategy, recompute in _WAYS:
        flags = f"`--strategy {strategy}{' --recompute' * recompute}`"
        for count in (1, 2):
            options = {"ranks": settings.ranks, "precision": "fp32", "microbatches": count, **_lengths(settings)}
            planner = planner_of(model_config(settings), folder, **options)
            planned = planner.way(Choice(strategy), planner.activations.blocks * recompute).peak
            measured = max(
                run_ranks(f"the peak of {flags}", _peak, settings, _job(planner), count, strategy, recompute)
            )
            error = f"{planned / measured - 1:+.0%}"
            table.rows.append([flags, str(count), megabytes(planned), megabytes(measured), error])
    return table


def _lengths(settings: Settings) -> dict[str, int]:
    return {"seq_len": settings.tokens[0], "micro_batch_tokens": settings.tokens[0]}


def _job(planner: Planner) -> tuple[Run, sw.Precision, tuple[int, int]]:
    return planner.request.settings, planner.skeleton.precision, planner.shape


def _saved(settings: Settings, device: torch.device, job: tuple) -> int:
    return saved_bytes(*job, recompute=False)


def _peak(settings: Settings, device: torch.device, job: tuple, count: int, strategy: str, recompute: bool) -> int:
    with without_a_pool():
        return peak_bytes(*job, microbatches=count, strategy=strategy, recompute=recompute)
