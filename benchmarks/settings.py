"""What is measured: the options, and the model and data that they stand for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

TINY = "tiny"


@dataclass(frozen=True)
class Settings:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    random_weights: bool = False
    device: str = "cpu"
    ranks: int = 2
    contenders: Sequence[str] | None = None
    tokens: Sequence[int] = (256,)
    warmup: int = 2
    steps: int = 5
    rounds: int = 1
    pairs: int = 5
    depths: Sequence[int] = (4, 16)
    layers: int | None = None
    folder: str | None = None


def llama_config(width: int, depth: int) -> Any:
    return LlamaConfig(
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=depth,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )


def model_config(settings: Settings) -> Any:
    return llama_config(32, 2) if settings.model == TINY else AutoConfig.from_pretrained(settings.model)


def build_model(settings: Settings) -> nn.Module:
    """The same fp32 model on every call, with weights in ordinary memory."""
    torch.manual_seed(0)
    if settings.model == TINY or settings.random_weights:
        model = AutoModelForCausalLM.from_config(model_config(settings), dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    # A loaded tensor may map the weights file, which would stay resident for a contender that kept one of them.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
    # Contenders draw random numbers differently, so their losses agree only without dropout.
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    model.config.use_cache = False
    return model.train()


def batch(tokens: int, step: int, rank: int, device: torch.device) -> torch.Tensor:
    """One sequence of random tokens. They are of few kinds, so the loss falls quickly and shows a wrong update."""
    generator = torch.Generator().manual_seed(step * 65536 + rank)
    return torch.randint(100, 116, (1, tokens), generator=generator).to(device)
