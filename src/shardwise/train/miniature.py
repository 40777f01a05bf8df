"""A narrow model with random weights that is wired like the one a config describes, to try its behaviour on."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any, TypeVar

import torch
import transformers

T = TypeVar("T")

_MOST_PARAMETERS = 50_000_000
_HEADS, _LAYERS, _VOCABULARY = 2, 6, 64
_WIDTHS = re.compile(r"hidden_size|d_model|n_embd|emb(edding)?_dim|(\w*put_)?embedding_size|word_embed_proj_dim")
_HEAD_COUNTS = re.compile(r"(\w+_)?attention_heads|num_(key_value_|kv_)?heads|n_heads?")
_DEPTHS = re.compile(r"num_(hidden_)?layers|n_layers?|num_blocks|decoder_layers")
# Sizes that others seldom depend on, with the most that each may be.
_CEILINGS = {
    re.compile(r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_inner|n_inner|dff|dim_ff|\w+_lora_rank"): 16,
    re.compile(r"(\w+_)?(num|n)_(local_|routed_)?experts"): 32,
    re.compile(r"\w*vocab\w*"): _VOCABULARY,
    re.compile(r"(mamba_)?(chunk_size|d_state)|(ssm_)?state_size"): 4,
    re.compile(r"linear_(\w+_)?heads"): _HEADS,
}


def try_out(config: Any, trial: Callable[[Any], T]) -> T | None:
    """What `trial` makes of a miniature in evaluation mode, or None if none can be built and run."""
    for change in (_shrink, _narrow, _trim):
        # A family may depend on its sizes in any way, and fails in a way of its own.
        with suppress(Exception), _unnoticed():
            small = deepcopy(config)
            change(small)
            if (model := _build(small)) is not None:
                return trial(model)
    return None


def _shrink(config: Any) -> None:
    _narrow(config)
    for part in _parts(config):
        for depth in _sizes(part, _DEPTHS).values():
            by_layer = {
                name: each for name, each in vars(part).items() if isinstance(each, list) and len(each) == depth
            }
            # Each kind of layer stays.
            kept = max([_LAYERS, *(each.index(kind) + 1 for each in by_layer.values() for kind in each)])
            vars(part).update({name: each[:kept] for name, each in by_layer.items()})
            vars(part).update({name: min(size, kept) for name, size in _sizes(part, _DEPTHS).items()})


def _narrow(config: Any) -> None:
    """Heads become fewer and keep their width, on which many other sizes depend."""
    _trim(config)
    for part in _parts(config):
        heads = _sizes(part, _HEAD_COUNTS)
        most = max(heads.values(), default=_HEADS)
        if most > _HEADS:
            vars(part).update({name: size // most * _HEADS for name, size in _sizes(part, _WIDTHS).items()})
            vars(part).update({name: min(count, _HEADS) for name, count in heads.items()})


def _trim(config: Any) -> None:
    for part in _parts(config):
        for names, most in _CEILINGS.items():
            vars(part).update({name: min(size, most) for name, size in _sizes(part, names).items()})
        if (getattr(part, "pad_token_id", None) or 0) >= _VOCABULARY:
            part.pad_token_id = 0


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            yield from _parts(part)


def _sizes(config: Any, names: re.Pattern[str]) -> dict[str, int]:
    return {name: size for name, size in vars(config).items() if type(size) is int and names.fullmatch(name)}


def _build(config: Any) -> Any:
    def build() -> Any:
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=False, experts_implementation="eager"
        )

    with torch.device("meta"):
        if sum(parameter.numel() for parameter in build().parameters()) > _MOST_PARAMETERS:
            return None
    with torch.device("cpu"):
        model = build().requires_grad_(False).eval()
    # A gate that starts at zero would hide the path through it, and so would a softmax that large weights saturate.
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.zero_()
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


@contextmanager
def without_logging() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(level)


@contextmanager
def _unnoticed() -> Iterator[None]:
    with without_logging(), warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        yield
