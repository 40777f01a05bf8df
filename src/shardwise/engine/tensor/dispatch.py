"""Every operation on a sharded tensor gives what one process would get, or an error.

Element-wise operations and contiguous views stay sharded, and need no other rank. Reductions are collectives, if
all ranks make them. The rest work on a full copy, where one rank can get that alone.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shardwise.engine.storage.context import uncompiled
from shardwise.engine.storage.flat import ShardSpec
from shardwise.engine.tensor.elementwise import elementwise
from shardwise.engine.tensor.ops import Op, OpKind, classify, instances_in
from shardwise.engine.tensor.recording import DRAWN
from shardwise.engine.tensor.reductions import norms, reduce_all
from shardwise.engine.tensor.scope import Caller, scope
from shardwise.engine.tensor.sharded import Role, ShardedTensor, full_copy, make_sharded, meet_for, refuse
from shardwise.engine.tensor.state_dict import StateTensor, on_full_copies, on_state_tensors
from shardwise.engine.tensor.weight import may_gather
from shardwise.errors import ShardwiseError


@uncompiled
def dispatch(cls: type, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
    op, kwargs = classify(func), kwargs or {}
    with torch._C.DisableTorchFunctionSubclass():
        if op.kind is OpKind.METADATA:
            return _metadata(op, func, args, kwargs)
        if op.is_composite:  # Autograd has taken it apart already, unless autograd is off as in inference mode.
            return func.decompose(*args, **kwargs)
        tensors = instances_in([*args, *kwargs.values()], ShardedTensor)
        tensors[0]._spec.param.context.require_sharded()
        if StateTensor in types:
            return on_state_tensors(op, func, args, kwargs)
        for runtime in {tensor._spec.param.flat.runtime for tensor in tensors if tensor._role is Role.GRADIENT}:
            runtime.await_gradients()
        if (result := _on_shards(op, func, args, kwargs, tensors)) is NotImplemented:
            return _on_full_tensors(op, func, args, kwargs, tensors)
        return result


def _on_full_tensors(op: Op, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[ShardedTensor]) -> Any:
    doing, roles = f"This call of {op.name!r}", {tensor._role for tensor in tensors}
    if op.written:
        refuse(tensors[0], doing)
    if Role.OTHER in roles and scope.callers[-1] is Caller.MODEL:  # A method goes on with what it made from `.data`.
        args, kwargs = tree_map_only(ShardedTensor, _as_in_forward, (args, kwargs))
        return func(*args, **kwargs)
    if op.name == "index" and roles == {Role.GRADIENT}:  # As scripts do to clear some rows of an embedding's.
        return func(*tree_map_only(ShardedTensor, full_copy, args), **kwargs)
    # This refusal makes `__torch_function__` gather the weights, above autograd.
    if roles == {Role.WEIGHT} and may_gather(tensors[0]._spec.param):
        refuse(tensors[0], doing)
    return on_full_copies(op, func, args, kwargs)


def _as_in_forward(tensor: ShardedTensor) -> Tensor:
    full, flat = full_copy(tensor), tensor._spec.param.flat
    return full.to(flat.compute_dtype) if full.dtype == flat.master_dtype else full


def _on_shards(op: Op, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[ShardedTensor]) -> Any:
    first, given = args[0], dict(zip(op.arguments, args, strict=False)) | kwargs
    if op.kind is OpKind.ELEMENTWISE:
        return elementwise(op, func, given, positional=len(args))
    if op.kind is OpKind.REDUCTION:
        return _reduce(op, given, tensors, lambda: on_full_copies(op, func, args, kwargs))
    if op.kind is OpKind.VIEW and first is tensors[0]:
        with torch.inference_mode(first.is_inference()):  # A view shares its base's version counter, if that has one.
            return _view(op, func, first, args[1:])
    if op.kind is OpKind.RANDOM and first is tensors[-1]:
        # Every rank draws what one process would, and keeps its part.
        drawn = func(torch.empty(first.shape, dtype=first._dtype, device=first.device), *args[1:], **kwargs)
        setattr(drawn, DRAWN, True)
        return (first if op.written else torch.empty_like(first, dtype=drawn.dtype)).copy_(drawn)
    if op.name == "index_put" and op.written and first is tensors[0] and not given.get("accumulate"):
        return _put(first, args[1], args[2])
    if op.name == "cat" and not op.written and len(tensors) == len(first):
        return _concatenate(tensors)
    return NotImplemented


def _put(target: ShardedTensor, indices: list[Any], values: Tensor) -> Tensor:
    """`target[indices] = values`, as a mask and a sum."""
    if values.numel() == 1 and not indices[1:] and (indices[0].dtype, indices[0].shape) == (torch.bool, target.shape):
        return target.masked_fill_(indices[0], values.reshape(()))
    indices, values = tree_map_only(ShardedTensor, full_copy, (indices, values))
    mask, full = (torch.zeros(target.shape, dtype=dtype, device=target.device) for dtype in (torch.bool, values.dtype))
    torch.ops.aten.index_put_(mask, indices, mask.new_ones(()))
    return target.masked_fill_(mask, 0).add_(torch.ops.aten.index_put_(full, indices, values))


def _metadata(op: Op, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    if op.name.startswith("new_"):
        kwargs = kwargs | {"dtype": kwargs.get("dtype") or tensor._dtype}
    if op.name == "is_same_size":
        return tensor.shape == args[1].shape
    if not op.name.startswith("new_"):
        return func(tensor._local, *args[1:], **kwargs)
    if scope.optimizer is not None and tensor.shape == tuple(args[1]) and op.name != "new_empty_strided":
        state = func(tensor._local, tensor._local.shape, *args[2:], **kwargs)
        return make_sharded(state, tensor._spec, tensor.shape, tensor._device, Role.OTHER)
    return func(tensor._local, *args[1:], **kwargs | {"device": kwargs.get("device") or tensor.device})


def _view(op: Op, func: Any, source: ShardedTensor, rest: Sequence[Any]) -> Any:
    """A view can stay sharded if its elements are one range of the flattened tensor, in their order."""
    spec, local, numel = source._spec, source._local, source.shape.numel()
    if op.name == "detach":
        return source.narrowed(spec, source.shape)
    view = func(torch.empty(source.shape, dtype=(dtype := source._dtype), device="meta"), *rest)
    if not isinstance(view, Tensor) or not view.is_contiguous() or view.is_conj() or view.is_neg():
        return NotImplemented
    if op.name == "as_strided" and spec.offset:  # Its offset would count from the start of the parameter.
        raise ShardwiseError(f"as_strided cannot take a part of the sharded {spec.param.name}. Give it the whole.")
    if view.dtype != dtype:
        # A wider element could span two ranks.
        if dtype != local.dtype or (view.itemsize > local.itemsize and view.numel() != spec.numel):
            return NotImplemented
        alias = make_sharded(local.view(view.dtype), spec, view.shape, source._device, source._role)
        alias._record, alias._is_reinterpreted = source._record, True
        return alias
    if view.numel() == numel:
        return source.narrowed(spec, view.shape)
    if len(spec.ranges) == 1 and view.numel() < numel == spec.numel:
        return source.narrowed(spec.narrow(int(view.storage_offset()), view.numel()), view.shape)
    return NotImplemented


def _reduce(op: Op, given: dict[str, Any], tensors: list[ShardedTensor], alone: Callable[[], Any]) -> Any:
    first, *rest = given.values()
    if op.name == "dot":
        return (first * rest[0]).sum()
    if op.name == "equal":
        return first.shape == rest[0].shape and bool((first == rest[0]).all())
    if op.name == "allclose":
        return bool(torch.isclose(first, *rest).all())
    dims = [dim] if isinstance(dim := given.get("dim"), int) else dim
    if (dims and (op.name in ("max", "min") or len(dims) < first.ndim)) or (op.on_lists and op.name != "norm"):
        return NotImplemented
    if op.name in ("var", "std"):
        freedom = first.shape.numel() - (1 if given.get("correction") is None else given["correction"])
        variance = (first - first.mean()).abs().square().sum(dims, keepdim=bool(given.get("keepdim"))) / freedom
        return variance if op.name == "var" else variance.sqrt()
    name = "item" if op.name == "local_scalar_dense" else op.name.removeprefix("linalg_vector_")
    if not meet_for(name, tensors, [given.get(option) for option in ("ord", "p", "dtype")]):
        return alone()
    operands, dtype = first if op.on_lists else [first], given.get("dtype")
    if op.name.endswith("norm"):
        order = given.get("ord", given.get("p"))
        meshes = [each._spec.param.flat.mesh if isinstance(each, ShardedTensor) else None for each in operands]
        parts = [each.elements() if isinstance(each, ShardedTensor) else each for each in operands]
        results = norms(parts, meshes, 2.0 if order is None else float(order), dtype)
    else:
        results = [reduce_all(op.name, first.elements(), first.shape.numel(), first._spec.param.flat.mesh, dtype)]
    if op.name == "local_scalar_dense":
        return results[0].item()
    results = [result.to(operand.device) for result, operand in zip(results, operands, strict=True)]
    return results if op.on_lists else results[0].view([1] * first.ndim) if given.get("keepdim") else results[0]


def _concatenate(parts: list[ShardedTensor]) -> Any:
    """Of flattened tensors, as for the norm of all gradients."""
    specs, first = [part._spec for part in parts], parts[0]._spec.param
    if any(p.shape != (p._spec.numel,) or p._spec.param.flat.mesh.grid != first.flat.mesh.grid for p in parts):
        return NotImplemented
    *offsets, numel = accumulate((spec.numel for spec in specs), initial=0)
    ranges = [(at + start, at + stop) for at, spec in zip(offsets, specs, strict=True) for start, stop in spec.ranges]
    joined = ShardSpec(first, tuple(spec.key for spec in specs), numel, ranges)
    local = torch.cat([part.elements() for part in parts])
    return make_sharded(local, joined, torch.Size([numel]), parts[0]._device, Role.OTHER)
