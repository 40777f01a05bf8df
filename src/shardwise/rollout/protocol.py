"""What an inference engine does for a `Rollout`, and the data that passes between them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, runtime_checkable

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """`Rollout.generate`'s options, checked. Temperature applies first, then `top_k`, then `top_p`."""

    max_new_tokens: int
    temperature: float = 1.0
    n: int = 1
    top_p: float = 1.0
    top_k: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    """The only tokens that end a completion. The model's end-of-sequence token is not special."""
    seed: int = 0
    """Equal within a group, and new for each call."""
    prompt_seeds: tuple[int, ...] = ()
    """One for each prompt, if the caller has chosen them."""

    def seed_of(self, index: int) -> int:
        """For the completion at this index of the result."""
        return self.prompt_seeds[index // self.n] + index % self.n if self.prompt_seeds else self.seed + index


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    """The new tokens, with the stop token if there is one."""
    logprobs: list[float]
    """The model's own for each of them, before temperature, `top_k` and `top_p`."""
    prompt_index: int
    finish_reason: Literal["stop", "length"]
    version: int = field(default=0, compare=False)
    """The `Rollout.version` of the weights that drew every one of its tokens. An `Engine` leaves it out."""


@runtime_checkable
class Engine(Protocol):
    """Each rank has one. All ranks of a group get the same calls, with the same arguments."""

    tp: int
    """How many consecutive ranks make one copy of the model."""
    dtype: torch.dtype
    """What it computes in."""

    def wake_weights(self) -> None:
        """Take memory for the weights, and bring back those that `sleep` was told to keep."""

    def load(self, weights: Iterator[tuple[str, Tensor]]) -> Collection[str]:
        """Copy in all of these full tensors, and return the names of own weights that they did not wholly replace.

        A tensor must not be written to. It stays valid while it is referred to, and takes memory for as long. Tied
        names come one after another, with the same tensor object.
        """

    def wake_cache(self) -> None:
        """Take memory for generating, if it has none, and forget all that earlier weights computed."""

    def generate(self, prompts: Sequence[list[int]], sampling: Sampling) -> list[Completion]:
        """Return `sampling.n` completions for each prompt, prompt by prompt. There is at least one prompt."""

    def sleep(self, *, keep_weights: bool) -> None:
        """Give the device's memory back. This may be called in any state, also after an exception."""
