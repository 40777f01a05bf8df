"""Sharding a model by a recipe, in place of the sharded models that it absorbs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import nn

from shardwise.comm import HostGroup, Mesh, PlaceholderMesh, joining, trim_heap
from shardwise.engine.init.handover import Handover, still_trained
from shardwise.engine.init.materializer import Materializer
from shardwise.engine.init.quantizing import Quantizer, take_apart_weights
from shardwise.engine.init.validation import check_model, check_parallel_options, check_ranks_agree
from shardwise.engine.model.changes import LateGradients, make_buffers_whole, take_in_changes, watch_registrations
from shardwise.engine.model.integrity import inherit_damage
from shardwise.engine.model.sharded_model import ShardedModel
from shardwise.engine.model.stepping import watch_optimizers
from shardwise.engine.modules.libraries import patch_peft
from shardwise.engine.modules.patches import patch_streams, patch_torch
from shardwise.engine.spec.parallel import Parallel
from shardwise.engine.spec.recipe import Recipe
from shardwise.engine.spec.units import UnitPlan, plan_units
from shardwise.engine.storage.flat import FlatParam, ShardedParam
from shardwise.engine.tensor.parameter import to_sharded
from shardwise.engine.tensor.scope import Caller, running_as
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import ShardwiseError
from shardwise.weights.defaults import Initialiser
from shardwise.weights.location import Weights

_WORTH_TRIMMING = 2**16


class Builder:
    """Making one checks and plans, and changes no sharded model. Both that and `build` are collective.

    Plans are made as a method of the model would make them, since a parameter then reports its own dtype, and not its
    master's. So the result is that of one call on the plain model.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        absorbed: Sequence[ShardedModel],
        host_group: HostGroup,
        weights: Weights | None = None,
        init: Initialiser | None = None,
        quantize: str | None = None,
    ) -> None:
        self._model, self._recipe, self._absorbed, self._host_group = model, recipe, absorbed, host_group
        make_buffers_whole(model)
        with running_as(Caller.MODEL), ExitStack() as undo:
            with host_group.raise_on_all_ranks(), torch.inference_mode(False):
                take_apart_weights(model, recipe.left_alone, undo)
                check_model(model, recipe.left_alone)
                quantizer = Quantizer(model, quantize, recipe.left_alone, recipe.device, undo)
                self._materializer = Materializer(model, weights, init)
                self._materializer.quantize(quantizer)
                check_parallel_options(model, recipe)
                self._plans = _plan(model, recipe)
                is_needed = not self._is_as_planned()
                for each in absorbed if is_needed else ():
                    _require_replaceable(each)
            check_ranks_agree(host_group, model, recipe, self._plans, self._materializer.summary)
            self._undo = undo.pop_all()
        self.is_needed = host_group.any(is_needed, "to compare models") if absorbed else is_needed

    def _is_as_planned(self) -> bool:
        if len(self._absorbed) != 1:
            return False
        old = self._absorbed[0]
        old.changes.refresh()
        if old.changes.added or old.changes.is_due() or old.recipe.settings() != self._recipe.settings():
            return False
        return _outline(old.plans) == _outline(self._plans) and self._recipe.ignored.isdisjoint(old.buffers)

    @torch.inference_mode(False)
    @torch.no_grad()
    def build(self, take_in: Callable[[ShardedModel], None], late: LateGradients) -> Handover:
        recipe, host_group, materializer = self._recipe, self._host_group, self._materializer
        patch_torch(take_in_changes)
        if recipe.device.type == "cuda":
            patch_streams()
        patch_peft()
        watch_optimizers()
        watch_registrations()
        is_placeholder = joining() and any(parameter.is_meta for parameter in self._model.parameters())
        is_placeholder |= any(isinstance(each.mesh, PlaceholderMesh) for each in self._absorbed)
        grid = recipe.grid.unsharded() if recipe.options.strategy == "none" else recipe.grid
        mesh = PlaceholderMesh(host_group, recipe.device) if is_placeholder else Mesh(grid, host_group, recipe.device)
        with self._undo:
            materializer.fill_buffers(host_group, broadcast=recipe.options.broadcast)
            trained = still_trained(self._absorbed, host_group)
            sharded = _make(self._model, self._plans, mesh, recipe, trained)
            with host_group.raise_on_all_ranks():
                pieces = materializer.pieces(sharded, read=not is_placeholder)
            self._undo.pop_all()
        made = [sharded, *filter(None, (_left_over(each, sharded, trained) for each in self._absorbed))]

        for each in self._absorbed:
            each.before_update()
            each.detach()
        inherit_damage(made, self._absorbed)
        handover = Handover(self._absorbed, host_group)
        for each in made:
            self._fill(each, pieces, handover, late)
        handover.finish(sharded)
        for each in made:
            each.attach(take_in)
        wrappers = {module: hooks.wrapper for each in made for module, hooks in each.hooks.items()}
        for module, hooks in (item for each in self._absorbed for item in each.hooks.items()):
            hooks.wrapper.successor = wrappers.get(module)
        return handover

    def _fill(
        self, model: ShardedModel, pieces: dict[FlatParam, torch.Tensor], handover: Handover, late: LateGradients
    ) -> None:
        """A flat at a time, so that the device never holds the whole model."""
        model.buffers.move(model.device)
        model.buffers.cast(model.buffers.modules)
        if model.options.broadcast:
            model.buffers.broadcast(model.buffers.modules, model.mesh, persistent_only=False)
        for flat in model.flats:
            plain = [param for param in flat.params if not sharded_param_of(param.parameter)]
            grads = {p: p.parameter.grad.to(model.device) for p in plain if p.parameter.grad is not None}
            supplied = list(filter(self._materializer.supplies, flat.params))
            given = [param for param in plain if param not in supplied]
            piece = handover.take(flat, pieces.pop(flat, None), supplied)
            flat.store(_own_piece(model, flat, given, piece, self._materializer))
            del piece
            for param in plain:
                param.parameter.grad = None
                to_sharded(param, late.get(param.parameter))
            if grads:
                model.coordinator.receive_plain_grads(flat, grads)
            if flat.layout.numel >= _WORTH_TRIMMING:  # The heap does not reuse a freed aligned block for its like.
                trim_heap()
        model.kept.pop("broadcast", None)


def _plan(model: nn.Module, recipe: Recipe) -> list[UnitPlan]:
    return plan_units(model, recipe.units, recipe.options.bucket_bytes, recipe.left_alone, recipe.parts)


def _outline(plans: list[UnitPlan]) -> list[object]:
    return [(plan.roots, list(map(id, plan.params))) for plan in plans]


def _make(
    module: nn.Module, plans: list[UnitPlan], mesh: Mesh, recipe: Recipe, trained: set[torch.Tensor]
) -> ShardedModel:
    with running_as(Caller.MODEL):
        model = ShardedModel(module, plans, mesh, recipe, trained)
    model.on_host |= joining() and mesh.device.type != "cpu"  # A world of one may not fit the device.
    return model


def _left_over(old: ShardedModel, new: ShardedModel, trained: set[torch.Tensor]) -> ShardedModel | None:
    """A model of the parameters that `old` has and `new` does not. It lives while the user refers to any of them."""
    taken = {param.parameter for param in new.params}
    left = {param.parameter: None for param in old.params if param.parameter not in taken}
    if not left:
        return None
    in_use = {module for module in new.module.modules() if not taken.isdisjoint(module.parameters())}
    owners = [module for module in old.hooks if not left.keys().isdisjoint(module.parameters(recurse=False))]
    holder = nn.ModuleList(module for module in owners if in_use.isdisjoint(module.modules()))
    owned = set(holder.parameters())
    holder.append(nn.ParameterList(parameter for parameter in left if parameter not in owned))
    others = frozenset(each for each in (*owned, *new.buffers.modules) if each not in left)
    options = replace(old.options, parallel=Parallel(), tp_plan=None, tile_tokens=0)
    recipe = replace(old.recipe, options=options, units=None, parts=frozenset(), foreign=others)
    with running_as(Caller.MODEL):
        plans = _plan(holder, recipe)
    return _make(holder, plans, old.mesh, recipe, trained)


def _require_replaceable(model: ShardedModel) -> None:
    if model.is_in_elastic:
        where, cure = "within Elastic.run", "before Elastic is made"
    elif model.on_host and not model.options.offload and not joining():
        where, cure = "inside shardwise.offloaded", "outside that block"
    else:
        return
    raise ShardwiseError(
        f"A model cannot be sharded again {where}, as it must be once it has gained, lost or cast parameters. Make "
        f"that change {cure}."
    )


def _own_piece(
    model: ShardedModel, flat: FlatParam, given: list[ShardedParam], piece: torch.Tensor | None, values: Materializer
) -> torch.Tensor:
    """This rank's shard: `piece`, with `given` filled in from the model, or from rank 0's if it is broadcast."""
    if not given or not model.options.broadcast or flat.mesh.host_group.size == 1:
        for param in given:
            own = values.given_values(param, param.start, param.stop)
            piece = own.new_zeros(flat.layout.piece, dtype=flat.master_dtype) if piece is None else piece
            piece[param.region].copy_(own)
        assert piece is not None
        return piece
    # The back end may still refer to the last buffer just after its broadcast, and the pool would then make a second.
    full = model.kept.pop("broadcast", None)
    if full is None or (full.numel(), full.dtype) != (flat.layout.numel, flat.master_dtype):
        del full
        full = model.pool.take(flat.layout.numel, flat.master_dtype)
    model.kept["broadcast"] = full
    is_source = flat.mesh.host_group.rank == 0
    if is_source:
        torch._foreach_zero_([full[gap] for gap in flat.layout.padding])
    for param in given:
        whole = values.given_values(param, 0, param.shape.numel() * is_source)
        if is_source:
            param.view_in(full).view(-1).copy_(whole)
    flat.mesh.broadcast(full, f"for rank 0's weights of {flat.unit_name}")
    if piece is None:
        return full[flat.own]
    for param in given:
        piece[param.region].copy_(full[flat.own][param.region])
    return piece
