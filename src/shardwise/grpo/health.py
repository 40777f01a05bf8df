"""Telling a run whose model has collapsed, or that has had nothing to learn from, from one that trains."""

import math
from collections.abc import Sequence

import numpy as np

from shardwise.train.data import NO_LOSS, Prompt, Sample
from shardwise.train.divergence import Baseline, loss_limit
from shardwise.train.train_state import TrainState

PROBED_PROMPTS = 8


class CollapseProbe:
    """A step's own loss is near 0 whatever the model, and one batch's reward is noisy.

    So a model has collapsed if it can no longer predict some prompts, and has also lost at least half of what its
    reward had gained.
    """

    def __init__(self, train_state: TrainState, prompts: Sequence[Prompt]) -> None:
        self._train_state = train_state
        self._samples = [_sample(prompt.ids) for prompt in prompts]

    def prompt_loss(self) -> float:
        """Collective."""
        total, tokens = self._train_state.summed_loss(self._samples)
        return total / tokens

    def numerical_symptom(self) -> str | None:
        """Collective."""
        return self._train_state.symptom(self._samples, math.inf)

    def knows_prompts(self, prompt_loss: float, baseline: Baseline) -> bool:
        return prompt_loss <= loss_limit(self._train_state.vocabulary, baseline.first.get("prompt_loss"))


def keeps_its_gain(reward: float, baseline: Baseline) -> bool:
    first = baseline.first.get("reward")
    return first is not None and reward > (first + baseline.best_reward) / 2


def why_nothing_is_learned(baseline: Baseline) -> str | None:
    """The cause and the cure, if no step so far had a completion to learn from. It takes the whole log to know."""
    if baseline.has_learned or not baseline.first:
        return None
    if baseline.have_rewards_differed:
        return (
            "every completion with an advantage was cut short, and --mask-truncated leaves those out. Raise "
            "--max-new-tokens, or leave out --mask-truncated."
        )
    return (
        "no group's rewards have ever differed, and GRPO learns only from that difference. Look at what the reward "
        "function gives the completions, which --log-samples writes to sampled-completions.jsonl. If it is right, give "
        "partial credit, use easier or harder prompts, or raise --generations, --temperature or --max-new-tokens."
    )


def _sample(ids: np.ndarray) -> Sample:
    """A prompt of one token is repeated, so that there is something to predict."""
    ids = np.resize(ids, max(len(ids), 2)).astype(np.int64)
    return Sample(ids, np.concatenate([[NO_LOSS], ids[1:]]))
