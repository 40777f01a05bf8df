"""Attention, for which the CPU build has no CUDA kernels.

`scaled_dot_product_attention` runs the CPU's kernel, and records whether an H100 could have given the call to cuDNN.
FlashAttention's variable-length kernel gets a stand-in, above which `torch.nn.attention.varlen` runs as it is.
"""

from itertools import pairwise

import torch
from torch.backends import cuda

from tests.emulator.kernels import kernel, on_host
from tests.emulator.tracing import Attention, record

_library = torch.library.Library("aten", "IMPL")

_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_HEAD = 256


def _attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    shapes = tuple(query.shape), tuple(key.shape)
    record(Attention, *shapes, query.dtype, attn_mask is not None, is_causal, _may_use_cudnn(query, key, value))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    operands = query, key, value
    is_plain = query.ndim == 4 and query.shape[-1] == value.shape[-1] and all(each.stride(-1) == 1 for each in operands)
    if is_plain and not dropout_p and not (attn_mask is not None and attn_mask.requires_grad):
        flash = torch._scaled_dot_product_flash_attention_for_cpu
        return flash(*operands, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    math = torch._scaled_dot_product_attention_math
    return math(*operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _fits_fused_kernels(*operands):
    return all(
        each.is_cuda
        and each.ndim == 4
        and each.dtype == operands[0].dtype
        and each.dtype in _HALVES
        and each.shape[-1] <= _WIDEST_HEAD
        and each.stride(-1) == 1
        for each in operands
    )


def _may_use_cudnn(query, key, value):
    """torch tries cuDNN first. Some versions refuse more calls than this does, such as those with wide heads."""
    return (
        cuda.cudnn_sdp_enabled()
        and _fits_fused_kernels(query, key, value)
        and query.shape[-1] % 8 == value.shape[-1] % 8 == 0
        and key.shape[-2] != 1
    )


def _can_use_flash(call, debug=False):
    """torch's answer for SDPA, which pads heads to a multiple of 8 before it calls the kernel."""
    query, key, value = call.query, call.key, call.value
    return (
        cuda.flash_sdp_enabled()
        and _fits_fused_kernels(query, key, value)
        and call.attn_mask is None
        and query.shape[-1] == key.shape[-1] == value.shape[-1]
        and (call.enable_gqa or query.shape[1] == key.shape[1])
        and (not call.is_causal or query.shape[2] == key.shape[2])
    )


def _require(holds, message):
    if not holds:
        raise RuntimeError(f"FlashAttention: {message}")


def _sequences(query, key, value, query_offsets, key_offsets, max_q, max_k, dropout_p):
    """Each sequence's rows of the queries and of the keys, if the kernel takes these arguments."""
    operands = query, key, value
    _require(query_offsets is not None and not dropout_p, "only variable lengths without dropout are emulated")
    _require(query.dtype in _HALVES and query.dtype == key.dtype == value.dtype, "inputs must all be fp16 or all bf16")
    _require(all(each.ndim == 3 and each.stride(-1) == 1 for each in operands), "inputs are (tokens, heads, width)")
    _require(key.shape == value.shape and query.shape[2] == key.shape[2], "heads must be equally wide")
    _require(query.shape[2] % 8 == 0 and query.shape[2] <= _WIDEST_HEAD, "a head's width must be 8, 16, ... or 256")
    _require(query.shape[1] % key.shape[1] == 0, "the heads of the keys must divide those of the queries")
    rows = []
    for offsets, tokens, most in ((query_offsets, len(query), max_q), (key_offsets, len(key), max_k)):
        _require(offsets.is_cuda and offsets.dtype == torch.int32, "offsets must be int32, on the device")
        _require(offsets.is_contiguous() and offsets.shape == query_offsets.shape, "offsets must be one dense row each")
        bounds = on_host(offsets).tolist()
        # The real kernel cannot check these two. It would leave some of its output unwritten.
        _require(len(bounds) > 1 and (bounds[0], bounds[-1]) == (0, tokens), "offsets must run over all tokens")
        _require(all(0 <= stop - start <= most for start, stop in pairwise(bounds)), "a sequence exceeds the longest")
        rows.append([slice(*pair) for pair in pairwise(bounds)])
    return zip(*rows, strict=True)


def _by_head(tensor, rows, heads):
    """In fp32, as (heads, tokens, width). Neighbouring heads of the queries share one of the keys."""
    return on_host(tensor)[rows].float().transpose(0, 1).repeat_interleave(heads // tensor.shape[1], dim=0)


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


def _scores(query, key, scale, is_causal, window_size_left=None, window_size_right=None):
    """The window is aligned at the last tokens. A side that is negative, or None, has no limit."""
    queries, keys = query.shape[1], key.shape[1]
    ahead = torch.arange(keys, device="cpu") - torch.arange(keys - queries, keys, device="cpu")[:, None]
    scores = query @ key.mT * _scale(query, scale)
    for distance, most in ((-ahead, window_size_left), (ahead, 0 if is_causal else window_size_right)):
        if most is not None and most >= 0:
            scores.masked_fill_(distance > most, -torch.inf)
    return scores


def _flash_forward(query, key, value, *arguments, scale=None, **window):
    query_offsets, key_offsets, max_q, max_k, dropout_p, is_causal, _ = arguments
    sequences = _sequences(query, key, value, query_offsets, key_offsets, max_q, max_k, dropout_p)
    tokens, heads, _ = query.shape
    output, logsumexp = torch.empty_like(query), query.new_empty(heads, tokens, dtype=torch.float32)
    reads = query, key, value, query_offsets, key_offsets
    kernel("aten::_flash_attention_forward", reads=reads, writes=(output, logsumexp))
    for asking, seen in sequences:
        scores = _scores(_by_head(query, asking, heads), _by_head(key, seen, heads), scale, is_causal, **window)
        on_host(logsumexp)[:, asking] = scores.logsumexp(-1)
        on_host(output)[asking] = (scores.softmax(-1) @ _by_head(value, seen, heads)).transpose(0, 1)
    random_state, unused = (query.new_empty(shape, dtype=torch.uint64) for shape in ([2], []))
    return output, logsumexp, random_state, unused, query.new_empty(0)


def _flash_backward(grad_output, query, key, value, output, logsumexp, *arguments, scale=None, **window):
    """Like the real one, it trusts the output and the log-sum-exp that forward left."""
    query_offsets, key_offsets, max_q, max_k, dropout_p, is_causal, _, _ = arguments
    sequences = _sequences(query, key, value, query_offsets, key_offsets, max_q, max_k, dropout_p)
    heads, grads = query.shape[1], tuple(map(torch.empty_like, (query, key, value)))
    reads = grad_output, query, key, value, output, logsumexp, query_offsets, key_offsets
    kernel("aten::_flash_attention_backward", reads=reads, writes=grads)
    for asking, seen in sequences:
        q, out, grad_out = (_by_head(each, asking, heads) for each in (query, output, grad_output))
        k, v = (_by_head(each, seen, heads) for each in (key, value))
        weights = (_scores(q, k, scale, is_causal, **window) - on_host(logsumexp)[:, asking, None]).exp()
        grad_scores = weights * (grad_out @ v.mT - (grad_out * out).sum(-1, keepdim=True)) * _scale(query, scale)
        parts = grad_scores @ k, grad_scores.mT @ q, weights.mT @ grad_out
        for grad, rows, part in zip(grads, (asking, seen, seen), parts, strict=True):
            on_host(grad)[rows] = part.unflatten(0, (grad.shape[1], -1)).sum(1).transpose(0, 1)
    return grads


def _softmax(scores, dim, dtype=None):
    """Eager attention and routers ask for fp32 from fp16, which torch leaves to a kernel that only CUDA has."""
    return torch._softmax(scores.to(dtype or scores.dtype), dim, False)


def install():
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("scaled_dot_product_attention", _attend, key)
        _library.impl("softmax.int", _softmax, key)
    _library.impl("_flash_attention_forward", _flash_forward, "CUDA")
    _library.impl("_flash_attention_backward", _flash_backward, "CUDA")
    torch._C._can_use_flash_attention = _can_use_flash
