"""A module within which features are divided, such as attention, and the check that its plan is right."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from shardwise.comm import ParallelGroup
from shardwise.context_parallel import Run, evaluating, is_close, is_probing, label, map_tensors, unnoticed
from shardwise.errors import ShardwiseError
from shardwise.model_parallel.division import Division
from shardwise.model_parallel.layer import Mode, having, with_whole_tensors
from shardwise.model_parallel.plan import CannotDivideError, Region
from shardwise.model_parallel.tensor_layers import TENSOR, Draws
from shardwise.weights.wrappers import is_a

HAS_PARTS = "_shardwise_has_parts"
"""An attribute of a cache of keys and values that a divided forward has filled."""


class DividedRegion:
    def __init__(self, region: Region, mode: Mode, verdicts: dict[object, bool], *, is_adopted: bool) -> None:
        """`verdicts` says for each kind of region that has been checked whether it can also run whole."""
        self.region, self._mode, self._verdicts, self._is_adopted = region, mode, verdicts, is_adopted
        self.draws = Draws()
        layers = [(each.name.removeprefix(region.name), each.base.weight.shape) for each in region.layers]
        self._kind, self._label = (type(region.module), *layers), label(region.name, region.module)

    def divide(self, division: Division, rank: int) -> None:
        self._attributes = division.attributes(rank)
        self._parameters = [
            (module, key, partial(division.take, name, rank)) for name, module, key in division.parameters()
        ]

    @torch.compiler.disable(recursive=False)
    def run(self, run: Run, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (group := self._mode.together(self._mode.tensor)) is not None:
            return run(partial(self._forward, group, forward), args, kwargs)
        if self._is_adopted and not self._verdicts.get(self._kind):
            raise ShardwiseError(
                f"{self._label} was split by parallelize_module, and is not known to work undivided, as it must in "
                "generation or on one rank alone. Run a forward on all ranks first. If the model divides its own "
                "counts of heads, take that out: Shardwise does it, given the plan as tp_plan."
            )
        return run(forward, args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _forward(self, group: ParallelGroup, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._prepared(group, forward, args, kwargs)
        with self._adjusted():
            return forward(*args, **kwargs)

    @torch.compiler.disable
    def _prepared(self, group: ParallelGroup, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Its layers share one gather of a split sequence."""
        args, kwargs = with_whole_tensors(self.region.name, (args, kwargs))
        for cache in filter(_is_cache, (*args, *kwargs.values())):
            if HAS_PARTS not in vars(cache) and cache.get_seq_length(getattr(self.region.module, "layer_idx", 0) or 0):
                cure = "Train without one, and so without prefix tuning. To generate, call model.eval() first"
                raise CannotDivideError(TENSOR, "it is given a cache of keys and values", cure)
            setattr(cache, HAS_PARTS, True)
        is_first = self._kind not in self._verdicts and torch._C._current_graph_task_id() == -1
        if is_first and (args or kwargs) and not is_probing():
            verdict = self._check(group, forward, args, kwargs)
            # The ranks of an expert group take one path. So each checks again until all of them have done so at once.
            if self._mode.expert is None or self._mode.together(self._mode.expert):
                self._verdicts[self._kind] = verdict
        return args, kwargs

    @torch.compiler.disable
    def _adjusted(self) -> ExitStack:
        with ExitStack() as stack:
            stack.callback(self.draws.common)
            for module, name, value in self._attributes:
                stack.enter_context(having(module, name, value))
            for module, key, take in self._parameters:
                stack.enter_context(having(module, key, take(getattr(module, key), 0)))
            return stack.pop_all()

    def _check(self, group: ParallelGroup, forward: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        """Raise unless the divided region computes what the whole one does. Returns whether that one could be run."""

        def output() -> Tensor:
            own = (
                map_tensors(torch.clone, args),
                {name: map_tensors(torch.clone, each) for name, each in kwargs.items()},
            )
            result = forward(
                *map(_unless_cache, own[0]), **{name: _unless_cache(each) for name, each in own[1].items()}
            )
            first = next(each for each in tree_leaves(result) if isinstance(each, Tensor))
            kind = first.device.type
            return first.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else first

        cure = "Correct that in tp_plan, or give those layers the style 'replicate' there"
        with unnoticed(self.region.module, group.device), evaluating(self.region.module):
            self._mode.is_enabled, expected = False, None
            try:
                # It may take divided inputs, such as the keys of an earlier block.
                with suppress(RuntimeError, ValueError, AssertionError):
                    expected = output()
            finally:
                self._mode.is_enabled = True
            try:
                with self._adjusted():
                    found = output()
            except (RuntimeError, ValueError, IndexError) as error:
                if isinstance(error, ShardwiseError | torch.OutOfMemoryError) or expected is None:
                    raise
                with suppress(ShardwiseError):  # Other ranks may have got further, and wait for this one.
                    group.check(f"an error ({error})")
                raise CannotDivideError(TENSOR, f"{self._label} fails when it is divided ({error})", cure) from error
        if expected is None or not expected.isfinite().all():
            return False
        is_same = found.shape == expected.shape and is_close(found, expected, roundings=16)
        if not is_same and not self._is_adopted:
            raise CannotDivideError(TENSOR, f"{self._label} computes other values when it is divided by its plan", cure)
        return is_same


def _is_cache(value: Any) -> bool:
    return is_a(value, "transformers.cache_utils", "Cache")


def _unless_cache(value: Any) -> Any:
    return None if _is_cache(value) else value
