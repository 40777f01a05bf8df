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
from shardwise.weights.defaults import children_first, library_initialiser
from shardwise.weights.matching import main_dtype
from shardwise.weights.wrappers import is_diffusers_model, is_transformers_model, original_name


def plain_attributes(module: nn.Module) -> dict[str, Tensor]:
    """Tensors that a module keeps without registering them."""
    return {name: value for name, value in vars(module).items() if type(value) is Tensor}


def recompute(model: nn.Module, wanted: set[Tensor], *, as_loaded: bool) -> dict[Tensor, Tensor]:
    """The values of those of the `wanted` buffers and plain attributes that a library's constructor gives.

    With `as_loaded` they are those of `from_pretrained`, which in 16 bits may be more precise.
    """
    values = {}
    for part in _library_models(model):
        places = [
            (original_name(path), module, name, tensor)
            for path, module in part.named_modules()
            for name, tensor in _constants_of(module).items()
            if tensor in wanted
        ]
        if not places:
            continue
        twin = build_again(part, "cpu")
        if as_loaded and is_transformers_model(twin):
            _initialise_as_loaded(twin)
        twins = dict(twin.named_modules(remove_duplicate=False))
        for path, module, name, tensor in places:
            value = _constants_of(twins[path]).get(name) if type(twins.get(path)) is type(module) else None
            if value is not None and not value.is_meta and value.shape == tensor.shape:
                values[tensor] = value.detach()
    return values


def never_initialised(model: nn.Module) -> list[Tensor]:
    """Parameters such as XLNet's, which `torch.FloatTensor` put on the CPU although the model was built on meta.

    They hold whatever was in that memory, as transformers has skipped `_init_weights`.
    """
    found: list[Tensor] = []
    for part in filter(is_transformers_model, _library_models(model)):
        unwritten = {
            original_name(name): param
            for path, module in part.named_modules()
            if type(module).__module__.startswith("transformers.")
            for name, param in module.named_parameters(path, recurse=False)
            if not param.is_meta and not param._version
        }
        if unwritten and any(param.is_meta for param in part.parameters()):
            twin = build_again(part, "meta")
            found += [unwritten[name] for name, p in twin.named_parameters() if name in unwritten and not p.is_meta]
    return found


def _initialise_as_loaded(twin: nn.Module) -> None:
    """`from_pretrained` fills the buffers by `_init_weights`, after it has left the model's dtype as the default."""
    initialise = library_initialiser(twin)
    with torch.device("cpu"), torch.random.fork_rng(devices=[]), torch.no_grad():
        for module in children_first(twin):
            if any(map(_constants_of, module.modules())):
                initialise(module)


def _constants_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_buffers(recurse=False, remove_duplicate=False)) | plain_attributes(module)


def _library_models(module: nn.Module) -> Iterator[nn.Module]:
    if is_transformers_model(module) or is_diffusers_model(module):
        yield module
    else:
        for child in module.children():
            yield from _library_models(child)


def build_again(model: Any, device: str) -> nn.Module:
    """A twin of a library's model, built within `device`. On the CPU its parameters still go to the meta device."""
    default = torch.get_default_dtype()
    hook = register_module_parameter_registration_hook(_to_meta if device != "meta" else lambda *_: None)  # type: ignore[arg-type]
    try:
        torch.set_default_dtype(main_dtype(model))  # As from_pretrained does.
        with torch.device(device), torch.random.fork_rng(devices=[]):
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
