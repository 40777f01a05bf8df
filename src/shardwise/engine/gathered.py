"""A context in which a sharded module is an ordinary one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engine.attach import OWN_ATTRIBUTES
from shardwise.engine.buffers import broadcast_buffers
from shardwise.engine.flat import Slot, flats_of
from shardwise.engine.hooks import Hooks
from shardwise.engine.lookup import Models, gathered_params, meet_over, modules_of, slots_in
from shardwise.engine.model import models_of
from shardwise.engine.whole import whole_masters
from shardwise.errors import ShardwiseError


@contextmanager
def gathered(module: Models, *, writeback: bool = False) -> Iterator[Any]:
    """Within this context `module` has whole parameters in its own dtypes, and needs no other rank. All must enter.

    Gradients that it gains are added to the sharded ones at the end. Changes to its weights are dropped, unless
    `writeback`: then all ranks take rank 0's weights and buffers.
    """
    inside = list(dict.fromkeys(inner for root in modules_of(module, "gathered") for inner in root.modules()))
    params = list(dict.fromkeys(param for inner in inside for param in inner.parameters(recurse=False)))
    if writeback and not gathered_params.isdisjoint(params):
        raise ShardwiseError("This module is already gathered. Pass writeback=True to the outer shardwise.gathered.")
    slots = slots_in(params)
    models = models_of(slots)
    for each in models:
        each.require_sharded()
    meet_over(slots, f"gathered(writeback={writeback})")
    with torch.inference_mode(False):
        stand_ins = {slot: _stand_in(slot, view) for slot, view in whole_masters(slots)}
    hooks = [each.hooks[inner] for each in models for inner in inside if inner in each.hooks]
    hooks = [each for each in hooks if each.is_attached]
    marked = {*stand_ins.values(), *(slot.param for slot in slots)} - gathered_params

    gathered_params.update(marked)
    for hook in hooks:
        hook.detach(stand_ins)
    for each in models:
        each.buffer_casts.undo(inside)
    try:
        yield module
        replaced = _replaced_parameter(hooks, stand_ins)
    finally:
        gathered_params.difference_update(marked)
        for hook in hooks:
            hook.attach()
        for each in models:
            each.buffer_casts.apply(inside)

    meet_over(slots, "the end of gathered")
    for team in dict.fromkeys(each.mesh.team for each in models):
        with team.together():
            if replaced and writeback:
                raise ShardwiseError(
                    f"{replaced} was replaced or resized inside gathered, and only values can be written back. Nothing "
                    "was changed. Change the model before shard, or after shardwise.unshard(model)."
                )
    if writeback:
        _write_back(stand_ins, inside)
    _keep_gradients(stand_ins)


def _stand_in(slot: Slot, whole: Tensor) -> nn.Parameter:
    param = nn.Parameter(whole.to(slot.dtype, copy=True), slot.param.requires_grad)
    vars(param).update({key: value for key, value in vars(slot.param).items() if key not in OWN_ATTRIBUTES})
    param._backward_hooks = slot.hooks.copy() if param.requires_grad and slot.hooks else None
    return param


def _replaced_parameter(hooks: list[Hooks], stand_ins: dict[Slot, nn.Parameter]) -> str | None:
    for hook in hooks:
        for name, slot in hook.place.slots.items():
            if hook.place.module._parameters.get(name) is not stand_ins[slot] or stand_ins[slot].shape != slot.shape:
                return slot.name
    return None


@torch.no_grad()
def _write_back(stand_ins: dict[Slot, nn.Parameter], inside: list[nn.Module]) -> None:
    models = models_of(stand_ins)
    for each in models:
        each.before_update()
    for slot, param in stand_ins.items():
        mesh = slot.model.mesh
        whole = param.detach().to(mesh.device, slot.dtype).contiguous()
        mesh.broadcast(whole, f"for rank 0's {slot.name}")
        new, old = slot.part_of(whole).view(-1).to(slot.values.device), slot.master()
        # An element that was left alone keeps the low bits of its master.
        slot.set_master(torch.where(new == old.to(slot.dtype), old, new))
    for each in models:
        owners = set(each.module.modules())
        broadcast_buffers([module for module in inside if module in owners], each.mesh, persistent_only=True)


def _keep_gradients(stand_ins: dict[Slot, nn.Parameter]) -> None:
    for flat, slots in flats_of(list(stand_ins)).items():
        if grads := {slot: grad for slot in slots if (grad := stand_ins[slot].grad) is not None}:
            flat.model.coordinator.keep(flat, grads)
    for param in stand_ins.values():
        if param.requires_grad:
            param.register_hook(_refuse_late_backward)


def _refuse_late_backward(grad: Tensor) -> None:
    raise ShardwiseError(
        "This loss was computed inside shardwise.gathered, whose whole parameters are gone. Call backward() inside "
        "that block, or run the forward outside it."
    )
