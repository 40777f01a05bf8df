"""`to`, `half`, `cpu` and their kin on a sharded module. They are local, so one rank may call them before it saves.

A cast is recorded. Whole tensors then come in the new dtype, and so do the weights that a forward gathers. Shards widen
at once, so that no write is rounded, and narrow when the model next takes in its changes. A move to the host is
skipped, as whatever reads a whole tensor copies it there anyway.
"""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor, nn

from shardwise.engine.spec.precision import FLOATS, master_dtype
from shardwise.engine.storage.context import Cast
from shardwise.engine.storage.flat import FlatParam, ShardedParam, set_data
from shardwise.engine.tensor.parameter import retype_shard
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import ShardwiseError
from shardwise.weights.quantized.format import note_cast, own_parts

Convert = Callable[[Tensor], Tensor]


def convert_module(module: nn.Module, device: torch.device, convert: Convert, recurse: bool) -> None:
    """What `Module._apply` does, for a module that computes on `device`."""
    convert = _staying_on(device, convert)
    for child in module.children() if recurse else ():
        child._apply(convert)
    note_cast(module, convert)
    parts = set(own_parts(module))
    for parameter in (each for each in module.parameters(recurse=False) if each not in parts):
        if param := sharded_param_of(parameter):
            _cast(param, convert(torch.empty(0, dtype=param.dtype, device=device)).dtype, module)
        else:
            for tensor in (each for each in (parameter, parameter.grad) if each is not None):
                set_data(tensor, convert(tensor.detach()))
    module._buffers.update({name: convert(buffer) for name, buffer in module._buffers.items() if buffer is not None})


@torch.inference_mode(False)
@torch.enable_grad()
def _staying_on(device: torch.device, convert: Convert) -> Convert:
    """A move from "cpu" to "cpu:0" makes a copy all the same. Autograd tells that from what `to_empty` makes."""
    probe = torch.empty(1, dtype=torch.float32, device=device, requires_grad=True)
    result = convert(probe)
    if (result is not probe and result.grad_fn is None) or result.dtype not in FLOATS:
        raise ShardwiseError(
            f"A sharded model cannot be emptied, or cast to anything but {', '.join(map(str, FLOATS))}. Do it before "
            "shard, or call shardwise.unshard(model) first."
        )
    if result.device == device:
        return convert
    if result.is_cpu:
        return lambda tensor: tensor.to(convert(tensor.new_empty(0)).dtype)
    raise ShardwiseError(
        f"A sharded model cannot be moved from {device} to {result.device}. Call shard again with device=, on every "
        "rank, or call shardwise.unshard(model) first."
    )


def _cast(param: ShardedParam, dtype: torch.dtype, owner: nn.Module) -> None:
    if dtype == param.dtype:
        return
    casts = param.context.casts
    original = casts[param].original if param in casts else param.dtype
    if torch.promote_types(original, param.dtype) != param.dtype:  # The last cast lost bits, and its record now goes.
        weight = param.parameter.data
        weight.copy_(weight.to(param.dtype))
    follows = param.context.options.precision.compute is None or isinstance(owner, nn.modules.batchnorm._NormBase)
    compute = dtype if follows else param.flat.compute_dtype
    param.dtype, casts[param] = dtype, Cast(original, compute, param.values._version)
    if dtype == original:
        del casts[param]
    _fit_shard(param.flat)


def _fit_shard(flat: FlatParam) -> None:
    """Give it the bits of its widest cast, or only its own again once those are undone."""
    casts, own = flat.context.casts, flat.uncast_dtype
    widened = (p.dtype for p in flat.params if p in casts and p.dtype.itemsize >= casts[p].original.itemsize)
    dtype = reduce(torch.promote_types, widened, master_dtype(own) if flat.is_trained else own)
    if dtype != flat.master_dtype and flat.residual is None:
        retype_shard(flat, dtype)
