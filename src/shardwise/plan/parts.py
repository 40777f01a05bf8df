"""What tensor and expert parallelism divide of a model, by the engine's own plan for it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from shardwise.engine import UnitPlan
from shardwise.layout.parts import Partition
from shardwise.model_parallel import DividedModel, find_experts, read_plan


class Parts(NamedTuple):
    partitions: dict[nn.Parameter, tuple[str, Partition]]
    """With the kind of group that divides each."""
    regions: Counter[UnitPlan]
    """How many times a unit gathers its sequence over the tensor group, and adds up the ranks' results."""
    whole: set[UnitPlan]
    """The units in which some wide activations are not divided."""
    mixtures: set[UnitPlan]


def parts_of(model: Any, plans: Sequence[UnitPlan], tensor: int, expert: int) -> Parts:
    """`train` takes its loss with a whole head, so the vocabulary counts as not divided."""
    divided = DividedModel(model, tensor=tensor, expert=expert, divides_vocabulary=False)
    divided.divide(tensor, 0, expert, 0)
    partitions = {
        weight: (layer.kind, partition)
        for layer in divided.layers.values()
        for weight, partition in layer.partitions.items()
    }
    plan_of = {parameter: plan for plan in plans for parameter in plan.params}
    regions = [each for each in read_plan(model) if each.layers[0].base.weight in partitions] if tensor > 1 else []
    paired = Counter(plan_of[each.layers[0].base.weight] for each in regions if each.is_paired)
    mixtures = {plan_of[next(module.parameters())] for module in find_experts(model).values()}
    whole = {plan_of[each.layers[0].base.weight] for each in regions if not each.is_paired}
    whole |= {
        plan for plan in plans[1:] if paired[plan] + (plan in mixtures) < 2
    }  # Attention, and a feed-forward layer.
    return Parts(partitions, Counter(plan_of[each.layers[0].base.weight] for each in regions), whole, mixtures)
