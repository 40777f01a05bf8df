"""Attention over the bands of a mask, on one rank. Tensors are rows by tokens by heads by width.

A kernel returns each query's log-sum-exp, and takes it again in backward. So an attention sink is only one more term
of that sum, and no score outlives its band.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from shardwise.context_parallel.masks import Band

_aten = torch.ops.aten
_MASKED_QUERIES = 512  # A masked chunk of a window computes this many keys too many for each query.
_TILE_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 26}
_FLASH_WIDTHS = 8

Grads = Sequence[Tensor]


@dataclass(frozen=True)
class Scoring:
    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    seed: int = 0
    """Of the dropout, which backward draws again."""


def attend(
    query: Tensor, key: Tensor, value: Tensor, bands: list[Band], scoring: Scoring, sinks: Tensor | None = None
) -> Tensor:
    """Neighbouring heads of `query` share one of `key`. A query that is in no band gets zeros, as in SDPA."""
    own = value.shape[-1]
    width = max(query.shape[-1], own)
    width += -width % _FLASH_WIDTHS if query.is_cuda else 0
    # The fused kernels want one width, and zeros change no product.
    padded = [
        F.pad(each, (0, width - each.shape[-1])) if each.shape[-1] < width else each for each in (query, key, value)
    ]
    output = _Attention.apply(*padded, sinks, bands, scoring)
    return output if own == width else output[..., :own]


class _Kernel(Protocol):
    """A log-sum-exp is rows by queries by heads."""

    def calls(self, bands: list[Band]) -> Iterable[Band]:
        """The same work, in the pieces that this kernel takes."""

    def forward(self, band: Band, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, band: Band, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor
    ) -> Grads: ...


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, bands: list[Band], scoring: Scoring
    ) -> Tensor:
        output = torch.zeros_like(query, memory_format=torch.contiguous_format)
        logsumexp = query.new_full(query.shape[:-1], -math.inf, dtype=_wide(query))
        with torch.autocast(query.device.type, enabled=False):
            for kernel, band in _calls(query, key, bands, scoring):
                asking, seen = _boxes(band)
                output[asking], logsumexp[asking] = kernel.forward(band, query[asking], key[seen], value[seen])
        if sinks is not None:
            with_sinks = torch.logaddexp(logsumexp, sinks.to(logsumexp.dtype))
            output.mul_((logsumexp - with_sinks).exp_()[..., None])
            logsumexp = with_sinks
        ctx.bands, ctx.scoring = bands, scoring
        ctx.save_for_backward(query, key, value, sinks, output, logsumexp)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, logsumexp = ctx.saved_tensors
        of_query, of_sinks = torch.zeros_like(query), None
        of_key, of_value = (torch.zeros_like(each, dtype=logsumexp.dtype) for each in (key, value))
        with torch.autocast(query.device.type, enabled=False):
            for kernel, band in _calls(query, key, ctx.bands, ctx.scoring):
                asking, seen = _boxes(band)
                inputs = grad[asking], query[asking], key[seen], value[seen], output[asking], logsumexp[asking]
                of_query[asking], by_key, by_value = kernel.backward(band, *inputs)
                of_key[seen].add_(by_key)
                of_value[seen].add_(by_value)
        if sinks is not None:
            shares = (sinks.to(logsumexp.dtype) - logsumexp).exp_()
            of_sinks = -(shares * _along_output(grad, output)).sum((0, 1)).to(sinks.dtype)
        return of_query, of_key.to(key.dtype), of_value.to(value.dtype), of_sinks, None, None


def _calls(query: Tensor, key: Tensor, bands: list[Band], scoring: Scoring) -> Iterator[tuple[_Kernel, Band]]:
    """Forward and backward get them in one order."""
    plain, fused = _Matmuls(query, scoring), _fused_kernel(query, key, scoring)
    is_left = [fused is None or (query.is_cuda and band.irregular is not None) for band in bands]
    for kernel, wanted in ((plain, True), (fused, False)):
        if kernel is not None:
            own = [band for band, left in zip(bands, is_left, strict=True) if left == wanted]
            yield from ((kernel, band) for band in kernel.calls(own))


def _fused_kernel(query: Tensor, key: Tensor, scoring: Scoring) -> _Kernel | None:
    if scoring.softcap or scoring.dropout:
        return None
    if not query.is_cuda:
        return _CpuFlash(scoring.scale)
    query, key = query.transpose(1, 2), key.transpose(1, 2)
    mask, dropout, is_causal, enable_gqa = None, 0.0, False, True
    call = SDPAParams(query, key, key, mask, dropout, is_causal, enable_gqa)
    return _CudaFlash(scoring.scale) if can_use_flash_attention(call) else None


@dataclass(frozen=True)
class _Documents(Band):
    """Causal bands end to end, each of whose queries are its keys."""

    lengths: tuple[int, ...] = ()


class _CudaFlash:
    """FlashAttention's variable-length kernel, which aligns causality and windows as a `Band` does."""

    def __init__(self, scale: float) -> None:
        self._scale = scale

    def calls(self, bands: list[Band]) -> Iterator[Band]:
        """A row's packed documents go in one call."""
        runs: list[list[Band]] = []
        for band in bands:
            if runs and _is_next_document(runs[-1][-1], band):
                runs[-1].append(band)
            else:
                runs.append([band])
        for run in runs:
            first, last = run[0], run[-1]
            queries, keys = range(first.queries.start, last.queries.stop), range(first.keys.start, last.keys.stop)
            lengths = tuple(len(band.queries) for band in run)
            yield first if first is last else _Documents(first.rows, queries, keys, causal=True, lengths=lengths)

    def forward(self, band: Band, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        arguments, options = self._arguments(band, query)
        output, logsumexp, *_ = _aten._flash_attention_forward(
            *_by_token(query, key, value), *arguments, False, **options
        )
        return output.unflatten(0, query.shape[:2]), logsumexp.T.unflatten(0, query.shape[:2])

    def backward(
        self, band: Band, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor
    ) -> Grads:
        arguments, options = self._arguments(band, query)
        tensors = *_by_token(grad, query, key, value, output), logsumexp.flatten(0, 1).T.contiguous()
        for_dropout = (query.new_empty(shape, dtype=torch.uint64) for shape in ([2], []))
        grads = _aten._flash_attention_backward(*tensors, *arguments, *for_dropout, **options)
        return [each.unflatten(0, (len(query), -1)) for each in grads]

    def _arguments(self, band: Band, query: Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
        sides = [band.lengths] * 2 if isinstance(band, _Documents) else [(len(band.queries),), (len(band.keys),)]
        offsets = [list(accumulate(lengths * len(query), initial=0)) for lengths in sides]
        on_host = torch.tensor(offsets, dtype=torch.int32, device="cpu").pin_memory()
        left, right = len(band.keys) - len(band.queries) if band.sliding else -1, 0 if band.causal else -1
        arguments = *on_host.to(query.device, non_blocking=True), *map(max, sides), 0.0, band.causal
        return arguments, {"scale": self._scale, "window_size_left": left, "window_size_right": right}


def _is_next_document(before: Band, band: Band) -> bool:
    def is_document(each: Band) -> bool:
        return len(each.queries) == len(each.keys) and (each.causal or len(each.keys) == 1) and not each.sliding

    follows = (before.rows, before.queries.stop, before.keys.stop) == (band.rows, band.queries.start, band.keys.start)
    return follows and is_document(before) and is_document(band)


def _by_token(*tensors: Tensor) -> list[Tensor]:
    return [tensor.flatten(0, 1).contiguous() for tensor in tensors]


class _CpuFlash:
    """It has no windows, and aligns causality at the first key. So a causal band is a rectangle and then a square."""

    def __init__(self, scale: float) -> None:
        self._scale = scale

    def calls(self, bands: list[Band]) -> Iterator[Band]:
        for band in bands:
            most = max(1, min(_MASKED_QUERIES, _TILE_ELEMENTS["cpu"] // len(band.keys)))
            yield from band.chunks(_MASKED_QUERIES if band.sliding else most) if _needs_mask(band) else [band]

    def forward(self, band: Band, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        (output, logsumexp), *rest = (
            _aten._scaled_dot_product_flash_attention_for_cpu(
                *_by_head(query, key[:, keys], value[:, keys]), 0.0, causal, attn_mask=mask, scale=self._scale
            )
            for keys, causal, mask in self._parts(band, query)
        )
        for more, its_logsumexp in rest:
            share = (its_logsumexp - logsumexp).sigmoid()[..., None]
            output = torch.lerp(output.to(share.dtype), more.to(share.dtype), share)
            logsumexp = torch.logaddexp(logsumexp, its_logsumexp)
        return output.transpose(1, 2), logsumexp.transpose(1, 2)

    def backward(
        self, band: Band, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor
    ) -> Grads:
        parts = [
            _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *_by_head(grad.contiguous(), query, key[:, keys], value[:, keys], output, logsumexp),
                0.0,
                causal,
                attn_mask=mask,
                scale=self._scale,
            )
            for keys, causal, mask in self._parts(band, query)
        ]
        if len(parts) == 1:
            return _by_head(*parts[0])
        of_query, of_key, of_value = zip(*parts, strict=True)
        return _by_head(torch.add(*of_query), torch.cat(of_key, 2), torch.cat(of_value, 2))

    def _parts(self, band: Band, query: Tensor) -> list[tuple[slice, bool, Tensor | None]]:
        if _needs_mask(band) and (mask := band.mask(query.device)) is not None:
            return [(slice(None), False, query.new_zeros(mask.shape).masked_fill_(~mask, -math.inf))]
        if band.causal and (earlier := len(band.keys) - len(band.queries)):
            return [(slice(earlier), False, None), (slice(earlier, None), True, None)]
        return [(slice(None), band.causal, None)]


def _needs_mask(band: Band) -> bool:
    return band.sliding or band.irregular is not None


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


class _Matmuls:
    """For what no fused kernel takes: soft caps, dropout, and on a GPU fp32 and irregular masks."""

    def __init__(self, query: Tensor, scoring: Scoring) -> None:
        self._scoring = scoring
        self._most_scores = _TILE_ELEMENTS[query.device.type] // (len(query) * query.shape[2])
        self._generator = torch.Generator(query.device).manual_seed(scoring.seed) if scoring.dropout else None

    def calls(self, bands: list[Band]) -> Iterator[Band]:
        for band in bands:
            is_window = band.sliding and band.causal
            widest = len(band.keys) - (len(band.queries) - _MASKED_QUERIES) * is_window
            size = max(1, self._most_scores // max(1, min(widest, len(band.keys))))
            yield from band.chunks(min(size, _MASKED_QUERIES) if is_window else size)

    def forward(self, band: Band, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        scores, _ = self._scores(band, _grouped(query, key), key)
        logsumexp = scores.logsumexp(-1, keepdim=True)
        weights = scores.sub_(logsumexp).exp_()
        if self._generator:
            weights.mul_(self._kept(weights))
        output = torch.einsum("bhgqk,bkhd->bqhgd", weights.to(value.dtype), value)
        return output.flatten(2, 3), logsumexp.squeeze(-1).flatten(1, 2).transpose(1, 2)

    def backward(
        self, band: Band, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor
    ) -> Grads:
        def by_score(of_queries: Tensor) -> Tensor:
            return _grouped(of_queries, key).permute(0, 2, 3, 1)[..., None]

        along_output, query, grad = by_score(_along_output(grad, output)), _grouped(query, key), _grouped(grad, key)
        scores, slope = self._scores(band, query, key)
        used = weights = scores.sub_(by_score(logsumexp)).exp_()
        of_weights = torch.einsum("bqhgd,bkhd->bhgqk", grad, value).to(weights.dtype)
        if self._generator:
            kept = self._kept(weights)
            used, of_weights = weights * kept, of_weights.mul_(kept)
        of_scores = of_weights.sub_(along_output).mul_(weights).mul_(slope).to(query.dtype)
        return (
            torch.einsum("bhgqk,bkhd->bqhgd", of_scores, key).flatten(2, 3),
            torch.einsum("bhgqk,bqhgd->bkhd", of_scores, query),
            torch.einsum("bhgqk,bqhgd->bkhd", used.to(grad.dtype), grad),
        )

    def _scores(self, band: Band, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor | float]:
        """The scores, and their derivative by the bare products."""
        scale, cap = self._scoring.scale, self._scoring.softcap
        scores = torch.einsum("bqhgd,bkhd->bhgqk", query, key).to(_wide(query)).mul_(scale)
        slope: Tensor | float = scale
        if cap:
            slope = scores.div_(cap).tanh_().square().neg_().add_(1).mul_(scale)
            scores.mul_(cap)
        if (mask := band.mask(query.device)) is not None:
            scores.masked_fill_(~mask, -math.inf)
        return scores, slope

    def _kept(self, weights: Tensor) -> Tensor:
        chance = 1 - self._scoring.dropout
        kept = weights.new_empty(weights.shape).bernoulli_(chance, generator=self._generator)
        return kept.div_(chance) if chance else kept


def _grouped(of_queries: Tensor, key: Tensor) -> Tensor:
    return of_queries.unflatten(2, (key.shape[2], -1))


def _along_output(grad: Tensor, output: Tensor) -> Tensor:
    return (grad.to(_wide(grad)) * output).sum(-1)


def _boxes(band: Band) -> list[tuple[slice, slice]]:
    return [(band.rows, slice(span.start, span.stop)) for span in (band.queries, band.keys)]


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
