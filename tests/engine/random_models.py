"""A seed draws a model, a way to shard it, and each rank's work in each step."""

import random
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.parity import STRATEGIES

WIDTH = 3
STEPS = 3
_CHECKPOINTING = (None, None, None, "reentrant", "non-reentrant")


def _call(function, x, checkpointing):
    return function(x) if checkpointing is None else checkpoint(function, x, use_reentrant=checkpointing == "reentrant")


def _coarse(grad):
    """Values whose sums are exact in 16 bits, so that the order in which a weight's uses add up cannot matter."""
    return (grad * 64).round().clamp(-3, 3) / 64


class Leaf(nn.Module):
    """One parameter: a matrix, or a gain for each column, or one gain for all."""

    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return apply_weight(self.weight, x)


def apply_weight(weight, x):
    if weight.itemsize == 2:
        weight = weight.view_as(weight)
        if weight.requires_grad:
            weight.register_hook(_coarse)
    if weight.ndim < 2:
        return (x * (1 + weight) + x.sin() * weight).float()
    dtype = torch.promote_types(weight.dtype, x.dtype)
    return x + torch.tanh(x.to(dtype) @ weight.to(dtype).T).float()


class Branch(nn.Module):
    """Runs its parts as `path` says: a list of (index, how, checkpointing, the part's own path)."""

    def __init__(self, parts, checkpointing):
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.checkpointing = checkpointing

    def forward(self, x, path):
        return _call(partial(self.follow, path=path), x, self.checkpointing)

    def follow(self, x, path):
        for index, how, checkpointing, inner in path:
            x = _call(partial(self._run, self.parts[index], how, inner), x, checkpointing)
        return torch.tanh(x)

    @staticmethod
    def _run(part, how, path, x):
        if isinstance(part, Leaf):
            return apply_weight(part.weight, x) if how == "bypass" else part(x)
        if how == "no_grad":
            with torch.no_grad():
                gate = part(x, path)
            return x * gate
        return part.follow(x, path) if how == "bypass" else part(x, path)


@dataclass
class Microbatch:
    x: torch.Tensor
    paths: list
    """One forward each, and one backward for all."""
    unsynced: bool
    has_backward: bool


class Case:
    """Equal on every rank, as it depends only on the seed and the number of ranks."""

    def __init__(self, seed, size):
        self.seed, self.size = seed, size
        draw = random.Random(f"options {seed}")
        self.diverges = draw.random() < 0.75
        self.options = {
            "strategy": STRATEGIES[seed % 4] if seed % 8 < 4 else "full",
            "bucket_bytes": draw.choice([0, 0, 40, 200, 10_000]),
            "recompute": draw.random() < 0.25,
            "prefetch": draw.random() < 0.8,
            "overlap": draw.random() < 0.8,
            "lockstep": not self.diverges and draw.random() < 0.5,
        }
        self.unit_share = draw.choice([None, 0.0, 0.3, 0.6, 1.0])
        """The chance of each module to be a unit. None leaves the choice to Shardwise."""
        rows = draw.choice([rows for rows in range(1, size + 1) if size % rows == 0] + [2] * 2 * (size == 4))
        self.mesh = draw.choice([None, ("replicate", "shard"), ("shard", "replicate")]), (rows, size // rows)

    def __repr__(self):
        return f"Case({self.seed}, {self.size}): {self.options}, unit share {self.unit_share}, mesh {self.mesh}"

    def build(self):
        draw = random.Random(f"model {self.seed}")
        torch.manual_seed(self.seed)
        dtypes = [torch.float32, *draw.sample([torch.float64, torch.bfloat16, torch.float16], draw.randint(0, 3))]
        frozen_share = draw.choice([0, 0.2, 0.7])
        weights, finished = [], []

        def weight():
            if not weights or draw.random() > 0.15:
                values = 0.4 * torch.randn(draw.choice([(), (1,), (WIDTH,), (WIDTH, WIDTH), (WIDTH, WIDTH)]))
                weights.append(nn.Parameter(values.to(draw.choice(dtypes)), draw.random() >= frozen_share))
                return weights[-1]
            return draw.choice(weights)

        def part(depth):
            if finished and draw.random() < 0.08:
                return draw.choice(finished)
            finished.append(branch(depth + 1) if draw.random() < (0.7, 0.3, 0)[depth] else Leaf(weight()))
            return finished[-1]

        def branch(depth):
            return Branch([part(depth) for _ in range(draw.randint(2, 4 - bool(depth)))], draw.choice(_CHECKPOINTING))

        return branch(0)

    def units(self, model):
        if self.unit_share is None:
            return None
        draw = random.Random(f"units {self.seed}")
        modules = [module for module in model.modules() if isinstance(module, Leaf | Branch)]
        return [module for module in modules[1:] if draw.random() < self.unit_share]

    def refreeze(self, model, step):
        """Now and then, between steps, freeze some parameters and thaw others."""
        draw = random.Random(f"freezing {self.seed} {step}")
        if draw.random() < 0.25:
            for param in model.parameters():
                if draw.random() < 0.3:
                    param.requires_grad_(not param.requires_grad)

    def microbatches(self, model, rank, step):
        # Sometimes a rank repeats its last step, so that a remembered schedule is put to use as well as left.
        repeats = step and random.Random(f"repeat {self.seed} {step} {rank * self.diverges}").random() < 0.4
        draw = random.Random(f"work {self.seed} {step - bool(repeats)} {rank * self.diverges}")
        torch.manual_seed(1000 * self.seed + 10 * step + rank)
        return [
            Microbatch(
                x=torch.randn(2, WIDTH, requires_grad=draw.random() < 0.7),
                paths=[_path(model, draw) for _ in range(draw.choice([1, 1, 1, 2]))],
                unsynced=draw.random() < 0.3,
                has_backward=draw.random() < 0.9,
            )
            for _ in range(draw.choice([0, 1, 1, 1, 2, 3]))
        ]


def _path(module, draw):
    if isinstance(module, Leaf):
        return None
    indices = range(len(module.parts))
    if draw.random() < 0.5:
        indices = draw.choices(indices, k=draw.randint(0, len(indices)))
    return [
        (
            index,
            draw.choices(["call", "bypass", "no_grad"], [10, 1, 0.5])[0],
            draw.choice([None, *_CHECKPOINTING]),
            _path(module.parts[index], draw),
        )
        for index in indices
    ]
