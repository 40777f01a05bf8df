"""Which weights `shard(quantize=...)` takes."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from shardwise.weights.adapters import adapter_tensors
from shardwise.weights.quantized.format import quantized_in
from shardwise.weights.quantized.nf4 import DTYPES
from shardwise.weights.wrappers import base_of, is_a, is_param_wrapper, original_name


def quantized_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The frozen weights of linear layers and of stacked experts. It reads no values.

    As in transformers, the head, tied weights and the modules that the model wants in fp32 are left out.
    """
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    adapters = adapter_tensors(model)
    kept = adapters.union(_heads(model, adapters), _wrapped_by_peft(model), _wanted_in_fp32(model))
    return [
        parameter
        for module in model.modules()
        for parameter in _matrices(module)
        if not parameter.requires_grad and parameter.dtype in DTYPES and parameter.numel() > 2
        if uses[parameter] == 1 and parameter not in kept and nn.Parameter in type(parameter).__mro__
    ]


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    return is_a(module, "transformers.pytorch_utils", "Conv1D")


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    own = {} if quantized_in(module) else dict(module.named_parameters(recurse=False))
    if type(module).forward is nn.Linear.forward or is_conv1d(module):
        return [own["weight"]] if "weight" in own else []
    return [each for each in own.values() if each.ndim == 3] if type(module).__name__.endswith("Experts") else []


def _heads(model: nn.Module, adapters: set[Any]) -> Iterator[nn.Parameter]:
    """The output embedding, and the layer that has the model's last parameter."""
    base: Any = base_of(model)[1]
    if hasattr(base, "get_output_embeddings") and isinstance(head := base.get_output_embeddings(), nn.Module):
        yield from head.parameters()
    owners = [each for each in base.modules() if not adapters.issuperset(each.parameters(recurse=False))]
    if owners:
        yield from owners[-1].parameters(recurse=False)


def _wrapped_by_peft(model: nn.Module) -> Iterator[nn.Parameter]:
    """PEFT copies `modules_to_save`, and swaps `target_parameters` for other tensors in each forward."""
    for module in model.modules():
        if is_a(module, "peft.utils.other", "AuxiliaryTrainingWrapper") or is_param_wrapper(module):
            yield from module.parameters()


def _wanted_in_fp32(model: nn.Module) -> Iterator[nn.Parameter]:
    lists = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"
    names = {name for module in model.modules() for key in lists for name in getattr(module, key, None) or ()}
    for path, parameter in model.named_parameters() if names else ():
        if any(re.search(rf"(^|\.){name}($|\.)", original_name(path)) for name in names):
            yield parameter
