"""A module within which features are divided, such as attention, and the check that its plan is right."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from shardwise.comm import ParallelGroup
from shardwise.context_parallel import (
    Run,
    evaluating,
    is_close,
    is_probing,
    label,
    map_tensors,
    unnoticed,
    with_whole_tensors,
)
from shardwise.errors import ShardwiseError
from shardwise.model_parallel.division import Division
from shardwise.model_parallel.layer import Mode, having
from shardwise.model_parallel.plan import CannotDivideError, Region
from shardwise.model_parallel.tensor_layers import TENSOR, Draws
from shardwise.weights.wrappers import is_a

HAS_PARTS = "_shardwise_has_parts"
"""An attribute of a cache of keys and values that a divided forward has filled."""


class Trace(NamedTuple):
    """What one run of a region has computed."""

    outputs: list[Tensor]
    inputs: dict[nn.Module, Tensor]
    """Of its rowwise layers and its dropout modules."""


class DividedRegion:
    def __init__(self, region: Region, mode: Mode, *, is_adopted: bool) -> None:
        self.region, self._mode, self._is_adopted = region, mode, is_adopted
        self.draws, self._label = Draws(), label(region.name, region.module)
        self._rowwise = [each for each in region.layers if not each.style.by_output]
        in_layers = {inner for each in region.layers for inner in each.module.modules()}
        self._dropouts = [
            each for each in region.module.modules() if isinstance(each, nn.Dropout) and each not in in_layers
        ]

    def divide(self, division: Division, rank: int) -> None:
        self._division, self._rank, self._attributes = division, rank, division.attributes(rank)
        self._parameters = [
            (module, key, partial(division.take, name, rank)) for name, module, key in division.parameters()
        ]
        self._checked: set[bool] = set()
        """Whether the input of each check was a single token, with which attention hides its queries and keys."""
        self._works_whole = False
        self._whole_dropouts: list[nn.Module] = []

    @torch.compiler.disable(recursive=False)
    def run(self, run: Run, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return run(partial(self._forward, forward), args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """If this is the outermost call, it is known only here whether the group has joined it."""
        if (group := self._mode.together(self._mode.tensor)) is not None:
            args, kwargs = self._prepared(group, forward, args, kwargs)
            with self._adjusted():
                return forward(*args, **kwargs)
        if self._is_adopted and not self._works_whole:
            raise ShardwiseError(
                f"{self._label} was split by parallelize_module, and is not known to work undivided, as it must in "
                "generation or on one rank alone. Run a forward on all ranks first. If the model divides its own "
                "counts of heads, take that out: Shardwise does it, given the plan as tp_plan."
            )
        return forward(*args, **kwargs)

    @torch.compiler.disable
    def _prepared(self, group: ParallelGroup, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Its layers share one gather of a split sequence."""
        args, kwargs = with_whole_tensors(self.region.name, (args, kwargs))
        for cache in filter(is_cache, (*args, *kwargs.values())):
            if HAS_PARTS not in vars(cache) and cache.get_seq_length(getattr(self.region.module, "layer_idx", 0) or 0):
                cure = "Train without one, and so without prefix tuning. To generate, call model.eval() first"
                raise CannotDivideError(TENSOR, "it is given a cache of keys and values", cure)
            setattr(cache, HAS_PARTS, True)
        hidden = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        if hidden is None or False in self._checked or torch._C._current_graph_task_id() != -1 or is_probing():
            return args, kwargs
        if (is_single := hidden.shape[-2:-1] == (1,)) not in self._checked:
            self._check(group, forward, args, kwargs)
            # The ranks of an expert group take one path. So each checks again until all of them have done so at once.
            if self._mode.expert is None or self._mode.together(self._mode.expert):
                self._checked.add(is_single)
        return args, kwargs

    @torch.compiler.disable
    def _adjusted(self) -> ExitStack:
        with ExitStack() as stack:
            stack.callback(self.draws.common)
            for module, name, value in self._attributes:
                stack.enter_context(having(module, name, value))
            for module, key, take in self._parameters:
                stack.enter_context(having(module, key, take(getattr(module, key), 0)))
            for module in self._whole_dropouts:
                if module.training and module.p:
                    stack.enter_context(having(module, "forward", partial(self.draws.on_whole, module.forward)))
            return stack.pop_all()

    def _check(self, group: ParallelGroup, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Raise unless the divided region computes what the whole one does."""
        cure = "Correct that in tp_plan, or give those layers the style 'replicate' there"
        with unnoticed(self.region.module, group.device), evaluating(self.region.module):
            self._mode.is_enabled, expected = False, None
            try:
                # It may take divided inputs, such as the keys of an earlier block.
                with suppress(RuntimeError, ValueError, AssertionError):
                    expected = self._trace(forward, args, kwargs)
            finally:
                self._mode.is_enabled = True
            try:
                with self._adjusted():
                    found = self._trace(forward, args, kwargs)
            except (RuntimeError, ValueError, IndexError) as error:
                if isinstance(error, ShardwiseError | torch.OutOfMemoryError) or expected is None:
                    raise
                with suppress(ShardwiseError):  # Other ranks may have got further, and wait for this one.
                    group.check(f"an error ({error})")
                raise CannotDivideError(TENSOR, f"{self._label} fails when it is divided ({error})", cure) from error
        if expected is None or not expected.outputs[0].isfinite().all():
            return

        def on_all(holds: bool) -> bool:
            return all(group.check(f"the check of {self._label}", holds))

        self._works_whole = on_all(self._is_same(found, expected))
        if not self._works_whole and not self._is_adopted:
            raise CannotDivideError(TENSOR, f"{self._label} computes other values when it is divided by its plan", cure)
        called = (each for each in self._dropouts if each in found.inputs and each in expected.inputs)
        self._whole_dropouts = [
            each for each in called if on_all(found.inputs[each].shape == expected.inputs[each].shape)
        ]

    def _trace(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Trace:
        inputs: dict[nn.Module, Tensor] = {}

        def note(module: nn.Module, args: Any) -> None:
            if args:
                inputs[module] = args[0]

        def own(value: Any) -> Any:
            return None if is_cache(value) else map_tensors(torch.clone, value)

        with ExitStack() as stack:
            for module in (*(each.module for each in self._rowwise), *self._dropouts):
                stack.enter_context(module.register_forward_pre_hook(note))
            result = forward(*map(own, args), **{name: own(each) for name, each in kwargs.items()})
        return Trace([each for each in tree_leaves(result) if isinstance(each, Tensor)], inputs)

    def _is_same(self, found: Trace, expected: Trace) -> bool:
        """The inputs of rowwise layers count too, since a weight that is still zero hides them from the output."""
        (ours, *our_rest), (theirs, *their_rest) = found.outputs, expected.outputs
        # A later output of another shape is for this rank's heads, as attention's weights are.
        pairs = [(ours, theirs), *((a, b) for a, b in zip(our_rest, their_rest, strict=False) if a.shape == b.shape)]
        for layer in (each for each in self._rowwise if each.module in found.inputs and each.module in expected.inputs):
            part = self._division.part(layer.name, self._rank, expected.inputs[layer.module], -1, layer.style.packs)
            pairs.append((found.inputs[layer.module], part))
        return all(
            a.shape == b.shape and (not b.numel() or is_close(_as_computed(a), b.nan_to_num(), roundings=16))
            for a, b in pairs
        )


def _as_computed(tensor: Tensor) -> Tensor:
    """Under autocast it is no more exact than autocast's dtype, whichever it has."""
    kind, finite = tensor.device.type, tensor.nan_to_num()
    is_cast = tensor.is_floating_point() and torch.is_autocast_enabled(kind)
    return finite.to(torch.get_autocast_dtype(kind)) if is_cast else finite


def is_cache(value: Any) -> bool:
    return is_a(value, "transformers.cache_utils", "Cache")
