"""A tensor that has its whole shape, while each rank of a group holds only its own tokens.

Blocks take and return these, so the code between and after them needs no change and no trust. An operation that works
on each token by itself stays split. Any other gathers the whole tensor first, so it is exact too, but it needs every
rank of the group.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.comm import ContextGroup
from shardwise.context_parallel.exchange import Bounds, even_bounds, exchange, gather, gather_route
from shardwise.errors import ShardwiseError

_aten = torch.ops.aten


@dataclass(frozen=True)
class Cut:
    """Where a tensor's tokens are. Dimension `dim` has `rows` sequences end to end, and each is cut at `bounds`."""

    group: ContextGroup
    dim: int
    bounds: Bounds
    rows: int = 1

    @staticmethod
    def even(group: ContextGroup, dim: int, length: int) -> "Cut":
        return Cut(group, dim, even_bounds(length, group.size))

    @property
    def length(self) -> int:
        return self.bounds[-1]

    @property
    def own(self) -> range:
        return range(self.bounds[self.group.rank], self.bounds[self.group.rank + 1])

    def part_of(self, whole: Tensor) -> Tensor:
        by_row = whole.unflatten(self.dim, (self.rows, self.length))
        return by_row.narrow(self.dim + 1, self.own.start, len(self.own)).flatten(self.dim, self.dim + 1)

    def gathered(self, part: Tensor, event: str) -> Tensor:
        by_row = part.unflatten(self.dim, (self.rows, len(self.own)))
        return gather(self.group, by_row, self.dim + 1, self.bounds, event).flatten(self.dim, self.dim + 1)


class SplitTensor(Tensor):
    cut: Cut
    _part: Tensor

    def __new__(cls, part: Tensor, cut: Cut) -> "SplitTensor":
        """Outside autograd. `of` is the way in for a tensor that may need a gradient."""
        shape = *part.shape[: cut.dim], cut.rows * cut.length, *part.shape[cut.dim + 1 :]
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=part.dtype, device=part.device)
        self.cut, self._part = cut, part
        return self

    @staticmethod
    def of(part: Tensor, cut: Cut) -> "SplitTensor":
        return _Wrap.apply(part, cut)

    def part(self) -> Tensor:
        """This rank's tokens."""
        return _Unwrap.apply(self)

    def whole(self, use: str) -> Tensor:
        """Collective over the group."""
        return self.cut.gathered(self.part(), f"{use} of a split tensor of shape {tuple(self.shape)}")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        own = self.cut.own
        return f"SplitTensor(shape={tuple(self.shape)}, dtype={self.dtype}, with tokens {own.start} to {own.stop} here)"

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if func is torch.autograd.backward or (name in _AS_THEY_ARE and func is not torch.autograd.grad):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        _check_allowed(func, name, args, kwargs)
        rule = _RULES.get(name) if kwargs.get("out") is None else None
        if rule and (result := rule(func, args, kwargs)) is not NotImplemented:
            return result
        args, kwargs = tree_map_only(cls, lambda each: each.whole(f"`{name}`"), (args, kwargs))
        return func(*args, **kwargs)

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


def sum_over(group: ContextGroup, value: Tensor, event: str) -> Tensor:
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


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def _check_allowed(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
    if name == "retain_grad" or func is torch.autograd.grad:
        raise _refusal("Gradients cannot be read at")
    if name in ("data_ptr", "untyped_storage"):
        raise _refusal("A kernel cannot read the memory of")
    is_in_place = (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE or kwargs.get("inplace")
    edited = [*tree_leaves(args[0] if is_in_place and args else None), *tree_leaves(kwargs.get("out"))]
    if any(isinstance(each, SplitTensor) for each in edited):
        raise _refusal(f"`{name}` cannot change")


def _refusal(what: str) -> ShardwiseError:
    return ShardwiseError(
        f"{what} a tensor whose tokens are split over a context group, such as the logits. Use an operation that "
        "returns a new tensor, or call .clone() on every rank of the group, which gives a whole one."
    )


# Rules. Each returns NotImplemented if the call needs the whole tensor. That never depends on the rank.


def _elementwise(func: Any, args: Any, kwargs: Any) -> Any:
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    ndim = max(each.ndim for each in tensors)
    cuts = {replace(each.cut, dim=each.cut.dim + ndim - each.ndim) for each in tensors if isinstance(each, SplitTensor)}
    cut, *others = cuts
    if others or cut.rows * cut.length == 1:
        return NotImplemented

    def part(tensor: Tensor) -> Tensor:
        if isinstance(tensor, SplitTensor):
            return tensor.part()
        dim = cut.dim - (ndim - tensor.ndim)
        return tensor if dim < 0 or tensor.shape[dim] == 1 else replace(cut, dim=dim).part_of(tensor)

    args, kwargs = tree_map_only(Tensor, part, (args, kwargs))
    return SplitTensor.of(func(*args, **kwargs), cut)


def _on_part(func: Any, args: Any, kwargs: Any, lowest_dim: int) -> Any:
    """For a function of the first argument that works along its dimensions from `lowest_dim` on."""
    split, *rest = args
    if not isinstance(split, SplitTensor) or any(isinstance(each, SplitTensor) for each in (*rest, *kwargs.values())):
        return NotImplemented
    if lowest_dim % split.ndim <= split.cut.dim:
        return NotImplemented
    return SplitTensor.of(func(split.part(), *rest, **kwargs), split.cut)


def _linear(func: Any, args: Any, kwargs: Any) -> Any:
    return _on_part(func, args, kwargs, -1) if args else NotImplemented


def _norm(func: Any, args: Any, kwargs: Any) -> Any:
    return _on_part(func, args, kwargs, -len(args[1])) if len(args) > 1 else NotImplemented


def _along_dim(func: Any, args: Any, kwargs: Any) -> Any:
    dim = args[1] if len(args) > 1 else kwargs.get("dim")
    return _on_part(func, args, kwargs, dim) if args and type(dim) is int else NotImplemented


def _cast(func: Any, args: Any, kwargs: Any) -> Any:
    """Parts travel only between the model's devices, so a move to another needs the whole."""
    if not isinstance(split := args[0], SplitTensor):
        return NotImplemented
    rest, kwargs = tree_map_only(SplitTensor, lambda each: each._part, (args[1:], kwargs))
    if func(split._part.new_empty(0), *rest, **kwargs).device != split.device:
        return NotImplemented
    return SplitTensor.of(func(split.part(), *rest, **kwargs), split.cut)


def _reshape(func: Any, args: Any, kwargs: Any) -> Any:
    if not args or not isinstance(split := args[0], SplitTensor) or not split.numel():
        return NotImplemented
    like = func(torch.empty(split.shape, dtype=split.dtype, device="meta"), *args[1:], **kwargs)
    cut, shape = split.cut, like.shape
    tokens = math.prod(split.shape[: cut.dim + 1])
    fitting = (d for d, size in enumerate(shape) if math.prod(shape[: d + 1]) == tokens and size % cut.length == 0)
    if (dim := next(fitting, None)) is None or like.dtype != split.dtype:
        return NotImplemented
    cut = replace(cut, dim=dim, rows=shape[dim] // cut.length)
    return SplitTensor.of(split.part().reshape(*shape[:dim], cut.rows * len(cut.own), *shape[dim + 1 :]), cut)


def _index(func: Any, args: Any, kwargs: Any) -> Any:
    split, index = args[0], list(args[1]) if type(args[1]) is tuple else [args[1]]
    is_basic = all(type(each) in (int, slice) or each is Ellipsis for each in index)
    if not isinstance(split, SplitTensor) or not is_basic or split.cut.rows > 1 or len(index) > split.ndim:
        return NotImplemented
    at = index.index(Ellipsis) if Ellipsis in index else len(index)
    index[at : at + 1] = [slice(None)] * (split.ndim - len(index) + (at < len(index)))
    cut, taken = split.cut, index[split.cut.dim]
    if type(taken) is int and not -cut.length <= taken < cut.length:
        raise IndexError(f"index {taken} is out of bounds for dimension {cut.dim} with size {cut.length}")
    start, stop, step = (slice(taken, taken + 1 or None) if type(taken) is int else taken).indices(cut.length)
    if step != 1 or start >= stop:
        return NotImplemented
    index[cut.dim] = slice(max(start - cut.own.start, 0), max(stop - cut.own.start, 0))
    dim = cut.dim - sum(type(each) is int for each in index[: cut.dim])
    cut = Cut(cut.group, dim, tuple(min(max(bound, start), stop) - start for bound in cut.bounds))
    result = SplitTensor.of(split.part()[tuple(index)], cut)
    return result.whole("one token").squeeze(dim) if type(taken) is int else result


def _pick(func: Any, args: Any, kwargs: Any) -> Any:
    """`gather` along a later dimension, as for the log-probabilities of given tokens."""
    given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
    split, index = given.get("input"), given.get("index")
    if not isinstance(split, SplitTensor) or type(index) is not Tensor or index.ndim != split.ndim:
        return NotImplemented
    if index.shape[split.cut.dim] != split.shape[split.cut.dim]:
        return NotImplemented
    return _on_part(torch.gather, (split, given["dim"], split.cut.part_of(index)), {}, given["dim"])


def _cross_entropy(func: Any, args: Any, kwargs: Any) -> Any:
    """Each rank computes its own tokens' losses, and only those are gathered."""
    logits, target, *rest = args
    options = {name: value for name, value in kwargs.items() if value is not None}
    reduction = options.pop("reduction", "mean")
    is_plain = not rest and options.keys() <= {"ignore_index", "label_smoothing"} and type(target) is Tensor
    if not is_plain or logits.ndim != 2 or logits.cut.dim or target.shape != logits.shape[:1]:
        return NotImplemented
    own = F.cross_entropy(logits.part(), logits.cut.part_of(target), reduction="none", **options)
    losses = logits.cut.gathered(own, f"the loss of {len(target)} tokens")
    if reduction == "none":
        return losses
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    count = (target != options.get("ignore_index", -100)).sum() if reduction == "mean" else 1
    return (total / count).to(losses.dtype)


def _hook(func: Any, args: Any, kwargs: Any) -> Any:
    """A part's gradient is summed over the group's ranks, and a hook must see one process's."""
    cut, hook = args[0].cut, args[1]

    def scaled(grad: Tensor) -> Tensor | None:
        if (changed := hook(grad / cut.group.size)) is None:
            return None
        part = changed.part() if isinstance(changed, SplitTensor) else cut.part_of(changed)
        return SplitTensor.of(cut.group.size * part, cut)

    with torch._C.DisableTorchFunctionSubclass():
        return func(args[0], scaled)


def _named(names: str, rule: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), rule)


def _operators(names: str, prefixes: Sequence[str]) -> str:
    return " ".join(f"__{prefix}{name}__" for name in names.split() for prefix in prefixes)


_RULES = {
    **_named("add sub mul div true_divide pow neg abs square sqrt rsqrt exp log clamp masked_fill", _elementwise),
    **_named("tanh sigmoid relu gelu silu dropout", _elementwise),
    **_named(_operators("add sub mul truediv div pow", ("", "r")), _elementwise),
    **_named("to type_as float double half bfloat16 contiguous", _cast),
    **_named("sum mean amax argmax logsumexp softmax log_softmax", _along_dim),
    **_named("view reshape flatten unsqueeze squeeze", _reshape),
    **_named("layer_norm rms_norm", _norm),
    "linear": _linear,
    "__getitem__": _index,
    "gather": _pick,
    "register_hook": _hook,
    "cross_entropy": _cross_entropy,
}
_AS_THEY_ARE = {
    *("shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "stride", "is_contiguous", "layout", "names"),
    *("dtype", "is_floating_point", "is_complex", "element_size", "itemsize", "nbytes", "is_conj", "is_neg"),
    *("device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_quantized", "is_mkldnn"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "_base", "_version", "is_inference", "detach"),
    *("__hash__", "storage_offset", "_is_view", "output_nr", "retains_grad"),
}
_IN_PLACE = {"__setitem__", *_operators("add sub mul truediv div pow mod floordiv and or xor", "i").split()}
_OF_AUTOGRAD = {_aten.detach, _aten.alias, _aten.clone, _aten.add, _aten.add_, _aten.copy_}
