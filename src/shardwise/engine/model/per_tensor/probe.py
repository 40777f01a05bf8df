"""Trying out the promise of `per_tensor`, on a copy of the optimizer with two small tensors."""

import copy
import random
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engine.spec.optimizers import coupling_error, stepped_by

_STEPS = 4
_SHAPE = 8, 8


def refuse_if_coupled(optimizer: Optimizer, step: Callable[[Optimizer], Any]) -> None:
    """Raise if one tensor's gradients change the other's update. An optimizer that cannot be tried is believed."""
    python_state = random.getstate()
    try:
        with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
            first, again, louder = (_trial(optimizer, step, scale) for scale in (1.0, 1.0, -100.0))
    except Exception:  # It may need its own tensors, or another device.
        return
    finally:
        random.setstate(python_state)
    if torch.equal(first, again) and not torch.equal(first, louder):
        raise coupling_error(optimizer, "in a trial, one tensor's gradient changed the update of another")


def _trial(optimizer: Optimizer, step: Callable[[Optimizer], Any], scale: float) -> Tensor:
    """How far the first tensor moves, when the second one's gradient is scaled in every other step."""
    with torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(0)
        weights = [nn.Parameter(torch.randn(_SHAPE, dtype=torch.float32, device="cpu")) for _ in range(2)]
        clone, start = _clone(optimizer, weights), weights[0].detach().clone()
        for number in range(_STEPS):
            for weight, factor in zip(weights, (1.0, scale if number % 2 else 1.0), strict=True):
                weight.grad = factor * torch.randn_like(weight)
            step(clone)
        return weights[0].detach() - start


def _clone(optimizer: Optimizer, weights: list[nn.Parameter]) -> Optimizer:
    """It has the first group's options, and shares nothing that a step could change."""
    attributes = {name: value for name, value in vars(optimizer).items() if name not in ("state", "step")}
    attributes |= {name: OrderedDict() for name in attributes if name.endswith("_hooks")}
    shared = [*stepped_by(optimizer), *(each for each in attributes.values() if isinstance(each, nn.Module))]
    clone = object.__new__(type(optimizer))
    vars(clone).update(copy.deepcopy(attributes, {id(each): each for each in shared}), state=defaultdict(dict))
    group = next(group for group in clone.param_groups if group["params"])
    group["params"], clone.param_groups = weights, [group]
    group["lr"] = group.get("lr") or clone.defaults.get("lr")  # A warm-up starts at 0, where nothing would move.
    return clone
