"""Moving sharded models to other ranks. Their values are the caller's to keep, up to date, and to put back."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.comm import Grid, HostGroup, Mesh
from shardwise.engine.model.per_tensor.update import PreparedUpdate
from shardwise.engine.model.sharded_model import ShardedModel
from shardwise.engine.model.stepping import prepared_updates
from shardwise.engine.spec.optimizers import innermost
from shardwise.engine.storage.flat import ShardedParam, ShardSpec
from shardwise.engine.tensor.parameter import user_attributes
from shardwise.engine.tensor.retyping import promote
from shardwise.engine.tensor.scope import scope
from shardwise.engine.tensor.sharded import Role, make_sharded


def as_copy_of_shard(values: Tensor, param: ShardedParam, shard: int) -> Tensor:
    """1-D `values` as an optimizer sees them on the rank that has shard number `shard`: with the whole shape."""
    placement = param.flat.layout.placements[param.index]
    spec = ShardSpec(param, (param.spec.key, shard), param.spec.numel, [placement.range_on(shard)])
    tensor = make_sharded(values, spec, param.shape, values.device, Role.OTHER)
    vars(tensor).update(user_attributes(param))
    return tensor


def step_alone(optimizer: Optimizer, model: ShardedModel, prepared: PreparedUpdate | None = None) -> None:
    """Make an update that `model`'s ranks have agreed on. Whatever would wait for another rank raises."""
    model.coordinator.is_committed = True
    scope.enter_step(optimizer)
    if prepared is not None:
        prepared_updates[innermost(optimizer)] = prepared
    try:
        optimizer.step()
    finally:
        prepared_updates.clear()
        scope.leave_step(optimizer)
        model.coordinator.is_committed = False


def vacate(models: Sequence[ShardedModel]) -> None:
    """Let go of the shards, and of all that a pass which was cut short has left."""
    for model in models:
        model.coordinator.abandon()
        model.wait_for_readers()
        model.clear()


def relayout(
    models: Sequence[ShardedModel], host_group: HostGroup, rows: Sequence[int], *, nccl: bool, parked: bool
) -> None:
    """Collective: shard vacated models over `host_group`. Each then needs `allocate`.

    Args:
        rows: For each model, how many shards a replica should have, if that divides the ranks. 0 means one replica.
        parked: Keep the shards on the host, whatever the options say.
    """
    for model, row in zip(models, rows, strict=True):
        shards = row if row and host_group.size % row == 0 else host_group.size
        grid = Grid((host_group.ranks,), nccl).in_replicas(host_group.size // shards)
        model.on_host = model.options.offload or parked
        with torch.inference_mode(False):
            model.lay_out(Mesh(grid if model.options.gathers else grid.unsharded(), host_group, model.device))
        model.coordinator.count_model(lockstep=model.options.lockstep, change=1)


def allocate(models: Sequence[ShardedModel], trained: Sequence[bool]) -> None:
    """New shards with no values. `trained` says for each flat whether it has been trained, and so has masters."""
    for flat, is_trained in zip((flat for model in models for flat in model.flats), trained, strict=True):
        flat.allocate()
        if is_trained:
            promote(flat)
        for half in (flat.shard, flat.residual):
            if half is not None:
                half.zero_()  # For its padding.
        torch.autograd.graph.increment_version([param.values for param in flat.params])
