"""Units, hooks, prefetch, precision and gradients. docs/architecture.md is the map."""

from shardwise.engine.ema import EMA
from shardwise.engine.flat import set_data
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
    state_of,
)
from shardwise.engine.lookup import meet, unwrap
from shardwise.engine.memory import free, offloaded, release_buffers
from shardwise.engine.precision import Precision
from shardwise.engine.queries import compute_dtype, is_sharded, mesh_of, strategy_of, version_of, whole_shape
from shardwise.engine.sharding import shard
from shardwise.engine.slices import local
from shardwise.engine.training import (
    announce_backwards,
    clip_grad_norm_,
    forget_past_steps,
    join,
    no_sync,
    normalize_grads_,
)
from shardwise.engine.whole import full_state_dict, full_tensors, unshard, whole_parameters
from shardwise.weights.location import Weights

__all__ = [
    "EMA",
    "Inventory",
    "Piece",
    "Precision",
    "Weights",
    "announce_backwards",
    "as_slice",
    "before_update",
    "clip_grad_norm_",
    "compute_dtype",
    "forget_past_steps",
    "free",
    "full_state_dict",
    "full_tensors",
    "gathered",
    "give_master",
    "inventory",
    "is_sharded",
    "join",
    "kept_for",
    "local",
    "meet",
    "mesh_of",
    "no_sync",
    "normalize_grads_",
    "offloaded",
    "release_buffers",
    "set_data",
    "settle",
    "shard",
    "state_of",
    "strategy_of",
    "unshard",
    "unwrap",
    "version_of",
    "whole_parameters",
    "whole_shape",
]
