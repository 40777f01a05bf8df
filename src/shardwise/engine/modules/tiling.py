"""Running feed-forward layers on a few tokens at a time, so that their wide activations never exist for all at once."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.context_parallel import Interceptor, Run, find_mixing
from shardwise.engine.autograd.recompute import checkpointed
from shardwise.errors import ShardwiseError

_NAMES = ("mlp", "feed_forward", "feedforward", "ffn", "ff", "ff_context", "shared_expert", "shared_experts")
_EXPERTS = "experts"


def feed_forward_layers(model: nn.Module) -> dict[nn.Module, str]:
    """With their paths. Of a mixture only the experts count. Its router may count tokens, for a balancing loss."""
    found: dict[nn.Module, str] = {}
    last = None
    for path, module in model.named_modules():
        name = path.rpartition(".")[2]
        is_dense = name in _NAMES and _EXPERTS not in module._modules
        is_experts = name == _EXPERTS and not isinstance(module, nn.ModuleList | nn.ModuleDict)
        if (is_dense or is_experts) and not (last and path.startswith(f"{last}.")):
            found[module] = last = path
    return found


def tiled_layers(model: nn.Module, tokens: int, left_alone: Container[object]) -> dict[nn.Module, Interceptor]:
    found: dict[nn.Module, Interceptor] = {
        module: _Tiles(path, module, tokens).run
        for module, path in (feed_forward_layers(model) if tokens else {}).items()
        if any(parameter not in left_alone for parameter in module.parameters())
    }
    if tokens and not found:
        raise ShardwiseError(
            f"tile_tokens finds no feed-forward layer in this {type(model).__name__}. It looks for modules named "
            f"{', '.join(_NAMES)} or {_EXPERTS}. Leave it out."
        )
    return found


class _Tiles:
    def __init__(self, name: str, module: nn.Module, tokens: int) -> None:
        self._name, self._module, self._tokens = name, module, tokens
        self._probed: set[bool] = set()

    @torch.compiler.disable(recursive=False)
    def run(self, run: Run, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """It takes hidden states, or as transformers' experts do: flat ones, with each token's choices and weights."""
        is_dense = len(args) == 1 and type(args[0]) is Tensor and args[0].ndim in (2, 3)
        is_dense &= not self._name.endswith(f".{_EXPERTS}")  # Llama 4's take all tokens once for each expert.
        is_routed = len(args) == 3 and all(
            type(each) is Tensor and each.shape[:-1] == args[0].shape[:1] for each in args
        )
        if kwargs or not (is_dense or is_routed) or args[0].shape[:-1].numel() <= self._tokens:
            return run(forward, args, kwargs)
        if is_dense and self._module.training not in self._probed:
            self._check(run, forward, args[0])
        dim = args[0].ndim - 2
        size = max(1, self._tokens // args[0].shape[:dim].numel())

        compute = partial(run, forward)
        compute = partial(checkpointed, self._module, compute) if torch.is_grad_enabled() else compute
        tiles = zip(*(each.split(size, dim) for each in args), strict=True)
        return torch.cat([compute(tuple(each.contiguous() for each in tile), {}) for tile in tiles], dim)

    @torch.compiler.disable
    def _check(self, run: Run, forward: Callable[..., Any], like: Tensor) -> None:
        def call(hidden: Tensor) -> list[Tensor]:
            output = forward(hidden if like.ndim == 3 else hidden[0])
            if not isinstance(output, Tensor):
                raise ShardwiseError(f"tile_tokens cannot tile {self._name}, which returns no tensor. Leave it out.")
            return [output if like.ndim == 3 else output[None]]

        rows = like if like.ndim == 3 else like[None]
        with torch.no_grad():
            mixing = run(partial(find_mixing, self._name, self._module, call, rows), (), {})
        if mixing:
            raise ShardwiseError(f"tile_tokens would change this model's results, as {mixing}. Leave it out.")
        self._probed.add(self._module.training)
