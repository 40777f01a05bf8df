"""What `shard` checks before it changes anything: that the model can be sharded, and that all ranks have the same."""

import hashlib
import json
from collections.abc import Container, Iterable
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import HostGroup
from shardwise.context_parallel import split_models
from shardwise.engine.modules.tiling import tiled_layers
from shardwise.engine.spec.recipe import Recipe
from shardwise.engine.spec.units import UnitPlan
from shardwise.engine.tensor.parameter import refuse_late_hook
from shardwise.engine.tensor.views import kept_tensors
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import ShardwiseError
from shardwise.weights.wrappers import is_data_parallel

# A parameter class that has one of these holds more than its elements, as packed and quantized ones do.
_SIGNS_OF_PACKING = {"__torch_function__", "__torch_dispatch__", "to", "cuda"}


def as_list(choice: Any) -> list[Any]:
    """The items of an option that takes one or several. A module or a tensor is one, though it may be iterable."""
    is_several = isinstance(choice, Iterable) and not isinstance(choice, nn.Module | Tensor | str)
    return list(choice) if is_several else [choice]


def find_ignored(model: nn.Module, ignore: Any) -> set[object]:
    """The modules, parameters and buffers that `shard(ignore=...)` names, and all within them."""
    if not isinstance(model, nn.Module):
        raise ShardwiseError(f"shard takes a torch.nn.Module, not a {type(model).__name__}.")
    tensors = [*model.named_parameters(), *model.named_buffers()]
    members = {id(member) for _, member in (*model.named_modules(), *tensors)}
    ignored: set[object] = set()
    for item in as_list(ignore):
        if id(item) not in members:
            what = (
                f"a {type(item).__name__} that is not in the model"
                if isinstance(item, nn.Module | Tensor)
                else repr(item)
            )
            raise ShardwiseError(f"ignore takes the model's own modules, parameters or buffers, not {what}.")
        ignored |= {*item.modules(), *item.parameters(), *item.buffers()} if isinstance(item, nn.Module) else {item}
    for name, tensor in tensors:
        if tensor in ignored and tensor.is_meta:
            raise ShardwiseError(
                f"{name} is ignored, so it would stay on the meta device. Give it values before shard."
            )
    return ignored


def check_model(model: nn.Module, ignored: Container[object]) -> None:
    for module in model.modules():
        if module in ignored:
            continue
        if is_data_parallel(module):
            raise ShardwiseError(f"shard takes the place of {type(module).__name__}. Pass shardwise.unwrap(model).")
        if isinstance(module, torch.jit.ScriptModule) and any(True for _ in module.parameters()):
            raise ShardwiseError("A TorchScript module cannot be sharded. Pass the Python module that it came from.")
        if type(module).__module__.startswith("torch.ao.nn.quantized"):
            _refuse_quantized(f"The module {type(module).__name__}")
    owners: dict[tuple[torch.device, object], str] = {}
    plain = {name: p for name, p in model.named_parameters() if p not in ignored and not sharded_param_of(p)}
    for name, parameter in plain.items():
        _check_parameter(name, parameter)
        address = (
            (parameter.untyped_storage()._cdata, parameter.storage_offset())
            if parameter.is_meta
            else parameter.data_ptr()
        )
        if parameter.numel() and (first := owners.setdefault((parameter.device, address), name)) != name:
            raise ShardwiseError(
                f"{first} and {name} are two parameters in the same memory, and sharding would part them. Tie them by "
                "assigning the parameter itself, as in head.weight = embedding.weight."
            )
    refuse_kept_views([model], plain)


def check_parallel_options(model: nn.Module, recipe: Recipe) -> None:
    """What can be told of context, tensor and expert parallelism, and of tiling, before the model has run."""
    if recipe.divide(model) and recipe.options.parallel.tensor > 1:
        for name, parameter in model.named_parameters():
            if parameter in recipe.ignored and parameter.requires_grad:
                raise ShardwiseError(
                    f"{name} is ignored, so under tensor parallelism it would get only one rank's share of its "
                    "gradient. Freeze it, or take it out of ignore=."
                )
    tiled_layers(model, recipe.options.tile_tokens, recipe.left_alone)
    for split in split_models(model) if recipe.options.parallel.context > 1 else ():
        for name, parameter in split.root.named_parameters(prefix=split.name):
            if parameter in recipe.ignored and parameter.requires_grad:
                raise ShardwiseError(
                    f"{name} is ignored, so under context parallelism it would get the gradient of one rank's tokens "
                    "only. Freeze it, or take it out of ignore=."
                )
        for module in split.interceptors:
            if all(parameter in recipe.left_alone for parameter in module.parameters()):
                raise ShardwiseError(
                    f"Context parallelism splits each {type(module).__name__}, and one is ignored, or sharded with "
                    "options of its own. Shard the whole model in one call, without ignoring any block."
                )


def refuse_kept_views(models: list[nn.Module], parameters: dict[str, Any]) -> None:
    """Sharding gives parameters new memory, which a view that was taken earlier would not follow."""
    weights: dict[object, dict[str, Tensor]] = {}
    for name, parameter in parameters.items():
        if parameter.numel():
            weights.setdefault(parameter.untyped_storage(), {})[name] = parameter
    paths = {module: path for model in models for path, module in model.named_modules()}
    for module, attribute, tensor in kept_tensors(paths):
        # The hooks of spectral_norm and its like set such an attribute before each forward.
        if any(getattr(hook, "name", None) == attribute for hook in module._forward_pre_hooks.values()):
            continue
        is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.numel()
        neighbours = weights.get(tensor.untyped_storage(), {}) if is_dense else {}
        if name := next((name for name, parameter in neighbours.items() if _overlap(tensor, parameter)), ""):
            raise ShardwiseError(
                f"{f'{paths[module]}.{attribute}'.lstrip('.')} is a view of {name}, and would stop following it once "
                "that is sharded. Take the view in forward, or clone() it if it should keep its present values."
            )


def _overlap(one: Tensor, other: Tensor) -> bool:
    """Tensors that were loaded from one file may share a storage and no byte."""
    spans = []
    for tensor in (one, other):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        spans.append(
            (tensor.storage_offset() * tensor.itemsize, (tensor.storage_offset() + last + 1) * tensor.itemsize)
        )
    return bool(max(spans)[0] < min(spans)[1])


def _check_parameter(name: str, parameter: nn.Parameter) -> None:
    if nn.parameter.is_lazy(parameter):
        raise ShardwiseError(f"{name} is lazy, and has no shape yet. Run one forward before shard.")
    if type(parameter).__name__ == "WeightWithDynamicFloat8CastTensor":
        raise ShardwiseError(f"{name} is for FSDP2 alone. Convert the model without enable_fsdp_float8_all_gather.")
    own_classes = [base for base in type(parameter).__mro__ if base not in nn.Parameter.__mro__]
    is_packed = any(_SIGNS_OF_PACKING & vars(base).keys() for base in own_classes)
    if (
        is_packed
        or parameter.is_quantized
        or parameter.layout is not torch.strided
        or nn.Parameter not in type(parameter).__mro__
    ):
        _refuse_quantized(f"{name}, a {type(parameter).__name__},")
    if parameter.is_inference():
        raise ShardwiseError(f"{name} was made in inference_mode. Build the model outside it, or under no_grad.")
    if parameter._post_accumulate_grad_hooks:
        refuse_late_hook(name)


def _refuse_quantized(what: str) -> None:
    raise ShardwiseError(
        f"{what} is quantized, sparse or otherwise more than a plain tensor, and cannot be cut into ranges. Of "
        "quantized weights, shard takes frozen ones from torchao, and those of bitsandbytes' Linear4bit and "
        "Linear8bitLt once a move to their device has quantized them. Or load the model unquantized."
    )


def check_ranks_agree(
    host_group: HostGroup,
    model: nn.Module,
    recipe: Recipe,
    plans: list[UnitPlan],
    start: str,
) -> None:
    """Raise on every rank with the first difference from rank 0. Collective."""
    options, ignored = recipe.options, recipe.left_alone
    units = {parameter: plan.name for plan in plans for parameter in plan.params}
    compute_dtype = options.precision.compute_dtypes(model)
    lines = [f"{name}={value!r}" for name, value in vars(options).items()]
    lines += [f"mesh={recipe.grid.rows}", f"device={recipe.device.type}", start]
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = [item for item in model.named_parameters(remove_duplicate=False) if item[1] not in ignored]
    lines += [_describe("parameter", *item) for item in parameters]
    lines += [
        _describe("buffer", *item) for item in model.named_buffers(remove_duplicate=False) if item[1] not in ignored
    ]
    lines += [
        f"{name} {f'tied to {first_names[parameter]} ' if first_names[parameter] != name else ''}"
        f"in unit {units[parameter]!r}, computing in {compute_dtype[parameter]}"
        for name, parameter in parameters
    ]
    own = json.dumps(lines).encode()
    if len(set(host_group.exchange_bytes(hashlib.sha256(own).digest()))) == 1:
        return
    reference = json.loads(host_group.broadcast_bytes(own))
    pairs = zip_longest(lines, reference, fillvalue="nothing more")
    difference = next(
        (f"has {ours}, where rank {host_group.ranks[0]} has {it}" for ours, it in pairs if ours != it), None
    )
    rank, message = host_group.first_message(difference, "to compare models") or (0, "")
    raise ShardwiseError(
        f"Rank {rank} {message}. Every rank must build the same model and pass shard the same options."
    )


def _describe(kind: str, name: str, tensor: Tensor) -> str:
    frozen = ", frozen" if kind == "parameter" and not tensor.requires_grad else ""
    return f"{kind} {name} of shape {tuple(tensor.shape)}, {tensor.dtype}{frozen}"
