"""Tensors that constructors compute and files lack, such as rotary frequencies.

A model of transformers or diffusers carries its configuration, so it can be built once more: this time with only its
parameters on the meta device.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardwise.errors import ShardwiseError
from shardwise.weights.matching import main_dtype
from shardwise.weights.wrappers import is_diffusers_model, is_transformers_model, original_name


def plain_attributes(module: nn.Module) -> dict[str, Tensor]:
    """Tensors that a module keeps without registering them."""
    return {name: value for name, value in vars(module).items() if type(value) is Tensor}


def recompute(model: nn.Module, wanted: set[Tensor]) -> dict[Tensor, Tensor]:
    """The values of those of the `wanted` buffers and plain attributes that a library's constructor gives."""
    values = {}
    for part in _library_models(model):
        places = [
            (original_name(path), module, name, tensor)
            for path, module in part.named_modules()
            for name, tensor in _constants_of(module).items()
            if tensor in wanted
        ]
        twins = dict(_build_again(part).named_modules(remove_duplicate=False)) if places else {}
        for path, module, name, tensor in places:
            value = _constants_of(twins[path]).get(name) if type(twins.get(path)) is type(module) else None
            if value is not None and not value.is_meta and value.shape == tensor.shape:
                values[tensor] = value.detach()
    return values


def _constants_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_buffers(recurse=False, remove_duplicate=False)) | plain_attributes(module)


def _library_models(module: nn.Module) -> Iterator[nn.Module]:
    if is_transformers_model(module) or is_diffusers_model(module):
        yield module
    else:
        for child in module.children():
            yield from _library_models(child)


def _build_again(model: Any) -> nn.Module:
    default = torch.get_default_dtype()
    hook = register_module_parameter_registration_hook(_to_meta)  # type: ignore[arg-type]
    try:
        torch.set_default_dtype(main_dtype(model))  # As from_pretrained does.
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            if is_transformers_model(model):
                return type(model)(deepcopy(model.config))
            return type(model).from_config(model.config)
    except Exception as error:
        raise ShardwiseError(
            f"{type(model).__name__} has buffers on the meta device, and building it again from its configuration to "
            f"compute them failed: {error}. Build it with only its parameters there, as accelerate.init_empty_weights "
            "does."
        ) from error
    finally:
        torch.set_default_dtype(default)
        hook.remove()


def _to_meta(module: nn.Module, name: str, param: nn.Parameter) -> nn.Parameter:
    return param if param.is_meta else nn.Parameter(param.detach().to("meta"), param.requires_grad)
