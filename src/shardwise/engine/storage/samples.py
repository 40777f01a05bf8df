"""Evidence of where a NaN arose. After a reduce every rank has it, so each keeps sums of samples of what was its own.

A sample serves, since NaN spreads: one in an activation spoils that token's whole row, and a whole row or column of
the next weight's gradient. The sums come to the host when the device is done with them, and no one waits for that.
"""

import math
import os
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.comm import ComputeStream, host_empty, written_event
from shardwise.context_parallel import SplitTensor

_LEAST_SAMPLE = 4096
# Primes, so that a sample has some of each column. The largest is below a real model's width, so it misses no row.
_STRIDES = (509, 251, 127, 61, 31, 13, 7, 3)
_MOST_TAKEN, _MOST_WAITING = 8192, 64
_FIRST_ROOM = 2048
_SUMMED_IN = {dtype: dtype for dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)}
_SUMMED_IN |= {torch.float16: torch.float32, torch.bfloat16: torch.float32}


class Seen(IntEnum):
    UNIT_OUTPUT = 0
    MODEL_OUTPUT = 1
    LOSS = 2
    GRADIENT = 3
    """A unit's, as this rank computed it."""
    REDUCED = 4
    """This rank's shard of a parameter's gradient. It says nothing of the rank that it came from."""


class Finding(NamedTuple):
    step: int
    seen: Seen
    name: str
    position: int
    """How many samples came before it in its step."""


class _Batch(NamedTuple):
    step: int
    labels: Sequence[tuple[Seen, str]]


class LossScaling:
    count = 0
    """How often a `GradScaler` has scaled a loss in this process. Gradients then overflow as a matter of course."""


def is_enabled() -> bool:
    return os.environ.get("SHARDWISE_FINITE_CHECK") != "0"


class Samples:
    """Those of one model. They are made and read on its compute stream."""

    def __init__(self, device: torch.device, stream: ComputeStream) -> None:
        self._device, self._stream, self._scalings = device, stream, LossScaling.count
        self.is_training = False
        """The outermost forward records a graph, although reentrant checkpointing runs its units without one."""
        self.is_thorough = False
        """A sample has missed something, so whole buckets are summed."""
        self._labels: list[tuple[Seen, str]] = []
        self._sums: list[Tensor] = []
        self._waiting: list[tuple[_Batch, Tensor]] = []
        self._arriving: list[_Batch] = []
        self._on_host = torch.empty(0, device="cpu")
        self._event: Any = None
        self._findings: list[Finding] = []

    def take_output(self, seen: Seen, name: str, output: Any) -> None:
        """Of its first tensor, which in a Hugging Face model's output is the loss, if there is one."""
        if not (self.is_training or torch.is_grad_enabled()) or torch._C._current_graph_task_id() != -1:
            return
        if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
            return  # Selective checkpointing would expect the same operations in its recomputation.
        if type(output) is not Tensor and isinstance(output, tuple | list | dict):
            output = next(iter(output.values() if isinstance(output, dict) else output), None)
        if type(output) is SplitTensor:
            output = output.part().detach()
        if type(output) is not Tensor or output.dtype not in _SUMMED_IN or output.device != self._device:
            return
        if output.layout is torch.strided and not output.is_nested and self._stream.is_current():
            sample = output.detach()[..., :: _stride_for(output.numel())] if output.ndim else output.detach()
            self._labels += [(Seen.LOSS if seen is Seen.MODEL_OUTPUT and not output.ndim else seen, name)]
            self._sums += [sample.sum(dtype=_SUMMED_IN[output.dtype])]

    def take_bucket(self, name: str, bucket: Tensor) -> None:
        if bucket.dtype in _SUMMED_IN:
            sample = bucket if self.is_thorough else bucket[:: _stride_for(bucket.numel())]
            self._labels += [(Seen.GRADIENT, name)]
            self._sums += [sample.sum(dtype=_SUMMED_IN[bucket.dtype])]

    def take_norms(self, step: int, names: Sequence[str], terms: Tensor) -> None:
        """Clipping has read every element of the reduced gradients anyway."""
        if self._stream.is_current():
            self._add(_Batch(step, [(Seen.REDUCED, name) for name in names]), terms)

    def begin_forward(self, step: int) -> None:
        self.is_training = torch.is_grad_enabled()
        if self.is_training and self._device.type != "cpu" and not self._on_host.numel():
            self._make_room(_FIRST_ROOM)  # Pinning may wait for the device, so it is done early.
        if len(self._sums) > _MOST_TAKEN:
            self._close_batch(step)

    def collect(self, step: int, *, wait: bool = False) -> list[Finding]:
        """What has been found since the last call. With `wait`, that includes all that the device has been given."""
        self._close_batch(step)
        if self._arriving or self._waiting:
            with self._stream.entered():
                self._advance()
                while wait and self._arriving:
                    self._event.synchronize()
                    self._advance()
        findings, self._findings = self._findings, []
        return findings

    def _close_batch(self, step: int) -> None:
        if self._sums:
            with self._stream.entered():
                self._add(_Batch(step, self._labels), torch.stack(self._sums).abs().double())
            self._labels, self._sums = [], []

    def _add(self, batch: _Batch, values: Tensor) -> None:
        if values.is_cpu:
            self._judge([batch], values)
        elif len(self._waiting) < _MOST_WAITING and not values.is_meta:  # A simulated job has no values.
            self._waiting.append((batch, values))

    def _advance(self) -> None:
        """One copy is in flight at a time, so one piece of pinned memory serves."""
        if self._arriving:
            if not self._event.query():
                return
            self._judge(self._arriving, self._on_host)
        waiting, self._waiting = self._waiting, []
        self._arriving = [batch for batch, _ in waiting]
        if waiting:
            # The logarithm of any finite number fits 16 bits.
            values = torch.cat([own for _, own in waiting]).log1p().half()
            if len(self._on_host) < len(values):
                self._make_room(2 * len(values))
            self._on_host[: len(values)].copy_(values, non_blocking=True)
            _, self._event = written_event(self._device)

    @torch.inference_mode(False)
    def _make_room(self, count: int) -> None:
        self._on_host = host_empty(count, torch.float16, self._device)

    def _judge(self, batches: list[_Batch], joined: Tensor) -> None:
        values, is_scaled = joined[: sum(len(batch.labels) for batch in batches)].tolist(), self.is_scaled
        for step, labels in () if math.isfinite(sum(values)) else batches:
            own, values = values[: len(labels)], values[len(labels) :]
            if (first := _first_fault(labels, own, is_scaled=is_scaled)) is not None:
                self._findings.append(Finding(step, *labels[first], first))

    @property
    def is_scaled(self) -> bool:
        return LossScaling.count != self._scalings


@lru_cache(maxsize=256)
def _stride_for(numel: int) -> int:
    return next((stride for stride in _STRIDES if stride * _LEAST_SAMPLE <= numel), 1)


def _first_fault(labels: Sequence[tuple[Seen, str]], values: list[float], *, is_scaled: bool) -> int | None:
    """An output counts only if it has harmed the loss or a gradient: padding may hold NaN, and masked logits -inf."""
    faults = {
        index: seen
        for index, ((seen, _), value) in enumerate(zip(labels, values, strict=True))
        if math.isnan(value) or (math.isinf(value) and seen is not Seen.MODEL_OUTPUT)
    }
    in_gradients = [index for index, seen in faults.items() if seen >= Seen.GRADIENT]
    has_nan_output = any(seen < Seen.LOSS and math.isnan(values[index]) for index, seen in faults.items())
    if Seen.LOSS in faults.values() or (in_gradients and has_nan_output):
        return min(faults)
    return in_gradients[0] if in_gradients and not is_scaled else None
