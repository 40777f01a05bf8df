"""From each rank's episodes to what all ranks know of them: rewards, advantages, figures and a few samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from shardwise import comm
from shardwise.grpo.episodes import Episode
from shardwise.grpo.reward import Rewards, Scores
from shardwise.grpo.settings import GrpoSettings

Measures = dict[str, float]
"""One episode's, by the name of the figure that is their mean. NaN stands for none."""


@dataclass(frozen=True)
class Scored:
    """Whole groups of episodes, one group after another."""

    generations: int
    measures: list[Measures]
    samples: list[dict[str, Any]]
    """The first few episodes, as rows of the log."""

    @property
    def rewards(self) -> np.ndarray:
        """A row for each group."""
        return np.reshape([each["reward"] for each in self.measures], (-1, self.generations))

    def figures(self) -> dict[str, float]:
        names = dict.fromkeys(name for each in self.measures for name in each)
        means = {name: _mean([each.get(name, math.nan) for each in self.measures]) for name in names}
        return {"reward": means["reward"], "reward_std": _mean(_spread(self.rewards)[1].ravel())} | means


@dataclass(frozen=True)
class Scorer:
    settings: GrpoSettings
    rewards: Rewards
    total_steps: int
    steps_per_epoch: float

    def score(self, episodes: Sequence[Episode], steps_done: int) -> Scored:
        """Collective. Each rank scores its own, and all get the same result."""
        host_group, settings = comm.world(), self.settings
        with host_group.raise_on_all_ranks():
            scores = self.rewards.score(
                episodes, steps_done=steps_done, total_steps=self.total_steps, steps_per_epoch=self.steps_per_epoch
            )
            measures = [self._measures(episode, scores, at) for at, episode in enumerate(episodes)]
            rows = [self._row(episode, scores, at) for at, episode in enumerate(episodes[: settings.log_samples])]
        measures, rows = (list(chain(*parts)) for parts in zip(*host_group.exchange([measures, rows]), strict=True))
        scored = Scored(settings.generations, measures, rows[: settings.log_samples])
        for row, advantage in zip(scored.samples, advantages(scored.rewards).ravel().tolist(), strict=False):
            row["advantage"] = advantage
        return scored

    def _measures(self, episode: Episode, scores: Scores, at: int) -> Measures:
        measures = {"reward": scores.totals[at]} | {
            f"rewards/{name}": each[at] for name, each in scores.figures.items()
        }
        trajectory = episode.trajectory
        measures |= {"completion_tokens": trajectory.sampled_tokens, "truncated": trajectory.is_truncated}
        if self.settings.tools:
            measures |= {name: getattr(episode, name) for name in ("turns", "tool_calls", "tool_failures")}
        return measures

    def _row(self, episode: Episode, scores: Scores, at: int) -> dict[str, Any]:
        row = {
            "origin": str(episode.prompt.origin),
            "prompt": episode.prompt.content,
            "completion": episode.messages if self.settings.tools else episode.text,
            "truncated": episode.trajectory.is_truncated,
            "reward": _or_null(scores.totals[at]),
        }
        row |= {f"rewards/{name}": _or_null(each[at]) for name, each in scores.figures.items()}
        return row | {f"rewards/{name}": each[at] for name, each in scores.extras.items()}


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Each reward's distance from its row's mean, in the row's standard deviations.

    Equal rewards give exactly 0. So does a NaN, which stands for no reward, and counts for nothing in its row.
    """
    distances, deviations = _spread(rewards)
    return distances / (deviations + 1e-4)


def _spread(rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distances from each row's mean, and the rows' standard deviations as a column."""
    is_given = ~np.isnan(rewards)
    given = is_given.sum(axis=1, keepdims=True)
    # The mean of equal numbers can differ from them by rounding, and that of zeros cannot.
    shifted = np.where(is_given, rewards - np.take_along_axis(rewards, is_given.argmax(axis=1)[:, None], axis=1), 0)
    distances = np.where(is_given, shifted - shifted.sum(axis=1, keepdims=True) / np.maximum(given, 1), 0)
    return distances, np.sqrt(np.square(distances).sum(axis=1, keepdims=True) / np.maximum(given - 1, 1))


def _mean(values: Sequence[float] | np.ndarray) -> float:
    given = [value for value in values if not math.isnan(value)]
    return math.fsum(given) / len(given) if given else math.nan


def _or_null(value: float) -> float | None:
    return None if math.isnan(value) else value
