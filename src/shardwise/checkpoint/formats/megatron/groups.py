"""The options by which Megatron pairs a saved parameter group with a live one.

Once paired, the saved group replaces the live one, and Megatron's scheduler takes `max_lr`, `min_lr` and `wd_mult` from
it in place of its own. So a wrong value here is an error from 0.19 on, but a wrong rate before that.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from shardwise.checkpoint.schema.contents import OPTIMIZER, Plain
from shardwise.checkpoint.schema.unlisted_groups import Options, differing_options, unlisted_in

_OLD_IDENTITY = ("wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr")
_IDENTITY = (*_OLD_IDENTITY, "max_lr", "min_lr", "start_wd", "end_wd", "optimizer", "is_dsa_indexer")
"""From 0.19 on. An option that a group lacks counts as None."""
_SCHEDULER_DEPTH = 5


def megatron_groups(data: Plain) -> list[Options]:
    """The first optimizer's groups as Megatron would have built them. An option that a group has already stays."""
    groups = data.optimizers[OPTIMIZER].groups
    groups = unlisted_in(groups) or [{key: group[key] for key in group if key != "params"} for group in groups]
    # With several optimizers, nothing says whose a scheduler is.
    bounds = _scheduler_bounds(data) if len(data.optimizers) == 1 else {}
    largest_decay = max((float(group.get("weight_decay", 0)) for group in groups), default=0)
    guessed, completed = False, []
    for group in groups:
        peak = group.get("max_lr", group.get("initial_lr", bounds.get("max_lr")))
        if peak is None and "lr" in group:
            peak, guessed = group["lr"], True
        implied = {
            "wd_mult": float(group.get("weight_decay", 0)) / largest_decay if largest_decay else 1.0,
            "lr_mult": 1.0,
            "is_expert_parallel": False,
            "is_decoupled_lr": False,
        }
        completed.append(implied | bounds | ({} if peak is None else {"max_lr": float(peak)}) | group)
    if guessed:
        warnings.warn(
            "The optimizer has no scheduler that gives its peak learning rate, so Megatron will take the present rate "
            "for that. If the rate is not constant, give each parameter group a 'max_lr' and a 'min_lr'.",
            stacklevel=2,
        )
    _warn_of_twins(completed)
    # Megatron-LM logs the rate of the first group that has this.
    return [{"default_config": group.get("max_lr") == completed[0].get("max_lr")} | group for group in completed]


def _scheduler_bounds(data: Plain) -> dict[str, float]:
    """`max_lr` and `min_lr`, as far as the saved schedulers give one value for each."""
    found: dict[str, set[float]] = defaultdict(set)
    for state in _dicts_in([data.objects, data.extra], _SCHEDULER_DEPTH):
        # Megatron's own scheduler, or one of torch's cosine ones.
        keys = {"max_lr": "max_lr", "min_lr": "min_lr"} if "lr_decay_style" in state and "num_steps" in state else {}
        for bound, key in (keys or ({"min_lr": "eta_min"} if "base_lrs" in state else {})).items():
            if isinstance(state.get(key), int | float):
                found[bound].add(float(state[key]))
    return {bound: values.pop() for bound, values in found.items() if len(values) == 1}


def _dicts_in(node: Any, depth: int) -> Iterator[dict[Any, Any]]:
    if isinstance(node, dict):
        yield node
    if depth and isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            if isinstance(child, dict | list):
                yield from _dicts_in(child, depth - 1)


def _warn_of_twins(groups: list[Options]) -> None:
    """Of saved groups with one identity, Megatron sees only the last."""
    for identity, who in ((_IDENTITY, "Megatron"), (_OLD_IDENTITY, "Megatron-Core before 0.19")):
        twins: dict[str, list[Options]] = defaultdict(list)
        for group in groups:
            twins[repr([group.get(key) for key in identity])].append(group)
        if differing := next(filter(None, map(differing_options, twins.values())), None):
            warnings.warn(
                f"{who} cannot tell apart parameter groups that differ only in {' and '.join(differing)}. Its load "
                "will fail, or give all of them the last one's values. Set those again there after loading.",
                stacklevel=2,
            )
            return
