"""The host's time for a training step, which bounds a GPU's step when its kernels are short.

One rank trains a Llama of 32 layers and width 16 on 8 tokens, so that arithmetic takes next to nothing. It computes in
bf16, with fp32 masters and sums, and each step has clipping and fused AdamW. The unsharded model is all bf16.

The contenders take turns, a step each, in one process. The figure is the median over `40 * steps` turns of each one's
time over FSDP2's in the same turn.
"""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Any, ClassVar

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import AutoModelForCausalLM

import shardwise as sw
from benchmarks.contenders import ADAMW, Contender, Fsdp2, Shardwise
from benchmarks.meters import Stopwatch
from benchmarks.processes import run_ranks
from benchmarks.settings import TINY, Settings, batch, llama_config
from benchmarks.table import Table, ratio, seconds

LIMIT = 0.70


class MixedShardwise(Shardwise):
    options: ClassVar[dict[str, Any]] = {"precision": sw.Precision(compute=torch.bfloat16)}


class MixedFsdp2(Fsdp2):
    options: ClassVar[dict[str, Any]] = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}


class Plain(Contender):
    label = "Unsharded"

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model = model.to(device, torch.bfloat16)
        self.optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)


def run(settings: Settings) -> Iterator[Table]:
    (times,) = run_ranks("host time", _take_turns, replace(settings, ranks=1))
    table = Table("Host time of a step", ["", "Time", "Against FSDP2"], samples=times)
    for label, own in times.items():
        share = median(ours / theirs for ours, theirs in zip(own, times[Fsdp2.label], strict=True))
        table.rows.append([label, seconds(median(own)), ratio(share, 1)])
        if label == Shardwise.label:
            table.limit("Shardwise's time", share, 1, LIMIT)
            table.headline("Host time of a step", "host-time", Fsdp2.label, share, 1)
    yield table


def _take_turns(settings: Settings, device: torch.device) -> dict[str, list[float]]:
    config, contenders, watch = llama_config(16, 2 if settings.model == TINY else 32), [], Stopwatch(device)
    config.use_cache = False
    for kind in (MixedShardwise, MixedFsdp2, Plain):
        torch.manual_seed(0)
        contenders.append(kind(AutoModelForCausalLM.from_config(config), device))
    for turn in range(settings.warmup + 40 * settings.steps):
        tokens = batch(8, turn, 0, device)
        for contender in contenders[turn % 3 :] + contenders[: turn % 3]:
            with watch.time(contender.label):
                contender.step(tokens)
    return {contender.label: watch.seconds[contender.label][settings.warmup :] for contender in contenders}
