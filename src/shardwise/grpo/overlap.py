"""Having servers generate later batches while the ranks train on this one."""

from typing import Any

from shardwise import comm
from shardwise.grpo.episodes import Episode, episodes_of
from shardwise.grpo.sampler import Sampler
from shardwise.train.data import Prompt


class Overlap:
    """The weights are published once for each batch, so one asked for N batches early is at most N versions old.

    Requests are no part of a checkpoint. A resumed run asks again, with the same prompts and seeds.
    """

    def __init__(self, sampler: Sampler, last_batch: int) -> None:
        self._sampler, self._last_batch = sampler, last_batch
        self._asked: dict[int, tuple[list[Prompt], Any]] = {}
        """By the batch's number: this rank's prompts, and the request for their completions."""

    def batch(self, number: int) -> list[Episode]:
        """Collective. As `Sampler.batch`, but from weights that may be --max-staleness batches old."""
        sampler = self._sampler
        with sampler.rollout, comm.world().raise_on_all_ranks():
            for each in range(number, min(number + sampler.settings.max_staleness, self._last_batch) + 1):
                if each not in self._asked:
                    self._ask(each)
            prompts, pending = self._asked.pop(number)
            return episodes_of(pending.result(), prompts, sampler.tokenizer)

    def close(self) -> None:
        while self._asked:
            self._asked.popitem()[1][1].cancel()

    def _ask(self, number: int) -> None:
        sampler, settings = self._sampler, self._sampler.settings
        prompts, seeds = sampler.share_of_batch(number)
        pending = sampler.rollout.submit(
            [prompt.ids.tolist() for prompt in prompts],
            max_new_tokens=settings.max_new_tokens,
            temperature=settings.temperature,
            top_p=settings.top_p,
            n=settings.generations,
            stop_token_ids=sampler.stop_tokens,
            seeds=seeds,
        )
        self._asked[number] = prompts, pending
