"""Getting full tensors out of a sharded model."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from shardwise.comm import BufferPool, Pending, finish
from shardwise.engine.api.state import state_of
from shardwise.engine.model.lookup import Models, parameters_of, sharded_models, sharded_params_in, sync_point_over
from shardwise.engine.modules.quantized import restore_weights
from shardwise.engine.storage.flat import FlatParam, ShardedParam, flats_of
from shardwise.engine.tensor.parameter import to_unsharded
from shardwise.engine.tensor.sharded import ShardedTensor
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import ShardwiseError
from shardwise.weights.quantized.format import parts_in


def full_tensors(
    model: nn.Module, *, dtype: torch.dtype | None = None, reuse: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """Yield `(name, full tensor)` for every `state_dict` key, a unit at a time. Every rank must go through them all.

    Args:
        dtype: For floating-point tensors. By default, trainable 16-bit weights come as their fp32 masters.
        reuse: Yield views of the gather buffers. Each is then valid only until the next is asked for.
    """
    if not isinstance(model, nn.Module):
        raise ShardwiseError(f"full_tensors and full_state_dict take one model, not a {type(model).__name__}.")
    parameters_of(model, "shardwise.full_tensors")
    names: dict[ShardedParam, list[str]] = {}
    others: dict[str, Tensor] = {}
    for name, value in state_of(model).items():
        if param := sharded_param_of(value):
            names.setdefault(param, []).append(name)
        elif isinstance(value, Tensor):
            others[name] = value
    shapes = zlib.crc32(repr([(value.shape, value.dtype) for value in others.values()]).encode())
    sync_point_over(list(names), f"full_tensors(dtype={dtype}) with buffers {shapes:08x}")

    parts = parts_in(model)
    for param, view in full_masters(list(names), dtype, uncast={p.flat for p in names if p.parameter in parts}):
        own = param.dtype if param.parameter in parts else dtype if view.is_floating_point() else None
        tensor = view.to(own or view.dtype, copy=not reuse)
        yield from ((name, tensor) for name in names[param])
    mesh = next(iter(names)).context.mesh if names else None
    for name, value in others.items():
        tensor = value.detach().to(
            mesh.device if mesh else value.device,
            dtype if value.is_floating_point() and value not in parts else None,
            copy=mesh is not None or not reuse,
        )
        if mesh is not None:  # Rank 0's buffers are the model's.
            tensor = tensor.contiguous()
            mesh.broadcast(tensor, f"for rank 0's {name}")
        yield name, tensor


def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """`full_tensors` as a dict of CPU copies. Every rank calls it; with `rank0_only`, the others get an empty dict."""
    params = sharded_params_in(parameters_of(model, "shardwise.full_state_dict"))
    wanted = not (rank0_only and params and params[0].context.mesh.host_group.rank != 0)
    copies: dict[str, Tensor] = {}
    previous = copy = None
    for name, tensor in full_tensors(model, reuse=True):
        if wanted:
            copies[name] = copy = copy if tensor is previous and copy is not None else tensor.to("cpu", copy=True)
            previous = tensor  # Tied names follow each other, and stay tied.
    return {name: copies.get(name, value) for name, value in state_of(model).items()} if wanted else {}


def unshard(model: Models) -> Any:
    """Make the model a plain one again, with full parameters and gradients in its own dtypes. Returns it."""
    params = sharded_params_in(parameters_of(model, "shardwise.unshard"))
    models = sharded_models(model, "unshard")
    sync_point_over(params, "unshard")
    for each in models:
        each.before_update()
        for flat in each.flats:
            _unshard_flat(flat)
        each.detach()
        each.end("unshard")
        restore_weights(list(each.hooks))
    return model


def full_parameters(
    parameters: Iterable[Tensor], dtype: torch.dtype, *, exact: Collection[Tensor] = ()
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each sharded one of `parameters` with a view of its full value, in the least memory. Call it after a sync point.

    Values are cast to `dtype` before they travel, but for those that share a buffer with one in `exact`. A view stays
    valid while it is referred to, and a reader still holds one when it asks for the next. So a small one comes last
    from each buffer, as a copy, and the next gather can have that buffer again.
    """
    grouped = flats_of(sharded_params_in(parameters))
    units = {name: index for index, name in enumerate(dict.fromkeys(flat.unit_name for flat in grouped))}
    # A unit's small buffers go first. Adapters then wait, as copies, for the weights that they merge into.
    for flat in sorted(grouped, key=lambda flat: (units[flat.unit_name], flat.layout.numel)):
        own = sorted(grouped[flat], key=lambda param: param.offset)
        keeps = any(param.parameter in exact for param in own)
        last = min(own, key=lambda param: param.shape.numel())
        own.sort(key=lambda param: param is last)
        for param, tensor in full_masters(own, None if keeps else dtype):
            if param is last and 8 * tensor.numel() <= flat.layout.numel:
                tensor = tensor.clone()
            yield param.parameter, tensor


def full_masters(
    params: Sequence[ShardedParam], dtype: torch.dtype | None = None, uncast: Collection[FlatParam] = ()
) -> Iterator[tuple[ShardedParam, Tensor]]:
    """Views of the full masters. Collective, after a sync point. The next flat travels while one is being used."""
    pools: dict[torch.device, BufferPool] = {}

    def start(flat: FlatParam) -> tuple[Tensor, Pending]:
        # On the CPU the model's pool has warm pages, but it would keep a buffer of another size for good.
        own = dtype if dtype and flat.master_dtype.is_floating_point and flat not in uncast else flat.master_dtype
        device = flat.mesh.device
        pool = flat.context.pool if own == flat.compute_dtype else pools.setdefault(device, BufferPool(device))
        with torch.inference_mode(False):
            full = pool.take(flat.layout.numel, own)
            piece = flat.shard if own == flat.shard.dtype else flat.master()
            return full, flat.context.gather_stream.submit(flat.gather(full, piece), keep=[full, piece])

    grouped = list(flats_of(params).items())
    coming = start(grouped[0][0]) if grouped else None
    try:
        for index, (_, own_params) in enumerate(grouped):
            assert coming is not None
            full, pending = coming
            pending.wait()
            coming = start(grouped[index + 1][0]) if index + 1 < len(grouped) else None
            for param in own_params:
                yield param, param.view_in(full)
    finally:
        if coming is not None:
            coming[1].wait()


def full_gradients(params: Sequence[ShardedParam]) -> Iterator[tuple[ShardedParam, Tensor]]:
    """Copies of the gradients that there are, in the parameters' own dtypes. Collective, after a sync point."""
    for flat, own_params in flats_of([param for param in params if param.grad is not None]).items():
        mesh = flat.mesh
        full = torch.zeros(flat.layout.numel, dtype=flat.master_dtype, device=mesh.device)
        for param in own_params:
            full[flat.own][param.region].copy_(cast(ShardedTensor, param.grad)._local)
        finish(mesh.gather(full, f"for the gradients of {flat.unit_name}"))
        yield from ((param, param.view_in(full).to(param.dtype, copy=True)) for param in own_params)


def _unshard_flat(flat: FlatParam) -> None:
    grads = dict(full_gradients(flat.params))
    for param, view in full_masters(flat.params):
        to_unsharded(param, view.to(param.dtype, copy=True))
        param.parameter.grad, param.grad = grads.get(param), None
    flat.clear()
