"""Tiny models that have a vision tower beside their language model, in sizes that vLLM's CPU kernels take."""

import torch
import transformers

_TEXT = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 64,
    "initializer_range": 0.05,
    "eos_token_id": 0,
    "pad_token_id": 1,
    "tie_word_embeddings": True,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32}
_ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2}
_SMALL_IMAGES = {"image_size": 28, "patch_size": 14}

# What each adds to the two configurations. `shardwise grpo` loads the Gemmas whole, and only the others' text part.
FAMILIES = {
    "gemma3": ({}, _ONE_LAYER | _SMALL_IMAGES),
    "gemma4": (
        {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 16, "global_head_dim": 32},
        _ONE_LAYER | {"num_key_value_heads": 1, "head_dim": 32, "position_embedding_size": 16},
    ),
    # No layer has experts, which vLLM's CPU back end does not repack after a reload.
    "llama4": ({"intermediate_size_mlp": 64, "interleave_moe_layer_step": 8}, _ONE_LAYER | _SMALL_IMAGES),
    "qwen3_5": (
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "head_dim": 64,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
        },
        {"depth": 1, "num_heads": 1, "out_hidden_size": 64},
    ),
}


def save_with_a_tower(folder, family):
    text, tower = FAMILIES[family]
    config = transformers.AutoConfig.for_model(
        family, text_config=_TEXT | text, vision_config=_TOWER | tower, tie_word_embeddings=True
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
