"""Opening the groups of one model's context, tensor and expert parallelism."""

from typing import NamedTuple

from shardwise.comm import EXPERT, Mesh, ParallelGroup, PlaceholderMesh
from shardwise.engine.spec.parallel import Parallel


class ParallelGroups(NamedTuple):
    """Each is None if it would have one rank."""

    tensor: ParallelGroup | None = None
    """Neighbours, so that they share a host."""
    context: ParallelGroup | None = None
    batch: ParallelGroup | None = None
    """The ranks that take one batch: one of the above, or both together."""
    expert: ParallelGroup | None = None
    """Its ranks are spread over the replica, so that neighbours have the shards of one rank's experts."""


def open_groups(mesh: Mesh, parallel: Parallel) -> ParallelGroups:
    """Collective."""
    if isinstance(mesh, PlaceholderMesh):
        return ParallelGroups()
    sizes = parallel.on(mesh.grid)

    def group(kind: str, size: int, stride: int, *inner: ParallelGroup | None) -> ParallelGroup | None:
        layout = size, sizes.context, sizes.tensor
        return mesh.parallel_group(kind, size, stride, layout, list(filter(None, inner))) if size > 1 else None

    tensor = group("tensor", sizes.tensor, 1)
    context = group("context", sizes.context, sizes.tensor, tensor)
    batch = tensor or context
    if tensor and context and (batch := group("context and tensor", sizes.batch, 1, tensor, context)):
        tensor.outer = context.outer = batch
    return ParallelGroups(
        tensor, context, batch, group(EXPERT, sizes.expert, mesh.shards // sizes.expert, tensor, context)
    )
