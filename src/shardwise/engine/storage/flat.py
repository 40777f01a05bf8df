"""Parameters laid end to end, and this rank's shard of them.

Throughout the engine, a `parameter` is the user's `nn.Parameter`, and a `param` is the `ShardedParam` behind it.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from shardwise.comm import AsyncOp, BufferPool, Mesh
from shardwise.engine.spec.precision import Kind
from shardwise.engine.spec.residual import join_master, split_master
from shardwise.engine.storage.context import ModelContext
from shardwise.engine.storage.journal import Journal
from shardwise.engine.storage.values import Memory, Owners, Record
from shardwise.layout.flat import Placement, blocks_in, lay_out

Versions = tuple[int, ...]
"""The version of each parameter of a flat. A gathered copy is current while they stay as they were."""


class GradRows(NamedTuple):
    """A part of a parameter's gradient: `values[i]` is to be added to its row `ids[i]`."""

    param: "ShardedParam"
    ids: Tensor
    values: Tensor


class Runtime(Protocol):
    """All that tensors and autograd ask of the layer above them. `Coordinator` implements it."""

    backward_pending: bool
    may_defer: bool
    journal: Journal

    def in_pass(self) -> bool: ...
    def unsharded_weight(self, param: "ShardedParam") -> Tensor: ...
    def unsharded_buffer(self, flat: "FlatParam") -> tuple[Tensor, Versions]: ...
    def before_read(self, flat: "FlatParam") -> None: ...
    def has_grad_bucket(self, flat: "FlatParam") -> bool: ...
    def receive_grads(
        self, flat: "FlatParam", grads: dict["ShardedParam", Tensor], rows: Sequence[GradRows], bucket: Tensor | None
    ) -> None: ...
    def await_gradients(self, *, on_every_rank: bool = False) -> None: ...
    def sync_point(self, call: str) -> None: ...
    def meet(self, call: str) -> bool: ...
    def note_weights_written(self, params: Sequence["ShardedParam"]) -> None: ...
    def note_edit(self, params: Sequence["ShardedParam"], scalars: Sequence[Tensor] = ()) -> None: ...
    def note_cleared(self, param: "ShardedParam") -> None: ...
    def discard_unsharded(self, flat: "FlatParam") -> None: ...


@dataclass(eq=False)
class ShardSpec:
    """How a tensor is divided among the ranks: as a parameter is, a part of one, or several end to end."""

    param: "ShardedParam"
    key: Hashable
    """Tensors with equal keys line up on every rank."""
    numel: int
    ranges: list[tuple[int, int]]
    """Which elements of the flattened tensor this rank has."""
    offset: int = 0
    """Where the tensor starts within `param`."""
    is_per_block: bool = False
    """It has an element for each block of `param`, and not for each element."""

    def per_block(self) -> "ShardSpec":
        ranges = [(blocks_in(start), blocks_in(stop)) for start, stop in self.ranges]
        return ShardSpec(self.param, (self.key, "blocks"), blocks_in(self.numel), ranges, is_per_block=True)

    def narrow(self, offset: int, numel: int) -> "ShardSpec":
        ((start, stop),) = self.ranges
        own = min(max(start - offset, 0), numel), min(max(stop - offset, 0), numel)
        return ShardSpec(self.param, (self.key, offset, numel), numel, [own], self.offset + offset, self.is_per_block)

    def region_in(self, outer: "ShardSpec") -> slice:
        """Where this rank's elements lie among those that it has of a tensor that this one was narrowed from."""
        ((start, stop),) = self.ranges
        first = max(self.offset + start - outer.offset - outer.ranges[0][0], 0)
        return slice(first, first + stop - start)

    def parts_of(self, full: Tensor) -> list[Tensor]:
        """This rank's ranges of a full tensor. In a real view of complex numbers, each element is a pair."""
        rows = full.reshape(self.numel, -1 if self.numel else 1)
        return [rows[start:stop].reshape(-1) for start, stop in self.ranges]

    def gather(self, own: Tensor, shape: Sequence[int], what: str) -> Tensor:
        """Collective. The full tensor, of which each rank has its ranges in `own`, on the mesh's device."""
        mesh = self.param.flat.mesh
        full = torch.zeros(shape, dtype=own.dtype, device=mesh.device)
        parts = self.parts_of(full)
        for part, values in zip(parts, own.split([len(part) for part in parts]), strict=True):
            part.copy_(values)
        if full.numel():  # One rank has each byte and the others have zeros, so the maximum is exact in every dtype.
            mesh.combine(full.view(-1).view(torch.uint8), what, maximum=True)
        return full


class ShardedParam:
    """One parameter, however many names it has."""

    def __init__(self, flat: "FlatParam", index: int, parameter: nn.Parameter, name: str) -> None:
        self.flat, self.index, self.context, self.parameter, self.name = flat, index, flat.context, parameter, name
        self.original_class, self.shape, self.dtype = type(parameter), parameter.shape, parameter.dtype
        self.strides = torch.empty(self.shape, device="meta").stride()
        self.spec = ShardSpec(self, None, self.shape.numel(), [])
        self.values = torch.empty(0, device="meta" if flat.mesh.device.type == "meta" else "cpu")
        """This rank's range, 1-D. It stays one object wherever its memory moves, and its version counts all changes."""
        self.residual: Tensor | None = None
        """The low halves of its masters, if `values` are only the high ones."""
        self.hooks: OrderedDict[int, Callable[[Tensor], Any]] = OrderedDict()
        """The user's `register_hook`s. They see this rank's full gradient, before the reduce."""
        self.aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """The sharded views of it that users hold, such as `.data`, by `id`."""
        self.is_captured = False
        """A running `torch.autograd.grad` is to return this rank's own full gradient for it, which is not reduced."""
        self.stand_in: nn.Parameter | None = None
        """The plain parameter that takes its place inside `gathered`."""
        self.whole: ShardedParam = self
        """Itself, unless it is a `PartParam`."""

    def place(self, placement: Placement) -> None:
        """Take this rank's range in a new layout, with no gradient."""
        mesh = self.flat.mesh
        self.offset, self.region = placement.offset, placement.slice_on(mesh.shard)
        self.start, self.stop = placement.range_on(mesh.shard)
        self.spec.key, self.spec.ranges = (mesh.grid, placement), [(self.start, self.stop)]
        self.key = hash((self.flat.operation, self.index))
        self.record = self.new_record(self.spec, Memory((self.values,)), is_weight=True)
        self.grad: Tensor | None = None
        self.reduces_in_grad = 0
        """Ranks that cleared `grad` at different moments disagree on this."""
        self.grad_is_partial = False
        """`grad` holds a part of a backward pass that failed."""

    def new_record(self, spec: ShardSpec, memory: Memory, *, is_weight: bool = False) -> Record | None:
        """For a tensor that is cut like this parameter, or like a part of it. A job of one rank needs none."""
        mesh, journal = self.flat.mesh, self.flat.runtime.journal
        if mesh.host_group.size == 1:
            return None
        row = range(mesh.replica * mesh.shards, (mesh.replica + 1) * mesh.shards)
        placement = self.flat.layout.placements[self.index]
        owners = Owners(placement.per_block() if spec.is_per_block else placement, row, spec.offset, spec.numel)
        return journal.add(Record(journal.number_of(self.context), self.key, owners, mesh.device, memory, is_weight))

    def point_at(self, values: Tensor, residual: Tensor | None) -> None:
        set_data(self.values, values)
        self.residual = residual
        if self.record is not None:
            self.record.memory = Memory((self.values,), residual)

    def view_in(self, buffer: Tensor) -> Tensor:
        """The parameter within a buffer for the whole flat."""
        return buffer.as_strided(self.shape, self.strides, self.offset)

    def part_of(self, full: Tensor) -> Tensor:
        """This rank's range of a tensor of the parameter's shape."""
        return full.reshape(-1)[self.start : self.stop]

    def master(self) -> Tensor:
        """`values`, or with a residual a copy of them in fp32."""
        return self.values.detach() if self.residual is None else join_master(self.values, self.residual)

    def set_master(self, master: Tensor) -> None:
        if self.residual is None:
            self.values.copy_(master)
        else:
            split_master(master, self.values, self.residual)

    def apply_hooks(self, grad: Tensor) -> Tensor:
        for hook in list(self.hooks.values()):
            result = hook(grad)
            grad = grad if result is None else result
        return grad


class FlatParam:
    """The parameters of one unit that share their dtypes, and so one buffer and one collective."""

    shard: Tensor
    """This rank's part: the masters, or with a residual their bf16 halves."""
    runtime: Runtime
    operation: int
    """The number of its reduce. That of its unit's gather is `gather_operation`."""
    narrow_operation: int
    """The number of its reduce in `narrow_dtype`."""
    gather_operation: int
    keeps_bucket = False
    """Its reduce waits for the step's last backward, as under ZeRO-1."""
    part: "FlatParam | None" = None
    """The `PartFlat` through which passes use it, while tensor or expert parallelism divides it."""

    def __init__(self, context: ModelContext, unit_name: str, names: dict[nn.Parameter, str], kind: Kind) -> None:
        self.context, self.unit_name, self.mesh = context, unit_name, context.mesh
        self.is_trained, self.master_dtype, self.compute_dtype = kind
        self.uncast_dtype = self.master_dtype
        self.params = [ShardedParam(self, index, *item) for index, item in enumerate(names.items())]
        self.whole: FlatParam = self
        """Itself, unless it is a `PartFlat`."""

    def lay_out(self, mesh: Mesh) -> None:
        """Shard it over `mesh`. It has no memory until `allocate`."""
        self.mesh = mesh
        self.layout = lay_out([param.shape.numel() for param in self.params], mesh.shards)
        self.own = self.layout.piece_of(mesh.shard)
        narrow = self.context.options.precision.narrow_dtype(self.master_dtype, self.compute_dtype)
        self.narrow_dtype = narrow if mesh.all_to_all else None
        """What a bucket is kept and sent in while it holds no sum, if that is narrower than `reduce_dtype`."""
        for param, placement in zip(self.params, self.layout.placements, strict=True):
            param.place(placement)
        cuts = sorted({0, self.layout.piece, *(at for p in self.params for at in (p.region.start, p.region.stop))})
        self._lengths = [stop - start for start, stop in pairwise(cuts)]
        self._parts = {p: cuts.index(p.region.start) for p in self.params if p.start < p.stop}
        self.residual: Tensor | None = None
        self._resident: Tensor | None = None
        self.reduces = 0
        """Since the last optimizer step. It is equal on all ranks, whatever the user does to the gradients."""
        self.grad_pool = BufferPool(mesh.device, on_host=self.context.on_host)

    @property
    def defers_reduce(self) -> bool:
        """Whether this backward leaves its gradients in their bucket."""
        context = self.context
        return (
            context.no_sync_depth > 0 or (self.keeps_bucket and context.expects_more_backwards)
        ) and self.runtime.may_defer

    @property
    def grad_dtype(self) -> torch.dtype:
        return self.context.options.precision.gradient_dtype(self.master_dtype)

    @property
    def reduce_dtype(self) -> torch.dtype:
        return self.context.options.precision.reduce_dtype(self.master_dtype)

    @property
    def needs_residual(self) -> bool:
        return self.is_trained and self.context.options.precision.has_residual(self.master_dtype, self.compute_dtype)

    def new_grad_bucket(self, *, narrow: bool = True, keep_large: bool = True) -> Tensor:
        """In `narrow_dtype` if there is one and `narrow` allows it, or else in `reduce_dtype`."""
        pool, numel = self.context.pool, self.layout.numel
        if not narrow or self.narrow_dtype is None:
            return pool.take(numel, self.reduce_dtype, keep_large=keep_large)
        if self.defers_reduce:  # It will most likely be widened. Its memory then fits the next flat's wide bucket.
            return pool.take(2 * numel, self.narrow_dtype, keep_large=keep_large)[:numel]
        return pool.take(numel, self.narrow_dtype, keep_large=keep_large)

    def resident(self) -> Tensor:
        """The buffer for the whole flat, under a strategy that keeps one. Where it can be, `shard` is a view of it."""
        if self._resident is None:
            with torch.inference_mode(False):
                self._resident = torch.empty(self.layout.numel, dtype=self.compute_dtype, device=self.mesh.device)
        return self._resident

    def master(self) -> Tensor:
        """This rank's shard in `master_dtype`. It is a copy only if there is a residual."""
        return self.shard if self.residual is None else join_master(self.shard, self.residual)

    @torch.inference_mode(False)
    def store(self, master: Tensor) -> None:
        """Make `master`, from any device, this rank's shard, in new memory of the kind that the options ask for."""
        self.context.before_moving()
        self.allocate()
        if self.residual is None:
            self.shard.copy_(master)
        else:
            split_master(master, self.shard, self.residual)
        self.runtime.journal.after_move(records_of(self.params))

    def allocate(self) -> None:
        """Give the shard new memory, with no values yet."""
        context, piece = self.context, self.layout.piece
        dtype = self.compute_dtype if self.needs_residual else self.master_dtype
        self.clear()
        is_resident = context.options.resident and self.part is None
        is_in_resident = is_resident and not context.on_host and dtype == self.compute_dtype
        self.shard = self.resident()[self.own] if is_in_resident else context.new_shard(piece, dtype)
        self.residual = context.new_shard(piece, torch.int16) if self.needs_residual else None
        for param in self.params:
            param.point_at(self.shard[param.region], None if self.residual is None else self.residual[param.region])

    def clear(self) -> None:
        """Let go of the weights' memory, gathered copies included."""
        self.shard, self.residual, self._resident = self.params[0].values.new_empty(0), None, None
        self.runtime.discard_unsharded(self)
        self.runtime.journal.before_move(records_of(self.params))
        for param in self.params:
            param.point_at(self.shard, None)

    def parts_of(self, shard: Tensor) -> dict[ShardedParam, Tensor]:
        """Each parameter's range in a tensor like `shard`. They are not views, whose base would keep it alive."""
        parts = shard.unsafe_split_with_sizes(self._lengths)
        return {p: parts[self._parts[p]] if p in self._parts else shard.new_empty(0) for p in self.params}

    def versions(self) -> Versions:
        return tuple([param.values._version for param in self.params])

    def gather(self, buffer: Tensor, shard: Tensor) -> AsyncOp:
        """Fill `buffer`, of any dtype, with all ranks' `shard`."""
        own = buffer[self.own]
        if own.data_ptr() != shard.data_ptr():
            own.copy_(shard, non_blocking=True)
        if self.context.options.gathers:
            yield from self.mesh.gather(buffer, f"for the weights of {self.unit_name}")

    def label(self, buffer: Tensor, versions: Versions) -> None:
        """Note on a gathered buffer what it holds, so that `origin_of` knows any view of it."""
        vars(buffer.untyped_storage())["_shardwise_origin"] = weakref.ref(self), versions

    def param_at(self, offset: int) -> ShardedParam:
        return next((p for p in self.params if p.offset <= offset < p.offset + p.shape.numel()), self.params[0])


def origin_of(tensor: Tensor) -> tuple[FlatParam, Versions] | None:
    """If `tensor` views a gathered buffer: its flat, and the versions that were gathered."""
    try:
        label = tensor.untyped_storage().__dict__.get("_shardwise_origin")
    except NotImplementedError:  # A sparse tensor, or one within a torch.func transform, has no storage.
        return None
    return (flat, label[1]) if label and (flat := label[0]()) else None


def set_data(tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`, past any subclass. The tensor keeps its identity and its version counter."""
    with torch._C.DisableTorchFunctionSubclass():
        Tensor.data.__set__(tensor, data)  # type: ignore[attr-defined]


def records_of(params: Iterable[ShardedParam]) -> list[Record]:
    return [param.record for param in params if param.record is not None]


def flats_of(params: Sequence[ShardedParam]) -> dict[FlatParam, list[ShardedParam]]:
    """`params` by flat, in an order that is the same on every rank."""
    grouped: dict[FlatParam, list[ShardedParam]] = {}
    for param in sorted(params, key=lambda param: param.flat.operation):
        grouped.setdefault(param.flat, []).append(param)
    return grouped
