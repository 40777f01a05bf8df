"""The dimensions of a job's ranks, other than the one that shards."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwise.comm import Grid, abort, grid_of, joining
from shardwise.errors import ShardwiseError
from shardwise.layout.dimensions import Sizes, fitted_sizes


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """How the ranks work together. State is sharded over all ranks of a replica, those of its groups too.

    Args:
        replicate: How many whole copies of the model the ranks hold (HSDP).
        context: How many ranks split each sequence between them. They all pass the same whole batch.
        tensor: How many neighbouring ranks divide each layer's weights. They all pass the same whole batch.
        expert: Over how many ranks a mixture's experts are dealt. It divides the ranks of a replica, and adds none.
    """

    replicate: int = 1
    context: int = 1
    tensor: int = 1
    expert: int = 1

    def __post_init__(self) -> None:
        for field in fields(self):
            if type(size := getattr(self, field.name)) is not int or size < 1:
                raise ShardwiseError(f"Parallel's {field.name} is a whole number of ranks, 1 or more, not {size!r}.")

    def on(self, grid: Grid) -> Sizes:
        """The groups' sizes on these ranks, of which there may be fewer since some were lost."""
        return fitted_sizes(Sizes(self.context, self.tensor, self.expert), len(grid.ranks), len(grid.rows[0]))


def arrange(mesh: Any, parallel: Any) -> tuple[Grid, Parallel]:
    """Read `shard`'s two options. The replicas go into the grid, so that each size is kept in one place."""
    if isinstance(parallel, DeviceMesh) and mesh is None:
        mesh, parallel = parallel, None
    if not isinstance(parallel := Parallel() if parallel is None else parallel, Parallel):
        raise ShardwiseError(f"parallel is a shardwise.Parallel, such as Parallel(context=2), not {parallel!r}.")
    grid = grid_of(mesh)
    ranks, in_mesh, sizes = len(grid.ranks), grid.sizes | {"replicate": len(grid.rows)}, {}
    # A joiner is alone, and a job that starts again may have lost ranks. Both make do with the ranks that there are.
    makes_do = joining() or abort.connect_seconds() is not None or isinstance(mesh, Grid)
    for name, size in vars(parallel).items():
        if 1 < size != (theirs := in_mesh.get(name, 1)) > 1:
            raise ShardwiseError(f"The mesh has {name}={theirs}, and parallel has {name}={size}. Leave one out.")
        if ranks % size and not makes_do:
            raise ShardwiseError(f"Parallel({name}={size}) does not divide the number of ranks, {ranks}.")
        sizes[name] = max(size, in_mesh.get(name, 1))
    if parallel.replicate > 1 and ranks % parallel.replicate == 0:
        grid = grid.in_replicas(parallel.replicate)
    wanted = Sizes(sizes["context"], sizes["tensor"], sizes["expert"])
    if not makes_do and (misfit := wanted.misfit(ranks, len(grid.rows[0]))):
        raise ShardwiseError(misfit)
    return replace(grid, sizes={}), Parallel(**wanted._asdict())


def around_tensor_group(mesh: Any, parallel: Any, own: tuple[int, ...]) -> tuple[Grid, Parallel]:
    """As `arrange`, for a model that torch has split over the ranks `own`. As for FSDP2, `mesh` may be the others."""
    grid, parallel = arrange(mesh, parallel)
    if set(grid.ranks) & set(own) != set(own) and len(grid.ranks) * len(own) == dist.get_world_size():
        grid = grid_of(None).in_replicas(len(grid.rows))
    first = grid.ranks.index(dist.get_rank()) // len(own) * len(own)
    if parallel.tensor not in (1, len(own)) or grid.ranks[first : first + len(own)] != own:
        raise ShardwiseError(
            f"parallelize_module has split this model over ranks {own}, which must be neighbours, and as many as any "
            "Parallel(tensor=N) says. Make the tensor dimension the last of its mesh."
        )
    return grid, replace(parallel, tensor=len(own))


def data_rank_under(options: Mapping[str, Any]) -> tuple[int, int]:
    """What `data_rank` will be for a model that is sharded with these options, for a loader that is made before it."""
    grid, parallel = arrange(options.get("mesh"), options.get("parallel"))
    size = parallel.on(grid).batch
    return grid.ranks.index(dist.get_rank()) // size, len(grid.ranks) // size
