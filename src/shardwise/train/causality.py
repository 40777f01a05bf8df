"""Refusing a model whose positions see the tokens that they have to predict. Its loss would fall, and mean nothing."""

from copy import deepcopy
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from shardwise.errors import ShardwiseError
from shardwise.train.miniature import try_out

_TOKENS = 8
_ROUNDING = 1e-6
_ANOTHER = "Choose a model that was trained to predict the next token"


def check_causal(name: str, config: Any) -> None:
    what = f"{name} is a {config.model_type} model, not a causal language model"
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or config.is_encoder_decoder:
        raise ShardwiseError(f"{what}. {_ANOTHER}.")
    what += ": its positions see the later tokens that they have to predict"
    if setting := _bidirectional_setting(config.get_text_config()):
        raise ShardwiseError(f"{what}, as its config.json has {setting}. {_ANOTHER}, or take that setting out.")
    sees = sees_later_tokens(config)
    if sees is None:  # BERT has a causal class too, but that is one only if it is set up as a decoder.
        sees = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    if sees:
        decoder = deepcopy(config)
        decoder.is_decoder = True
        cure = ', or set "is_decoder": true in its config.json' if sees_later_tokens(decoder) is False else ""
        raise ShardwiseError(f"{what}. {_ANOTHER}{cure}.")


def sees_later_tokens(config: Any) -> bool | None:
    """None if that cannot be tried."""
    return try_out(config, _depends_on_later_tokens)


def _bidirectional_setting(config: Any) -> str | None:
    if getattr(config, "is_causal", None) is False:
        return "is_causal set to false"
    # Gemma's "vision" is for the tokens of images only.
    return (
        "use_bidirectional_attention" if getattr(config, "use_bidirectional_attention", None) in (True, "all") else None
    )


def _depends_on_later_tokens(model: Any) -> bool:
    """By the gradient, which in a causal model is zero. Logits would also move by rounding, as experts regroup rows."""
    table = model.get_input_embeddings()
    padding = getattr(model.config.get_text_config(), "pad_token_id", None)
    earlier, later = [token for token in (2, 3, 4) if token != padding][-2:]
    nudges = torch.zeros(2, table.weight.shape[1], requires_grad=True)

    def nudge(module: Any, args: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        return output + torch.stack([args[0] == earlier, args[0] == later], -1).float() @ nudges

    table.register_forward_hook(nudge)
    # Row N has one token up to position N and the other after it, and is read at position N.
    places = torch.arange(_TOKENS)
    ids = torch.where(places <= places[:-1, None], earlier, later)
    logits = model(input_ids=ids, use_cache=False).logits[places[:-1], places[:-1]]
    (gradients,) = torch.autograd.grad(logits, nudges, torch.randn_like(logits))
    on_earlier, on_later = gradients.double().norm(dim=1).tolist()
    if not on_earlier > 0:
        raise ArithmeticError("The logits do not follow the embeddings.")
    return on_later > _ROUNDING * on_earlier
