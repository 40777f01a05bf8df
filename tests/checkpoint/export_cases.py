"""Tiny models for the export tests, and ways to compare what was written."""

import torch
import transformers
from safetensors.torch import load_file
from torch import nn

SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
MODELS = {
    "llama": ("LlamaForCausalLM", SIZES),
    "tied": ("LlamaForCausalLM", SIZES | {"tie_word_embeddings": True}),
    "classifier": ("LlamaForSequenceClassification", SIZES | {"pad_token_id": 0}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 64, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8}),
    "mixtral": ("MixtralForCausalLM", SIZES | {"num_local_experts": 3}),
    "qwen_moe": ("Qwen2MoeForCausalLM", SIZES | EXPERTS | {"shared_expert_intermediate_size": 8}),
    "bert": ("BertForMaskedLM", SIZES),
    "t5": ("T5ForConditionalGeneration", {"vocab_size": 64, "d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 2}),
    "vit": ("ViTForImageClassification", SIZES | {"image_size": 8, "patch_size": 4}),
}


def build(kind):
    torch.manual_seed(0)
    name, options = MODELS[kind]
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**options)).eval()


def mixed_module(seed=0):
    """Tied, scalar, empty, transposed and 16-bit parameters, and buffers of integers."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7)) for _ in range(3)))
    model[2][0].weight = model[0][0].weight
    model.scale = nn.Parameter(torch.randn(()))
    model.nothing = nn.Parameter(torch.empty(0, 3))
    model.turned = nn.Parameter(torch.randn(3, 5).t())
    model.narrow = nn.Parameter(torch.randn(3).bfloat16())
    model.register_buffer("mask", torch.tensor([True, False, True]))
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    return model


@torch.no_grad()
def logits(model):
    tokens = torch.arange(3, 9)[None]
    if model.config.model_type == "vit":
        return model(torch.linspace(-1, 1, 192).view(1, 3, 8, 8)).logits
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(input_ids=tokens, **decoder).logits


def reopen(kind, folder):
    model, report = getattr(transformers, MODELS[kind][0]).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def weights_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def bytes_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same(tensors, expected):
    torch.testing.assert_close(dict(tensors), dict(expected), rtol=0, atol=0)
