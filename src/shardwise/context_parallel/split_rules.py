"""The operations under which a `SplitTensor` stays split.

A rule returns NotImplemented if the call needs the whole tensor. That never depends on the rank.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.context_parallel.exchange import with_mean_gradient
from shardwise.context_parallel.randomness import own_randomness
from shardwise.context_parallel.split_tensor import RULES, Cut, SplitTensor
from shardwise.context_parallel.vocabulary import losses_over_vocabulary


def _shared(cut: Cut, operand: Any) -> Any:
    """A whole operand beside parts. Outside a pass it may be the user's own, whose gradient no reduce adds up."""
    is_trained = type(operand) in (Tensor, nn.Parameter) and operand.requires_grad and torch.is_grad_enabled()
    return with_mean_gradient(cut.group, operand) if is_trained and not cut.group.is_together else operand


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
        tensor, dim = _shared(cut, tensor), cut.dim - (ndim - tensor.ndim)
        return tensor if dim < 0 or tensor.shape[dim] == 1 else replace(cut, dim=dim).part_of(tensor)

    args, kwargs = tree_map_only(Tensor, part, (args, kwargs))
    return SplitTensor.of(func(*args, **kwargs), cut)


def _dropout(func: Any, args: Any, kwargs: Any) -> Any:
    """Each rank draws a mask of its own. A rank with no token would draw none, and fall out of step."""
    if not args or args[0].cut.has_empty_part:
        return NotImplemented
    with own_randomness(args[0].cut.group, "dropout"):
        return _elementwise(func, args, kwargs)


def _in_place(out_of_place: Callable[..., Tensor], func: Any, args: Any, kwargs: Any) -> Any:
    if not isinstance(args[0], SplitTensor) or args[0].is_aliased():
        return NotImplemented
    result = _elementwise(out_of_place, args, kwargs)
    return args[0].assign(result) if result is not NotImplemented and result.shape == args[0].shape else NotImplemented


def _on_part(func: Any, args: Any, kwargs: Any, lowest_dim: int) -> Any:
    """For a function of the first argument that works along its dimensions from `lowest_dim` on."""
    split, *rest = args
    if not isinstance(split, SplitTensor) or any(isinstance(each, SplitTensor) for each in (*rest, *kwargs.values())):
        return NotImplemented
    if lowest_dim % split.ndim <= split.cut.dim:
        return NotImplemented
    rest, kwargs = tree_map_only(Tensor, partial(_shared, split.cut), (rest, kwargs))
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
    return result.note_view(result.whole("one token")).squeeze(dim) if type(taken) is int else result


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
    """Each rank computes on its own tokens or its own words, and only a number or two for each token are gathered."""
    logits, target, *rest = args
    options = {name: value for name, value in kwargs.items() if value is not None}
    reduction = options.pop("reduction", "mean")
    is_plain = not rest and options.keys() <= {"ignore_index", "label_smoothing"} and type(target) is Tensor
    if not is_plain or logits.ndim != 2 or target.shape != logits.shape[:1] or target.is_floating_point():
        return NotImplemented
    if logits.cut.dim == 0:
        own = F.cross_entropy(logits.part(), logits.cut.part_of(target), reduction="none", **options)
        losses = logits.cut.gathered(own, f"the loss of {len(target)} tokens")
    elif logits.cut.rows == 1 and not (options.get("label_smoothing") or logits.cut.has_empty_part):
        losses = losses_over_vocabulary(logits, target.long(), options.get("ignore_index", -100))
    else:
        return NotImplemented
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


_EDITS = ("add", "sub", "mul", "div", "clamp", "masked_fill", "tanh", "exp")
RULES |= {
    **_named("add sub mul div true_divide pow neg abs square sqrt rsqrt exp log clamp masked_fill", _elementwise),
    **_named("tanh sigmoid relu gelu silu", _elementwise),
    **_named(_operators("add sub mul truediv div pow", ("", "r")), _elementwise),
    **_named("to type_as float double half bfloat16 contiguous", _cast),
    **_named("sum mean amax argmax logsumexp softmax log_softmax", _along_dim),
    **_named("view reshape flatten unsqueeze squeeze", _reshape),
    **_named("layer_norm rms_norm", _norm),
    **{f"{name}_": partial(_in_place, getattr(Tensor, name)) for name in _EDITS},
    **{f"__i{name}__": partial(_in_place, getattr(Tensor, f"__{name}__")) for name in ("add", "sub", "mul", "truediv")},
    "data": lambda func, args, kwargs: NotImplemented if args[1:] else args[0].detach(),
    "dropout": _dropout,
    "linear": _linear,
    "__getitem__": _index,
    "gather": _pick,
    "register_hook": _hook,
    "cross_entropy": _cross_entropy,
}
