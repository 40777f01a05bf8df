"""What context, tensor and expert parallelism, and tiling, add to one sharded model."""

from typing import Any, cast

from torch import nn

from shardwise.comm import Mesh, ParallelGroup, PartMesh
from shardwise.context_parallel import Interceptor, split_models
from shardwise.engine.model.groups import ParallelGroups, open_groups
from shardwise.engine.modules.tiling import tiled_layers
from shardwise.engine.runtime.unit import PartUnit, Unit
from shardwise.engine.spec.recipe import Recipe
from shardwise.engine.storage.parts import PartFlat
from shardwise.layout.parts import Groups
from shardwise.model_parallel import Layer


class Parallelism:
    """Under plain sharding all of it is empty. The groups change with the ranks, and the rest does not."""

    def __init__(self, module: nn.Module, recipe: Recipe) -> None:
        self._sizes = recipe.options.parallel
        self.groups = ParallelGroups()
        self.divided = recipe.divide(module)
        self.layers = self.divided.layers if self.divided else {}
        self.layer_of = {weight: layer for layer in self.layers.values() for weight in layer.weights}
        self.part_units: dict[Unit, PartUnit] = {}
        """For each unit of divided weights, the unit that gathers only this rank's parts of them."""
        self._splits = split_models(module) if self._sizes.context > 1 else []
        self._tiles = tiled_layers(module, recipe.options.tile_tokens, recipe.left_alone)
        self.entries = {entry for each in (*self._splits, self.divided) if each for entry in each.entries}
        """A forward that starts at or around one of these modules needs the groups."""

    def with_part(self, unit: Unit) -> list[Unit]:
        return [unit, self.part_units[unit]] if unit in self.part_units else [unit]

    def layer_of_unit(self, unit: Unit) -> Layer:
        """One of the layers whose weights `unit` has. All of them are divided by the same group."""
        return self.layer_of[unit.flats[0].params[0].parameter]

    def regroup(self, mesh: Mesh) -> None:
        """Collective."""
        self.groups = groups = open_groups(mesh, self._sizes)
        for split in self._splits if groups.context else ():
            split.regroup(cast(ParallelGroup, groups.context))
        if self.divided is not None:
            self.divided.regroup(groups.tensor, groups.expert)

    def lay_out_parts(self, mesh: Mesh, *, with_all_to_all: bool) -> bool:
        """Collective. Returns whether any weight is divided on these ranks."""
        meshes: dict[ParallelGroup, PartMesh] = {}
        needs_exchange = False
        for whole, unit in self.part_units.items():
            group = whole.divided_by = getattr(self.groups, self.layer_of_unit(whole).kind)
            if group is not None and group not in meshes:
                meshes[group] = PartMesh(mesh, Groups(mesh.shards, group.size, group.members.step))
                if with_all_to_all:
                    meshes[group].open_all_to_all()
            for part in cast(list[PartFlat], unit.flats):
                weight, part.whole.part = part.whole.params[0].parameter, None if group is None else part
                if group is not None:
                    part.divide(self.layer_of[weight].partitions[weight], meshes[group])
                    needs_exchange |= part.needs_exchange
        if needs_exchange:
            mesh.connect_pairs(gathers=True)
        return bool(meshes)

    def interceptors_of(self, module: nn.Module) -> list[Interceptor]:
        """Outermost first."""
        tables = [split.interceptors for split in self._splits if self.groups.context]
        tables += [self.divided.routers, self._tiles, self.divided.interceptors] if self.divided else [self._tiles]
        return [table[module] for table in tables if module in table]

    def groups_for(
        self, module: nn.Module, args: Any, kwargs: Any, *, is_changed: bool, is_compiled: bool
    ) -> dict[ParallelGroup, bool]:
        """For each group, whether its ranks are to compute this outermost call together."""
        groups, within = self.groups, set(module.modules()) if self._splits else set()
        splits = (split for split in self._splits if groups.context and not within.isdisjoint(split.entries))
        is_split = any(not split.runs_whole(args, kwargs) for split in splits)
        # Tiles and compiled code take plain tensors. A layer that has since got a wrapper must be whole for that.
        is_divided = self.divided is not None and self.divided.begin_forward(
            args, kwargs, is_changed=is_changed, splits_sequence=not (self._tiles or is_compiled)
        )
        joins = {groups.batch: is_split or (is_divided and groups.tensor is not None), groups.expert: is_divided}
        return {group: each for group, each in joins.items() if group}
