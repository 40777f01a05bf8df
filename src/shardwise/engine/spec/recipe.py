"""All that a call of `shard` has decided, which is enough to shard the model again after it has changed."""

from dataclasses import dataclass, fields

import torch
from torch import nn

from shardwise.comm import Grid
from shardwise.engine.spec.options import Options
from shardwise.engine.spec.units import UnitChoice
from shardwise.model_parallel import DividedModel


@dataclass(frozen=True, kw_only=True)
class Recipe:
    options: Options
    grid: Grid
    device: torch.device
    units: UnitChoice = None
    parts: frozenset[nn.Module] = frozenset()
    """Modules that earlier calls have made units. They stay units, whatever `units` says."""
    ignored: frozenset[object] = frozenset()
    """The modules, parameters and buffers of `shard(ignore=...)`."""
    foreign: frozenset[object] = frozenset()
    """Those that belong to another sharded model."""

    @property
    def left_alone(self) -> frozenset[object]:
        return self.ignored | self.foreign

    def divide(self, model: nn.Module) -> DividedModel | None:
        """How tensor and expert parallelism would divide `model`, if either is asked for."""
        parallel = self.options.parallel
        if parallel.tensor == parallel.expert == 1:
            return None
        return DividedModel(
            model,
            tensor=parallel.tensor,
            expert=parallel.expert,
            plan=self.options.tp_plan,
            left_alone=self.left_alone,
            divides_vocabulary=parallel.context == 1,  # Otherwise the logits are split already, by tokens.
        )

    def settings(self) -> dict[str, object]:
        """What holds for the whole model from now on, by the names of `shard`'s options."""
        options = {field.name: getattr(self.options, field.name) for field in fields(Options)}
        del options["broadcast"]
        return options | {"mesh": self.grid.rows, "device": self.device}
