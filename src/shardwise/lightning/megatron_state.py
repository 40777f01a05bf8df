"""Megatron-Core's global parallel state, without which its modules can be neither built nor run."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwise.errors import ShardwiseError

SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "gtp_weight_remat_size",
    "expert_gtp_weight_remat_size",
    "tensor_parallel_size",
)
"""What Megatron's configs and NeMo's strategies call the ways of splitting a model that Shardwise does not run."""


def require_data_parallel(sizes: Mapping[str, Any], source: str) -> None:
    for name in SIZES:
        if isinstance(size := sizes.get(name), int) and size > 1:
            raise ShardwiseError(
                f"{source} has {name}={size}. Shardwise runs Megatron's modules without its tensor, pipeline, "
                "context or expert parallelism. Set it to 1: weights that were saved at other sizes still load."
            )


def check_configs(module: nn.Module) -> None:
    """A module that builds its Megatron model later usually has the config already."""
    if (megatron := sys.modules.get("megatron.core.model_parallel_config")) is None:
        return
    for inner in module.modules():
        for value in vars(inner).values():
            if isinstance(value, megatron.ModelParallelConfig):
                require_data_parallel(vars(value), f"The {type(value).__name__} of {type(inner).__name__}")


def set_up(device: torch.device) -> None:
    """Collective. The model may not be built yet, so the sign of one is that the program has imported Megatron-Core."""
    if (state := sys.modules.get("megatron.core.parallel_state")) is None:
        return
    if state.model_parallel_is_initialized():
        # Not every version has every size.
        getters = {name: getattr(state, f"get_{name.removesuffix('size')}world_size", None) for name in SIZES}
        sizes = {name: get() for name, get in getters.items() if get}
        require_data_parallel(sizes, "Megatron's parallel state")
        return
    state.initialize_model_parallel()
    if device.type == "cuda":
        from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

        model_parallel_cuda_manual_seed(torch.initial_seed() % 2**31)
