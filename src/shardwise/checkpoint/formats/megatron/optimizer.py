"""An optimizer's groups and count of steps, as Megatron's optimizers keep them in the common state."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from shardwise.checkpoint.formats.megatron.groups import megatron_groups
from shardwise.checkpoint.schema.contents import OPTIMIZER, OptimizerData, Plain
from shardwise.checkpoint.schema.unlisted_groups import as_one_group

MASTER_STATE_KEYS = ("fp32_param", "param")
"""What Megatron's mixed-precision optimizer and its distributed one call the fp32 master of a weight."""
SHARDING = "fully_reshardable"
"""The one layout of the distributed optimizer that is cut by parameter."""

# The halves of a chain of optimizers, as expert parallelism has, differ in the last, and are one optimizer here.
_NOT_OPTIONS = ("params", "step", "is_expert_parallel")


def common_entries(plain: Plain) -> dict[str, Any]:
    """Each of Megatron's three optimizers finds what it needs here, and ignores what is for the other two."""
    data, groups = plain.optimizers[OPTIMIZER], megatron_groups(plain)
    steps = {float(param_state["step"]) for param_state in data.scalars.values() if "step" in param_state}
    if len(steps) > 1:
        warnings.warn(
            f"The parameters have had from {min(steps):g} to {max(steps):g} steps. Megatron keeps one count for all, "
            "so it will take the largest. Shardwise will load each as it was.",
            stacklevel=2,
        )
    # torch's Adam counts steps by parameter. Those of Apex and Transformer Engine count by group.
    counted = {"step": int(max(steps)), "bias_correction": True} if steps else {}

    def state_dict() -> dict[str, Any]:
        # Built afresh each time, as Megatron merges its own entries into these in place.
        return {
            "state": {"common_step": torch.tensor(max(steps))} if steps else {},
            "param_groups": [group | counted for group in groups],
        }

    return {
        OPTIMIZER: state_dict() | {OPTIMIZER: state_dict(), "param_state_sharding_type": SHARDING},
        "content_metadata": {"distrib_optim_sharding_type": SHARDING, "chained_optim_avoid_prefix": True},
    }


def take_optimizer(common: dict[Any, Any], names: list[str], source: str) -> OptimizerData:
    """Remove from `common` the optimizer that has state for the parameters `names`."""
    state_dicts = list(_state_dicts(common.pop(OPTIMIZER, None) or common.pop("optimizer_states", None)))
    groups = [group for found in state_dicts for group in found["param_groups"]]
    steps = [found.get("state", {}).get("common_step") for found in state_dicts] + [g.get("step") for g in groups]
    step = next((step for step in steps if step is not None), None)
    may_be_adam = not groups or "betas" in groups[0]
    if step is None and may_be_adam:
        step = next((common[key] for key in ("iteration", "global_step") if key in common), 0)
        warnings.warn(f"{source} does not give the optimizer's step, so it is taken as {step}.", stacklevel=2)
    scalars = {name: {} if step is None else {"step": torch.tensor(float(step))} for name in names}
    options = [{key: group[key] for key in group if key not in _NOT_OPTIONS} for group in groups]
    return OptimizerData([as_one_group(options, names)] if groups else [], scalars)


def _state_dicts(node: Any) -> Iterator[dict[str, Any]]:
    """Wrapping optimizers nest the inner one's state, chained ones number theirs, and Lightning keeps a list."""
    if isinstance(node, dict) and "param_groups" in node:
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _state_dicts(child)
