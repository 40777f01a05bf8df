"""AdamW's step with 8-bit moments: decode a batch of blocks, update it as fp32 moments would be, and encode it again.

Nothing in it depends on where a tensor was cut or what shares its batch. So every layout gives the same bytes.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.layout.flat import BLOCK, blocks_in
from shardwise.optim.coded_state import CODED, Share, State, as_rows
from shardwise.optim.codes import CODES
from shardwise.optim.spans import Group, Span, chunk_size
from shardwise.optim.state import gradient_of
from shardwise.optim.update import update


class _Chunk(NamedTuple):
    span: Span
    """It has no moments."""
    coded: dict[str, Tensor]


def check_options(group: Group) -> None:
    for name in ("amsgrad", "capturable", "differentiable"):
        if group.get(name):
            raise ShardwiseError(f"AdamW({name}=True) cannot be used with moment_bits=8. Leave out one or the other.")


def step_group(group: Group, states: Mapping[Tensor, State], scale_first: Tensor | None) -> None:
    """Update the parameters that have gradients. With `scale_first`, the gradients themselves are divided by that."""
    # Only the fused kernel rounds alike however many threads share a tensor.
    group = group | {"fused": True, "foreach": None}
    small, steps, copies = [], [], []
    chunks: dict[torch.device, list[_Chunk]] = defaultdict(list)
    for share in map(Share, group["params"]):
        if (grad := gradient_of(share.parameter, share.weight.device, scale_first)) is None:
            continue
        state = _state_for(share, states[share.parameter])
        steps.append(state["step"])
        weight = share.weight.contiguous()
        if weight is not share.weight:
            copies.append((share.weight, weight))
        residual = share.param.residual if share.param else None
        # Positions are the whole tensor's, so a CPU rounds each element as it would in one process.
        span = Span(weight.view(-1), residual, grad, (), state["step"], share.start, share.total)
        if not share.is_large:
            small.append(span._replace(moments=tuple(share.values(state, name) for name in CODES)))
            continue
        coded = {name: share.values(state, name) for name in CODED}
        for elements, blocks in share.chunks():
            parts = {name: each[blocks if name.endswith("_scales") else elements] for name, each in coded.items()}
            chunks[weight.device].append(_Chunk(span.part(elements.start, elements.stop), parts))

    update(small, group)
    for device, here in chunks.items():
        for batch in _batches(here, chunk_size(device)):
            _update_batch(batch, group)
    for strided, weight in copies:
        strided.copy_(weight)
    if steps:
        torch._foreach_add_(steps, 1)


def _state_for(share: Share, state: State) -> State:
    if not (share.weight.is_floating_point() and type(share.weight) is Tensor):
        raise ShardwiseError(
            f"moment_bits=8 needs real, ordinary tensors, and {share.name} is a {type(share.weight).__name__} of "
            f"{share.weight.dtype}. Give that parameter to another optimizer, or leave out moment_bits."
        )
    if not state:
        state.update(step=torch.zeros((), dtype=torch.float32, device=share.weight.device), **share.zeros())
    state["step"] = state["step"].to(share.weight.device, torch.float32)
    return state


def _batches(chunks: list[_Chunk], size: int) -> Iterator[list[_Chunk]]:
    """Many small tensors, such as LoRA's, share the launches of one batch."""
    batch: list[_Chunk] = []
    room = size
    for chunk in chunks:
        if chunk.span.numel > room:
            yield batch
            batch, room = [], size
        batch.append(chunk)
        room -= chunk.span.numel
    yield batch


def _update_batch(batch: list[_Chunk], group: Group) -> None:
    sizes = [chunk.span.numel for chunk in batch]
    blocks = [blocks_in(size) for size in sizes]

    def parts(rows: Tensor) -> list[Tensor]:
        padded = rows.view(-1).split([count * BLOCK for count in blocks])
        return [part if len(part) == size else part[:size] for part, size in zip(padded, sizes, strict=True)]

    stored = {name: [chunk.coded[name] for chunk in batch] for name in CODED}
    moments = [
        code.decode(as_rows(stored[f"{name}_codes"]), torch.cat(stored[f"{name}_scales"]))
        for name, code in CODES.items()
    ]
    spans = [chunk.span._replace(moments=tuple(own)) for chunk, *own in zip(batch, *map(parts, moments), strict=True)]
    _update_in_one_dtype(spans, group)
    steps = torch.cat([span.step.expand(count) for span, count in zip(spans, blocks, strict=True)]).add_(1)
    for (name, code), values in zip(CODES.items(), moments, strict=True):
        codes, scales = code.encode(values, steps)
        torch._foreach_copy_(stored[f"{name}_codes"], parts(codes))
        torch._foreach_copy_(stored[f"{name}_scales"], scales.split(blocks))


def _update_in_one_dtype(spans: list[Span], group: Group) -> None:
    """The kernel takes one dtype. The moments are fp32, and a weight with no fp32 master may have 16 or 64 bits."""
    widened = list(map(_widened, spans))
    update(widened, group)
    for span, wide in zip(spans, widened, strict=True):
        if wide is not span:
            for ours, theirs in zip((span.weight, *span.moments), (wide.weight, *wide.moments), strict=True):
                ours.copy_(theirs)


def _widened(span: Span) -> Span:
    if span.residual is not None or span.weight.dtype == torch.float32:
        return span
    dtype = torch.promote_types(span.weight.dtype, torch.float32)
    return span.map(lambda tensor: tensor.to(dtype), span.start)
