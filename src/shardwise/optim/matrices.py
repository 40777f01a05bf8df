"""Which of a model's parameters are hidden matrices, and the orthogonalization that Muon applies to their updates."""

import re
from typing import Any

import torch
from torch import Tensor, nn

_HEAD = re.compile(r"(^|\.)(\w+_head|head|classifier|score)(\.|$)")
_COEFFICIENTS = 3.4445, -4.7750, 2.0315
"""Of the quintic in Jordan et al. (2024), which moves all singular values to near 1 in few iterations."""
# In rows. A thinner strip would use the processor less well.
_CPU_STRIP, _DEVICE_STRIP, _MOST_STRIPS = 64, 1024, 12


def muon_parameters(model: nn.Module) -> set[Tensor]:
    """The weights of hidden linear layers, and stacks of experts' weights. Embeddings and heads are not among them."""
    found, outer = set(), _embeddings_and_heads(model)
    for path, module in model.named_modules():
        is_experts = "expert" in f"{path} {type(module).__name__}".lower()
        is_convolution = isinstance(module, nn.modules.conv._ConvNd)
        for name, parameter in module.named_parameters(recurse=False):
            is_stack = parameter.ndim == 3 and is_experts and not is_convolution and "bias" not in name
            if (is_stack or (parameter.ndim == 2 and "weight" in name)) and min(parameter.shape[-2:]) > 1:
                found.add(parameter)
    return found - {parameter for module in outer for parameter in module.parameters()}


def _embeddings_and_heads(model: nn.Module) -> list[nn.Module]:
    """Where the model neither names a head nor says that it has none, the last linear layer is one."""
    modules = dict(model.named_modules())
    heads = [module for path, module in modules.items() if _HEAD.search(path)]
    heads += [head for each in modules.values() if (head := getattr(each, "get_output_embeddings", lambda: None)())]
    if not heads and not any(hasattr(module, "get_output_embeddings") for module in modules.values()):
        heads = [module for module in modules.values() if isinstance(module, nn.Linear)][-1:]
    return heads + [module for module in modules.values() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]


def orthogonalize(matrix: Tensor, steps: int) -> Tensor:
    """Newton-Schulz iteration on a bf16 matrix, which is overwritten. It rounds where `torch.optim.Muon` does."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix  # So that the Gram matrix is the smaller of the two.
    wide.div_(wide.norm().clamp(min=1e-7))
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(steps):
        gram = _symmetric_product(wide, wide.T)
        wide = torch.addmm(wide, _symmetric_product(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.T if is_tall else wide


def _symmetric_product(left: Tensor, right: Tensor, addend: Tensor | None = None, **factors: Any) -> Tensor:
    """`addmm`, for a result that is symmetric. Strips of its upper triangle are computed, and mirrored."""
    size = len(left)
    height = max(_CPU_STRIP if left.is_cpu else _DEVICE_STRIP, -(-size // _MOST_STRIPS))
    result = left.new_empty(size, size)
    for top in range(0, size, height):
        rows, columns = slice(top, top + height), slice(top, size)
        operands = left[rows], right[:, columns]
        strip = torch.mm(*operands) if addend is None else torch.addmm(addend[rows, columns], *operands, **factors)
        if height >= size:
            return strip
        result[rows, columns], result[top + height :, rows] = strip, strip[:, height:].T
    return result
