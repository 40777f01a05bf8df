"""The cross-entropy of logits whose vocabulary is split over a group, as a tensor-parallel head leaves them."""

from typing import Any

import torch
from torch import Tensor

from shardwise.context_parallel.exchange import even_bounds, gather
from shardwise.context_parallel.split_tensor import SplitTensor

_CHUNK = 1 << 22
"""About this many logits are widened at a time."""


def losses_over_vocabulary(logits: SplitTensor, targets: Tensor, ignore_index: int) -> Tensor:
    """One for each row. A target that no rank has stays out of range, so that it is an error, as in one process."""
    group, own, is_ignored = logits.cut.group, logits.cut.own, targets == ignore_index
    is_known = (targets >= 0) & (targets < logits.cut.length)
    is_elsewhere = is_ignored | (is_known & ((targets < own.start) | (targets >= own.stop)))
    log_sum, picked = _Terms.apply(logits.part(), (targets - own.start).masked_fill(is_elsewhere, 0)[:, None])
    terms = torch.stack([log_sum, picked.masked_fill(is_elsewhere, 0)])[None]
    everyone = gather(group, terms, 0, even_bounds(group.size, group.size), f"the loss of {len(targets)} tokens")
    losses = (everyone[:, 0].logsumexp(0) - everyone[:, 1].sum(0)).masked_fill(is_ignored, 0)
    is_widened = losses.dtype == logits.dtype or torch.is_autocast_enabled(logits.device.type)
    return losses if is_widened else losses.to(logits.dtype)


class _Terms(torch.autograd.Function):
    """Each row's log-sum-exp and one of its logits, in at least 32 bits. Only backward makes a large tensor."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(logits.dtype, torch.float32)
        picked = logits.gather(1, columns)[:, 0].to(wide)
        log_sum = torch.cat([rows.to(wide).logsumexp(1) for rows in logits.split(1 + _CHUNK // logits.shape[1])])
        ctx.save_for_backward(logits, columns, log_sum)
        return log_sum, picked

    @staticmethod
    def backward(ctx: Any, of_log_sum: Tensor, of_picked: Tensor) -> tuple[Tensor, None]:
        logits, columns, log_sum = ctx.saved_tensors
        shifted = logits - log_sum.nan_to_num(torch.nan, torch.inf, 0)[:, None]
        grad = (
            (shifted.exp() * of_log_sum[:, None])
            if torch.is_grad_enabled()
            else shifted.exp_().mul_(of_log_sum[:, None])
        )
        return grad.scatter_add_(1, columns, of_picked[:, None]).to(logits.dtype), None
