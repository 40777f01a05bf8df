"""A batch that is ready to be learned from, and keeping it between its updates."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardwise.grpo.trajectory import Trajectory


@dataclass(frozen=True)
class Batch:
    """All ranks have all of it, so it holds at any number of them."""

    number: int
    trajectories: list[Trajectory]
    figures: dict[str, float]

    @cached_property
    def text(self) -> str:
        """`Elastic` copies the state twice in each step, and a string needs no copy."""
        return json.dumps([self.number, [each.to_plain() for each in self.trajectories], self.figures])

    @staticmethod
    def from_text(text: str) -> "Batch":
        number, trajectories, figures = json.loads(text)
        return Batch(number, list(map(Trajectory.from_plain, trajectories)), figures)


class UnfinishedBatch:
    """The batch that has updates left, as part of a checkpoint. The weights that drew it are gone after the first."""

    is_optional_state = True
    """The checkpoints of earlier releases have none."""

    def __init__(self, drawn_with: dict[str, Any]) -> None:
        """A saved batch is dropped if it was drawn or scored with other options than these."""
        self._drawn_with = drawn_with
        self.batch: Batch | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"drawn_with": self._drawn_with, "batch": self.batch and self.batch.text}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_usable = state["batch"] and state["drawn_with"] == self._drawn_with
        self.batch = Batch.from_text(state["batch"]) if is_usable else None
