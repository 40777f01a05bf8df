"""Giving each module of a sharded model its hooks, and each unit the installers that put its weights into modules."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import nn

from shardwise.engine.modules.forward import ForwardWrapper, Installer
from shardwise.engine.modules.hooks import ModuleHooks
from shardwise.engine.modules.tables import ParamTable
from shardwise.engine.runtime.unit import PartUnit, Unit
from shardwise.engine.spec.units import UnitPlan
from shardwise.engine.storage.context import ModelContext
from shardwise.engine.storage.module_buffers import ModuleBuffers
from shardwise.model_parallel import Layer


class _Around(NamedTuple):
    """What surrounds a module."""

    installers: list[Installer]
    """Outermost first."""
    layer: Layer | None


class Wiring:
    """A unit is installed around its root's forward. A divided one is installed for one layer's forward at a time."""

    def __init__(
        self,
        context: ModelContext,
        buffers: ModuleBuffers,
        units: dict[UnitPlan, list[Unit]],
        part_units: dict[Unit, PartUnit],
        layers: Mapping[nn.Module, Layer],
    ) -> None:
        self._context, self._buffers, self._part_units, self._layers = context, buffers, part_units, layers
        installers = {plan: [Installer(unit) for unit in own if unit not in part_units] for plan, own in units.items()}
        self._installers_at = {root: own for plan, own in installers.items() for root in plan.roots}
        self._unit_of = {flat: unit for own in units.values() for unit in own for flat in unit.flats}
        self._params = {param.parameter: param for flat in self._unit_of for param in flat.params}
        self._for_parts: dict[Installer, Installer] = {}
        self.hooks: dict[nn.Module, ModuleHooks] = {}
        self._visit(context.module, _Around([], None))

    def _visit(self, module: nn.Module, outer: _Around) -> set[Unit]:
        """Return the units of the parameters in and below `module`."""
        is_unit, layer = module in self._installers_at, outer.layer or self._layers.get(module)
        around = [*outer.installers, *self._installers_at.get(module, ())]
        if module in self._layers:  # It changes the small parameters within it, so those must be in place before.
            around += [each for inner in module.modules() for each in self._installers_at.get(inner, ())]
        divided = [] if outer.layer else self._divided(module.parameters(recurse=module in self._layers))
        around = list(dict.fromkeys([*around, *divided]))
        own = {name: self._params[each] for name, each in module._parameters.items() if each in self._params}
        owners = {
            name: next(each for each in reversed(around) if param.flat in each.unit.flats)
            for name, param in own.items()
        }
        below = {installer.unit for installer in owners.values()}
        for child in module.children():
            below |= self._visit(
                child, _Around(around if layer else [each for each in around if each not in divided], layer)
            )
        if below and module not in self.hooks:
            table = ParamTable(module, own)
            for name, installer in owners.items():
                installer.tables.setdefault(table, {})[name] = own[name]
                if for_parts := self._for_parts.get(installer):
                    part = for_parts.unit.flats[installer.unit.flats.index(own[name].flat)]
                    for_parts.tables.setdefault(table, {})[name] = part.params[0]
            wrapper = self._wrap(module, [each for each in around if each.unit in below], below, layer, is_unit=is_unit)
            if wrapper.with_parts and not (is_unit or divided):
                for installers in {wrapper.installers[-1], wrapper.with_parts[-1]}:
                    installers.inner_wrappers.append(wrapper)
            dtypes, is_model = {param.flat.compute_dtype for param in own.values()}, module is self._context.module
            cast = self._context.options.precision.input_cast(module, dtypes, is_model=is_model, is_unit=is_unit)
            self.hooks[module] = ModuleHooks(wrapper, table, self._buffers, cast)
        return below

    def _divided(self, parameters: Iterable[nn.Parameter]) -> list[Installer]:
        units = (self._unit_of[self._params[each].flat] for each in parameters if each in self._params)
        made = [Installer(unit) for unit in dict.fromkeys(units) if unit in self._part_units]
        self._for_parts |= {each: Installer(self._part_units[each.unit]) for each in made}
        return made

    def _wrap(
        self, module: nn.Module, installers: list[Installer], below: set[Unit], layer: Layer | None, *, is_unit: bool
    ) -> ForwardWrapper:
        units = below | {self._part_units[unit] for unit in below if unit in self._part_units}
        wrapper = ForwardWrapper(module, installers, sorted(units, key=lambda unit: unit.operation), is_unit=is_unit)
        wrapper.layer, wrapper.with_parts = layer, [self._for_parts.get(each, each) for each in installers]
        return wrapper
