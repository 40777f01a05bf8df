"""Dividing the embedded engine's layers over a group, by the plan and in the way that training does.

The engine has its parts for good and computes no gradient, so its layers need only the two collectives here.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.checkpoint.exporting import Outline
from shardwise.errors import ShardwiseError
from shardwise.model_parallel import Division, Planned, read_plan
from shardwise.rollout.group import EngineGroup

TakePart = Callable[[Tensor], Tensor]


def split_layers(
    model: Any, outline: Outline, tp: int, rank: int, group: Callable[[], EngineGroup]
) -> dict[str, TakePart]:
    """Make the layers compute on their parts. Returns, for each divided tensor, what takes `rank`'s part of it."""
    if tp == 1:
        return {}
    uses, parts = Counter(outline.tensors.values()), dict[str, TakePart]()
    for region in read_plan(model, strict=False):
        if any(type(layer.base) is not nn.Linear for layer in region.layers):
            continue
        first = region.layers[0]
        if not region.is_paired and (uses[outline.tensors[f"{first.name}.weight"]] > 1 or first.width % tp):
            continue  # A head that is also the embedding, or has an odd size. Its neighbours see no difference.
        division = Division(region, tp)
        for module, name, value in division.attributes(rank):
            setattr(module, name, value)
        parts |= {name: partial(division.take, name, rank, dim=0) for name, _, _ in division.parameters()}
        for layer in region.layers:
            take = partial(division.take, layer.name, rank, packs=layer.style.packs)
            parts[f"{layer.name}.weight"] = partial(take, dim=layer.dim)
            if not layer.style.by_output:
                layer.base.forward = partial(_sum_of_parts, layer, group, partial(take, dim=-1))
                continue
            parts[f"{layer.name}.bias"] = partial(take, dim=0)
            if not region.is_paired:
                layer.base.forward = partial(_joined_parts, layer.base, group)
    if not parts:
        raise ShardwiseError(f"{type(model).__name__} has no plan for tensor parallelism. Use tp=1, or vLLM.")
    return parts


def _sum_of_parts(layer: Planned, group: Callable[[], EngineGroup], take: TakePart, inputs: Tensor) -> Tensor:
    output = functional.linear(inputs if layer.style.is_paired else take(inputs), layer.base.weight)
    group().all_reduce(output)
    return output if layer.base.bias is None else output.add_(layer.base.bias)


def _joined_parts(layer: nn.Linear, group: Callable[[], EngineGroup], inputs: Tensor) -> Tensor:
    return torch.cat(group().all_gather(functional.linear(inputs, layer.weight, layer.bias)).unbind(), -1)
