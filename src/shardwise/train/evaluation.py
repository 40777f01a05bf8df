"""What a model did on held-out data, and which of two such results is the better."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Headline:
    """The figure that a run shows, plots, and chooses its best step by."""

    name: str
    plural: str
    axis: str
    is_higher_better: bool

    @property
    def best(self) -> str:
        return "highest" if self.is_higher_better else "lowest"

    def cost(self, value: float | None) -> float:
        """Lower is better. The logs have None for a value that is not finite."""
        return math.inf if value is None else -value if self.is_higher_better else value

    def ranked(self, by_step: dict[int, float | None]) -> list[int]:
        """The steps, best first. Of equals, the earliest is the best."""
        return sorted(by_step, key=lambda step: (self.cost(by_step[step]), step))


LOSS = Headline("loss", "losses", "loss per token", is_higher_better=False)
REWARD = Headline("reward", "rewards", "mean reward", is_higher_better=True)


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, float]
    """Over all sources, with the headline among them."""
    by_source: dict[str, float]
    """The headline of each."""
    completions: list[dict[str, Any]] = field(default_factory=list)
    """Rows for the log of sample completions."""
