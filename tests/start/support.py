"""Tiny published models, and the oracle: `from_pretrained` in one process."""

import torch
import transformers

import shardwise as sw

TOKENS = torch.arange(2, 14).view(2, 6)
SIZES = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
CAUSAL = transformers.AutoModelForCausalLM


def config_of(kind, **more):
    return transformers.AutoConfig.for_model(kind, **SIZES | more)


def scrambled(model):
    """No tensor keeps a value that an initialiser could have given it."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) / 10)
    return model


def publish(folder, kind="llama", auto=CAUSAL, **more):
    torch.manual_seed(0)
    scrambled(auto.from_config(config_of(kind, **more))).save_pretrained(folder, max_shard_size="8KB")
    return folder


def outline(folder, auto=CAUSAL, **options):
    with torch.device("meta"):
        return auto.from_config(transformers.AutoConfig.from_pretrained(folder), **options).eval()


def assert_same(model, plain):
    """Masters and all buffers, to the bit."""
    whole = sw.full_state_dict(model)
    assert list(whole) == list(plain.state_dict())
    for name, expected in plain.state_dict().items():
        assert torch.equal(whole[name].double(), expected.double()), name
    for name, expected in plain.named_buffers():
        torch.testing.assert_close(model.get_buffer(name), expected, rtol=0, atol=0)
