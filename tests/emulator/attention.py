"""`scaled_dot_product_attention`, which the CPU build would send to CUDA kernels that it does not have."""

import torch

from tests.emulator.tracing import Attention, record

_library = torch.library.Library("aten", "IMPL")


def _attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    shapes, may_use_cudnn = (tuple(query.shape), tuple(key.shape)), torch.backends.cuda.cudnn_sdp_enabled()
    record(Attention, *shapes, query.dtype, attn_mask is not None, is_causal, may_use_cudnn)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    operands = query, key, value
    is_plain = query.ndim == 4 and query.shape[-1] == value.shape[-1] and all(each.stride(-1) == 1 for each in operands)
    if is_plain and not dropout_p and not (attn_mask is not None and attn_mask.requires_grad):
        flash = torch._scaled_dot_product_flash_attention_for_cpu
        return flash(*operands, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    math = torch._scaled_dot_product_attention_math
    return math(*operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def install():
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("scaled_dot_product_attention", _attend, key)
