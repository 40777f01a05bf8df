"""One sharded model: its units, and the hooks that it has on the user's modules."""

from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from shardwise.comm import EXPERT, Mesh, ParallelGroup, Phase, PlaceholderMesh
from shardwise.engine.autograd.offload import InputOffloader
from shardwise.engine.model.changes import Changes
from shardwise.engine.model.groups import ParallelGroups
from shardwise.engine.model.parallelism import Parallelism
from shardwise.engine.model.wiring import Wiring
from shardwise.engine.modules.forward import chained
from shardwise.engine.modules.hooks import ModuleHooks
from shardwise.engine.modules.patches import patch_dtype_property
from shardwise.engine.runtime.checksums import Checksums
from shardwise.engine.runtime.coordinator import Coordinator
from shardwise.engine.runtime.unit import PartUnit, Unit
from shardwise.engine.spec.precision import group_by_kind, master_dtype
from shardwise.engine.spec.recipe import Recipe
from shardwise.engine.spec.units import UnitPlan, plain_name, recomputed_modules
from shardwise.engine.storage.context import Collective, ModelContext
from shardwise.engine.storage.flat import FlatParam, ShardedParam
from shardwise.engine.storage.module_buffers import ModuleBuffers
from shardwise.engine.storage.samples import Samples
from shardwise.engine.tensor.scope import Caller, running_as
from shardwise.engine.tensor.views import guard_kept_views
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import ShardwiseError

IGNORED = "_shardwise_ignored"
"""An attribute of the parameters in `shard(ignore=...)`."""

gathered_params: set[torch.Tensor] = set()
"""The sharded parameters, and their stand-ins, of the `gathered` contexts that are open."""


class ShardedModel(ModelContext):
    """Making one allocates no shard, and leaves the module as it is. Only its hooks and parameters keep it alive."""

    changes: Changes
    checksums: Checksums | None

    def __init__(
        self, module: nn.Module, plans: list[UnitPlan], mesh: Mesh, recipe: Recipe, trained: Container[torch.Tensor]
    ) -> None:
        super().__init__(module, mesh, options := recipe.options)
        self.plans, self._recipe = plans, recipe
        self.is_compiled = any("_orig_mod" in m._modules or m._compiled_call_impl for m in module.modules())
        self.ignored = [parameter for parameter in module.parameters() if parameter in recipe.ignored]
        self.has_ignored = mesh.host_group.any(bool(self.ignored), "to compare models")
        self.before_edit: Callable[[], None] | None = None
        """Called before the shards or their optimizer state change. `Elastic` takes its backup then."""
        self.is_in_elastic = False
        """`Elastic.run` keeps copies of its shards, so it cannot be sharded again."""
        self.readers: list[Callable[[], None]] = []
        """Each waits for something that still reads the shards, such as a background save."""
        self.kept: dict[str, torch.Tensor] = {}
        """Scratch memory that is kept between calls, until the model is freed."""
        self.buffers = ModuleBuffers(list(module.modules()), recipe.left_alone, options.precision.buffer)
        self._buffer_sync = Collective("rank 0's buffers", self.sync_buffers)
        self._change_check = Collective("a comparison of the ranks' parameters", self._check_change)
        self._is_training = False
        """Its last forward since the step was in train mode, with gradients."""
        self._trained_since_sync: set[nn.Module] = set()

        self.parallelism = parallelism = Parallelism(module, recipe)
        self._units_of = self._make_units(plans, trained)
        self.flats = [flat for units in self._units_of.values() for unit in units for flat in unit.flats]
        self.units = [each for own in self._units_of.values() for unit in own for each in parallelism.with_part(unit)]
        self.params = [param for flat in self.flats for param in flat.params]
        # Settled once, as a rank that joins later must open the same communicators, whatever has been unfrozen since.
        self._wants_all_to_all = options.all_to_all and any(
            flat.is_trained and options.precision.narrow_dtype(flat.master_dtype, flat.compute_dtype)
            for flat in self.flats
        )
        self.hooks: dict[nn.Module, ModuleHooks] = {}
        self.lay_out(mesh)

    @property
    def recipe(self) -> Recipe:
        """What would shard it as it is now. A recovery may have moved it to other ranks."""
        grid = self.mesh.grid
        is_moved = grid.ranks != self._recipe.grid.ranks and not isinstance(self.mesh, PlaceholderMesh)
        return replace(self._recipe, grid=grid) if is_moved else self._recipe

    def attach(self, take_in: Callable[["ShardedModel"], None]) -> None:
        """Put the hooks on the modules, once all flats have their shards. `take_in` shards a changed model again."""
        self.params = [param for flat in self.flats for param in flat.params]
        self.spend(self.keep_bytes)
        with running_as(Caller.MODEL):  # For the parameters' own dtypes.
            self.hooks = Wiring(self, self.buffers, self._units_of, self.parallelism).hooks
        offloader = InputOffloader(self.device) if self.options.offload_inputs and self.device.type != "cpu" else None
        for root in self.hooks.keys() & recomputed_modules(self.plans, self.options.recompute):
            if (wrapper := self.hooks[root].wrapper).layer is None:  # A divided layer's input is all that it saves.
                wrapper.recomputes, wrapper.offloader = True, offloader
        self._intercept_calls()
        for parameter in self.ignored:
            setattr(parameter, IGNORED, True)
        has_narrow_weights = any(master_dtype(param.dtype) != param.dtype for param in self.params)
        for module, hooks in self.hooks.items():
            hooks.attach()
            if has_narrow_weights:
                patch_dtype_property(module)
        self.changes = Changes(self, self._recipe.ignored, partial(take_in, self))
        self.coordinator.count_model(lockstep=self.options.lockstep, change=1)

    def detach(self) -> None:
        """Leave plain modules, which have the parameters as they are now."""
        for hooks in self.hooks.values():
            hooks.detach({param: param.parameter for param in hooks.table.params.values()})
        self.buffers.cast(self.buffers.modules, back=True)

    def lay_out(self, mesh: Mesh) -> None:
        """Shard the flats over `mesh`, and number their operations with its ranks' coordinator."""
        self.mesh, self.coordinator = mesh, Coordinator.of(mesh.host_group)
        self.ran_since_step, self.num_backwards, self.num_backwards_last_step = False, 0, 0  # As on a rank that joins.
        if self._wants_all_to_all:
            mesh.open_all_to_all()
        for unit in self.units:
            self.coordinator.register(unit)
            for flat in unit.flats:
                self.coordinator.register(flat)
                flat.runtime, flat.gather_operation = self.coordinator, unit.operation
        for flat in self.flats:
            flat.lay_out(mesh)
        self.coordinator.register(self._buffer_sync)
        self.coordinator.register(self._change_check)
        self.parallelism.regroup(mesh)
        for group in filter(None, (self.groups.batch, self.groups.expert)):
            self.coordinator.register_group(group)
        self.has_parts = self.parallelism.lay_out_parts(mesh, with_all_to_all=self._wants_all_to_all)
        self._intercept_calls()
        self.checksums = Checksums(self, self.flats) if self.options.checksums else None
        if self.samples is not None:  # Those of a pass that was cut short may be garbage.
            self.samples = Samples(self.device, self.compute_stream)
            self.coordinator.finite.add(self.samples)
        self.spend(self.options.keep_bytes)
        self._forget_training()

    def _intercept_calls(self) -> None:
        # A part that is sharded with options of its own runs within this model's passes.
        parts = models_of(filter(None, map(sharded_param_of, self.module.parameters()))) if self.hooks else []
        entries = {model: found for model in dict.fromkeys([self, *parts]) if (found := model.parallelism.entries)}
        for module, hooks in self.hooks.items():
            within = set(module.modules()) if entries else set()
            hooks.wrapper.interceptor = chained(self.parallelism.interceptors_of(module))
            hooks.wrapper.parallel_models = [model for model, own in entries.items() if not within.isdisjoint(own)]

    @property
    def groups(self) -> ParallelGroups:
        return self.parallelism.groups

    def groups_for(self, module: nn.Module, args: Any, kwargs: Any) -> dict[ParallelGroup, bool]:
        is_changed = bool(self.changes.added) or self.changes.is_rearranged
        return self.parallelism.groups_for(module, args, kwargs, is_changed=is_changed, is_compiled=self.is_compiled)

    def describe_state(self) -> str:
        switches = divided.adapter_switches() if (divided := self.parallelism.divided) else ()
        return f"{self.units[0].operation} {switches}"

    def spend(self, keep_bytes: int) -> None:
        """Choose what is kept beyond need. Weights come first, as a byte of them saves more traffic."""
        self.keep_bytes = keep_bytes
        left, strategy, watched = keep_bytes, self.options.strategy, self.coordinator.consistency.resident
        units = self.units_in_training
        for unit in self.units:
            unit.is_resident = False
        for unit in units:
            cost = 0 if self.options.resident else unit.nbytes
            unit.is_resident = cost <= left
            left -= cost * unit.is_resident
        for unit in (each for each in self.units if not each.is_resident):
            unit.discard()
        if self.mesh.shards == 1 or not all(unit.is_resident for unit in units):
            left = 0
        for unit, flat in [(each, flat) for each in units for flat in each.flats]:
            cost = 0 if strategy == "optimizer" else flat.layout.numel * flat.reduce_dtype.itemsize
            # Microbatches are added up in the bucket, which must not round their sum more than the gradient would.
            is_exact = flat.reduce_dtype.itemsize >= flat.grad_dtype.itemsize
            flat.keeps_bucket = cost == 0 or (flat.is_trained and is_exact and cost <= left)
            left -= cost * flat.keeps_bucket
            watched.pop(flat.whole, None)
            if unit.is_resident and self.mesh.shards > 1:
                watched[flat.whole] = flat.versions()

    @property
    def units_in_training(self) -> list[Unit]:
        """Of a divided unit and its part, the one that a pass on all ranks uses."""
        wholes = (unit for units in self._units_of.values() for unit in units)
        return [unit if unit.divided_by is None else self.parallelism.part_units[unit] for unit in wholes]

    def clear(self) -> None:
        """Let go of the shards, the gradients and all scratch memory."""
        for flat in self.flats:
            if flat.params:  # A model that replaces this one may have taken them.
                flat.clear()
            flat.grad_pool.clear()
            for param in flat.params:
                param.grad = None
        self.coordinator.journal.forget(self)
        self.pool.clear()
        self.kept.clear()
        self.checksums = None
        if self.samples is not None:
            self.coordinator.finite.remove(self.samples)
            self.samples = Samples(self.device, self.compute_stream)  # The old one holds pinned memory.

    def end(self, call: str) -> None:
        if self.samples is not None:  # Memory that a copy is still filling could not be unpinned.
            self.samples.collect(self.coordinator.finite.step, wait=True)
        self.clear()
        self.changes.stop()
        for parameter in self.ignored:
            vars(parameter).pop(IGNORED, None)
        self.ended = call
        flats = [flat for unit in self.units for flat in unit.flats]
        self.coordinator.unregister([*self.units, *flats, self._buffer_sync, self._change_check])
        self.coordinator.count_model(lockstep=self.options.lockstep, change=-1)

    def models_on_same_ranks(self) -> set[ModelContext]:
        return self.coordinator.models()

    def is_at_rest(self) -> bool:
        if self.ended or self.coordinator.in_pass():
            return False
        return not gathered_params or all(param.stand_in is None for param in self.params)

    def before_forward(self, module: nn.Module) -> None:
        self.changes.before_forward(module)

    def meet(self, call: str) -> bool:
        return self.coordinator.meet(call)

    def refuse_lone_change(self) -> None:
        # A sync point would tell only at the others' step, and they may first wait in a collective of the user's.
        if not self.coordinator.channel.lockstep:
            self.coordinator.channel.need(Phase.FORWARD, self._change_check.operation)

    def _check_change(self) -> None:
        is_behind = self._is_training and self.coordinator.in_pass() and self.changes.is_surely_unchanged()
        if found := self.mesh.host_group.first_message("" if is_behind else None, "to compare models"):
            raise ShardwiseError(
                f"Another rank has added, replaced or cast parameters of a {type(self.module).__name__}, and rank "
                f"{found[0]} is training it unchanged. Make the change on every rank, or undo it before training goes "
                "on, or make it to a copy.deepcopy of the model."
            )

    def showing_added(self) -> AbstractContextManager[None]:
        return self.changes.showing_added() if self.changes.added and self.is_at_rest() else nullcontext()

    def note_resized(self) -> None:
        for hooks in self.hooks.values():
            hooks.table.note_change()

    def begin_forward(self, module: nn.Module) -> Collective | None:
        self._is_training = module.training and torch.is_grad_enabled()
        if module is self.module and torch.is_grad_enabled() and not self.num_backwards:
            self.compute_stream.follow()
        for flat in self.raw_aliases:
            self.coordinator.discard_unsharded(flat)
        self.raw_aliases = {flat: aliases for flat, aliases in self.raw_aliases.items() if aliases}
        if self.samples is not None:
            self.samples.begin_forward(self.coordinator.finite.step)
        if self.checksums is not None:
            self.checksums.seal()
        is_evaluation = any(not each.training for each in self._trained_since_sync)
        self._note_training()
        return self._buffer_sync if is_evaluation and self.mesh.host_group.size > 1 else None

    def sync_buffers(self) -> None:
        """Collective, at each step and before an evaluation. As in DDP, rank 0's running statistics are the model's."""
        if self.buffers.stateful:
            self.buffers.broadcast(self.buffers.stateful, self.mesh, persistent_only=True)
        self._forget_training()

    def _forget_training(self) -> None:
        self._trained_since_sync.clear()
        # Other ranks may run a forward that this one does not. But an evaluation that needs no gather stays local.
        if self.options.gathers:
            self._note_training()

    def _note_training(self) -> None:
        self._trained_since_sync.update(each for each in self.buffers.stateful if each.training)

    def before_moving(self) -> None:
        if self.checksums is not None:
            self.checksums.before_edit()

    def before_lending(self, flat: FlatParam) -> None:
        if self.checksums is not None:
            self.checksums.before_lending(flat)
        if self.before_edit is not None:
            self.before_edit()
        for hold in self.readers:  # They stay, as the next update may be on another stream.
            hold()

    def before_update(self) -> None:
        if self.checksums is not None:
            self.checksums.before_edit()
        if self.before_edit is not None:
            self.before_edit()
        if self.may_have_views:
            self.may_have_views = False
            guard_kept_views(self.buffers.modules)
        self.wait_for_readers()

    def wait_for_readers(self) -> None:
        """Wait for whatever still reads the shards, such as a background save or a failed forward's prefetch."""
        self.coordinator.drop_prefetches()
        if self.on_host:  # The host is about to write what the comm stream may not have uploaded yet.
            self.gather_stream.synchronize()
        while self.readers:
            self.readers.pop()()

    def end_step(self) -> None:
        self.ran_since_step = self._is_training = False
        self.compute_stream.follow()
        for flat in self.flats:
            flat.reduces = 0
        if self.num_backwards:
            self.num_backwards, self.num_backwards_last_step = 0, self.num_backwards

    def _make_units(self, plans: list[UnitPlan], trained: Container[torch.Tensor]) -> dict[UnitPlan, list[Unit]]:
        """A divided weight has a flat of its own, so that its shards line up with its parts wherever they can."""
        names = {parameter: plain_name(name) for name, parameter in self.module.named_parameters()}
        compute = self.options.precision.compute_dtypes(self.module)
        layer_of, with_part = self.parallelism.layer_of, self.parallelism.with_part
        made: dict[UnitPlan, list[Unit]] = {}
        for plan in plans:
            units: dict[tuple[str, bool], Unit] = {}
            divided = [parameter for parameter in plan.params if parameter in layer_of]
            for parameters in (
                [each for each in plan.params if each not in layer_of],
                *([each] for each in divided),
            ):
                for kind, members in group_by_kind(parameters, compute, trained).items():
                    role = layer_of[members[0]].kind if members[0] in layer_of else ""
                    # Resident frozen weights never go stale, so they must not be gathered along with those that do.
                    unit = units.setdefault((role, kind.trainable and self.options.resident), Unit(self, plan.name))
                    unit.flats.append(FlatParam(self, plan.name, {member: names[member] for member in members}, kind))
                    for param in unit.flats[-1].params:
                        _inherit(param)
            made[plan] = list(units.values())
            self.parallelism.part_units |= {
                unit: PartUnit(unit, is_of_experts=role == EXPERT) for (role, _), unit in units.items() if role
            }
            around = {each for outer in plan.lineage() for unit in made[outer] for each in with_part(unit)}
            for unit in (each for own in made[plan] for each in with_part(own)):
                unit.enclosing_units = around
        return made


def _inherit(param: ShardedParam) -> None:
    """A parameter that is sharded already no longer shows what it was."""
    if old := sharded_param_of(param.parameter):
        param.original_class, param.hooks = old.original_class, old.hooks


def model_of(param: ShardedParam) -> ShardedModel:
    return cast(ShardedModel, param.context)


def models_of(params: Iterable[ShardedParam]) -> list[ShardedModel]:
    return cast(list[ShardedModel], list(dict.fromkeys([param.context for param in params])))
