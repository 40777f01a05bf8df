"""Moving the state of sharded models into the model that replaces them, with no more than one tensor whole at a time.

A flat that keeps its layout keeps its `ShardedParam`s, so nothing that refers to them has to change, and nothing
travels. Any other parameter gets a new one. Its master, gradient and optimizer state are then cut anew. Copies that
the user has made keep the old layout, and stay right, as any two tensors of different layouts do.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from shardwise.comm import HostGroup, PlaceholderMesh
from shardwise.engine.model.optimizer_state import SegmentedState, as_sharded, lines_up
from shardwise.engine.model.publishing import publish
from shardwise.engine.model.sharded_model import ShardedModel
from shardwise.engine.spec.optimizers import live_optimizers
from shardwise.engine.spec.precision import master_dtype
from shardwise.engine.storage.flat import FlatParam, ShardedParam
from shardwise.engine.tensor.retyping import retype
from shardwise.engine.tensor.sharded import Role, ShardedTensor, sharded_like
from shardwise.engine.tensor.weight import sharded_param_of

_T = TypeVar("_T")


def still_trained(models: Sequence[ShardedModel], host_group: HostGroup) -> set[Tensor]:
    """The parameters that were frozen after training, and would lose bits with their masters. Collective."""
    frozen = {
        flat: [param for param in flat.params if not param.parameter.requires_grad]
        for model in models
        for flat in model.flats
        if flat.is_trained
    }
    has_bits = np.array([any(map(_has_extra_bits, params)) for params in frozen.values()], dtype=np.uint8)
    if frozen:
        has_bits = host_group.combine(has_bits, np.maximum, "to compare models")
    return {param.parameter for params in compress(frozen.values(), has_bits) for param in params}


def _has_extra_bits(param: ShardedParam) -> bool:
    if master_dtype(param.dtype) == param.dtype or param in param.context.casts:
        return False
    master = param.master()
    return not torch.equal(master, master.to(param.dtype).to(master.dtype))


class Handover:
    """From `old` models to new ones. Call `take` for each new flat, in one order on all ranks, and then `finish`."""

    def __init__(self, old: Sequence[ShardedModel], host_group: HostGroup) -> None:
        self._old, self._host_group = old, host_group
        self._unmoved = {flat: len(flat.params) for model in old for flat in model.flats}
        self._casts = {param for model in old for param in model.casts}
        self._successors: dict[ShardedParam, ShardedParam] = {}
        """For each parameter whose state must move, to other ranks or to another device."""

    def take(self, flat: FlatParam, piece: Tensor | None, supplied: Sequence[ShardedParam]) -> Tensor | None:
        """`piece`, with the masters of the parameters that were sharded before, unless they are `supplied`."""
        pairs = [(old, new) for new in flat.params if (old := sharded_param_of(new.parameter))]
        if not pairs:
            return piece
        if piece is None:
            device = "cpu" if flat.context.on_host else flat.mesh.device
            piece = torch.zeros(flat.layout.piece, dtype=flat.master_dtype, device=device)
        for old, new in pairs:
            if new not in supplied:
                master = _recut(old.master(), old, new)
                piece[new.region].copy_(master.to(old.dtype) if old in self._casts else master)
            if isinstance(old.grad, ShardedTensor):
                grad = _placed(_recut(old.grad._local, old, new), new, flat.grad_dtype)
                new.grad, new.grad_is_partial = sharded_like(new, grad, Role.GRADIENT), old.grad_is_partial
            self._unmoved[old.flat] -= 1
            if not self._unmoved[old.flat]:
                old.flat.clear()
        source = pairs[0][0].flat
        keeps_layout = len(pairs) == len(flat.params) and source.params == [old for old, _ in pairs]
        if keeps_layout and source.mesh.grid == flat.mesh.grid:
            if _home_of(source) != _home_of(flat):
                self._successors |= {old: old for old in source.params}
            _keep_params(source, flat)
        else:
            self._successors.update(pairs)
            for old, new in pairs:
                _replace_param(old, new)
        return piece

    def finish(self, new: ShardedModel) -> None:
        if self._successors:
            self._move_optimizer_state()
        for model in self._old:
            model.coordinator.journal.hand_over(model, new)
            model.end("shard")

    def moved(self, old: ShardedParam, values: Tensor) -> tuple[ShardedParam, Tensor]:
        """What has become of `old`, and this rank's part now of a tensor that was sharded like it. Collective."""
        new = self._successors.get(old)
        return (old, values) if new is None else (new, _placed(_recut(values, old, new), new, values.dtype))

    def on_every_rank(self, described: list[tuple[str, _T]]) -> list[_T]:
        """The objects whose description each rank has just once, in one order. Collective.

        Some may be garbage that other ranks have collected. One that is left out raises if it is used after all.
        """
        if not self._old:
            return []
        counts = Counter(description for description, _ in described)
        unique = [description for description in counts if counts[description] == 1]
        common = set(unique).intersection(*self._host_group.exchange(unique))
        return [each for description, each in sorted(described, key=itemgetter(0)) if description in common]

    def _move_optimizer_state(self) -> None:
        found = []
        for optimizer in live_optimizers():
            if entries := self._entries_of(vars(optimizer).get("state", {})):
                listing = [(old.name, name, float(state.get("step", 0))) for state, name, old in entries]
                rates = [str(group.get("lr")) for group in optimizer.param_groups]
                found.append((repr([type(optimizer).__name__, rates, listing]), (optimizer, entries)))
        for optimizer, entries in self.on_every_rank(found):
            for state, name, old in entries:
                new, value = self._successors[old], state[name]
                per_block = value._spec.is_per_block
                values = _placed(_recut(value._local, old, new, per_block=per_block), new, value._local.dtype)
                state[name] = as_sharded(values, new.parameter, per_block=per_block)
            publish(self._successors.values(), [optimizer])

    def _entries_of(self, states: dict[Any, Any]) -> list[tuple[dict[str, Any], str, ShardedParam]]:
        entries = []
        for old in self._successors:
            state: Any = states.get(old.parameter)
            for name, value in sorted(state.items()) if isinstance(state, dict) else ():
                if isinstance(value, SegmentedState) and sum(map(len, value.segments())) == old.stop - old.start:
                    value = state[name] = sharded_like(old, torch.cat([each.cpu() for each in value.segments()]))
                if isinstance(value, ShardedTensor) and lines_up(value, old):
                    entries.append((state, name, old))
        return entries


def _recut(values: Tensor, old: ShardedParam, new: ShardedParam, *, per_block: bool = False) -> Tensor:
    """This rank's range in `new`'s layout, of a tensor of which each has `values` in `old`'s. Collective."""
    if old.spec.key == new.spec.key:
        return values
    before, after = (each.spec.per_block() if per_block else each.spec for each in (old, new))
    if isinstance(old.flat.mesh, PlaceholderMesh):
        return values.new_zeros(len(range(*after.ranges[0])))
    return after.parts_of(before.gather(values, [before.numel], f"to shard {old.name} anew"))[0]


def _placed(values: Tensor, param: ShardedParam, dtype: torch.dtype) -> Tensor:
    return param.context.new_shard(len(values), dtype).copy_(values)


def _home_of(flat: FlatParam) -> tuple[torch.device, bool]:
    return flat.mesh.device, flat.context.on_host


def _keep_params(source: FlatParam, flat: FlatParam) -> None:
    made, flat.params, source.params = flat.params, source.params, []
    for param, new in zip(flat.params, made, strict=True):
        param.flat, param.context, param.name = flat, flat.context, new.name
    flat.lay_out(flat.mesh)
    for param, new in zip(flat.params, made, strict=True):
        param.grad, param.grad_is_partial = new.grad, new.grad_is_partial
        if isinstance(param.grad, ShardedTensor):
            param.grad._spec = param.spec
        retype(param)
    if (source.master_dtype, source.compute_dtype) != (flat.master_dtype, flat.compute_dtype):
        torch.autograd.graph.increment_version([param.values for param in flat.params])


def _replace_param(old: ShardedParam, new: ShardedParam) -> None:
    torch._C._autograd._unsafe_set_version_counter((new.values,), (old.values._version + 1,))
    new.aliases, old.grad = old.aliases, None
    old.context = new.context  # Copies in the old layout live on, and still ask it whether the model does.
    alias: Any
    for alias in new.aliases.values():
        spec = alias._spec
        alias._spec = new.spec if spec is old.spec else new.spec.narrow(spec.offset, spec.numel)
    retype(new)
