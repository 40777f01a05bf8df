"""Tiny models and batches, and the comparison of a split model with the same one in one process."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import transformers

import shardwise as sw

VOCABULARY = 50
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6}
_ROUTED = {"n_routed_experts": 4, "moe_intermediate_size": 8, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36},
    "mistral": {"sliding_window": 4},
    "qwen2": {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3": {
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0},
        "max_position_embeddings": 8,
    },
    "gemma2": _MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 1},
    "gemma3_text": _MIXED | {"query_pre_attn_scalar": 4},
    "gpt_oss": _MIXED | _EXPERTS | {"num_local_experts": 4},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "deepseek_v3": _LATENT | _ROUTED | {"num_key_value_heads": 6, "first_k_dense_replace": 1},
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "gpt_neox": {"num_attention_heads": 1, "head_dim": 24},
    "phi3": {},
    "olmo2": {},
    "cohere": {},
}
_EAGER = ("gemma2", "gpt_oss")


def tiny(family, task=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES.get(family, {}) | changes)
    attention = "eager" if family in _EAGER else None
    return task.from_config(config, attn_implementation=attention, experts_implementation="eager").train()


def batch(kind, seed=0, length=23, rows=2):
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    inputs = {"input_ids": ids, "labels": ids.clone()}
    if kind == "padded":  # On the right, and on the left with a gap.
        mask = torch.ones_like(ids)
        mask[0, -6:] = mask[1, :3] = mask[1, 9] = 0
        inputs["labels"][(mask == 0) | (mask.cumsum(1) == 1)] = -100
        inputs["attention_mask"] = mask
    elif kind == "packed":
        lengths = [(length - 12, 1, 9, 2), (7, length - 7)][:rows]
        inputs["position_ids"] = torch.stack([torch.cat(list(map(torch.arange, row))) for row in lengths])
        inputs["use_cache"] = False  # With a cache, transformers does not look for documents.
    elif kind == "answer":  # Only the last rank has labels.
        inputs["labels"][:, :-3] = -100
    return inputs


def on(device, inputs):
    return {name: each.to(device) if isinstance(each, torch.Tensor) else each for name, each in inputs.items()}


def split(model, context=None, **options):
    return sw.shard(model, parallel=sw.Parallel(context=context or dist.get_world_size()), **options)


def own_loss(model, inputs):
    return model(**inputs).loss


def assert_same_gradients(model, plain, tolerance=2e-5):
    """Each one within `tolerance` of the largest of all, and none missing."""
    largest = max(each.grad.abs().max().item() for each in plain.parameters() if each.grad is not None)
    assert largest > 1e-4
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        if theirs.grad is not None or ours.grad is not None:
            whole = torch.empty(ours.shape, device=sw.init()).copy_(ours.grad).cpu()
            expected = torch.zeros_like(whole) if theirs.grad is None else theirs.grad.float().cpu()
            torch.testing.assert_close(
                whole, expected, rtol=0, atol=tolerance * largest, msg=lambda text, name=name: f"{name}: {text}"
            )


def check_pass(model, plain, make_batch, loss_of=own_loss, tolerance=2e-5):
    """One forward and backward, in which each group has a batch of its own."""
    index, count = sw.data_rank(model)
    model.zero_grad()
    plain.zero_grad()
    expected = [loss_of(plain, on(next(plain.parameters()).device, make_batch(seed))) for seed in range(count)]
    (sum(expected) / count).backward()
    loss = loss_of(model, on(sw.init(), make_batch(index)))
    loss.backward()
    assert loss.item() == pytest.approx(expected[index].item(), rel=tolerance)
    assert_same_gradients(model, plain, tolerance)


@contextmanager
def tokens_seen_by(module):
    """How many tokens each call has that is no probe's."""
    seen = []

    def note(_, args):
        if not torch._C._len_torch_dispatch_stack():
            seen.append(args[0].shape[1])

    with module.register_forward_pre_hook(note):
        yield seen
