"""A module that computes with parts of its weights, for the length of a call."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwise.comm import ParallelGroup, Recordings
from shardwise.context_parallel import Run
from shardwise.layout.parts import Partition


@dataclass
class Mode:
    """How one model's running forward is divided. Recomputation in backward does as its own forward did."""

    tensor: ParallelGroup | None = None
    expert: ParallelGroup | None = None
    is_enabled: bool = True
    was_enabled: Recordings[bool] = field(default_factory=lambda: Recordings(True))
    splits_sequence: bool = True
    is_recorded: bool = False
    """The outermost forward trains, even if a checkpointed block runs without gradients."""

    def together(self, group: ParallelGroup | None) -> ParallelGroup | None:
        """`group`, if its ranks are dividing this call between them."""
        if group is None:
            return None
        if torch._C._current_graph_task_id() != -1:
            return group if self.was_enabled.current() and group.outer.recorded.current() else None
        return group if self.is_enabled and group.is_together else None


class Layer:
    """The engine gives `module` this rank's parts of `weights` while it `is_active`, and the whole ones otherwise.

    So no code outside a divided call can mistake a part for a weight.
    """

    def __init__(self, name: str, module: nn.Module, weights: Iterable[nn.Parameter], kind: str, mode: Mode) -> None:
        self.name, self.module, self.weights, self.kind, self.mode = name, module, list(weights), kind, mode
        self.partitions: dict[nn.Parameter, Partition] = {}
        self.is_active = False

    @property
    def group(self) -> ParallelGroup | None:
        """The ranks that divide its weights in the running pass, if any do."""
        return self.mode.together(getattr(self.mode, self.kind))

    def on_parts(self, run: Run, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before, self.is_active = self.is_active, True
        try:
            return run(partial(self._adjusted, forward), args, kwargs)
        finally:
            self.is_active = before

    def adjust(self, stack: ExitStack) -> None:
        """Fit the module's small parameters and its attributes to the parts, until `stack` closes."""

    def _adjusted(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            self.adjust(stack)
            return forward(*args, **kwargs)


@contextmanager
def having(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """`module` has this attribute, or this tensor in place of a parameter, past any hook of torch's or the engine's."""
    attributes = vars(module)
    if name in module._parameters:
        name, value = "_parameters", dict.copy(module._parameters) | {name: value}
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name)
        attributes.update(before)
