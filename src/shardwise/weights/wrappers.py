"""A model as it was before PEFT or torch.compile wrapped it, which is how its files know it."""

import re
import sys
from typing import Any

from torch import nn

_INSERTED = re.compile(r"(?<![^.])(_orig_mod|base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(\.|$)")


def is_a(module: nn.Module, library: str, class_name: str) -> bool:
    """`isinstance`, without importing a library that the program does not use."""
    return library in sys.modules and isinstance(module, getattr(sys.modules[library], class_name))


def is_transformers_model(module: nn.Module) -> bool:
    return is_a(module, "transformers.modeling_utils", "PreTrainedModel")


def is_diffusers_model(module: nn.Module) -> bool:
    return is_a(module, "diffusers.models.modeling_utils", "ModelMixin")


def base_of(model: Any) -> tuple[str, nn.Module]:
    """The model within all wrappers, and what they put before its keys."""
    if "_orig_mod" in model._modules:
        child = "_orig_mod"
    elif is_a(model, "peft", "PeftModel") or is_a(model, "peft", "PeftMixedModel"):
        child = "base_model"
    elif is_a(model, "peft.tuners.tuners_utils", "BaseTuner"):
        child = "model"
    else:
        return "", model
    prefix, base = base_of(model._modules[child])
    return f"{child}.{prefix}", base


def original_name(name: str) -> str:
    """The name of a module or tensor, without what wrappers of single layers have inserted."""
    return _INSERTED.sub("", name).removesuffix(".")
