"""A context in which a sharded module is a plain one."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwise.engine.api.full import full_gradients, full_masters
from shardwise.engine.api.state import writing
from shardwise.engine.init.validation import refuse_kept_views
from shardwise.engine.model.changes import take_in_changes
from shardwise.engine.model.lookup import (
    RETIRED,
    Models,
    is_ignored,
    modules_of,
    modules_within,
    sharded_params_in,
    sync_point_over,
)
from shardwise.engine.model.sharded_model import gathered_params, model_of, models_of
from shardwise.engine.storage.flat import ShardedParam, flats_of
from shardwise.engine.tensor.parameter import user_attributes
from shardwise.engine.tensor.views import checksum
from shardwise.errors import ShardwiseError

_StandIns = dict[ShardedParam, nn.Parameter]


@contextmanager
def gathered(module: Models, *, writeback: bool = False, discard: bool = False) -> Iterator[Any]:
    """Within this context `module` has full parameters in its own dtypes, and needs no other rank. All must enter.

    It has its full gradients too, and changes to those and to `requires_grad` are kept. A change to its weights is an
    error at the end of the block, unless you say what is to become of it.

    Args:
        writeback: All ranks take rank 0's weights and buffers.
        discard: Changes to weights, and replaced parameters and modules, are dropped.
    """
    if writeback and discard:
        raise ShardwiseError("gathered takes writeback=True to keep changes, or discard=True to drop them. Choose one.")
    inside = modules_within(module, "gathered")
    parameters = list(dict.fromkeys(parameter for inner in inside for parameter in inner.parameters(recurse=False)))
    if (writeback or discard) and not gathered_params.isdisjoint(parameters):
        raise ShardwiseError(
            "This module is already gathered. Pass writeback or discard to the outer shardwise.gathered."
        )
    take_in_changes(parameters)
    params = sharded_params_in(parameters)
    models = models_of(params)
    for each in models:
        each.require_sharded()
    sync_point_over(params, f"gathered(writeback={writeback})")
    with torch.inference_mode(False):
        stand_ins = {param: _stand_in(param, view) for param, view in full_masters(params)}
        for param, grad in full_gradients(params):
            stand_ins[param].grad = grad
    ignored = {each: each.detach().clone() for each in parameters if discard and is_ignored(each)}
    gradients_before = [_gradient_mark(stand_in) for stand_in in stand_ins.values()]
    checksums = {} if writeback or discard else {param: checksum(stand_in) for param, stand_in in stand_ins.items()}
    within = set(inside)  # Not a look-up in `hooks`: a module's hash may have changed, as a metric's does.
    hooks = [hook for each in models for inner, hook in each.hooks.items() if inner in within and hook.is_attached]
    marked = {*stand_ins.values(), *(param.parameter for param in params)} - gathered_params

    gathered_params.update(marked)
    for param, stand_in in stand_ins.items():
        param.stand_in = stand_in
    shown: dict[ShardedParam, Tensor] = dict(stand_ins)
    for hook in hooks:
        hook.detach(shown)
    for each in models:
        each.buffers.cast(inside, back=True)
    members = {inner: (dict(inner._parameters), dict(inner._modules)) for inner in inside} if params else {}
    try:
        yield module
        replaced = _find_replaced(members, shown)
    finally:
        for inner, (_, children) in members.items():
            inner._modules.clear()
            inner._modules.update(children)
        gathered_params.difference_update(marked)
        for parameter, before in ignored.items():
            parameter.data = before
        for param, stand_in in stand_ins.items():
            param.stand_in = None
            setattr(stand_in, RETIRED, True)
            stand_in._backward_hooks = OrderedDict({0: _refuse_late_backward}) if stand_in.requires_grad else None
            param.parameter.requires_grad_(stand_in.requires_grad)
        for hook in hooks:
            hook.attach()
        for each in models:
            each.buffers.cast(inside)

    sync_point_over(params, "the end of gathered")
    for host_group in dict.fromkeys(each.mesh.host_group for each in models):
        with host_group.raise_on_all_ranks():
            if replaced and not discard:
                raise ShardwiseError(
                    f"{replaced} was added, replaced or resized inside gathered, and only values can be written back. "
                    "Nothing was changed. Do that before shard or after shardwise.unshard(model), or pass discard=True."
                )
            refuse_kept_views(modules_of(module, "gathered"), {p.name: each for p, each in stand_ins.items()})
            if edited := next((p for p, before in checksums.items() if _is_edited(p, stand_ins[p], before)), None):
                raise ShardwiseError(
                    f"{edited.name} was changed inside gathered, and the model does not have that change. Pass "
                    "writeback=True to keep it, or discard=True to drop it."
                )
    if writeback:
        with writing(inside):
            _write_back(stand_ins, inside)
    _keep_gradients(stand_ins, gradients_before)


def _stand_in(param: ShardedParam, full: Tensor) -> nn.Parameter:
    stand_in = nn.Parameter(full.to(param.dtype, copy=True), param.parameter.requires_grad)
    vars(stand_in).update(user_attributes(param))
    stand_in._backward_hooks = param.hooks if stand_in.requires_grad else None
    return stand_in


def _find_replaced(members: dict[nn.Module, Any], shown: dict[ShardedParam, Tensor]) -> str | None:
    names = {id(tensor): param.name for param, tensor in shown.items()}
    for module, (parameters, children) in members.items():
        for before, now in ((parameters, module._parameters), (children, module._modules)):
            for name in (*before, *now):
                if before.get(name) is not now.get(name):
                    return names.get(id(before.get(name)), f"{name!r} of a {type(module).__name__}")
    return next((p.name for p in shown if p.stand_in is not None and p.stand_in.shape != p.shape), None)


def _is_edited(param: ShardedParam, stand_in: Tensor, before: str) -> bool:
    """The checksum shows an edit that only this rank made. The shards show any that all made, even a reordering."""
    own, now = param.master().to(param.dtype), param.part_of(stand_in.detach())
    if stand_in.dtype != param.dtype:  # It was cast for this block's use, as by `model.half()`.
        own = own.to(stand_in.dtype)
    elif stand_in.device == param.context.device and checksum(stand_in) != before:
        return True
    return bool(((own != now.to(own.device)) & (own == own)).any())


@torch.no_grad()
def _write_back(stand_ins: _StandIns, inside: list[nn.Module]) -> None:
    for param, stand_in in stand_ins.items():
        full = stand_in.detach().to(param.context.device, param.dtype).contiguous()
        param.flat.mesh.broadcast(full, f"for rank 0's {param.name}")
        new, old = param.part_of(full).to(param.values.device), param.master()
        # An element that was left alone keeps the low bits of its master.
        param.set_master(torch.where(new == old.to(param.dtype), old, new))
    for each in models_of(stand_ins):
        each.buffers.broadcast(inside, each.mesh, persistent_only=True)


def _gradient_mark(stand_in: nn.Parameter) -> tuple[Tensor | None, object]:
    return (grad := stand_in.grad), None if grad is None or grad.is_sparse else (grad._version, checksum(grad))


def _keep_gradients(stand_ins: _StandIns, before: list[tuple[Tensor | None, object]]) -> None:
    """A gradient that any rank changed becomes the mean of what the ranks now have."""
    now = map(_gradient_mark, stand_ins.values())
    is_changed = np.array([new[0] is not old[0] or new[1] != old[1] for new, old in zip(now, before, strict=True)])
    for host_group in dict.fromkeys(param.context.mesh.host_group for param in stand_ins):
        own = np.array([param.context.mesh.host_group is host_group for param in stand_ins])
        is_changed[own] = host_group.combine(is_changed[own].astype(np.uint8), np.maximum, "at the end of gathered")
    changed = [param for param in compress(stand_ins, is_changed) if stand_ins[param].shape == param.shape]
    for param in changed:
        param.grad = None
        param.flat.runtime.note_cleared(param)
    for flat, params in flats_of(changed).items():
        if grads := {param: grad for param in params if (grad := stand_ins[param].grad) is not None}:
            model_of(params[0]).coordinator.receive_plain_grads(flat, grads)


def _refuse_late_backward(grad: Tensor) -> None:
    raise ShardwiseError(
        "This loss was computed inside shardwise.gathered, whose full parameters are gone. Call backward() inside "
        "that block, or run the forward outside it."
    )
