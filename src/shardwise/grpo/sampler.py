"""Drawing episodes, each rank for its share of some prompts.

A prompt's seed goes by the run's seed, its batch and its place there. So the same weights draw the same episodes at any
number of ranks, whatever was drawn before, and there is no random state to save.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardwise import comm
from shardwise.grpo.episodes import Episode, episodes_of, run_episodes
from shardwise.grpo.settings import GrpoSettings
from shardwise.grpo.tools import Tools
from shardwise.rollout import Rollout
from shardwise.train.data import Prompt
from shardwise.train.order import SampleOrder


class Share(NamedTuple):
    """One rank's part of some prompts. The ranks' parts follow one another."""

    prompts: list[Prompt]
    seeds: list[int]


class Request(NamedTuple):
    episodes: Callable[[], list[Episode]]
    """Waits for them."""
    cancel: Callable[[], None]


@dataclass(frozen=True, kw_only=True)
class Sampler:
    settings: GrpoSettings
    rollout: Rollout
    prompts: Sequence[Prompt]
    order: SampleOrder
    tokenizer: Any
    tools: Tools
    stop_tokens: list[int]

    def batch(self, number: int) -> list[Episode]:
        """Collective. This rank's episodes of a training batch, counted from 1, from the present weights."""
        with self.rollout:
            return self.episodes(self.share_of_batch(number))

    def share_of_batch(self, number: int) -> Share:
        indices = self.order.batch(number)
        places = _own(range(len(indices)))
        return Share([self.prompts[indices[at]] for at in places], self._seeds(f"batch {number}", places))

    def share_of_held_out(self, prompts: Sequence[Prompt], places: range) -> Share:
        """The seeds are the same at every evaluation, so that two results differ by the weights alone."""
        own = _own(places)
        return Share([prompts[at] for at in own], self._seeds("held out", own))

    def episodes(self, share: Share) -> list[Episode]:
        """Collective, inside `with rollout:`."""
        settings = self.settings
        # A rank that fails within its group's forward must not wait here for those that it has left in there.
        with comm.world().raise_on_all_ranks() if settings.tp == 1 else nullcontext():
            if settings.max_staleness:  # `generate` would make do with older weights.
                return self.submit(share).episodes()
            return run_episodes(
                self.rollout,
                self.tokenizer,
                *share,
                tools=self.tools,
                generations=settings.generations,
                max_new_tokens=settings.max_new_tokens,
                max_turns=settings.max_turns,
                temperature=settings.temperature,
                top_p=settings.top_p,
                stop_tokens=self.stop_tokens,
            )

    def submit(self, share: Share) -> Request:
        """Inside `with rollout:`. Have the servers draw episodes of one turn, from the present weights or later."""
        settings = self.settings
        pending = self.rollout.submit(
            [prompt.ids.tolist() for prompt in share.prompts],
            max_new_tokens=settings.max_new_tokens,
            temperature=settings.temperature,
            top_p=settings.top_p,
            n=settings.generations,
            stop_token_ids=self.stop_tokens,
            seeds=share.seeds,
        )
        return Request(lambda: episodes_of(pending.result(), share.prompts, self.tokenizer), pending.cancel)

    def _seeds(self, purpose: str, places: list[int]) -> list[int]:
        """Hashed, because a prompt's completions take consecutive seeds from its own."""
        return [xxhash.xxh3_64_intdigest(f"{self.settings.seed} {purpose} {at}".encode()) >> 2 for at in places]


def _own(places: range) -> list[int]:
    host_group = comm.world()
    return np.array_split(np.array(places), host_group.size)[host_group.rank].tolist()
