"""What one rank sends in a step under tensor and expert parallelism, at 512 and 4,096 ranks. See docs/scale.md.

The models are transformers' own, with their own plans, on the meta device. Each rank has 4,096 tokens, compute is in
bf16, and the router is taken to choose all experts equally often.
"""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import shardwise as sw
from benchmarks.processes import run_alone
from benchmarks.settings import TINY, Settings
from benchmarks.simulation import META, Device, simulated
from benchmarks.table import Table, gigabytes, ratio
from shardwise.train.packing import one_sample_per_row

TOKENS, SIZES = 4096, (512, 4096)
_LLAMA = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_key_value_heads": 8}
MODELS: dict[str, dict[str, Any]] = {
    "Llama-405B": {"model_type": "llama", "num_hidden_layers": 126, "vocab_size": 128256, **_LLAMA},
    "DeepSeek-V3": {"model_type": "deepseek_v3"},  # transformers' defaults are its shapes.
}
LAYOUTS = {"Llama-405B": [{}, {"tensor": 8}], "DeepSeek-V3": [{}, {"expert": 64}, {"expert": 64, "tensor": 8}]}


def measure_step(options: dict[str, Any], ranks: int, sizes: dict[str, int]) -> dict[str, float]:
    """The counts of a step, after one that learns the schedule. The process must have no process group."""
    config = AutoConfig.for_model(**options)
    with META:
        model: Any = AutoModelForCausalLM.from_config(config).train()
    choices = TOKENS * getattr(config, "num_experts_per_tok", 0)

    def balanced(counts: torch.Tensor, arriving: torch.Tensor) -> list[int]:
        experts, senders = len(counts) - 1, len(arriving)
        return [*[choices // experts] * experts, 0, *[choices // senders] * senders]

    with (
        simulated(ranks) as counts,
        one_sample_per_row(),
        mock.patch("shardwise.model_parallel.dispatch._download", balanced),
        mock.patch("shardwise.model_parallel.regions.DividedRegion._check", lambda *args: None),
    ):
        sw.shard(model, parallel=sw.Parallel(**sizes), precision=sw.Precision(compute=torch.bfloat16))
        device = Device(counts)
        ids = torch.zeros(sizes.get("tensor", 1), TOKENS, dtype=torch.int64, device=META)
        for _ in range(2):
            counts.clear()
            with device:
                model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
                sw.clip_grad_norm_(model, 1.0)
                model.zero_grad()
        by_block: dict[str, int] = {}
        for unit in model.lm_head.weight._spec.param.context.units_in_training:
            by_block[unit.name] = by_block.get(unit.name, 0) + unit.nbytes
        return {**counts, "gathered": max(by_block.values())}


def run(settings: Settings) -> Iterator[Table]:
    columns = ["Model", "Ranks", "Layout", "Largest gathered block", "Sent by a rank", "Against plain sharding"]
    table = Table("Scale: tensor and expert parallelism, in GB", [*columns, "Between hosts", "Collectives"])
    shallow = {"num_hidden_layers": 4} if settings.model == TINY else {}
    for name, options in MODELS.items():
        for ranks in SIZES[:1] if shallow else SIZES:
            plain = None
            for sizes in LAYOUTS[name]:
                layout = ", ".join(f"`{kind}={size}`" for kind, size in sizes.items()) or "Plain sharding"
                label = f"{name} on {ranks}, {layout}"
                found = table.samples[label] = run_alone(label, measure_step, options | shallow, ranks, sizes)
                plain = plain or found["bytes"]
                gathered, sent, between = (
                    gigabytes(found[key]) for key in ("gathered", "bytes", "bytes_between_hosts")
                )
                last = ratio(found["bytes"], plain), between, f"{found['collectives']:,}"
                table.rows.append([name, f"{ranks:,}", layout, gathered, sent, *last])
    yield table
