"""Sharded PyTorch training. Names load on first use, so that the command line starts without importing torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise.errors import CheckpointError, ConflictError, CorruptionError, ShardwiseError

if TYPE_CHECKING:
    from shardwise import hf as hf
    from shardwise.checkpoint import Checkpoints, export, load, save
    from shardwise.comm import init, joining
    from shardwise.elastic import Elastic
    from shardwise.engine import (
        EMA,
        Parallel,
        Precision,
        Weights,
        clip_grad_norm_,
        data_rank,
        describe,
        expert_load,
        free,
        full_state_dict,
        full_tensors,
        gathered,
        join,
        local,
        no_sync,
        normalize_grads_,
        offloaded,
        per_tensor,
        shard,
        unshard,
        unwrap,
    )
    from shardwise.optim import AdamW, Muon
    from shardwise.rollout import Rollout

__version__ = "0.1.0"
__all__ = [
    "EMA",
    "AdamW",
    "CheckpointError",
    "Checkpoints",
    "ConflictError",
    "CorruptionError",
    "Elastic",
    "Muon",
    "Parallel",
    "Precision",
    "Rollout",
    "ShardwiseError",
    "Weights",
    "clip_grad_norm_",
    "data_rank",
    "describe",
    "expert_load",
    "export",
    "free",
    "full_state_dict",
    "full_tensors",
    "gathered",
    "init",
    "join",
    "joining",
    "load",
    "local",
    "no_sync",
    "normalize_grads_",
    "offloaded",
    "per_tensor",
    "save",
    "shard",
    "unshard",
    "unwrap",
]


def __getattr__(name: str) -> Any:
    if name in ("hf", "lightning"):
        return import_module(f"shardwise.{name}")
    if name in __all__:
        for package in ("comm", "engine", "optim", "checkpoint", "elastic", "rollout"):
            module = import_module(f"shardwise.{package}")
            if name in module.__all__:
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module 'shardwise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
