"""Split attention behind diffusers' `dispatch_attention_fn`.

A processor passes its `_parallel_config` to the attention calls that cross ranks. So a `Marker` goes there, and a patch
of the function catches it.
"""

import sys
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import ParallelGroup
from shardwise.context_parallel.exchange import bounds_of, gather
from shardwise.context_parallel.kernels import Scoring
from shardwise.context_parallel.masks import Mask
from shardwise.context_parallel.split_model import CannotSplitError
from shardwise.context_parallel.ulysses import split_attention

_MASKED_BELOW = -1000.0  # An additive mask's value whose exponential is zero in any dtype.


@dataclass
class Probe:
    """A forward in which the first token of each rank's hidden states is NaN, and attention keeps tokens apart."""

    attends: bool = False
    has_mixed: bool = False
    has_kept_apart: bool = False
    """A part of one token shows neither."""


@dataclass(frozen=True)
class Marker:
    group: ParallelGroup
    probe: Probe | None

    @torch.compiler.disable
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        **_: Any,
    ) -> Tensor:
        """As diffusers' `dispatch_attention_fn`.

        A part may be several inputs' parts end to end, as of a text and an image. The keys then come in another order
        than in one process, which changes nothing as long as each query sees the same ones.
        """
        if is_causal:
            raise CannotSplitError("its attention is causal")
        if self.probe is not None:
            self.probe.attends = True
            return query[..., :1].expand(*query.shape[:3], value.shape[3]).to(value.dtype).contiguous()
        bounds = tuple(bounds_of(self.group.agree("attention", each.shape[1])) for each in (query, key))
        queries, keys = bounds[0][-1], bounds[1][-1]
        mask, order = Mask.plain(queries, keys, causal=False), None
        if attn_mask is not None:
            seen = gather(self.group, _keys_seen(attn_mask, key), 1, bounds[1], "a mask")
            order = seen.logical_not().byte().argsort(dim=1, stable=True)  # Padding goes last, and leaves one span.
            mask = Mask.up_to(seen.sum(1, keepdim=True).cpu().expand(-1, queries).numpy(), keys)
        scoring = Scoring(query.shape[-1] ** -0.5 if scale is None else scale, dropout=dropout_p)
        return split_attention(self.group, (query, key, value), (bounds[0], bounds[1]), mask, scoring, key_order=order)


def _keys_seen(mask: Tensor, key: Tensor) -> Tensor:
    """Rows by this rank's keys. The host waits for the device."""
    rows = mask.reshape(len(mask), -1, mask.shape[-1])
    seen = rows if rows.dtype == torch.bool else rows == 0
    is_plain = rows.dtype == torch.bool or bool((seen | (rows <= _MASKED_BELOW)).all())
    if mask.shape[-1] != key.shape[1] or not is_plain or not bool((seen == seen[:, :1]).all()):
        raise CannotSplitError("its attention mask does more than hide some of each rank's keys")
    return seen[:, 0].expand(len(key), -1)


def patch_dispatch(processor: Any) -> bool:
    """Returns whether it can be split. Its module has imported the function by name, so the patch goes there."""
    names = vars(sys.modules[type(processor).__call__.__module__])
    if not hasattr(processor, "_parallel_config") or (dispatch := names.get("dispatch_attention_fn")) is None:
        return False
    if not hasattr(dispatch, "catches_markers"):

        @wraps(dispatch)
        def catching(*args: Any, parallel_config: Any = None, **kwargs: Any) -> Any:
            if isinstance(parallel_config, Marker):
                return parallel_config.attend(*args, **kwargs)
            return dispatch(*args, parallel_config=parallel_config, **kwargs)

        names["dispatch_attention_fn"] = catching
        vars(catching)["catches_markers"] = True
    return True
