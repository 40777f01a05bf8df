"""Models as Hugging Face folders. `lora` needs PEFT and `transformers_model` transformers, so they load on demand."""

from shardwise.checkpoint.exporting.api import outline_of
from shardwise.checkpoint.exporting.linear_merge import LinearMerge
from shardwise.checkpoint.exporting.quantized import dequantized, is_quantized
from shardwise.checkpoint.exporting.rules import Outline, Rule, Stream, Tensors, follow, rename, stand_in

__all__ = [
    "LinearMerge",
    "Outline",
    "Rule",
    "Stream",
    "Tensors",
    "dequantized",
    "follow",
    "is_quantized",
    "lora",
    "outline_of",
    "rename",
    "stand_in",
    "transformers_model",
]
