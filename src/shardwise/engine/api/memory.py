"""Making room: for a while, or for good."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from shardwise.comm import BufferPool, host_empty, return_memory
from shardwise.engine.model.integrity import seal_shards
from shardwise.engine.model.lookup import (
    Models,
    modules_within,
    parameters_of,
    sharded_models,
    sharded_params_in,
    sync_point_over,
)
from shardwise.engine.model.sharded_model import ShardedModel, models_of
from shardwise.engine.spec.optimizers import live_optimizers
from shardwise.engine.storage.context import refuse_freed
from shardwise.engine.storage.flat import set_data
from shardwise.engine.tensor.sharded import ShardedTensor, local_device, own_part
from shardwise.errors import ShardwiseError


@contextmanager
def offloaded(model: Models, optimizer: Optimizer | Sequence[Optimizer] | None = None) -> Iterator[None]:
    """Within this context the model's shards and gradients, and the optimizer's state, are parked on the host.

    The model can still be run, gathered and saved. The optimizer cannot step.
    """
    optimizers = [] if optimizer is None else [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer)
    parameters = parameters_of(model, "shardwise.offloaded")
    if parameters and not sharded_params_in(parameters):
        raise ShardwiseError("offloaded takes a sharded model. Call shardwise.shard first, or use model.to('cpu').")
    models = [each for each in sharded_models(model, "offloaded") if not each.on_host]
    sync_point_over(sharded_params_in(parameters), "offloaded")
    budgets = {each: each.keep_bytes for each in models}
    for each in models:
        each.spend(0)
        _keep_on(each, host=True)
    parked = {
        tensor: param.flat.mesh.device
        for each in optimizers
        for param in sharded_params_in(each.state)
        if param.context in models
        for tensor in _tensors_in(each.state[param.parameter])
        if own_part(tensor).ndim and own_part(tensor).device == param.flat.mesh.device
    }
    for tensor, device in parked.items():
        _move(tensor, device, host=True)
    for device in {each.mesh.device for each in models}:
        return_memory(device)
    try:
        yield
    finally:
        # No sync point: this may be an exception on one rank. Each rank's move concerns only its own shards.
        for each in models:
            if not each.ended:
                _keep_on(each, host=False)
                each.spend(budgets[each])
        for tensor, device in parked.items():
            _move(tensor, device, host=False)


@torch.no_grad()
def _keep_on(model: ShardedModel, *, host: bool) -> None:
    model.on_host = host
    model.pool.clear()
    for flat in model.flats:
        flat.store(flat.master())
        flat.grad_pool = BufferPool(model.mesh.device, on_host=host)
        for grad in (param.grad for param in flat.params if param.grad is not None):
            _move(grad, model.mesh.device, host=host)
    seal_shards([model])


@torch.inference_mode(False)
def _move(tensor: Tensor, device: torch.device, *, host: bool) -> None:
    tensor = _memory_of(tensor)
    numel, dtype = tensor.numel(), tensor.dtype
    memory = host_empty(numel, dtype, device) if host else torch.empty(numel, dtype=dtype, device=device)
    set_data(tensor, memory.view(tensor.shape).copy_(tensor))


def _tensors_in(state: object) -> list[Tensor]:
    """A tensor subclass that wraps others, as torchao's low-bit state does, has its memory in those."""
    found = []
    for leaf in tree_leaves(state):
        if is_traceable_wrapper_subclass(leaf):
            found += _tensors_in([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif isinstance(leaf, Tensor):
            found.append(leaf)
    return found


def _memory_of(tensor: Tensor) -> Tensor:
    return tensor._local if isinstance(tensor, ShardedTensor) else tensor


def release_buffers(model: nn.Module) -> None:
    """Let go of the idle buffers that are kept for the next gather or reduce. No rank waits for another."""
    for each in models_of(sharded_params_in(model.parameters())):
        for unit in () if each.options.resident else each.units:
            unit.discard()
        each.pool.clear()


def set_keep_bytes(model: Models, keep_bytes: int) -> None:
    """Collective. Replace `shard`'s option of that name, until the job's ranks next change."""
    params = sharded_params_in(parameters_of(model, "set_keep_bytes"))
    sync_point_over(params, f"set_keep_bytes({keep_bytes})")
    for each in models_of(params):
        each.spend(keep_bytes)


def free(model: Models) -> None:
    """Give back the memory of the model, its gradients and its optimizers' state now, whoever still refers to them."""
    modules = modules_within(model, "shardwise.free")
    models = [each for each in sharded_models(model, "free") if not each.ended]
    sync_point_over([param for each in models for param in each.params], "free")
    parameters = {parameter for module in modules for parameter in module.parameters(recurse=False)}
    devices = {each.mesh.device for each in models} | {local_device(parameter) for parameter in parameters}

    tensors: list[Tensor | None] = [*parameters, *(buffer for module in modules for buffer in module.buffers(False))]
    for each in models:
        each.before_update()
        tensors += [param.grad for param in each.params]
        each.end("free")
    tensors += [parameter.grad for parameter in parameters]
    for optimizer in live_optimizers():
        for parameter in parameters & vars(optimizer).get("state", {}).keys():
            tensors += _tensors_in(optimizer.state.pop(parameter))
    for tensor in tensors:
        if tensor is not None:
            set_data(_memory_of(tensor), _memory_of(tensor).new_empty(0))
    for module in modules:
        module.register_forward_pre_hook(refuse_freed)
    for device in devices:
        return_memory(device)
