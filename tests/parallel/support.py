"""Tiny models under tensor and expert parallelism. They, their batches and the comparison are the context tests'."""

from contextlib import contextmanager

import torch

import shardwise as sw
from tests.context.support import tiny

_ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
MORE = {
    "qwen3_moe": _ROUTED | {"num_experts": 5, "moe_intermediate_size": 8},
    "qwen2_moe": _ROUTED | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 10},
    "starcoder2": {"residual_dropout": 0.0, "embedding_dropout": 0.0},
    "cohere": {"use_qk_norm": True},
    "gpt_neox": {"num_attention_heads": 6, "head_dim": 4},
    "qwen2": {"num_attention_heads": 4},
}


def build(family, **changes):
    """Biases and norms are not left at their first values, with which a wrong slice would look right."""
    model = tiny(family, **MORE.get(family, {}) | changes)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or "norm" in name or "bias" in name:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def divide(model, replicate=1, context=1, tensor=1, expert=1, **options):
    parallel = sw.Parallel(replicate=replicate, context=context, tensor=tensor, expert=expert)
    return sw.shard(model, parallel=parallel, **options)


@contextmanager
def weights_seen(function="linear"):
    """The shape of the weight in each call of `torch.nn.functional.<function>` that records a gradient."""
    seen, inner = [], getattr(torch.nn.functional, function)

    def watched(inputs, weight, *args, **kwargs):
        if torch.is_grad_enabled() and type(weight) is not torch.nn.Parameter:
            seen.append(tuple(weight.shape))
        return inner(inputs, weight, *args, **kwargs)

    setattr(torch.nn.functional, function, watched)
    try:
        yield seen
    finally:
        setattr(torch.nn.functional, function, inner)
