"""The loss that makes a mixture of experts use all of them, as transformers computes it for one whole batch.

It is the number of experts, times the sum over them of (share of tokens sent there) x (its mean probability).
A product of two means is not a sum over microbatches. But the shares have no gradient, so once they have been counted
over the whole batch, the rest is such a sum.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.train.miniature import try_out

_CHOICES = ("num_experts_per_tok", "moe_k", "moe_topk", "moe_top_k", "top_k_experts")


@dataclass(frozen=True)
class Balancing:
    coefficient: float
    choices: int  # of experts, for each token

    @staticmethod
    def of(name: str, config: Any) -> "Balancing | None":
        """None if the model adds nothing to its loss. Families differ, so the formula is tried on a miniature."""
        if getattr(config.get_text_config(), "z_loss_coefficient", 0):
            raise ShardwiseError(
                f"The config of {name} asks for a z-loss, which is not computed here. To train without it, set "
                '"z_loss_coefficient": 0 in its config.json.'
            )
        if not wants_balancing(config):
            return None
        text = config.get_text_config()
        coefficient = getattr(text, "router_aux_loss_coef", None) or getattr(text, "aux_loss_coef", None) or 0.0
        ours = Balancing(coefficient, experts_per_token(text))
        for candidate in (ours, None):
            if try_out(config, lambda model: _adds(model, candidate)):  # noqa: B023
                return candidate if coefficient else None
        raise ShardwiseError(
            f"The config of {name} asks for a balancing loss, and that of a {config.model_type} model cannot be "
            'computed across microbatches. To train without it, set "output_router_logits": false in its config.json.'
        )

    def counts(self, router_logits: tuple[Tensor, ...], real: Tensor) -> Tensor:
        """How often each expert is chosen, over all layers. `real` has the places of the tokens that are no padding."""
        chosen = torch.cat(
            [_probabilities(layer, real).topk(self.choices).indices.flatten() for layer in router_logits]
        )
        return torch.bincount(chosen, minlength=router_logits[0].shape[-1])

    def factors(self, counts: Tensor) -> Tensor:
        """What each expert's probability adds to the whole batch's loss, for one token in one layer."""
        rows = (counts.sum() / self.choices).clamp(min=1)
        return self.coefficient * len(counts) * counts / rows**2

    def loss(self, router_logits: tuple[Tensor, ...], real: Tensor, factors: Tensor) -> Tensor:
        return torch.stack([_probabilities(layer, real).float().sum(0) for layer in router_logits]).sum(0) @ factors


def load_figures(loads: dict[str, list[int]]) -> dict[str, Any]:
    """For a step's record: each expert's tokens, and the most that any has had as a multiple of its layer's mean."""
    ratios = [max(own) * len(own) / sum(own) for own in loads.values() if any(own)]
    return {"expert_imbalance": max(ratios), "expert_load": loads} if ratios else {}


def wants_balancing(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "output_router_logits", False))


def experts_per_token(text_config: Any) -> int:
    parts = (text_config, getattr(text_config, "ffn_config", None))
    return next(filter(None, (getattr(part, key, None) for part in parts for key in _CHOICES)), 1)


def _probabilities(layer: Tensor, real: Tensor) -> Tensor:
    return layer.flatten(0, -2).index_select(0, real).softmax(-1)


def _adds(model: Any, balancing: Balancing | None) -> bool:
    ids = torch.arange(2, 14)
    output = model(input_ids=ids[None], labels=ids[None], use_cache=False)
    theirs = output.loss - torch.nn.functional.cross_entropy(output.logits[0, :-1].float(), ids[1:])
    if balancing is None:
        return bool(theirs.abs() < 2e-6)
    real = torch.arange(len(ids))
    factors = balancing.factors(balancing.counts(output.router_logits, real).double()).float()
    return bool(torch.isclose(theirs, balancing.loss(output.router_logits, real, factors), rtol=1e-3, atol=2e-6))
