"""What transformers' `save_pretrained` does to a model's tensors and configuration, without the whole model."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from shardwise.checkpoint.exporting.rules import Outline, Rule, Tensors, rename
from shardwise.checkpoint.live.statefuls import generation_config_of


def as_saved(outline: Outline, *, keep_tied: bool = False) -> tuple[Outline, list[Rule]]:
    """The tensors under the names and shapes of the published checkpoints: tied ones once, fused experts apart."""
    model: Any = outline.module
    left_out = set(model._keys_to_ignore_on_save or ())
    if not keep_tied and not _must_untie(outline):
        left_out |= {target for target, intact in _declared_ties(outline).items() if intact}
    tensors, names = outline.distinct_tensors()
    kept = {name: tensor for name, tensor in tensors.items() if name not in left_out}
    saved = revert_weight_conversion(model, dict(kept))

    renamed = {key: names[id(tensor)] for key, tensor in saved.items() if id(tensor) in names}
    passed_through = set(renamed.values())
    sources = {name: tensor for name, tensor in kept.items() if name not in passed_through}
    converted = {key: tensor for key, tensor in saved.items() if key not in renamed}
    rules = [rename(name, key) for key, name in renamed.items()]
    convert = partial(revert_weight_conversion, model)
    rules += [Rule(tuple(group), convert) for group in _smallest_groups(convert, sources, converted)]
    return Outline(model, saved), rules


def _smallest_groups(convert: Callable[[Tensors], Tensors], sources: Tensors, expected: Tensors) -> list[Tensors]:
    """Cut `sources` into groups that convert apart as they do together: single tensors, else layers, else one group."""
    for group_of in (str, _layer_of):
        groups: dict[str, Tensors] = defaultdict(dict)
        for name, tensor in sources.items():
            groups[group_of(name)][name] = tensor
        try:
            results = [item for group in groups.values() for item in convert(dict(group)).items()]
        except Exception:  # A conversion that misses one of its inputs fails in a way of its own.
            continue
        if _shapes(results) == _shapes(expected.items()):
            return list(groups.values())
    return [sources]


def _layer_of(name: str) -> str:
    match = re.match(r".*\.\d+\.", name)
    return match.group() if match else ""


def _shapes(tensors: Iterable[tuple[str, torch.Tensor]]) -> list[tuple[str, torch.Size]]:
    return sorted((name, tensor.shape) for name, tensor in tensors)


def _declared_ties(outline: Outline) -> dict[str, bool]:
    """For each key that the configuration ties to another: whether it really is the same tensor."""
    model: Any = outline.module
    return {
        target: outline.tensors[target] is outline.tensors[source]
        for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items()
        if target != source and target in outline.tensors and source in outline.tensors
    }


def _must_untie(outline: Outline) -> bool:
    """Whether the configuration must stop claiming a tie: vLLM and others would ignore the saved head.

    Encoder-decoders keep the flag, since T5's also scales the output and is forced on at load. For those,
    `from_pretrained` leaves tensors apart when it finds them different.
    """
    model: Any = outline.module
    return not all(_declared_ties(outline).values()) and not getattr(model.config, "is_encoder_decoder", False)


def write_config(folder: Path, outline: Outline, dtype: torch.dtype | None) -> None:
    model: Any = outline.module
    config = deepcopy(model.config)
    _describe(config, dtype or model.dtype, untie=_must_untie(outline))
    config.architectures = [type(model).__name__]
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    write_generation_config(folder, model)


def write_generation_config(folder: Path, model: Any) -> None:
    if (fields := generation_config_of(model)) is not None:
        (folder / "generation_config.json").write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")


def _describe(config: Any, dtype: torch.dtype, *, untie: bool) -> None:
    config.dtype = dtype
    if untie and getattr(config, "tie_word_embeddings", False):
        config.tie_word_embeddings = False
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            _describe(part, dtype, untie=untie)
