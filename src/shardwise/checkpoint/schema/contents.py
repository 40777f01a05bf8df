"""What a checkpoint holds, in any format: ranges of named, flattened tensors, and plain data.

A checkpoint has *sections*. The first model is `"model"` and the first optimizer `"optimizer"`; further ones of a
sequence are `"model.1"`, `"optimizer.1"` and so on, and those in `state={"critic": ...}` are `"state.critic"`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch
import xxhash

MODEL = "model"
OPTIMIZER = "optimizer"
EXTRA_STATE = "_extra_state"
"""Ends the `state_dict` key of a module's `get_extra_state`. A checkpoint has that as the object `<section>:<key>`."""


class Key(NamedTuple):
    """`Key("model", "head.weight")` is a weight or buffer; `Key("optimizer", "head.weight", "exp_avg")` its state.

    `name` is the first `state_dict` key of a tied weight. In an optimizer's section, a parameter of any model but
    `"model"` is called `"<that model's section>:<name>"`.
    """

    section: str
    name: str
    state_key: str = ""

    def __str__(self) -> str:
        return "/".join(part for part in self if part)


@dataclass(frozen=True)
class Spec:
    """A full tensor as it is stored."""

    shape: torch.Size
    dtype: torch.dtype
    aliases: tuple[str, ...] = ()
    """The other names of a tied weight, which is stored once."""
    model_dtype: torch.dtype | None = None
    """The dtype that the parameter had in the user's model, if what is stored is a master of another dtype."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Part:
    """Elements `[start, stop)`, never none, of the flattened tensor `key`, which this rank has to write."""

    key: Key
    start: int
    stop: int
    fetch: Callable[[], torch.Tensor]
    """Gives the elements: 1-D, contiguous, on the CPU, in the spec's dtype, not to be written to. It may read a file
    or download from a device, so a writer keeps memory flat by dropping each result before it fetches the next."""


@dataclass
class OptimizerData:
    """What an optimizer holds beside its per-element state."""

    groups: list[dict[str, Any]]
    """`param_groups`, with `"params"` a list of parameter names."""
    scalars: dict[str, dict[str, Any]]
    """By parameter name and state key, the state that is not per element, such as the 0-dim tensor `step`."""
    kind: str | None = None
    """The class of `torch.optim` that it is or derives from, if that is known. AdamW counts as `"Adam"`."""


@dataclass
class Plain:
    """Everything that is not split into ranges. All of it survives `torch.load(weights_only=True)`."""

    optimizers: dict[str, OptimizerData] = field(default_factory=dict)
    """By section."""
    objects: dict[str, Any] = field(default_factory=dict)
    """Rank 0's `state_dict()` of each entry of `state=` that is neither a model nor an optimizer."""
    extra: Any = None
    per_rank: list[Any] = field(default_factory=list)
    """By saving rank, so its length is the number of ranks that saved."""
    rank_overrides: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By saving rank, its buffers, objects and parameter groups where they differ from rank 0's. Opaque to formats."""
    trainable_only: bool = False
    """Frozen parameters were left out on purpose, so a strict load does not miss them."""


@dataclass
class Metadata:
    """The tensors of a checkpoint, or of the models that are about to be loaded."""

    specs: dict[Key, Spec]
    """Models first, in `state_dict` order with buffers after parameters. Tensors with no elements are listed too."""
    config: dict[str, Any] | None = None
    """What `config.json` would hold, if the first model is from transformers."""
    generation_config: dict[str, Any] | None = None
    """What `generation_config.json` would hold, if that model generates."""


@dataclass
class Contents:
    """One rank's share of a save. The parts of all ranks tile each tensor of the metadata exactly once."""

    metadata: Metadata
    """The same on every rank."""
    parts: list[Part]
    """At most one per key. It is empty on a rank that holds only copies."""
    plain: Plain
    """Complete on rank 0; the other ranks must not use theirs."""


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, not a copy of it."""
    if tensor.numel() == 0:
        return memoryview(b"")
    # The strides are spelt out since a tensor of one element may have any. DLPack because `Tensor.numpy` forbids its
    # storage ever to be resized.
    return numpy.from_dlpack(tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)).data


def checksum(data: bytes | bytearray | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)
