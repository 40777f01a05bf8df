"""Sending tokens to the ranks that have their experts, and the results back. None is dropped, and none is padded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import ParallelGroup
from shardwise.errors import ShardwiseError


@dataclass(frozen=True)
class _Route:
    group: ParallelGroup
    name: str
    order: Tensor
    """The tokens' choices, flattened, in the order of their experts."""
    choices: int
    sizes: list[int]
    """How many rows go to each rank."""
    inbox_sizes: list[int]

    def exchange(self, rows: Tensor, sizes: list[int], inbox_sizes: list[int], event: str) -> Tensor:
        inbox, width = rows.new_empty(sum(inbox_sizes), rows.shape[1]), rows.shape[1] * rows.itemsize
        sizes, inbox_sizes = ([count * width for count in each] for each in (sizes, inbox_sizes))
        self.group.exchange(_bytes(inbox), inbox_sizes, _bytes(rows), sizes, f"{event} {self.name}")
        return inbox


def dispatch(
    group: ParallelGroup,
    name: str,
    spans: Sequence[range],
    hidden: Tensor,
    chosen: Tensor,
    counts: Tensor,
    compute: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Each chosen expert's output for each token, as tokens by choices by width. The host waits for the device once.

    Args:
        spans: The experts of each rank.
        counts: How often each expert is chosen, and last, how often one that does not exist.
        compute: From rows, and the index of each one's expert among this rank's, to the outputs.
    """
    own, experts = len(spans[group.rank]), spans[-1].stop
    arriving = counts.new_empty(group.size, own)
    sizes = [len(span) * counts.itemsize for span in spans]
    group.exchange(
        _bytes(arriving), [arriving[0].nbytes] * group.size, _bytes(counts[:-1]), sizes, f"the load of {name}"
    )
    on_host = _download(counts, arriving)
    if on_host[experts]:
        raise ShardwiseError(
            f"The router of {name} has chosen an expert beyond its {experts}. Leave out expert parallelism."
        )
    sizes, inbox_sizes = [sum(on_host[span.start : span.stop]) for span in spans], on_host[experts + 1 :]
    if torch._C._current_graph_task_id() == -1:  # So that backward can tell the rows of two forwards apart.
        name = f"{name} in forward number {group.forwards}"
    route = _Route(group, name, chosen.flatten().argsort(stable=True), chosen.shape[1], sizes, inbox_sizes)
    rows = _Send.apply(route, hidden[:, None].expand(-1, route.choices, -1))
    if len(rows):
        indices = torch.arange(own, device=rows.device).repeat(group.size)
        outputs = compute(rows, indices.repeat_interleave(arriving.flatten(), output_size=len(rows)))
    else:  # One made-up row keeps this rank's weights and exchanges in its graph, as they are in the others'.
        outputs = compute(torch.cat([rows, rows.new_zeros(1, rows.shape[1])]), counts.new_zeros(1))[:0]
    return _Return.apply(route, outputs)


class _Send(torch.autograd.Function):
    """From tokens by choices by width to the rows for this rank's experts. `_Return` is its transpose."""

    @staticmethod
    def forward(ctx: Any, route: _Route, by_choice: Tensor) -> Tensor:
        ctx.route = route
        if by_choice.stride(1):
            rows = by_choice.flatten(0, 1).index_select(0, route.order)
        else:
            rows = by_choice[:, 0].index_select(0, route.order // route.choices)
        return route.exchange(rows, route.sizes, route.inbox_sizes, "the way to")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _Return.apply(ctx.route, grad)


class _Return(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, outputs: Tensor) -> Tensor:
        ctx.route = route
        rows = route.exchange(outputs.contiguous(), route.inbox_sizes, route.sizes, "the way back from")
        by_choice = rows.new_empty(len(rows) // route.choices, route.choices, rows.shape[1])
        by_choice.view(rows.shape).index_copy_(0, route.order, rows)
        return by_choice

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _Send.apply(ctx.route, grad)


def _download(counts: Tensor, arriving: Tensor) -> list[int]:
    """The `counts`, and then how many rows come from each rank."""
    return torch.cat([counts, arriving.sum(1)]).tolist()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
