"""Linear layers and embeddings under tensor parallelism. Each runs its own forward, on its part of the weight.

As in `context_parallel/exchange.py`, each collective's backward is its exact transpose. So a weight that stays whole,
such as a norm's or LoRA's, needs no rule: the engine's reduce adds up what each rank has computed of its gradient.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import ParallelGroup
from shardwise.context_parallel import (
    Cut,
    Run,
    SplitTensor,
    all_reduce,
    gather,
    is_probing,
    own_randomness,
    reduce_scatter,
    with_whole_tensors,
)
from shardwise.model_parallel.division import Division
from shardwise.model_parallel.layer import Layer, Mode, having
from shardwise.model_parallel.plan import Planned
from shardwise.weights.quantized.format import QUANTIZED, QuantizedWeight, Slice, quantized_in

TENSOR = "tensor"


class Draws:
    """Within a region, divided activations get random numbers of each rank's own, and whole ones the common numbers."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._group: ParallelGroup | None = None

    def own(self, group: ParallelGroup) -> None:
        self.common()
        self._group = group
        self._stack.enter_context(own_randomness(group, TENSOR))

    def common(self) -> None:
        self._group = None
        self._stack.close()

    @torch.compiler.disable
    def on_whole(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """For dropout on a whole activation, which may come while others are divided."""
        group = self._group
        self.common()
        output = forward(*args, **kwargs)
        if group is not None:
            self.own(group)
        return output


class TensorLayer(Layer):
    """A quantized weight is gathered whole, since its blocks do not line up with the parts. Its product is divided."""

    def __init__(self, planned: Planned, mode: Mode, draws: Draws, *, is_head: bool, splits_sequence: bool) -> None:
        self._quantized = quantized_in(planned.base).get("weight")
        super().__init__(planned.name, planned.module, [] if self._quantized else [planned.weight], TENSOR, mode)
        self.planned, self._draws, self._is_head, self._splits_sequence = planned, draws, is_head, splits_sequence
        self._is_embedding = isinstance(planned.base, nn.Embedding)

    def divide(self, division: Division, rank: int) -> None:
        partition = division.partition(self.planned)
        self.partitions = dict.fromkeys(self.weights, partition)
        self._shape = torch.Size(partition.shape_of(rank))
        self._span, self._bounds = partition.spans[rank], (0, *(span.stop for span in partition.spans))
        self._part = partial(division.part, self.name, rank, packs=partition.packs)
        self._rank, self._spread = rank, partial(division.spread, self.name, rank)

    @torch.compiler.disable
    def run(self, run: Run, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (group := self.group) is None:
            return run(forward, args, kwargs)
        style = self.planned.style
        inputs, *rest = with_whole_tensors(self.name, args or (kwargs.pop(next(iter(kwargs))),))

        def compute(own: Tensor) -> Tensor:
            return self.on_parts(run, forward, (own, *rest), kwargs)

        if style.by_output:
            self._draws.common()
            return self._divided(group, compute(inputs)) if style.is_paired else self._joined(group, compute(inputs))
        if self._is_embedding:
            return all_reduce(group, self._look_up(compute, inputs), f"the sum of {self.name}")
        if not style.is_paired:
            inputs = self._part(inputs, -1)
            if self.module.training:
                self._draws.own(group)
        try:
            addend = compute(inputs)
        finally:
            self._draws.common()
        return self._summed(group, addend)

    def adjust(self, stack: ExitStack) -> None:
        base, by_output = self.planned.base, self.planned.style.by_output
        if self._is_embedding:
            if not by_output and base.padding_idx is not None:
                own = base.padding_idx - self._span.start if base.padding_idx in self._span else None
                stack.enter_context(having(base, "padding_idx", own))
            return
        if self._quantized:
            whole, keys = self._quantized
            part = Slice(self._shape, whole.dtype, whole, partial(self._part, dim=self.planned.dim))
            stack.enter_context(having(base, QUANTIZED, quantized_in(base) | {"weight": QuantizedWeight(part, keys)}))
        first, second = (list(getattr(self.module, name, {}).values()) for name in ("lora_A", "lora_B"))
        for inner in second if by_output else first:
            stack.enter_context(having(inner, "weight", self._part(inner.weight, int(not by_output))))
        for inner in (each for each in (base, *second) if each.bias is not None):
            # One rank adds a rowwise bias. The others keep it in their graphs, so that all take one path in backward.
            own = self._part(inner.bias, 0) if by_output else inner.bias * (self._rank == 0)
            stack.enter_context(having(inner, "bias", own))

    def _divided(self, group: ParallelGroup, output: Tensor) -> Tensor:
        if self.module.training:
            self._draws.own(group)
        return self._spread(output, -1)

    def _joined(self, group: ParallelGroup, output: Tensor) -> Tensor:
        if self._is_head and not is_probing():
            return SplitTensor.of(output, Cut(group, output.ndim - 1, self._bounds))
        return gather(group, output, output.ndim - 1, self._bounds, f"the output of {self.name}")

    def _summed(self, group: ParallelGroup, addend: Tensor) -> Tensor:
        event, has_tokens = f"the sum of {self.name}", addend.ndim == 3 and addend.shape[1] >= group.size
        if not (has_tokens and self._splits_sequence and self.mode.splits_sequence) or is_probing():
            return all_reduce(group, addend, event)
        cut = Cut.even(group, 1, addend.shape[1])
        return SplitTensor.of(reduce_scatter(group, addend, 1, cut.bounds, event), cut)

    def _look_up(self, compute: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        """An id that no rank has stays out of range, so that it is the error which it is in one process."""
        is_elsewhere = ((ids < self._span.start) | (ids >= self._span.stop)) & (ids >= 0) & (ids < self._bounds[-1])
        return compute((ids - self._span.start).masked_fill_(is_elsewhere, 0)).masked_fill(is_elsewhere[..., None], 0)
