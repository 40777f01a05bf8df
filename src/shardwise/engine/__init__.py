"""Sharded parameters, and the passes that gather them. docs/architecture.md is the map.

Other packages use only these names.
"""

from shardwise.engine.api.ema import EMA, averages
from shardwise.engine.api.full import full_parameters, full_state_dict, full_tensors, unshard
from shardwise.engine.api.gathered import gathered
from shardwise.engine.api.memory import free, offloaded, release_buffers, set_keep_bytes
from shardwise.engine.api.queries import (
    compute_dtype,
    data_rank,
    describe,
    is_sharded,
    mesh_of,
    options_of,
    strategy_of,
    version_of,
)
from shardwise.engine.api.shard import ignore_buffers, shard
from shardwise.engine.api.state import (
    Piece,
    ShardedState,
    give_master,
    kept_for,
    register_reader,
    sharded_state,
    state_of,
    writing,
)
from shardwise.engine.api.training import (
    announce_backwards,
    await_gradients,
    before_collective,
    clip_grad_norm_,
    expert_load,
    forget_past_steps,
    join,
    no_sync,
    normalize_grads_,
    origin_of_nan,
    verify_checksums,
)
from shardwise.engine.init.validation import as_list
from shardwise.engine.model.changes import take_in_changes
from shardwise.engine.model.integrity import has_corrupt_shard, seal_shards
from shardwise.engine.model.lookup import is_ignored, sharded_params_in, sync_point
from shardwise.engine.model.optimizer_state import as_sharded, is_per_block, shard_state, state_segments
from shardwise.engine.model.per_tensor import packing
from shardwise.engine.model.per_tensor.counters import Counters
from shardwise.engine.model.per_tensor.exchange import Item, run_on_owners
from shardwise.engine.model.per_tensor.ownership import Ownership, ownership_of
from shardwise.engine.model.per_tensor.packing import PackedState
from shardwise.engine.model.per_tensor.update import PreparedUpdate
from shardwise.engine.model.publishing import joined_state, publish
from shardwise.engine.model.resharding import allocate, as_copy_of_shard, relayout, step_alone, vacate
from shardwise.engine.model.sharded_model import models_of
from shardwise.engine.model.stepping import (
    needs_other_ranks,
    prepare_step,
    prepare_update,
    prepared_updates,
    sync_point_for_step,
)
from shardwise.engine.modules.libraries import comparing_addresses, require_loadable, with_address
from shardwise.engine.modules.quantized import hold_weight
from shardwise.engine.modules.saving import sharded_tensors_in
from shardwise.engine.modules.tiling import feed_forward_layers
from shardwise.engine.spec.optimizers import (
    COUNTERS,
    by_saved_id,
    innermost,
    is_per_tensor,
    library_of,
    optimizers_within,
    per_tensor,
    stepped_by,
)
from shardwise.engine.spec.parallel import Parallel, arrange, data_rank_under
from shardwise.engine.spec.precision import Kind, Precision, group_by_kind, master_dtype
from shardwise.engine.spec.residual import join_master, split_master
from shardwise.engine.spec.units import UnitPlan, plain_name, plan_units, recomputed_modules
from shardwise.engine.storage.flat import ShardedParam, set_data
from shardwise.engine.storage.values import require_host_memory
from shardwise.engine.tensor.sharded import ShardedTensor, local, local_device, own_part, read_full
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.weights.location import Weights
from shardwise.weights.quantized.choice import quantized_parameters
from shardwise.weights.wrappers import unwrap

__all__ = [
    "COUNTERS",
    "EMA",
    "Counters",
    "Item",
    "Kind",
    "Ownership",
    "PackedState",
    "Parallel",
    "Piece",
    "Precision",
    "PreparedUpdate",
    "ShardedParam",
    "ShardedState",
    "ShardedTensor",
    "UnitPlan",
    "Weights",
    "allocate",
    "announce_backwards",
    "arrange",
    "as_copy_of_shard",
    "as_list",
    "as_sharded",
    "averages",
    "await_gradients",
    "before_collective",
    "by_saved_id",
    "clip_grad_norm_",
    "comparing_addresses",
    "compute_dtype",
    "data_rank",
    "data_rank_under",
    "describe",
    "expert_load",
    "feed_forward_layers",
    "forget_past_steps",
    "free",
    "full_parameters",
    "full_state_dict",
    "full_tensors",
    "gathered",
    "give_master",
    "group_by_kind",
    "has_corrupt_shard",
    "hold_weight",
    "ignore_buffers",
    "innermost",
    "is_ignored",
    "is_per_block",
    "is_per_tensor",
    "is_sharded",
    "join",
    "join_master",
    "joined_state",
    "kept_for",
    "library_of",
    "local",
    "local_device",
    "master_dtype",
    "mesh_of",
    "models_of",
    "needs_other_ranks",
    "no_sync",
    "normalize_grads_",
    "offloaded",
    "optimizers_within",
    "options_of",
    "origin_of_nan",
    "own_part",
    "ownership_of",
    "packing",
    "per_tensor",
    "plain_name",
    "plan_units",
    "prepare_step",
    "prepare_update",
    "prepared_updates",
    "publish",
    "quantized_parameters",
    "read_full",
    "recomputed_modules",
    "register_reader",
    "relayout",
    "release_buffers",
    "require_host_memory",
    "require_loadable",
    "run_on_owners",
    "seal_shards",
    "set_data",
    "set_keep_bytes",
    "shard",
    "shard_state",
    "sharded_param_of",
    "sharded_params_in",
    "sharded_state",
    "sharded_tensors_in",
    "split_master",
    "state_of",
    "state_segments",
    "step_alone",
    "stepped_by",
    "strategy_of",
    "sync_point",
    "sync_point_for_step",
    "take_in_changes",
    "unshard",
    "unwrap",
    "vacate",
    "verify_checksums",
    "version_of",
    "with_address",
    "writing",
]
