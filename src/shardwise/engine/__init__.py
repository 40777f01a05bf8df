"""Units, hooks, prefetch, precision and gradients. docs/architecture.md is the map."""

from shardwise.engine.ema import EMA
from shardwise.engine.gathered import gathered
from shardwise.engine.inventory import (
    Inventory,
    Piece,
    as_slice,
    before_update,
    give_master,
    inventory,
    kept_for,
    settle,
)
from shardwise.engine.lookup import meet, unwrap
from shardwise.engine.memory import free, offloaded
from shardwise.engine.precision import Precision
from shardwise.engine.sharding import shard
from shardwise.engine.slices import local
from shardwise.engine.training import clip_grad_norm_, join, no_sync, normalize_grads_
from shardwise.engine.whole import full_state_dict, full_tensors, unshard
from shardwise.weights.location import Weights

__all__ = [
    "EMA",
    "Inventory",
    "Piece",
    "Precision",
    "Weights",
    "as_slice",
    "before_update",
    "clip_grad_norm_",
    "free",
    "full_state_dict",
    "full_tensors",
    "gathered",
    "give_master",
    "inventory",
    "join",
    "kept_for",
    "local",
    "meet",
    "no_sync",
    "normalize_grads_",
    "offloaded",
    "settle",
    "shard",
    "unshard",
    "unwrap",
]
