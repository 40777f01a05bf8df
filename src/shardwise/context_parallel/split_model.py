"""What the engine knows of a model whose sequences are split, whichever library it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import ParallelGroup
from shardwise.context_parallel.exchange import with_mean_gradient
from shardwise.context_parallel.split_tensor import SplitTensor
from shardwise.errors import ShardwiseError

Run = Callable[[Callable[..., Any], Any, Any], Any]
"""Calls a function with `args` and `kwargs` as a module's forward: with its weights, and recomputed if it is to be."""
Interceptor = Callable[[Run, Callable[..., Any], Any, Any], Any]
"""Takes over a module's call. It is given a `Run`, the module's own forward, and the arguments."""


class CannotSplitError(ShardwiseError):
    def __init__(self, cause: str, cure: str = "Leave out context parallelism for this model") -> None:
        super().__init__(f"Context parallelism cannot split this model: {cause}. {cure}.")
        self.cause = cause


class SplitModel(ABC):
    """Making one changes nothing. The engine routes the calls of the modules in `interceptors` through those."""

    group: ParallelGroup

    def __init__(self, name: str, root: nn.Module) -> None:
        self.name, self.root = name, root
        self.interceptors: dict[nn.Module, Interceptor] = {}
        self.entries: list[nn.Module] = [root]
        """The modules whose forward splits its sequence."""
        self._is_in_forward = self._was_split = False

    def regroup(self, group: ParallelGroup) -> None:
        """What was probed is forgotten, so that a rank which has just joined does as the others do."""
        self.group = group

    @abstractmethod
    def runs_whole(self, args: Any, kwargs: Any) -> bool:
        """Whether a call with these arguments is each rank's own business, as in generation."""

    @contextmanager
    def _forward(self, *, is_split: bool) -> Iterator[None]:
        before, self._is_in_forward = self._is_in_forward, is_split
        if torch.is_grad_enabled():
            self._was_split = is_split
        try:
            yield
        finally:
            self._is_in_forward = before

    def _is_splitting(self) -> bool:
        """For a module within the model. The model's own checkpointing calls it again in backward."""
        if torch._C._current_graph_task_id() != -1:
            return self._is_in_forward or self._was_split
        self._was_split &= self._is_in_forward or not torch.is_grad_enabled()
        return self._is_in_forward


def with_whole_gradients(group: ParallelGroup, arguments: Any) -> Any:
    def shared(tensor: Tensor) -> Tensor:
        return with_mean_gradient(group, tensor) if type(tensor) is Tensor and tensor.requires_grad else tensor

    return map_tensors(shared, arguments) if torch.is_grad_enabled() else arguments


@torch.compiler.disable
def with_whole_tensors(user: str, arguments: Any) -> Any:
    """Collective over the groups of the split tensors among `arguments`."""
    return map_tensors(lambda each: each.whole(f"{user}'s use") if isinstance(each, SplitTensor) else each, arguments)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A container in which nothing changes stays the same object, as modules may pass things on in it."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) not in (tuple, list, dict):
        return value
    before = list(value.values() if type(value) is dict else value)
    after = [map_tensors(function, each) for each in before]
    if all(new is old for new, old in zip(after, before, strict=True)):
        return value
    return dict(zip(value, after, strict=True)) if type(value) is dict else type(value)(after)


@contextmanager
def setting(owners: list[Any], name: str, value: Any) -> Iterator[None]:
    before = [(owner, getattr(owner, name)) for owner in owners]
    for owner in owners:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, old in before:
            setattr(owner, name, old)
