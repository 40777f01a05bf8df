"""A run of elements to update, and the update that torch's own operations make of it. Kernels must match this."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

Group = dict[str, Any]
"""One of `param_groups`. If it is fused it may also have a `grad_scale`, which the gradients are divided by in fp32."""

VECTOR = 64
"""A multiple of every CPU's vector width. torch rounds differently in what a tensor has left after whole vectors."""

_CPU_CHUNK = 1 << 18  # For each thread: small enough for its cache, and large enough to hide the cost of a call.
_DEVICE_CHUNK = 1 << 22


class Span(NamedTuple):
    """Elements from `start` on, of `total` that are rounded as one tensor would be. All but `step` are 1-D."""

    weight: Tensor
    residual: Tensor | None
    grad: Tensor
    moments: tuple[Tensor, ...]
    """`exp_avg`, `exp_avg_sq`, and with amsgrad `max_exp_avg_sq`."""
    step: Tensor
    """How many updates came before this one. It is only read."""
    start: int
    total: int

    @property
    def numel(self) -> int:
        return self.weight.numel()

    @property
    def is_narrow(self) -> bool:
        return self.residual is not None or (self.weight.dtype, self.grad.dtype) == (torch.float32, torch.bfloat16)

    @property
    def halves(self) -> tuple[Tensor, ...]:
        """What holds the master."""
        return (self.weight,) if self.residual is None else (self.weight, self.residual)

    def map(self, change: Callable[[Tensor], Tensor], start: int) -> "Span":
        residual = None if self.residual is None else change(self.residual)
        moments = tuple(map(change, self.moments))
        return Span(change(self.weight), residual, change(self.grad), moments, self.step, start, self.total)

    def part(self, start: int, stop: int) -> "Span":
        is_all = start == 0 and stop >= self.numel
        return self if is_all else self.map(lambda tensor: tensor[start:stop], self.start + start)

    def chunks(self, size: int) -> Iterator["Span"]:
        return (self.part(start, start + size) for start in range(0, self.numel, size))


def torch_adamw(group: Group, lists: Sequence[list[Tensor]], **options: Any) -> None:
    """`lists` are the parameters, the gradients, each of the three moments, and the steps, which are counted up."""
    names = ("amsgrad", "lr", "weight_decay", "eps", "maximize", "foreach", "capturable", "fused")
    options |= {name: group[name] for name in names} | dict(zip(("beta1", "beta2"), group["betas"], strict=True))
    params, grads, averages, squares, maxima, steps = lists
    for name in ("grad_scale", "found_inf"):
        if (value := group.get(name)) is not None:
            # torch would bring it to the host itself, and read the copy without waiting for it.
            needs_download = not value.is_cpu and any(param.device.type == "cpu" for param in params)
            options[name] = value.cpu() if needs_download else value
    adam(params, grads, averages, squares, maxima, steps, decoupled_weight_decay=True, **options)


def chunk_size(device: torch.device) -> int:
    """How many elements are widened at a time."""
    return _CPU_CHUNK * torch.get_num_threads() if device.type == "cpu" else _DEVICE_CHUNK


def update_in_chunks(spans: Sequence[Span], group: Group) -> None:
    """Update `spans`, which are on one device. What is narrow is widened a chunk at a time, in reused memory."""
    narrow = [span for span in spans if span.is_narrow]
    wide = [span for span in spans if not span.is_narrow]
    if group["fused"] and len(wide) > 1:  # It needs no scratch memory, so one launch can take them all.
        averages, squares, *maxima = map(list, zip(*(span.moments for span in wide), strict=True))
        steps = list(torch._foreach_add([span.step for span in wide], 0))
        weights, grads = [span.weight for span in wide], [span.grad for span in wide]
        torch_adamw(group, [weights, grads, averages, squares, maxima[0] if maxima else [], steps])
    else:
        for span in wide:
            _update(span.weight, span.grad, span, group)
    if not narrow:
        return
    device = narrow[0].weight.device
    size = chunk_size(device)
    scratch = torch.empty(2, min(size, max(span.numel for span in narrow)), dtype=torch.float32, device=device)
    for span in narrow:
        for chunk in span.chunks(size):
            _update_widened(chunk, group, *scratch[:, : chunk.numel].unbind())


def _update_widened(span: Span, group: Group, master: Tensor, spare: Tensor) -> None:
    """`engine.spec.residual`'s `join` and `split`, without their allocations."""
    bits = master.view(torch.int32)
    if span.residual is None:
        master = span.weight
    else:
        master.copy_(span.weight)
        bits.add_(spare.view(torch.int32).copy_(span.residual))
    _update(master, span.grad if span.grad.dtype == spare.dtype else spare.copy_(span.grad), span, group)
    if span.residual is not None:
        master.nan_to_num_(math.nan, math.inf, -math.inf)
        span.residual.copy_(bits)
        span.weight.view(torch.int16).copy_(bits.add_(0x8000).bitwise_right_shift_(16))


def _update(master: Tensor, grad: Tensor, span: Span, group: Group) -> None:
    average, square, *maximum = span.moments
    torch_adamw(group, [[master], [grad], [average], [square], maximum, [span.step.clone()]])
