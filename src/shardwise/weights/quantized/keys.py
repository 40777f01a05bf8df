"""Quantized weights in a checkpoint or a `state_dict`, where only keys and dtypes tell of them."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch

_PART = re.compile(r"(?P<weight>(.*\.)?weight|.+(?=\.absmax$))\..+|(?P<layer>(.*\.)?)SCB")


def _weight_of(key: str) -> str:
    part = _PART.fullmatch(key)
    return key if part is None else part["weight"] or f"{part['layer']}weight"


def parts_by_weight(dtypes: Mapping[str, torch.dtype]) -> dict[str, list[str]]:
    """The keys of each quantized weight. Its packed bytes tell it from a parametrized one, whose keys are similar."""
    groups = defaultdict(list)
    for key in dtypes:
        groups[_weight_of(key)].append(key)
    return {
        weight: keys
        for weight, keys in groups.items()
        if keys[1:] and any(not dtypes[key].is_floating_point and dtypes[key] != torch.bool for key in keys)
    }


def foreign_part(given: Mapping[str, torch.dtype], own: Mapping[str, torch.dtype]) -> str | None:
    """A part in `given` that `own` lacks, though it has another of that weight. Alone, that one would mean nothing."""
    shared = (keys for keys in parts_by_weight(given).values() if any(key in own for key in keys))
    return next((key for keys in shared for key in keys if key not in own), None)
