"""The ranks of one model, as a grid of replicas by shards, with the communicators between them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwise.comm.all_to_all import AllToAllReduce, first_level_size
from shardwise.comm.communicators import Communicator, open_communicator
from shardwise.comm.host_group import HostGroup
from shardwise.comm.identity import host_id
from shardwise.comm.parallel_group import ParallelGroup
from shardwise.comm.streams import AsyncOp, finish
from shardwise.errors import ShardwiseError
from shardwise.layout.parts import Groups

_DIMENSIONS = ("replicate", "shard", "expert", "context", "tensor")


@dataclass(frozen=True)
class Grid:
    """Job ranks. Each row holds one whole copy of the model."""

    rows: tuple[tuple[int, ...], ...]
    nccl: bool
    sizes: dict[str, int] = field(default_factory=dict, compare=False)
    """Those of a DeviceMesh's dimensions. The ranks that share a batch are neighbours in `ranks`."""

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(rank for row in self.rows for rank in row)

    def unsharded(self) -> "Grid":
        return self.in_replicas(len(self.ranks))

    def in_replicas(self, count: int) -> "Grid":
        ranks, shards = self.ranks, len(self.ranks) // count
        return Grid(tuple(ranks[at : at + shards] for at in range(0, len(ranks), shards)), self.nccl)


def grid_of(mesh: Any) -> Grid:
    """Read `shard`'s `mesh` option."""
    if isinstance(mesh, Grid):
        return mesh
    rows: Sequence[Sequence[int]]
    sizes: dict[str, int] = {}
    if isinstance(mesh, DeviceMesh):
        names = mesh.mesh_dim_names or ()
        if mesh.ndim == 1 and not set(names) & set(_DIMENSIONS[2:]):
            rows = [mesh.mesh.tolist()]
        elif names and set(names) <= set(_DIMENSIONS):
            sizes = dict(zip(names, mesh.mesh.shape, strict=True))
            ordered = mesh.mesh.permute([names.index(name) for name in _DIMENSIONS if name in names])
            rows = ordered.reshape(sizes.get("replicate", 1), -1).tolist()
        else:
            raise ShardwiseError(
                f"The mesh has {mesh.ndim} dimensions named {names}. Pass a 1-D mesh, or one whose mesh_dim_names are "
                'among "replicate", "shard", "context", "tensor" and "expert".'
            )
    elif mesh is None or isinstance(mesh, dist.ProcessGroup):
        rows = [dist.get_process_group_ranks(mesh or dist.group.WORLD)]
    elif isinstance(mesh, int) and mesh == dist.GroupMember.NON_GROUP_MEMBER:
        rows = []
    else:
        raise ShardwiseError(f"mesh must be a process group or a DeviceMesh, not {type(mesh).__name__}.")
    if not any(dist.get_rank() in row for row in rows):
        raise ShardwiseError(f"Rank {dist.get_rank()} is not in the mesh. Call shard only on the mesh's ranks.")
    group = mesh.get_group(0) if isinstance(mesh, DeviceMesh) else mesh
    backend = str(dist.get_backend(group))
    wants_nccl = "nccl" in backend or "gloo" not in backend  # A group that names no back end has NCCL for GPUs.
    return Grid(tuple(map(tuple, rows)), nccl=wants_nccl and dist.is_nccl_available(), sizes=sizes)


def hosts_of(host_group: HostGroup) -> list[str]:
    """The host of each of its ranks. Collective the first time."""
    if hosts_of not in host_group.shared:
        host_group.shared[hosts_of] = host_group.exchange(host_id())
    return host_group.shared[hosts_of]


class Mesh:
    """Gathers and reduces have a communicator each, so that they overlap."""

    all_to_all: AllToAllReduce | None = None
    """The reduce for 16-bit gradients, if `open_all_to_all` has found one."""

    def __init__(self, grid: Grid, host_group: HostGroup, device: torch.device) -> None:
        self.grid, self.host_group, self.device = grid, host_group, device
        self.replicas, self.shards = len(grid.rows), len(grid.rows[0])
        self.replica, self.shard = divmod(host_group.rank, self.shards)
        row, communicator = grid.rows[self.replica], self._communicator
        self.scatters = self.shards > 1 or self.replicas == 1
        """False if each rank is a replica of its own. A job of one rank runs the collectives of a large one."""
        self._everyone = communicator(grid.ranks, "gather")
        self._gather = communicator(row, "gather") if self.scatters else None
        self._reduce = communicator(row, "reduce") if self.scatters else None
        self._across = communicator([row[self.shard] for row in grid.rows], "reduce") if self.replicas > 1 else None

    def _communicator(self, ranks: Sequence[int], purpose: str) -> Communicator:
        nccl = self.grid.nccl and self.device.type == "cuda"
        return open_communicator(self.host_group, ranks, purpose, self.device, nccl=nccl)

    def open_all_to_all(self) -> None:
        """Collective. Every replica gets one or none does, as all ranks agree on the dtype in which a flat travels."""
        if not self.scatters:
            return
        by_rank = dict(zip(self.host_group.ranks, hosts_of(self.host_group), strict=True))
        hosts = [by_rank[rank] for rank in self.grid.ranks]
        sizes = [first_level_size(hosts[at : at + self.shards]) for at in range(0, len(hosts), self.shards)]
        if all(sizes) and (size := sizes[self.replica]):
            row, place = self.grid.rows[self.replica], self.shard % size
            first = self._communicator(row[self.shard - place :][:size], "reduce")
            second = self._communicator(row[place::size], "reduce") if size < self.shards else None
            self.all_to_all = AllToAllReduce(first, second)

    def parallel_group(
        self, kind: str, size: int, stride: int, layout: object, inner: Sequence[ParallelGroup] = ()
    ) -> ParallelGroup:
        """Collective the first time. Its ranks are `stride` apart. All models with an equal `layout` share it."""
        shared, key = self.host_group.shared, (ParallelGroup, kind, stride, layout, self.device.type, self.grid.nccl)
        if key not in shared:
            members = Groups(self.host_group.size, size, stride).members(self.host_group.rank)
            communicator = self._communicator([self.host_group.ranks[member] for member in members], "activations")
            shared[key] = ParallelGroup(self.host_group, kind, members, communicator, self.device, inner)
        return shared[key]

    def gather(self, whole: torch.Tensor, what: str) -> AsyncOp:
        """Fill `whole` from each shard's own piece of it."""
        return self._gather.all_gather(whole, what) if self._gather else iter(())

    def reduce_scatter(self, out: torch.Tensor, whole: torch.Tensor, what: str) -> AsyncOp:
        """Write this replica's sum of this shard's piece of `whole` to `out`. Unless it `scatters`, that is `whole`."""
        return self._reduce.reduce_scatter(out, whole, what) if self._reduce else iter(())

    def connect_pairs(self, *, gathers: bool = False) -> None:
        """Collective, before a `trade`."""
        for communicator in (self._reduce, self._gather if gathers else None):
            if communicator and self.shards > 1:
                communicator.connect_pairs()

    def trade(
        self,
        inbox: torch.Tensor,
        inbox_sizes: list[int],
        outbox: torch.Tensor,
        sizes: list[int],
        what: str,
        *,
        gathers: bool = False,
    ) -> AsyncOp:
        """Send each shard of this replica its `sizes` elements of `outbox`, and fill `inbox` with what they send.

        Either buffer may be longer than that. A trade that `gathers` runs among the gathers, and not the reduces.
        """
        if self.shards == 1:
            return iter(())
        communicator, width = self._gather if gathers else self._reduce, inbox.itemsize
        assert communicator is not None
        inbox, outbox = inbox[: sum(inbox_sizes)].view(torch.uint8), outbox[: sum(sizes)].view(torch.uint8)
        inbox_sizes, sizes = ([size * width for size in each] for each in (inbox_sizes, sizes))
        return communicator.exchange(inbox, inbox_sizes, outbox, sizes, what)

    def sum_replicas(self, out: torch.Tensor, own: torch.Tensor, what: str) -> AsyncOp:
        """Write the sum of `own` over the ranks that have this shard to `out`, which may be the same tensor."""
        assert self._across is not None
        return self._across.sum_into(out, own, what)

    def combine(self, tensor: torch.Tensor, what: str, *, maximum: bool = False) -> None:
        """Add up `tensor` over the shards of one replica, or take its maximum, in place."""
        if self._reduce:
            finish(self._reduce.all_reduce(tensor, what, maximum=maximum))

    def broadcast(self, tensor: torch.Tensor, what: str) -> None:
        """Give every rank rank 0's values of a contiguous `tensor`."""
        if tensor.numel():
            finish(self._everyone.broadcast(tensor.view(-1), what))


class PartMesh(Mesh):
    """Each row has the ranks of one replica that compute with the same parts. It only gathers and reduces in a row."""

    def __init__(self, mesh: Mesh, groups: Groups) -> None:
        self.host_group, self.device = mesh.host_group, mesh.device
        self.groups, self.part = groups, groups.part_of(mesh.shard)
        sharers = [groups.sharers(part) for part in range(groups.size)]
        rows = tuple(tuple(row[shard] for shard in shards) for row in mesh.grid.rows for shards in sharers)
        self.grid, self.replicas, self.shards = Grid(rows, mesh.grid.nccl), len(rows), len(rows[0])
        self.replica, self.shard = mesh.replica * groups.size + self.part, groups.place_of(mesh.shard)
        self.scatters = self.shards > 1
        self._gather, self._reduce = (
            self._communicator(rows[self.replica], purpose) if self.scatters else None
            for purpose in ("gather", "reduce")
        )
