"""The optimizer that `--optimizer` names."""

from torch import nn

import shardwise as sw
from shardwise.layout.flat import BLOCK, LARGE
from shardwise.train.settings import Settings


def make_optimizer(model: nn.Module, settings: Settings) -> sw.AdamW:
    """Each group holds only matrices or only vectors. Their rates and decay are left to `set_rate`."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trainable if p.ndim >= 2]}, {"params": [p for p in trainable if p.ndim < 2]}]
    if settings.optimizer == "muon":
        return sw.Muon(groups, model=model, weight_decay=0.0, offload_state=settings.offload_state)
    bits = 8 if settings.optimizer == "adamw-8bit" else 32
    return sw.AdamW(groups, weight_decay=0.0, offload_state=settings.offload_state, moment_bits=bits)


def set_rate(optimizer: sw.AdamW, lr: float, weight_decay: float) -> None:
    for group in optimizer.param_groups:
        holds_matrices = any(parameter.ndim >= 2 for parameter in group["params"][:1])
        group.update(lr=lr, weight_decay=weight_decay if holds_matrices else 0.0)


def state_bytes(optimizer: str, numel: int, *, by_muon: bool) -> float:
    """For each element of a parameter that has `numel`."""
    if by_muon:
        return 4  # One momentum.
    # Two moments. In 8 bits, each has a 16-bit scale for each block.
    return 2 * (1 + 2 / BLOCK if optimizer == "adamw-8bit" and numel >= LARGE else 4)
