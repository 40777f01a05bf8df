"""What a run teaches its model. The loop, its reports, checkpoints and export are the same for every objective."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from shardwise.train.batches import SampleOrder
from shardwise.train.data import Corpus, Samples
from shardwise.train.learner import Learner


class Objective(Protocol):
    @property
    def headline(self) -> str:
        """The figure to show and to plot."""

    @property
    def state(self) -> Mapping[str, Any]:
        """What a checkpoint holds besides the model and the optimizer, as `shardwise.save` takes it."""

    @property
    def held_out(self) -> Samples | None: ...

    def gradients(self, step: int, rank: int, world_size: int) -> dict[str, float]:
        """Collective. Leave the step's clipped gradients, and return its figures, which are the same on all ranks.

        Among them are `loss`, `grad_norm` and `tokens`.
        """


@dataclass(frozen=True)
class Imitation:
    """Supervised fine-tuning: the mean loss per token of the step's samples."""

    learner: Learner
    corpus: Corpus
    order: SampleOrder
    headline: str = "loss"
    state: Mapping[str, Any] = field(default_factory=dict)

    @property
    def held_out(self) -> Samples:
        return self.corpus.held_out

    def gradients(self, step: int, rank: int, world_size: int) -> dict[str, float]:
        samples, batch = self.corpus.train, self.order.batch(step)
        figures = self.learner.gradients(self.learner.share(samples, samples.lengths, batch, rank, world_size))
        return {**figures, "tokens": int(samples.lengths[batch].sum())}
