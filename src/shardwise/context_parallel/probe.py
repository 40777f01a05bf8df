"""Finding out, by running it, whether a module works on each token by itself.

A NaN in one token shows where tokens mix. It needs no tolerance, and it also passes through a weight that is still
zero. Tokens that are all alike show whether the module goes by their places.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwise.context_parallel.hooks import without_observers

LENGTH = 131
"""A prime that is unlikely to be any other size in a model."""
_TF32 = 5e-3  # A GPU may multiply fp32 in that.

_running: list[nn.Module] = []

Call = Callable[[Tensor], list[Tensor]]
"""Runs the module on hidden states of rows by tokens by width. What it returns starts with rows and tokens too."""


class Watch(TorchDispatchMode):
    """Notes a count of the probe's tokens. What a model makes of it may show only after thousands of them."""

    def __init__(self) -> None:
        super().__init__()
        self.has_counted = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.has_counted |= func.overloadpacket is torch.ops.aten.arange and len(result) == LENGTH
        return result


@torch.compiler.disable
def find_mixing(name: str, module: nn.Module, call: Call, like: Tensor, watch: Watch | None = None) -> str | None:
    """Why `module` cannot be given a part of the tokens of `like`, or None if it can."""
    shape = len(like), LENGTH, like.shape[2]
    hidden = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(like.device, like.dtype)
    with unnoticed(module, like.device), watch or Watch():
        with evaluating(module):
            alike = call(hidden[:, :1].expand(shape).contiguous())
        if not all(each.isfinite().all() for each in alike):  # Its weights are ruined, and the loss will say so.
            return None
        hidden[:, :: LENGTH - 1] = torch.nan
        with tracing_nans(name, module) as suspects:
            if any(each[:, 1:-1].isnan().any() for each in call(hidden)):
                return f"{suspects[0] if suspects else label(name, module)} mixes tokens outside attention"
    if not all(is_close(each, each[:, :1]) for each in alike):
        return f"{label(name, module)} treats a token according to its place in the input"
    return None


def is_close(ours: Tensor, theirs: Tensor, *, roundings: int = 4) -> bool:
    if not ours.is_floating_point():
        return bool((ours == theirs).all())
    tolerance = max(_TF32 if ours.is_cuda else 1e-4, roundings * torch.finfo(ours.dtype).eps)
    return bool((ours - theirs).abs().max() <= tolerance * theirs.abs().max())


def label(name: str, module: nn.Module) -> str:
    return f"{name or 'the model'} ({type(module).__name__})"


@contextmanager
def unnoticed(module: nn.Module, device: torch.device) -> Iterator[None]:
    """A run in this context leaves no graph, no compiled code, no recorded outputs, and no change to any state."""
    with ExitStack() as stack:
        _running.append(module)
        stack.callback(_running.pop)
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(without_observers(module))
        for buffers in (inner._buffers for inner in module.modules()):
            stack.callback(buffers.update, dict(buffers))
            buffers.update({name: each.clone() for name, each in buffers.items() if each is not None})
        yield


def is_probing() -> bool:
    return bool(_running)


@contextmanager
def tracing_nans(name: str, module: nn.Module) -> Iterator[list[str]]:
    """Lists the modules that return more NaNs than they are given, innermost first. It only serves to name a cause."""
    suspects: list[str] = []

    def compare(path: str, inner: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if 0 < 1.2 * _nan_share((args, kwargs)) < _nan_share(output):
            suspects.append(label(path, inner))

    with ExitStack() as stack:
        for path, inner in module.named_modules(prefix=name):
            stack.enter_context(inner.register_forward_hook(partial(compare, path), with_kwargs=True))
        yield suspects


def _nan_share(value: Any) -> float:
    tensors = (each for each in tree_leaves(value) if type(each) is Tensor and each.is_floating_point())
    return max((each.isnan().sum().item() / each.numel() for each in tensors if each.numel()), default=0.0)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for inner in module.modules():
            stack.callback(vars(inner).update, training=inner.training)
            vars(inner)["training"] = False
        yield


def stand_in_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Of attention's shape, and each token's depends only on its own query, key and value."""
    key, value = (each.repeat_interleave(query.shape[2] // key.shape[2], 2) for each in (key, value))
    return value * (query.float() * key.float()).mean(-1, keepdim=True).sigmoid().to(value.dtype)
