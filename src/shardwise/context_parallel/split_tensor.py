"""A tensor that has its whole shape, while each rank of a group holds only its own tokens.

The logits of a tensor-parallel head are split in the same way, along the vocabulary.

Blocks take and return these, so the code between and after them needs no change and no trust. An operation that works
on each token by itself stays split. Any other gathers the whole tensor first, so it is exact too, but it needs every
rank of the group.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.comm import ParallelGroup
from shardwise.context_parallel.exchange import Bounds, even_bounds, exchange, gather, gather_route
from shardwise.errors import ShardwiseError

_aten = torch.ops.aten

RULES: dict[str, Callable[..., Any]] = {}
"""By the name of an operation. `split_rules` fills it."""


@dataclass(frozen=True)
class Cut:
    """Where a tensor's tokens are. Dimension `dim` has `rows` sequences end to end, and each is cut at `bounds`."""

    group: ParallelGroup
    dim: int
    bounds: Bounds
    rows: int = 1

    @staticmethod
    def even(group: ParallelGroup, dim: int, length: int) -> "Cut":
        return Cut(group, dim, even_bounds(length, group.size))

    @property
    def length(self) -> int:
        return self.bounds[-1]

    @property
    def own(self) -> range:
        return range(self.bounds[self.group.rank], self.bounds[self.group.rank + 1])

    @property
    def has_empty_part(self) -> bool:
        return len(set(self.bounds)) < len(self.bounds)

    def part_of(self, whole: Tensor) -> Tensor:
        by_row = whole.unflatten(self.dim, (self.rows, self.length))
        return by_row.narrow(self.dim + 1, self.own.start, len(self.own)).flatten(self.dim, self.dim + 1)

    def gathered(self, part: Tensor, event: str) -> Tensor:
        by_row = part.unflatten(self.dim, (self.rows, len(self.own)))
        return gather(self.group, by_row, self.dim + 1, self.bounds, event).flatten(self.dim, self.dim + 1)


@dataclass
class _Aliases:
    """What autograd and version counters would know of one part's memory, if views of split tensors were real ones."""

    count: int = 0
    """How many split tensors have been made of it."""
    copies: list[tuple[Tensor, int]] = field(default_factory=list)
    """Of each gathered copy that stands for a view: an empty tensor with its version counter, and its version."""

    @staticmethod
    def of(part: Tensor) -> "_Aliases":
        return vars(part.untyped_storage()).setdefault("_shardwise_aliases", _Aliases())


class SplitTensor(Tensor):
    cut: Cut
    _part: Tensor

    def __new__(cls, part: Tensor, cut: Cut) -> "SplitTensor":
        """Outside autograd. `of` is the way in for a tensor that may need a gradient."""
        shape = *part.shape[: cut.dim], cut.rows * cut.length, *part.shape[cut.dim + 1 :]
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=part.dtype, device=part.device)
        self.cut, self._part = cut, part
        _Aliases.of(part).count += 1
        return self

    @staticmethod
    def of(part: Tensor, cut: Cut) -> "SplitTensor":
        return _Wrap.apply(part, cut)

    def part(self) -> Tensor:
        """This rank's tokens."""
        if any(copy._version != version for copy, version in _Aliases.of(self._part).copies):
            raise _refusal("A view was changed in place, and that cannot reach")
        return _Unwrap.apply(self)

    def is_aliased(self) -> bool:
        return _Aliases.of(self._part).count > 1 or bool(_Aliases.of(self._part).copies)

    def assign(self, values: "SplitTensor") -> "SplitTensor":
        """Become `values`, as the result of an operation in place. No alias would see that."""
        values = values.to(self.dtype)  # type: ignore[assignment]
        if torch.is_grad_enabled():
            return _Assign.apply(self, values)
        self._take(values)  # It keeps its place in the graph.
        return self

    def _take(self, values: "SplitTensor") -> None:
        self._part = values._part
        _Aliases.of(self._part).count = 1

    def note_view(self, gathered: Tensor) -> Tensor:
        """`gathered` would be a view of this tensor in one process, so an edit of it must not be lost in silence."""
        with torch.inference_mode(False):
            counter = gathered.detach()
            counter.data = gathered.new_empty(0)
        _Aliases.of(self._part).copies.append((counter, counter._version))
        return gathered

    def whole(self, use: str) -> Tensor:
        """Collective over the group."""
        part, learns = self.part(), torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(learns):  # So that it has a version counter.
            return self.cut.gathered(part, f"{use} of a split tensor of shape {tuple(self.shape)}")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        own = f"{self.cut.own.start} to {self.cut.own.stop} of dim {self.cut.dim}"
        return f"SplitTensor(shape={tuple(self.shape)}, dtype={self.dtype}, with {own} here)"

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if func is torch.autograd.backward or _needs_no_values(func, name):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        rule = RULES.get(name) if kwargs.get("out") is None and not kwargs.get("inplace") else None
        if rule and (result := rule(func, args, kwargs)) is not NotImplemented:
            return result
        _check_allowed(func, name, args, kwargs)
        first = args[0] if args else None
        args, kwargs = tree_map_only(cls, lambda each: each.whole(f"`{name}`"), (args, kwargs))
        result = func(*args, **kwargs)
        if isinstance(first, cls):
            views = [each for each in tree_leaves(result) if isinstance(each, Tensor) and each.layout is torch.strided]
            if any(each.untyped_storage() is args[0].untyped_storage() for each in views):
                first.note_view(args[0])
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only for what autograd itself does with saved tensors and gradients."""
        first, kwargs = args[0], kwargs or {}
        if func is _aten.new_empty_strided.default:
            return cls(torch.empty_like(first._part, dtype=kwargs.get("dtype")), first.cut)
        tensors = [each for each in args if isinstance(each, Tensor)]
        if func.overloadpacket not in _OF_AUTOGRAD or any(getattr(each, "cut", None) != first.cut for each in tensors):
            raise _refusal(f"{func} cannot be computed on")
        result = func(*tree_map_only(cls, lambda each: each._part, args), **kwargs)
        return first if func._schema.is_mutable else cls(result, first.cut)


def whole_for(function: type, value: Any) -> Any:
    """An input as a custom autograd function needs it. Its backward could not tell a rank's share from a whole."""
    is_passed_on = function.__module__ in (__name__, "torch.utils.checkpoint")
    return value.whole(function.__name__) if type(value) is SplitTensor and not is_passed_on else value


def sum_over(group: ParallelGroup, value: Tensor, event: str) -> Tensor:
    """Collective. The sum of a small tensor over the group, with the same bits on every rank."""
    return gather(group, value[None], 0, even_bounds(group.size, group.size), event).sum(0)


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, cut: Cut) -> Tensor:
        ctx.cut, ctx.shape = cut, part.shape
        return SplitTensor(part.detach(), cut)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if isinstance(grad, SplitTensor):
            return grad.part(), None
        # A gradient of the whole shape is one rank's view of all tokens, as after a gather.
        cut = ctx.cut
        by_row = *ctx.shape[: cut.dim], cut.rows, len(cut.own), *ctx.shape[cut.dim + 1 :]
        route = gather_route(cut.group, by_row, cut.dim + 1, cut.bounds, "a split tensor")
        return exchange(route, grad.unflatten(cut.dim, (cut.rows, -1)), backwards=True)[0].view(ctx.shape), None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, split: SplitTensor) -> Tensor:
        ctx.cut = split.cut
        return split._part.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return SplitTensor.of(grad, ctx.cut)


class _Assign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, split: SplitTensor, values: SplitTensor) -> Tensor:
        split._take(values)
        ctx.mark_dirty(split)
        return split

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def _needs_no_values(func: Any, name: str) -> bool:
    is_property = getattr(func, "__name__", "") in ("__get__", "__set__")
    return name not in _PROPERTIES_WITH_VALUES if is_property else name in _METHODS_WITHOUT_VALUES


def _check_allowed(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
    if name == "retain_grad" or func is torch.autograd.grad:
        raise _refusal("Gradients cannot be read at")
    if name in ("data_ptr", "untyped_storage"):
        raise _refusal("A kernel cannot read the memory of")
    is_in_place = (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE or bool(kwargs.get("inplace"))
    is_in_place |= getattr(func, "__name__", "") == "__set__"
    is_in_place |= name in _RECEIVING and getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"
    edited = [*tree_leaves(args[0] if is_in_place and args else None), *tree_leaves(kwargs.get("out"))]
    if any(isinstance(each, SplitTensor) for each in edited):
        raise _refusal(f"`{name}` cannot change")


def _refusal(what: str) -> ShardwiseError:
    return ShardwiseError(
        f"{what} a tensor that is split over a context or tensor group, such as the logits. Use an operation that "
        "returns a new tensor, or call .clone() on every rank of the group, which gives a whole one."
    )


_PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_METHODS_WITHOUT_VALUES = {
    *("size", "dim", "numel", "nelement", "__len__", "stride", "storage_offset", "is_contiguous", "element_size"),
    *("is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference", "_is_view", "get_device"),
    *("requires_grad_", "detach", "__hash__"),
}
_IN_PLACE = {
    "__setitem__",
    *(f"__i{name}__" for name in ["add", "sub", "mul", "truediv", "div", "pow", "mod", "floordiv", "and", "or", "xor"]),
}
_RECEIVING = {"all_reduce", "reduce", "broadcast", "recv", "irecv", "scatter"}
_OF_AUTOGRAD = {_aten.detach, _aten.alias, _aten.clone, _aten.add, _aten.add_, _aten.copy_}
