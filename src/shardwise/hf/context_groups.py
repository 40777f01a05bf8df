"""Accelerate's data loaders and metrics, where the ranks of a context group have the same samples."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from accelerate.data_loader import get_sampler
from accelerate.utils import recursively_apply
from torch import Tensor

from shardwise.context_parallel import SplitTensor


def deal_to_groups(accelerator: Any, prepare: Callable[[], Any], place: tuple[int, int]) -> Any:
    """`prepare` a loader as if each group were one process. `place` is this rank's `data_rank`."""
    config = accelerator.dataloader_config
    # Dispatching would cut rank 0's batches into one piece for each rank.
    accelerator.dataloader_config, accelerator._dealing_as = replace(config, dispatch_batches=False), place
    try:
        loader = prepare()
    finally:
        accelerator.dataloader_config, accelerator._dealing_as = config, None
    # Accelerate keeps the ranks' shuffles alike only if it knows of several.
    sampler = get_sampler(loader)
    if place[1] == 1 and hasattr(sampler, "generator") and not accelerator.use_seedable_sampler:
        if sampler.generator is None:
            sampler.generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        loader.synchronized_generator, loader.rng_types = sampler.generator, list(accelerator.rng_types)
    return loader


def once_per_group(gathered: Any, ranks: int, groups: int) -> Any:
    """Of tensors that were gathered from all ranks, the rows of each group's first."""

    def first(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (groups, ranks // groups, len(tensor) // ranks))[:, 0].flatten(0, 1)

    return recursively_apply(first, gathered)


def with_whole_tensors(value: Any) -> Any:
    """Collective over the group, if it has split logits."""
    return recursively_apply(torch.clone, value, test_type=lambda each: isinstance(each, SplitTensor))
