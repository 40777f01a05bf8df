"""A model as it was before a library wrapped it, which is how its files and its user know it."""

import re
import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

_INSERTED = re.compile(r"(?<![^.])(_orig_mod|base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(\.|$)")

# By package and class, so that no library has to be imported. The value is where the wrapper keeps its module.
_DATA_PARALLEL = {
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "DataParallel"): "module",
    ("megatron", "_BaseDataParallel"): "module",
}
_WRAPPERS = _DATA_PARALLEL | {
    ("torch", "OptimizedModule"): "_orig_mod",
    ("lightning", "_FabricModule"): "_forward_module",
    ("lightning_fabric", "_FabricModule"): "_forward_module",
    ("megatron", "Float16Module"): "module",
}
ADAPTER_SWITCHES = ("scaling", "_active_adapter", "_disable_adapters")
"""The attributes of PEFT's layers that choose and scale their adapters, and change no weight."""


def adapter_settings(modules: Iterable[nn.Module]) -> list[list[Any]]:
    """For each of PEFT's layers among `modules`, its switches and the adapters that it has merged."""
    layers = (vars(module) for module in modules if "_disable_adapters" in vars(module))
    return [[layer.get(name) for name in (*ADAPTER_SWITCHES, "merged_adapters")] for layer in layers]


def unwrap(model: nn.Module) -> nn.Module:
    """The user's module under any stack of wrappers: torch.compile's, DDP's, Lightning Fabric's and Megatron's."""
    for kind in _kinds_of(model):
        if kind in _WRAPPERS:
            return unwrap(getattr(model, _WRAPPERS[kind]))
    return model


def is_data_parallel(module: nn.Module) -> bool:
    """Whether it is a wrapper that averages gradients itself."""
    return any(kind in _DATA_PARALLEL for kind in _kinds_of(module))


def ignored_by_ddp(model: nn.Module) -> list[Tensor]:
    """The parameters and buffers that the model tells DDP to leave to each rank."""
    names = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    return [tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if name in names]


def _kinds_of(module: nn.Module) -> list[tuple[str, str]]:
    return [(base.__module__.partition(".")[0], base.__name__) for base in type(module).__mro__]


def is_a(module: object, library: str, class_name: str) -> bool:
    """`isinstance`, without importing a library that the program does not use."""
    return sys.modules.get(library) is not None and isinstance(module, getattr(sys.modules[library], class_name))


def is_param_wrapper(module: object) -> bool:
    """PEFT's LoRA on a bare parameter, such as a stack of experts. It parametrizes that anew in each forward."""
    return is_a(module, "peft.tuners.lora.layer", "ParamWrapper")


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
    elif is_a(model, "lightning.pytorch", "LightningModule") and len(holders := _holders_in(model)) == 1:
        child = holders[0]
    else:
        return "", model
    prefix, base = base_of(model._modules[child])
    return f"{child}.{prefix}", base


def _holders_in(model: nn.Module) -> list[str]:
    """The children that have parameters, or none if the module has some of its own."""
    if any(True for _ in model.parameters(recurse=False)):
        return []
    return [name for name, child in model.named_children() if any(True for _ in child.parameters())]


def original_name(name: str) -> str:
    """The name of a module or tensor, without what wrappers of single layers have inserted."""
    return _INSERTED.sub("", name).removesuffix(".")
