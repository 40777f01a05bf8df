"""Which tensor of the files fills which of a model."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import CheckpointError
from shardwise.weights.files import Entry
from shardwise.weights.quantized.format import is_packed
from shardwise.weights.sources import FileTensor, TensorSource, Tied
from shardwise.weights.wrappers import base_of, is_diffusers_model, is_transformers_model, original_name


@dataclass(frozen=True)
class Match:
    sources: dict[Tensor, TensorSource]
    optional: set[Tensor]
    """Tensors that the model's library says its files may lack."""
    unused: list[str]
    """Keys of the files that fill nothing, though they should."""


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers under all their names. Unlike `state_dict`, it runs no hooks."""
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


def match(model: nn.Module, entries: dict[str, Entry]) -> Match:
    prefix, base = base_of(model)
    tensors = saved_tensors(model)
    originals = {name: original_name(name.removeprefix(prefix)) for name in tensors}
    wanted = {originals[name]: tensor for name, tensor in tensors.items()}
    optional, unused = set(), set(entries)
    if is_transformers_model(base):
        from shardwise.weights.from_transformers import as_loaded, may_be_missing, may_be_unused

        found = as_loaded(base, wanted, entries)
        optional = {tensor for name, tensor in wanted.items() if may_be_missing(base, name)}
        unused = {key for key in unused if not may_be_unused(base, key)}
    else:
        found = {name: ([key], FileTensor(entries[key])) for name, key in _keys_by_name(base, entries).items()}

    candidates: dict[Tensor, dict[str, TensorSource]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if name != originals[name] and name in entries:  # The files were saved from a model wrapped like this one.
            keys, source = [name], FileTensor(entries[name])
        elif originals[name] in found:
            keys, source = found[originals[name]]  # type: ignore[assignment]
        else:
            continue
        _check_fit(name, tensor, source, entries[keys[0]])
        candidates[tensor][originals[name]] = source
        unused.difference_update(keys)
    sources = {tensor: Tied(own) if len(own) > 1 else next(iter(own.values())) for tensor, own in candidates.items()}
    return Match(sources, optional, sorted(unused))


def _keys_by_name(base: Any, entries: dict[str, Entry]) -> dict[str, str]:
    keys = {key: key for key in entries}
    if is_diffusers_model(base):
        base._fix_state_dict_keys_on_load(keys)  # Old autoencoders name their attention otherwise.
    return keys


def _check_fit(name: str, tensor: Tensor, source: TensorSource, entry: Entry) -> None:
    is_narrow = entry.dtype.itemsize == 1 or not (entry.dtype.is_floating_point or entry.dtype.is_complex)
    if is_narrow and entry.dtype != tensor.dtype and tensor.is_floating_point() and isinstance(tensor, nn.Parameter):
        raise CheckpointError(f"{name} is quantized to {entry.dtype} in {entry.file}. Use unquantized weights.")
    if source.shape != tensor.shape:
        raise CheckpointError(
            f"{name} has the shape {list(tensor.shape)} in the model and {list(source.shape)} in {entry.file}. "
            "Build the model from the configuration that belongs to these weights."
        )


def main_dtype(model: nn.Module) -> torch.dtype:
    """The dtype that most of the model has."""
    sizes: Counter[torch.dtype] = Counter()
    for param in model.parameters():
        if param.is_floating_point() and not is_packed(param):
            sizes[param.dtype] += param.numel()
    return sizes.most_common(1)[0][0] if sizes else torch.get_default_dtype()


def fp32_patterns(model: Any, dtype: torch.dtype | None) -> list[str]:
    """Regular expressions for the keys that `from_pretrained` leaves in fp32 when it loads in the 16-bit `dtype`."""
    if is_transformers_model(model):
        return [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]
    if is_diffusers_model(model):
        return [rf"(^|\.){re.escape(name)}($|\.)" for name in model._keep_in_fp32_modules or ()]
    return []


def kept_in_fp32(model: nn.Module) -> list[Tensor]:
    """The 16-bit tensors that `from_pretrained` would have left in fp32."""
    base = base_of(model)[1]
    patterns = fp32_patterns(base, main_dtype(base))
    return [
        tensor
        for name, tensor in saved_tensors(base).items()
        if tensor.dtype in (torch.bfloat16, torch.float16)
        and any(re.search(pattern, original_name(name)) for pattern in patterns)
    ]
