"""A tensor that has the whole shape, and holds only this rank's elements: a weight, a gradient, optimizer state."""

import zlib
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardwise.engine.storage.flat import ShardedParam, ShardSpec, set_data
from shardwise.engine.storage.reader import UnreadableError
from shardwise.engine.storage.values import Memory, Record, require_host_memory
from shardwise.engine.tensor.scope import scope
from shardwise.errors import ShardwiseError

_pickled: WeakValueDictionary[object, torch.UntypedStorage] = WeakValueDictionary()


class Role(Enum):
    WEIGHT = auto()
    GRADIENT = auto()
    OTHER = auto()


class NeedsFullTensorError(ShardwiseError):
    """An operation cannot be computed from the shards."""


class ShardedTensor(Tensor):
    """A wrapper subclass. Its `__torch_dispatch__` is in `dispatch`.

    Its `device` is the model's, even if its elements are offloaded. In an optimizer's step it is theirs.
    """

    _local: Tensor
    """This rank's elements, plain and 1-D."""
    _spec: ShardSpec
    _shape: torch.Size
    _dtype: torch.dtype
    _device: torch.device
    _role: Role
    _record: Record | None = None
    """Without one, as for a gradient, the whole tensor can be had only by a collective."""
    _is_reinterpreted = False
    """It is a view in another dtype than its record's."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._shape

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device if scope.optimizer is None else self._local.device

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """As for a plain tensor, earlier views keep the old values."""
        self.require_like(value)
        param = self._spec.param
        if self._role is Role.GRADIENT:
            param.flat.runtime.note_edit([param])
        else:
            param.context.before_update()
        can_share = (
            type(value) is ShardedTensor and value._spec.key == self._spec.key and value._role is not Role.WEIGHT
        )
        source: Any = value if can_share else torch.empty_like(self).copy_(value.detach())
        if source._role is Role.GRADIENT:
            param.flat.runtime.await_gradients()
        self._local, self._record = source._local, None if self._role is Role.GRADIENT else source._record

    def require_like(self, value: Tensor) -> None:
        is_alike = value.dtype in (self.dtype, self._dtype) and value.device in (self._device, self._local.device)
        if value.shape != self.shape or not is_alike:
            raise ShardwiseError(
                f"A sharded tensor for {self._spec.param.name} cannot be given another shape, dtype or device. Do that "
                "before shard, or after shardwise.unshard(model). To cast weights, call their module's to(dtype)."
            )

    def elements(self) -> Tensor:
        """`_local`, unless that has only a part of each element's bits."""
        return self._local

    def unsharded(self, doing: str) -> Tensor:
        """The full tensor, for a use that goes past torch's dispatcher. Only weights can give it."""
        refuse(self, doing)

    def narrowed(self, spec: ShardSpec, shape: torch.Size) -> "ShardedTensor":
        """A view of this tensor, of the elements that `spec` describes."""
        local = self._local if spec is self._spec else self._local[spec.region_in(self._spec)]
        view = make_sharded(local, spec, shape, self._device, self._role)
        view._record, view._is_reinterpreted = self._record, self._is_reinterpreted
        return view

    def for_reading(self, doing: str) -> Tensor:
        """The full tensor, on its own device, for a use that records no gradient."""
        return read_full(self, doing=doing).to(self.device).requires_grad_(self.requires_grad)

    def numpy(self, **kwargs: Any) -> Any:
        array = self.for_reading("numpy()").numpy(**kwargs)
        array.flags.writeable = False  # It is a copy, so an edit would be lost.
        return array

    def tolist(self) -> Any:
        return self.for_reading("tolist()").tolist()

    def data_ptr(self) -> int:
        refuse(self, "A native kernel, or other code that calls data_ptr(),")

    def __dlpack__(self, **kwargs: Any) -> NoReturn:
        refuse(self, "DLPack")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"This rank's slice of {self._spec.param.name} {list(self._shape)}: {self._local!r}"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __deepcopy__(self, memo: Any) -> Tensor:
        """As in torch, tensors that share their memory give copies that share theirs."""
        if (key := _memory_key(self)) not in memo:
            memo[key] = self.detach().clone()
        return memo[key].view(self._shape).detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return to_pickle(self).requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def make_wrapper(kind: Any, spec: ShardSpec, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    tensor: Any = Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device, storage_size=0)
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # A native kernel would otherwise follow a null pointer.
    tensor._spec, tensor._shape, tensor._dtype, tensor._device = spec, shape, dtype, device
    return tensor


def make_sharded(local: Tensor, spec: ShardSpec, shape: torch.Size, device: torch.device, role: Role) -> ShardedTensor:
    tensor = make_wrapper(ShardedTensor, spec, shape, local.dtype, device)
    tensor._local, tensor._role = local, role
    return tensor


def sharded_like(param: ShardedParam, local: Tensor, role: Role = Role.OTHER) -> ShardedTensor:
    return make_sharded(local, param.spec, param.shape, param.context.device, role)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a sharded weight, gradient or optimizer state, as a plain tensor that shares its memory.

    Its shape is `(1, ..., 1, n)`. Any other tensor is returned as it is.
    """
    alias = own_part(tensor)
    # A write to it gives no warning, so this call is the warning. An optimizer's step has given one already.
    if isinstance(tensor, ShardedTensor) and tensor._role is not Role.GRADIENT and scope.optimizer is None:
        flat = tensor._spec.param.flat
        flat.context.before_lending(flat)
        alias = _with_own_storage(alias)
        storage = alias.untyped_storage()
        flat.context.lent[flat, id(storage)] = storage
        if tensor._role is Role.WEIGHT:
            flat.context.raw_aliases[flat][id(storage)] = storage
    return alias


def _with_own_storage(tensor: Tensor) -> Tensor:
    """The same memory and version counter, in a new storage object.

    That object lives for as long as anything made from the result does: a view, its `.data` or a NumPy array.
    """
    start = int(tensor.storage_offset()) * tensor.itemsize if tensor.numel() else 0
    storage = tensor.untyped_storage()[start : start + tensor.nbytes]
    with torch.inference_mode(tensor.is_inference()):
        alias = tensor.detach()
        alias.data = tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
    return alias


def own_part(tensor: Tensor) -> Tensor:
    """`local`, for a caller that only reads, or that has announced its writes."""
    if not isinstance(tensor, ShardedTensor):
        return tensor
    flat = tensor._spec.param.flat
    if tensor._role is Role.GRADIENT:
        flat.runtime.await_gradients()
    if tensor._record is not None and tensor._record.value is not None:
        flat.runtime.journal.has_raw_aliases = True
    alias = tensor._local.view(*[1] * (len(tensor._shape) - 1), len(tensor._local))
    if tensor._role is Role.WEIGHT:
        flat.context.raw_aliases.setdefault(flat, WeakValueDictionary())[id(alias)] = alias
    return alias


def local_device(tensor: Tensor) -> torch.device:
    """Where this rank's part is. `local` would hand out its memory, after which any write to it must be feared."""
    return (tensor._local if isinstance(tensor, ShardedTensor) else tensor).device


def is_readable(tensor: ShardedTensor) -> bool:
    """Whether one rank can get all of it alone."""
    record = tensor._record
    if record is None or not record.is_split:
        return tensor._spec.param.flat.mesh.shards == 1 and tensor._role is not Role.GRADIENT and not scope.optimizer
    return record.value is not None and not tensor._is_reinterpreted


def read_full(tensor: Tensor, dtype: torch.dtype | None = None, *, doing: str = "Saving it") -> Tensor:
    """A plain copy of the full tensor on the host. The other ranks make no call for it."""
    if not isinstance(tensor, ShardedTensor):
        return tensor.detach().to("cpu", dtype, copy=True)
    record, param, dtype = tensor._record, tensor._spec.param, dtype or tensor._dtype
    param.context.require_sharded()
    if not is_readable(tensor):
        refuse(tensor, doing)
    require_host_memory(tensor._shape.numel() * dtype.itemsize)
    with torch.no_grad(), torch.inference_mode(False):
        if record is None or not record.is_split:
            return tensor.elements().detach().to("cpu", dtype, copy=True).view(tensor._shape)
        try:
            part = part_of_record(tensor)(param.flat.runtime.journal.reader.read(record, dtype))
            return part.clone() if part.numel() < record.owners.numel else part.data
        except UnreadableError as error:
            raise ShardwiseError(
                f"{doing} needs all of a tensor for {param.name}, and the other ranks have not computed their parts of "
                f"it. Compute it on every rank, and call shardwise.join(model) on all before you read it. {error}"
            ) from None


def part_of_record(tensor: ShardedTensor) -> Callable[[Tensor], Tensor]:
    """From all the elements of its record to the tensor, which may be a view of only some."""
    assert tensor._record is not None
    start, shape = tensor._spec.offset - tensor._record.owners.offset, tensor._shape
    return lambda full: full[start : start + shape.numel()].view(shape)


def record_of_new(tensor: ShardedTensor, like: ShardedTensor) -> Record | None:
    """Give a tensor in new memory a record, with no value yet."""
    if like._record is not None and not like._is_reinterpreted:
        tensor._record = like._spec.param.new_record(like._spec, Memory((tensor._local,)))
    return tensor._record


def _memory_key(tensor: ShardedTensor) -> tuple[object, ...]:
    """It is equal for tensors with the same elements in the same memory, such as tied weights."""
    spec, own = tensor._spec, tensor._local
    memory = spec.param if tensor._role is Role.WEIGHT else own.untyped_storage()
    return id(memory), own.storage_offset(), spec.offset, spec.numel, tensor._dtype, type(tensor)


def to_pickle(tensor: ShardedTensor) -> Tensor:
    """Tied tensors share a storage for as long as the pickler has it, and so are saved once."""
    key = _memory_key(tensor), version_of(tensor), _identity(tensor)
    if (storage := _pickled.get(key)) is None:
        storage = _pickled[key] = read_full(tensor).untyped_storage()
        vars(storage)["_shardwise_source"] = tensor  # So that the `id` in its key is not used again.
    return torch.empty(0, dtype=tensor._dtype, device="cpu").set_(storage).view(tensor._shape)


def version_of(tensor: ShardedTensor) -> int:
    if tensor._role is Role.WEIGHT:
        return tensor._spec.param.values._version
    return 0 if tensor._local.is_inference() else tensor._local._version


def full_copy(tensor: ShardedTensor) -> Tensor:
    """A plain copy of the full tensor: by a collective if all ranks are making it, and otherwise alone."""
    if not meet_for("a full copy", [tensor]):
        return read_full(tensor, doing="This operation").to(tensor.device)
    spec = tensor._spec
    return spec.gather(tensor.elements(), tensor._shape, f"for all of {spec.param.name}").to(tensor.device)


def assign_to_plain(tensor: ShardedTensor) -> None:
    """Call before `plain.data = tensor`, which takes over the wrapper's storage. So this puts a full copy there."""
    if tensor._role is not Role.OTHER:
        refuse(tensor, "Sharing its memory with a plain tensor, by assigning it to .data without clone(),")
    set_data(tensor, full_copy(tensor))


def meet_for(doing: str, tensors: Sequence[ShardedTensor], options: object = None) -> bool:
    """Wait until all ranks are at this same operation. It is False if they are not, and this rank can do it alone."""
    refuse_in_backward(tensors[0])
    params = [tensor._spec.param for tensor in tensors]
    others = f" and {len(params) - 1} more" if params[1:] else ""
    call = f"{doing} of {params[0].name}{others} ({zlib.crc32(repr([options, *map(_identity, tensors)]).encode()):08x})"
    runtimes = dict.fromkeys(param.flat.runtime for param in params if param.flat.mesh.shards > 1)
    if len(runtimes) == 1 and scope.optimizer is None and all(map(is_readable, tensors)):
        return next(iter(runtimes)).meet(call)
    for runtime in runtimes:
        runtime.sync_point(call)
    return True


def _identity(tensor: ShardedTensor) -> object:
    """It tells a weight from its average, say, while one rank uses the one and the others use the other."""
    value, spec = tensor._record and tensor._record.value, tensor._spec
    return spec.param.key, spec.offset, spec.numel, tensor._dtype, value.source.name if value else tensor._role.name


def refuse(tensor: ShardedTensor, doing: str) -> NoReturn:
    refuse_in_backward(tensor)
    cause = f"needs the whole tensor, and between passes each rank has only a slice for {tensor._spec.param.name}"
    if (optimizer := scope.optimizer) is not None:
        raise ShardwiseError(
            f"{doing} in {type(optimizer).__name__}.step() {cause}. If its update of each tensor depends on that "
            "tensor alone, pass it to shardwise.per_tensor. Otherwise use an optimizer that is element-wise but for "
            "sums and norms of whole tensors, such as shardwise.AdamW."
        )
    cure = "use shardwise.gathered(model), with writeback=True to change weights, or shardwise.full_state_dict(model)"
    if tensor._role is Role.OTHER:
        cure = (
            "take a plain copy, as torch.empty(tensor.shape).copy_(tensor), or compute it in shardwise.gathered(model)"
        )
    raise NeedsFullTensorError(
        f"{doing} {cause}. On every rank, {cure}. shardwise.local(tensor) gives the slice itself."
    )


def refuse_in_backward(tensor: ShardedTensor) -> None:
    if torch._C._current_graph_task_id() != -1 and tensor._role is not Role.GRADIENT:
        refuse_sharded_loss(tensor._spec.param.name)


def refuse_sharded_loss(name: str) -> NoReturn:
    raise ShardwiseError(
        f"The loss, or a hook in backward, uses this rank's slice for {name}. Use the parameter inside the model's "
        "forward or after it, where it is gathered for you. If this is a copy or a mask that was made from it earlier, "
        "make that inside shardwise.gathered(model), so that it is a plain tensor."
    )
