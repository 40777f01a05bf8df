"""`--float8`: a model's linear layers as torchao's."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardwise.errors import ShardwiseError

# Each token has scales of its own, and the weights' gradients, which sum over tokens, are not made in float8. With
# torchao's other recipes a token's rounding depends on the rest of its microbatch, and so on the number of ranks.
_RECIPE = "rowwise_with_gw_hp"
_ALIGNMENT = 16  # What the GPUs' float8 products need of both sizes of a weight.
# Rounding in a router changes which experts run, and adapters are too narrow to gain anything.
_KEPT_WIDE = {"gate", "router", "lora_A", "lora_B"}


def float8_layers(model: Any) -> set[nn.Module]:
    """Raises if there are none. A subclass of `nn.Linear` is left alone, as it would lose its own forward."""
    head = model.get_output_embeddings()
    in_head = set(head.modules()) if head is not None else set()
    layers: set[nn.Module] = {
        module
        for name, module in model.named_modules()
        if type(module) is nn.Linear and module not in in_head and _KEPT_WIDE.isdisjoint(name.split("."))
        if not (module.in_features % _ALIGNMENT or module.out_features % _ALIGNMENT)
    }
    if not layers:
        raise ShardwiseError(
            f"--float8 would do nothing: besides its head, this model has no torch.nn.Linear whose sizes divide by "
            f"{_ALIGNMENT}. Leave it out."
        )
    return layers


def convert_to_float8(model: Any, device: torch.device) -> int:
    """In place, before sharding. The parameters and their names stay. Returns the number of layers."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    if device.type == "cuda" and not has_float8(device):
        raise ShardwiseError(
            f"--float8 needs a GPU with float8 matrix products, such as an L4, H100 or MI300, and this is a "
            f"{torch.cuda.get_device_name(device)}. Leave it out."
        )
    layers = float8_layers(model)
    config = replace(Float8LinearConfig.from_recipe_name(_RECIPE), emulate=device.type != "cuda")
    convert_to_float8_training(model, config=config, module_filter_fn=lambda module, _: module in layers)
    return len(layers)


def has_float8(gpu: torch.device) -> bool:
    """From NVIDIA's Ada and AMD's MI300 on."""
    return torch.cuda.get_device_capability(gpu) >= ((9, 4) if torch.version.hip else (8, 9))
