"""The calls of a training loop."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from shardwise.comm import HostGroup, Mesh, world
from shardwise.engine.model.integrity import require_intact
from shardwise.engine.model.lookup import (
    Models,
    by_coordinator,
    is_ignored,
    parameters_of,
    sharded_params_in,
    sync_point_over,
)
from shardwise.engine.model.sharded_model import ShardedModel, model_of, models_of
from shardwise.engine.runtime.coordinator import Coordinator
from shardwise.engine.storage.flat import ShardedParam
from shardwise.engine.tensor.reductions import combine_terms, finish_norms, merge_terms, partial_norms
from shardwise.engine.tensor.sharded import ShardedTensor
from shardwise.engine.tensor.views import checksum
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import ShardwiseError


@torch.no_grad()
def clip_grad_norm_(model: Models, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale the gradients so that their norm over all ranks is at most `max_norm`. Returns the norm before that."""
    order = float(norm_type)
    parameters = parameters_of(model, "shardwise.clip_grad_norm_")
    sync_point_over(params := sharded_params_in(parameters), "clip_grad_norm_", using_gradients_of=parameters)
    by_mesh = counted = _gradients_by_mesh(parameters)
    terms = []
    if host_group := next((m.mesh.host_group for m in models_of(params) if m.has_ignored), None):
        terms += _terms_of_ignored(list(filter(is_ignored, parameters)), order, host_group)
        counted = _gradients_by_mesh([parameter for parameter in parameters if not is_ignored(parameter)])
    for mesh, group in counted.items():
        parts = partial_norms(group, order, group[0].device)
        if mesh and order > 0:
            _sample_norms([param for param in params if param.flat.mesh is mesh and param.grad is not None], parts)
        term = merge_terms(parts, order)
        terms.append(combine_terms(term.to(mesh.device), order, mesh) if mesh else term)
    if not (grads := [grad for group in by_mesh.values() for grad in group]):
        return torch.zeros(())
    terms = [term.to(grads[0].device) for term in terms]
    dtype = torch.float64 if any(grad.dtype.to_real() == torch.float64 for grad in grads) else torch.float32
    norm = finish_norms(merge_terms(torch.cat(terms), order), order)[0].to(dtype)
    if max_norm != math.inf:
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        if not (scale.is_cpu and scale == 1):  # On a GPU, asking would stall the host for longer than scaling takes.
            for group in by_mesh.values():
                torch._foreach_mul_(group, scale.to(group[0].device))
    return norm.to(next((mesh.device for mesh in by_mesh if mesh), norm.device))


@torch.no_grad()
def normalize_grads_(model: Models, count: float | Tensor) -> float:
    """Make the gradients of *summed* losses those of the mean over all ranks' `count` items. Returns their total.

    Call it once per step, after the last backward and before clipping. The ranks of a context or tensor group all
    pass their whole batches' count, and it is counted once.
    """
    parameters = parameters_of(model, "shardwise.normalize_grads_")
    params = sharded_params_in(parameters)
    host_groups = {param.flat.mesh.host_group for param in params}
    if len(host_groups) > 1:
        raise ShardwiseError("These models are on different ranks. Call normalize_grads_ for each of them.")
    sync_point_over(params, "normalize_grads_", using_gradients_of=parameters)
    own = float(count)
    total, invalid = own, float(not 0 <= own < math.inf)
    ranks = 1
    for host_group in host_groups:
        (total, invalid), ranks = host_group.sum([own, invalid]), host_group.size
    if invalid:
        raise ShardwiseError(f"count must be a finite number, 0 or more, on every rank. On this one it is {own}.")
    if total:
        for group in _gradients_by_mesh(parameters).values():
            torch._foreach_mul_(group, ranks / total)
    total /= max((each.groups.batch.size for each in models_of(params) if each.groups.batch), default=1)
    return int(total) if total.is_integer() else total


@contextmanager
def no_sync(model: Models) -> Iterator[None]:
    """Backward passes in this context keep full gradients on each rank, which saves traffic and costs memory.

    They are reduced by the next backward outside it, or when anything first uses the gradients.
    """
    models = models_of(sharded_params_in(parameters_of(model, "shardwise.no_sync")))
    for each in models:
        each.no_sync_depth += 1
    try:
        yield
    finally:
        for each in models:
            each.no_sync_depth -= 1


def join(model: Models) -> None:
    """Serve the other ranks' passes until all have called this. A collective of your own is safe after it."""
    for coordinator in by_coordinator(sharded_params_in(parameters_of(model, "shardwise.join", local=True))):
        coordinator.sync_point("join")


def before_collective(call: str) -> None:
    """Serve all models' passes until every rank has come to `call`. Unlike `join`, it may go between any two passes."""
    if coordinator := world().shared.get(Coordinator):
        coordinator.barrier(call)


def await_gradients() -> None:
    """After a backward, serve the other ranks until each has come this far, or to the step."""
    if coordinator := world().shared.get(Coordinator):
        coordinator.await_gradients()


def expert_load(model: Models) -> dict[str, list[int]]:
    """For each layer of experts, how many tokens all ranks have sent to each expert in training since the last call.

    Every rank calls it, between passes. It has only the layers that `Parallel(expert=N)` divides.
    """
    sync_point_over(params := sharded_params_in(parameters_of(model, "shardwise.expert_load")), "expert_load")
    loads: dict[str, list[int]] = {}
    for each in models_of(params):
        divided = each.parallelism.divided
        if layers := [layer for layer in (divided.experts if divided else ()) if layer.weights]:
            own = torch.cat([layer.take_load(each.device) for layer in layers]).tolist()
            totals = iter(each.mesh.host_group.sum(own))
            loads |= {layer.name: [round(next(totals)) for _ in range(layer.count)] for layer in layers}
    return loads


def announce_backwards(model: nn.Module, count: int) -> None:
    """Say how many backward passes this rank is about to run, so that replicas can average within the last one."""
    for coordinator in dict.fromkeys(each.coordinator for each in _replicated(model)):
        coordinator.sync_point("the start of a step")
        (most,) = coordinator.host_group.combine(np.array([count]), np.maximum, "to count a step's microbatches")
        coordinator.reducer.forecast.announced = int(most)


def forget_past_steps(model: Models) -> None:
    """Call on all ranks at a save or a load, so that the run that saved and one that resumes go on to the same bit."""
    for each in models_of(sharded_params_in(parameters_of(model, "shardwise"))):
        each.coordinator.reducer.forecast.history.clear()
        each.num_backwards_last_step = 0
        for flat in each.flats:
            flat.reduces = 0


def verify_checksums(model: Models) -> None:
    """Collective, after a sync point. Raise `CorruptionError` if a model with checksums has a flipped bit."""
    require_intact(models_of(sharded_params_in(parameters_of(model, "shardwise", local=True))))


def origin_of_nan(model: Models) -> str:
    """Collective, once a loss or a norm is not finite. A sentence on where that arose, or nothing if no rank knows."""
    sync_point_over(params := sharded_params_in(parameters_of(model, "shardwise")), "the search for a NaN")
    require_intact(models_of(params))
    watches = [coordinator.finite for coordinator in by_coordinator(params)]
    for watch in watches:
        watch.compare()
    return next((watch.origin for watch in watches if watch.origin), "")


def _sample_norms(params: list[ShardedParam], terms: Tensor) -> None:
    if (samples := params[0].context.samples) is not None:
        step = model_of(params[0]).coordinator.finite.step - 1  # The sync point has counted these gradients' step.
        samples.take_norms(step, [param.name for param in params], terms)


def _replicated(model: Models) -> list[ShardedModel]:
    return [each for each in models_of(sharded_params_in(parameters_of(model, "shardwise"))) if each.mesh.replicas > 1]


def _gradients_by_mesh(parameters: list[nn.Parameter]) -> dict[Mesh | None, list[Tensor]]:
    """Local gradients. Those of plain parameters are under None."""
    groups: dict[Mesh | None, list[Tensor]] = {}
    for parameter in parameters:
        param = sharded_param_of(parameter)
        if (grad := param.grad if param else parameter.grad) is not None:
            own = grad._local if isinstance(grad, ShardedTensor) else grad
            groups.setdefault(param.flat.mesh if param else None, []).append(own)
    return groups


def _terms_of_ignored(parameters: list[nn.Parameter], order: float, host_group: HostGroup) -> list[Tensor]:
    """Every rank's ignored gradients count in the norm. If they are equal on all ranks, they count once."""
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    own = (
        [merge_terms(partial_norms(grads, order, grads[0].device), order).item(), *map(checksum, grads)]
        if grads
        else []
    )
    everyone = host_group.exchange(own)
    counted = everyone if any(theirs != everyone[0] for theirs in everyone) else everyone[:1]
    return [torch.tensor(theirs[:1], dtype=torch.float64, device="cpu") for theirs in counted if theirs]
