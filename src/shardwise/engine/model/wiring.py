"""Giving each module of a sharded model its hooks, and each unit the installers that put its weights into modules."""

from torch import nn

from shardwise.engine.model.parallelism import Parallelism
from shardwise.engine.modules.forward import ForwardWrapper, Installer
from shardwise.engine.modules.hooks import ModuleHooks
from shardwise.engine.modules.tables import ParamTable
from shardwise.engine.runtime.unit import Unit
from shardwise.engine.spec.units import UnitPlan
from shardwise.engine.storage.context import ModelContext
from shardwise.engine.storage.flat import ShardedParam
from shardwise.engine.storage.module_buffers import ModuleBuffers
from shardwise.model_parallel import Layer


class Wiring:
    """A unit is installed around its root's forward. Parts of weights are installed for one layer's call only."""

    def __init__(
        self,
        context: ModelContext,
        buffers: ModuleBuffers,
        units: dict[UnitPlan, list[Unit]],
        parallelism: Parallelism,
    ) -> None:
        self._context, self._buffers = context, buffers
        self._part_units, self._layers = parallelism.part_units, parallelism.layers
        installers = {plan: list(map(Installer, own)) for plan, own in units.items()}
        self._installers_at = {root: own for plan, own in installers.items() for root in plan.roots}
        flats = (flat for own in units.values() for unit in own for flat in unit.flats)
        self._params = {param.parameter: param for flat in flats for param in flat.params}
        self._divided = {unit: parallelism.layer_of_unit(unit) for unit in self._part_units}
        self._for_parts: dict[Layer | None, dict[Unit, Installer]] = {None: {}}
        self.hooks: dict[nn.Module, ModuleHooks] = {}
        self._visit(context.module, [], None)

    def _visit(self, module: nn.Module, around: list[Installer], layer: Layer | None) -> set[Unit]:
        """Return the units of the parameters in and below `module`."""
        inside = [module]
        if layer is None and (layer := self._layers.get(module)):
            inside = list(module.modules())  # A layer slices the small parameters within it, once they are in place.
            self._for_parts.setdefault(layer, {})
        around = list(
            dict.fromkeys([*around, *(each for inner in inside for each in self._installers_at.get(inner, ()))])
        )
        own = {name: self._params[each] for name, each in module._parameters.items() if each in self._params}
        owners = {name: next(each for each in around if param.flat in each.unit.flats) for name, param in own.items()}
        table = ParamTable(module, own)
        for name, installer in owners.items() if module not in self.hooks else ():
            self._enlist(installer, table, name, own[name], layer)
        below = {installer.unit for installer in owners.values()}
        for child in module.children():
            below |= self._visit(child, around, layer)
        if below and module not in self.hooks:
            wrapper = self._wrap(module, [each for each in around if each.unit in below], below, layer)
            if layer is None:
                divided = (each for each in wrapper.installers if each.unit in self._divided)
                wrapper.unless_divided = {
                    each: self._divided[each.unit] for each in divided if each not in owners.values()
                }
            needed = [each for each in wrapper.installers if each not in wrapper.unless_divided]
            if needed and not wrapper.is_unit:
                for installer in {needed[-1], self._for_parts[layer].get(needed[-1].unit, needed[-1])}:
                    installer.inner_wrappers.append(wrapper)
            dtypes, is_model = {param.flat.compute_dtype for param in own.values()}, module is self._context.module
            cast = self._context.options.precision.input_cast(
                module, dtypes, is_model=is_model, is_unit=wrapper.is_unit
            )
            self.hooks[module] = ModuleHooks(wrapper, table, self._buffers, cast)
        return below

    def _enlist(
        self, installer: Installer, table: ParamTable, name: str, param: ShardedParam, layer: Layer | None
    ) -> None:
        installer.tables.setdefault(table, {})[name] = param
        if layer is not None and (parts := self._part_units.get(unit := installer.unit)):
            for_parts = self._for_parts[layer].setdefault(unit, Installer(parts))
            for_parts.tables.setdefault(table, {})[name] = parts.flats[unit.flats.index(param.flat)].params[0]

    def _wrap(
        self, module: nn.Module, installers: list[Installer], below: set[Unit], layer: Layer | None
    ) -> ForwardWrapper:
        units = sorted(
            below | {self._part_units[each] for each in below & self._part_units.keys()},
            key=lambda unit: unit.operation,
        )
        wrapper = ForwardWrapper(module, installers, units, is_unit=module in self._installers_at)
        wrapper.layer, wrapper.with_parts = layer, [self._for_parts[layer].get(each.unit, each) for each in installers]
        return wrapper
