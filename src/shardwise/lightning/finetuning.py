"""Lightning's `BaseFinetuning` compares parameters' values to find those that an optimizer lacks. Slices cannot be."""

from collections.abc import Callable, Iterable
from functools import cache, partial

from lightning.pytorch.callbacks import BaseFinetuning
from torch import Tensor
from torch.optim import Optimizer

from shardwise.engine import is_sharded


@cache
def compare_by_identity() -> None:
    """On the class, as its static methods call each other through that. Nothing changes for plain parameters."""
    BaseFinetuning.filter_on_optimizer = staticmethod(partial(_lacking, BaseFinetuning.filter_on_optimizer))


def _lacking(inner: Callable[..., list[Tensor]], optimizer: Optimizer, params: Iterable[Tensor]) -> list[Tensor]:
    params = list(params)
    if not any(map(is_sharded, params)):
        return inner(optimizer, params)
    held = {param for group in optimizer.param_groups for param in group["params"]}
    return [param for param in params if param not in held]
