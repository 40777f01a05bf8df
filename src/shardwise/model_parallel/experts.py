"""The experts of a mixture, behind transformers' one call: `experts(hidden_states, top_k_index, top_k_weights)`.

The router runs as it is, on the rank's own batch, so its logits and any balancing loss are those of one process.
"""

import inspect
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import EXPERT
from shardwise.context_parallel import (
    Cut,
    Run,
    SplitTensor,
    even_bounds,
    is_probing,
    label,
    own_randomness,
    with_whole_tensors,
)
from shardwise.layout.parts import Partition
from shardwise.model_parallel.dispatch import dispatch
from shardwise.model_parallel.layer import Layer, Mode, having
from shardwise.model_parallel.plan import CannotDivideError
from shardwise.weights.quantized.format import QUANTIZED, QuantizedWeight, own_parts, quantized_in
from shardwise.weights.wrappers import is_param_wrapper


def find_experts(model: nn.Module, left_alone: Container[object] = ()) -> dict[str, nn.Module]:
    """By name. One with LoRA is PEFT's outermost wrapper."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        base = _wrappers(module)[-1]
        is_inner = name.endswith(".base_layer") or any(each in left_alone for each in base.parameters())
        if not is_inner and _is_experts(base):
            found[name] = module
    return found


def _wrappers(module: Any) -> list[Any]:
    """From `module` to the experts within it."""
    return [module, *_wrappers(module.base_layer)] if is_param_wrapper(module) else [module]


def _is_experts(module: nn.Module) -> bool:
    if type(vars(module).get("num_experts")) is not int or module._modules.get("experts") is not None:
        return False
    arguments = list(inspect.signature(type(module).forward).parameters)
    return "has_gate" in vars(module) or arguments[1:] == ["hidden_states", "top_k_index", "top_k_weights"]


class ExpertLayer(Layer):
    """In a tensor group each rank takes some of the tokens. Over an expert group those then travel to their experts."""

    def __init__(self, name: str, module: nn.Module, mode: Mode, size: int) -> None:
        *self._adapters, self._base = _wrappers(module)
        self.count: int = self._base.num_experts
        parts = dict.fromkeys(own_parts(self._base))
        plain = [each for each in self._base.parameters() if each.ndim > 1 and each not in parts]
        if size > 1:
            self._require_dividable(label(name, self._base), plain, size)
        super().__init__(name, module, [*plain, *parts] if size > 1 else [], EXPERT, mode)
        self._load: Tensor | None = None
        """How often this rank's tokens have chosen each expert in training."""

    def _require_dividable(self, name: str, plain: list[nn.Parameter], size: int) -> None:
        if self.count < size:
            cause = f"{name} has {self.count} experts, which are too few for {size} ranks"
            raise CannotDivideError(EXPERT, cause, "Choose a smaller expert size")
        formats = [each.format for each in quantized_in(self._base).values()]
        if not all(each.is_stack for each in formats):
            raise CannotDivideError(EXPERT, f"the weights of {name} are quantized in blocks that span two experts")
        if not formats and not any(each.ndim == 3 and each.is_floating_point() for each in plain):
            raise CannotDivideError(EXPERT, f"the weights of {name} are not stacked by expert")
        if {*map(len, plain), *(each.shape[0] for each in formats)} != {self.count}:
            raise CannotDivideError(EXPERT, f"{name} has weights that are not one for each of its {self.count} experts")

    def take_load(self, device: torch.device) -> Tensor:
        load, self._load = self._load, None
        return torch.zeros(self.count, dtype=torch.int64, device=device) if load is None else load

    def divide(self, size: int, rank: int) -> None:
        self._spans = tuple(range(*ends) for ends in pairwise(even_bounds(self.count, size)))
        self._own = slice(self._spans[rank].start, self._spans[rank].stop)
        self._load = None
        self.partitions = {weight: by_expert(weight, self._spans) for weight in self.weights}

    @torch.compiler.disable
    def route(self, run: Run, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        names = list(inspect.signature(type(self._base).forward).parameters)[1 + len(args) : 4] if kwargs else []
        inputs = [*args, *(kwargs.pop(name) for name in names)]
        hidden, _, weights = inputs
        if is_probing():  # Other ranks of an expert group may not be probing. Any function of single tokens will do.
            return hidden * weights.sum(-1, keepdim=True).to(hidden.dtype)
        if (group := self.mode.together(self.mode.tensor)) is None or hidden.ndim != 2 or len(hidden) < group.size:
            is_counted = self.mode.tensor is None or self.mode.tensor.rank == 0
            return self._compute(run, forward, with_whole_tensors(self.name, inputs), kwargs, is_counted=is_counted)
        is_split = isinstance(hidden, SplitTensor) and hidden.cut.dim == 0 and hidden.cut.group is group
        cut = hidden.cut if is_split else Cut.even(group, 0, len(hidden))
        with own_randomness(group, self.name) if self.module.training else nullcontext():
            output = self._compute(run, forward, [_part(cut, each) for each in inputs], kwargs, is_counted=True)
        return SplitTensor.of(output, cut) if is_split else cut.gathered(output, f"the output of {self.name}")

    def _compute(self, run: Run, forward: Any, inputs: list[Tensor], kwargs: Any, *, is_counted: bool) -> Tensor:
        hidden, chosen, weights = inputs
        if not self.weights:
            return run(forward, (hidden, chosen, weights), kwargs)
        indices = chosen.flatten().long().clamp(-1, self.count) % (self.count + 1)
        counts = indices.new_zeros(self.count + 1).index_add_(0, indices, torch.ones_like(indices))
        if is_counted and self.mode.is_recorded and torch._C._current_graph_task_id() == -1:
            self._load = counts[:-1] if self._load is None else self._load + counts[:-1]
        if (group := self.group) is None:
            return run(forward, (hidden, chosen, weights), kwargs)

        def on_own_experts(rows: Tensor, own: Tensor) -> Tensor:
            return run(forward, (rows, own[:, None].to(chosen.dtype), weights.new_ones(len(rows), 1)), kwargs)

        flat = hidden.flatten(0, -2), chosen.reshape(-1, chosen.shape[-1])
        outputs = dispatch(group, self.name, self._spans, *flat, counts, on_own_experts)
        total = (outputs * weights.reshape(*outputs.shape[:2], 1)).sum(1).to(outputs.dtype)
        return total.view(*hidden.shape[:-1], -1)

    @torch.compiler.disable
    def run(self, run: Run, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """After `route`. Tiling goes between the two, and so comes here again in backward."""
        return self.on_parts(run, forward, args, kwargs) if self.group else run(forward, args, kwargs)

    def adjust(self, stack: ExitStack) -> None:
        count = self._own.stop - self._own.start
        stack.enter_context(having(self._base, "num_experts", count))
        if quantized := quantized_in(self._base):
            own = {
                name: QuantizedWeight(replace(format, shape=torch.Size((count, *format.shape[1:]))), keys)
                for name, (format, keys) in quantized.items()
            }
            stack.enter_context(having(self._base, QUANTIZED, own))
        for adapter in self._adapters:
            for name in filter(partial(hasattr, adapter), ("get_delta_factors", "get_delta_weight")):
                stack.enter_context(having(adapter, name, partial(_of_experts, self._own, getattr(adapter, name))))


def by_expert(stack: Tensor, experts: Sequence[range]) -> Partition:
    """For ranks that have these `experts`. A quantized stack's bytes and scales have many rows for each expert."""
    rows = len(stack) // experts[-1].stop
    return Partition(tuple(stack.shape), 0, tuple(range(own.start * rows, own.stop * rows) for own in experts))


def _part(cut: Cut, tensor: Tensor) -> Tensor:
    if isinstance(tensor, SplitTensor):
        return tensor.part() if tensor.cut == cut else cut.part_of(tensor.whole("the experts' use"))
    return cut.part_of(tensor)


def _of_experts(own: slice, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What LoRA adds to some of the experts, as one tensor or as its factors and a scale."""
    result = compute(*args, **kwargs)
    return (
        result[own]
        if isinstance(result, Tensor)
        else tuple(each[own] if isinstance(each, Tensor) else each for each in result)
    )
