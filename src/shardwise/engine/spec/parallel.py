"""The dimensions of a job's ranks, other than the one that shards."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwise.comm import Grid, abort, grid_of, group_size, joining
from shardwise.errors import ShardwiseError


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """How the ranks work together. State is sharded over all ranks of a replica, those of its context groups too.

    Args:
        replicate: How many whole copies of the model the ranks hold (HSDP).
        context: How many neighbouring ranks split each sequence between them. They all pass the same whole batch.
    """

    replicate: int = 1
    context: int = 1

    def __post_init__(self) -> None:
        for field in fields(self):
            if type(size := getattr(self, field.name)) is not int or size < 1:
                raise ShardwiseError(f"Parallel's {field.name} is a whole number of ranks, 1 or more, not {size!r}.")


def arrange(mesh: Any, parallel: Any) -> tuple[Grid, Parallel]:
    """Read `shard`'s two options. The replicas go into the grid, so that each size is kept in one place."""
    if isinstance(parallel, DeviceMesh) and mesh is None:
        mesh, parallel = parallel, None
    if not isinstance(parallel := Parallel() if parallel is None else parallel, Parallel):
        raise ShardwiseError(f"parallel is a shardwise.Parallel, such as Parallel(context=2), not {parallel!r}.")
    grid = grid_of(mesh)
    ranks, in_mesh = len(grid.ranks), {"replicate": len(grid.rows), "context": grid.context}
    # A joiner is alone, and a job that starts again may have lost ranks. Both make do with the ranks that there are.
    makes_do = joining() or abort.connect_seconds() is not None or isinstance(mesh, Grid)
    for name, theirs in in_mesh.items():
        size = getattr(parallel, name)
        if 1 < size != theirs > 1:
            raise ShardwiseError(f"The mesh has {name}={theirs}, and parallel has {name}={size}. Leave one out.")
        if ranks % size and not makes_do:
            raise ShardwiseError(f"Parallel({name}={size}) does not divide the number of ranks, {ranks}.")
    if parallel.replicate > 1 and ranks % parallel.replicate == 0:
        grid = grid.in_replicas(parallel.replicate)
    return replace(grid, context=1), Parallel(context=max(parallel.context, in_mesh["context"]))


def data_rank_under(options: Mapping[str, Any]) -> tuple[int, int]:
    """What `data_rank` will be for a model that is sharded with these options, for a loader that is made before it."""
    grid, parallel = arrange(options.get("mesh"), options.get("parallel"))
    size = group_size(parallel.context, len(grid.ranks))
    return grid.ranks.index(dist.get_rank()) // size, len(grid.ranks) // size
