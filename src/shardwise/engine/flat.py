"""Parameters laid end to end, and this rank's piece of them."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from shardwise.comm import BufferPool, Job
from shardwise.engine.precision import master_dtype
from shardwise.layout.flat import Placement, lay_out

if TYPE_CHECKING:
    from shardwise.engine.model import ShardedModel
    from shardwise.engine.unit import Unit

Stamp = tuple[int, ...]
"""The version of each parameter of a flat. A gathered copy is current while its stamp is."""


class Cut:
    """How a tensor of `shape` is divided among the ranks. Tensors with equal keys line up on every rank."""

    def __init__(self, model: "ShardedModel", name: str, shape: torch.Size, key: Hashable) -> None:
        self.model, self.name, self.shape, self.key = model, name, shape, key


class Slot(Cut):
    """One parameter, however many names it has."""

    values: Tensor
    """This rank's range as a plain 1-D tensor. It shares the parameter's memory and version counter."""

    def __init__(self, flat: "Flat", param: nn.Parameter, name: str, placement: Placement) -> None:
        mesh = flat.model.mesh
        super().__init__(flat.model, name, param.shape, (mesh.grid, placement))
        self.flat, self.param, self.dtype, self.original_class = flat, param, param.dtype, type(param)
        self.offset, self.region = placement.offset, placement.slice_on(mesh.shard)
        self.start, self.stop = placement.range_on(mesh.shard)
        self.local_shape = torch.Size([1] * (param.ndim - 1) + [self.stop - self.start])
        self._strides = torch.empty(self.shape, device="meta").stride()
        self.hooks: OrderedDict[int, Callable[[Tensor], Any]] = OrderedDict()
        """The user's `register_hook`s. They see whole gradients, before the reduce."""
        self.grad: Tensor | None = None
        self.arrived: Tensor | None = None
        """A reduced gradient that becomes `grad` if any rank turns out to have used the parameter."""
        self.tally = 0
        """How many reduces `grad` holds. Ranks that cleared it at different moments disagree."""
        self.torn = False
        """`grad` holds a part of a backward pass that failed."""

    def view_in(self, whole: Tensor) -> Tensor:
        """The parameter within a whole flat buffer."""
        return whole.as_strided(self.shape, self._strides, self.offset)

    def part_of(self, tensor: Tensor) -> Tensor:
        """This rank's range of a tensor of the parameter's whole shape."""
        return tensor.reshape(-1)[self.start : self.stop].view(self.local_shape)

    def forget_gradient(self) -> None:
        self.tally, self.torn = 0, False


class Flat:
    """The parameters of one unit that share their dtypes, and so one buffer and one collective."""

    shard: Tensor

    def __init__(
        self, unit: "Unit", params: dict[nn.Parameter, str], stored: torch.dtype, compute: torch.dtype
    ) -> None:
        self.unit, self.model = unit, unit.model
        self.stored, self.compute = stored, compute
        mesh = self.model.mesh
        self.layout = lay_out([param.numel() for param in params], mesh.shards)
        self.own = self.layout.piece_of(mesh.shard)
        self.slots = [Slot(self, *item, at) for item, at in zip(params.items(), self.layout.placements, strict=True)]
        self.resident: Tensor | None = None
        """The whole buffer, under a strategy that keeps one. If the dtypes agree, `shard` is a view of it."""
        self.inbox: Tensor | None = None
        """Whole gradients that this rank has computed and not yet reduced."""
        self.in_inbox: set[Slot] = set()
        self.gradient_pool = BufferPool(mesh.device)
        self.operation = self.model.coordinator.enrol(self)

    def take_values(self) -> None:
        """Move the parameters' values into the shard, from rank 0 if the model's options say so."""
        mesh, options = self.model.mesh, self.model.options
        if options.resident:
            self.resident = torch.zeros(self.layout.numel, dtype=self.compute, device=mesh.device)
        if self.resident is not None and self.compute == self.stored:
            shard = self.resident[self.own]
        else:
            shard = torch.zeros(self.layout.piece, dtype=self.stored, device=mesh.device)
        if options.broadcast and mesh.team.size > 1:
            whole = self.model.pool.take(self.layout.numel, self.stored)
            if mesh.team.rank == 0:
                whole[self.layout.used :].zero_()
                for slot in self.slots:
                    slot.view_in(whole).copy_(slot.param)
            mesh.broadcast(whole, f"for rank 0's weights of {self.unit.name}")
            shard.copy_(whole[self.own])
        else:
            for slot in self.slots:
                shard[slot.region].copy_(slot.part_of(slot.param).view(-1))
        self._rest_in(shard)

    def promote(self) -> None:
        """Give frozen 16-bit weights the fp32 masters that they need to be trained."""
        if master_dtype(self.stored) != self.stored:
            self.stored = master_dtype(self.stored)
            self._rest_in(self.shard.to(self.stored))

    def _rest_in(self, shard: Tensor) -> None:
        self.shard = shard
        with torch._C.DisableTorchFunctionSubclass():
            for slot in self.slots:
                set_data(slot.param, shard[slot.region].view(slot.local_shape))
                slot.values = slot.param.detach().view(-1)

    def stamp(self) -> Stamp:
        return tuple([slot.values._version for slot in self.slots])

    def gather(self, whole: Tensor) -> Job:
        """Fill `whole`, of any dtype, with all ranks' shards."""
        own = whole[self.own]
        if own.data_ptr() != self.shard.data_ptr():
            own.copy_(self.shard)
        if self.model.options.strategy != "none":
            yield from self.model.mesh.gather(whole, f"for the weights of {self.unit.name}")


def set_data(tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`, past any subclass. The tensor keeps its identity and its version counter."""
    with torch._C.DisableTorchFunctionSubclass():
        Tensor.data.__set__(tensor, data)  # type: ignore[attr-defined]


def flats_of(slots: Sequence[Slot]) -> dict[Flat, list[Slot]]:
    """`slots` by flat, in an order that is the same on every rank."""
    grouped: dict[Flat, list[Slot]] = {}
    for slot in sorted(slots, key=lambda slot: slot.flat.operation):
        grouped.setdefault(slot.flat, []).append(slot)
    return grouped
