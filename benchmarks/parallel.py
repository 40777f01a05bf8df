"""Tensor and expert parallelism beside transformers' own, in the same layouts, and experts beside plain sharding.

The dense model has SmolLM2-135M's widths and 12 blocks, but 8 heads and 4 key heads, since transformers needs those to
divide. The mixture has 6 such blocks with 16 experts each, of which a token takes 2. All start from one saved model,
compute in fp32, and take its own loss. A step is forward, backward and AdamW, on `--tokens` for each rank.
The peer gets torch's fused AdamW, and no clipping is timed, as stock clipping fails on its mixed tensors.

Time is the slower rank's median over `--steps`, in `--rounds` that take turns. Memory is the most that a rank has had
since before the model was loaded. Bytes are what a process wrote to its sockets in a step, which only Linux tells.
"""

import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import shardwise as sw
from benchmarks.contenders import ADAMW
from benchmarks.meters import PeakMemory, Stopwatch, bytes_written, highest, slowest
from benchmarks.processes import run_ranks
from benchmarks.settings import TINY, Settings, batch
from benchmarks.step import check_losses
from benchmarks.table import Table, beside, megabytes

_LIMITS = 0.8, 1.0  # Of time and of memory.
_WIDTHS = {"vocab_size": 49152, "hidden_size": 576, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 72}
_TINY = {"vocab_size": 128, "hidden_size": 32, "head_dim": 8, "num_hidden_layers": 1}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 768}
MODELS = {
    "tensor": ("llama", {"num_hidden_layers": 12, "intermediate_size": 1536}),
    "expert": ("qwen3_moe", {"num_hidden_layers": 6, **_EXPERTS}),
}
OURS, PEER, PLAIN = "Shardwise", "transformers", "Shardwise, plain sharding"


def _shardwise(folder: str, device: torch.device, kind: str | None) -> tuple[Any, Any]:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    parallel = sw.Parallel(**{kind: dist.get_world_size()} if kind else {})
    sw.shard(model, weights=folder, parallel=parallel, device=device)
    return model, sw.AdamW(model.parameters(), **{name: value for name, value in ADAMW.items() if name != "fused"})


def _transformers(folder: str, device: torch.device, kind: str) -> tuple[Any, Any]:
    ranks = dist.get_world_size()
    sizes = {"tp_size": ranks} if kind == "tensor" else {"fsdp_size": ranks, "ep_size": ranks}
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(**sizes))
    groups = defaultdict(list)  # A fused step takes tensors of one mesh.
    for parameter in model.parameters():
        groups[parameter.device_mesh if isinstance(parameter, DTensor) else None].append(parameter)
    return model, torch.optim.AdamW([{"params": own} for own in groups.values()], **ADAMW)


def _measure(settings: Settings, device: torch.device, make: Callable[..., Any], folder: str, kind: str) -> Any:
    memory, stopwatch = PeakMemory(device), Stopwatch(device)
    model, optimizer = make(folder, device)
    model.train()
    tokens, losses = settings.tokens[0], []
    own = range(settings.ranks) if kind == "tensor" else [dist.get_rank()]
    for number in range(settings.warmup + settings.steps):
        ids, written = torch.cat([batch(tokens, number, rank, device) for rank in own]), bytes_written()
        with stopwatch.time("step"):
            (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return stopwatch.seconds["step"][settings.warmup :], memory.peak(), bytes_written() - written, losses


def _add_rows(table: Table, settings: Settings, kind: str, folder: str) -> None:
    family, sizes = MODELS[kind]
    config = AutoConfig.for_model(family, **_WIDTHS | sizes | (_TINY if settings.model == TINY else {}))
    config.tie_word_embeddings = True
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    plain = {PLAIN: partial(_shardwise, kind=None)} if kind == "expert" else {}
    contenders = {OURS: partial(_shardwise, kind=kind), **plain, PEER: partial(_transformers, kind=kind)}
    samples = table.samples[kind] = {name: [] for name in contenders}
    for name, make in [*contenders.items()] * settings.rounds:
        samples[name].append(run_ranks(f"{kind}, {name}", _measure, settings, make, folder, kind))
    costs, layout = {}, f"`{kind}={settings.ranks}`"
    for name, rounds in samples.items():
        time = statistics.median(each for ranks in rounds for each in slowest([own[0] for own in ranks]))
        costs[name] = time, highest([own[1] for ranks in rounds for own in ranks])
    for name, cost in costs.items():
        sent = max(own[2] for own in samples[name][0]) if settings.device == "cpu" else 0
        table.rows.append([layout * (name == OURS), name, *beside(cost, costs[PEER]), megabytes(sent)])
    for what, *figures in zip(("time", "memory"), costs[OURS], costs[PEER], _LIMITS, strict=True):
        table.limit(f"With {layout}, the {what}", *figures)
    check_losses(table, [(name, rounds[0][0][3]) for name, rounds in samples.items()])


def run(settings: Settings) -> Iterator[Table]:
    table = Table(
        f"Tensor and expert parallelism, {settings.tokens[0]:,} tokens for each rank",
        ["Layout", "", "Time", "Against transformers", "Memory", "Against transformers", "Sent by a rank"],
    )
    for kind in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            _add_rows(table, settings, kind, folder)
    yield table
