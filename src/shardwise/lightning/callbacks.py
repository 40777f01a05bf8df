"""Lightning's own callbacks, where they would not work on sharded weights.

`BaseFinetuning` and `ModelPruning` are patched on the class: the first's static methods call each other through it, and
the second must still be copied and pickled. Nothing changes for plain parameters.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial, partialmethod
from typing import Any

from lightning.pytorch.callbacks import BaseFinetuning, ModelPruning, StochasticWeightAveraging, WeightAveraging
from torch import Tensor
from torch.nn.utils import prune
from torch.optim import Optimizer

from shardwise.engine import is_sharded, master_dtype, read_full


def average_masters(callbacks: list[Any]) -> None:
    """Keep averages of 16-bit weights in fp32. `WeightAveraging` parks the weights there while it validates."""
    for callback in callbacks:
        if isinstance(callback, WeightAveraging | StochasticWeightAveraging) and callback._average_model is not None:
            for param in callback._average_model.parameters():
                if param.requires_grad:
                    param.data = param.data.to(master_dtype(param.dtype))


def patch_callbacks(callbacks: list[Any]) -> None:
    if any(isinstance(callback, BaseFinetuning) for callback in callbacks):
        _compare_by_identity()
    if any(isinstance(callback, ModelPruning) for callback in callbacks):
        _rank_whole_weights()


@cache
def _compare_by_identity() -> None:
    """To find the parameters that an optimizer lacks, Lightning compares values, which shards do not allow."""
    BaseFinetuning.filter_on_optimizer = staticmethod(partial(_lacking, BaseFinetuning.filter_on_optimizer))


def _lacking(inner: Callable[..., list[Tensor]], optimizer: Optimizer, params: Iterable[Tensor]) -> list[Tensor]:
    params = list(params)
    if not any(map(is_sharded, params)):
        return inner(optimizer, params)
    held = {param for group in optimizer.param_groups for param in group["params"]}
    return [param for param in params if param not in held]


@cache
def _rank_whole_weights() -> None:
    """Lightning ranks the elements of all weights in one vector, which cannot be made from shards."""
    ModelPruning._apply_global_pruning = partialmethod(_prune_globally, ModelPruning._apply_global_pruning)


def _prune_globally(callback: Any, inner: Callable[[Any, float], None], amount: float) -> None:
    places = callback._parameters_to_prune
    if not any(is_sharded(param) for module, _ in places for param in module.parameters(recurse=False)):
        return inner(callback, amount)
    scores = {}
    for module, name in places:
        weight = getattr(module, name)
        scores[module, name] = read_full(weight, doing="Pruning").to(weight.device)
        if not hasattr(module, f"{name}_mask"):  # A mask is whole once it is a buffer, and torch's default is not.
            prune.identity(module, name)
    return prune.global_unstructured(places, callback.pruning_fn, scores, **callback._resolve_global_kwargs(amount))
