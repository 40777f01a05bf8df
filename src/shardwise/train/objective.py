"""What a run teaches its model. The loop, its reports, checkpoints and export are the same for every objective."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shardwise.train.data import Corpus
from shardwise.train.divergence import Baseline, loss_limit
from shardwise.train.evaluation import LOSS, Evaluation, Headline
from shardwise.train.loss import Uploaded
from shardwise.train.order import SampleOrder, TokenOrder
from shardwise.train.train_state import ReadFigures, TrainState


class Objective(ABC):
    headline: ClassVar[Headline]
    can_run_ahead: ClassVar[bool]
    """Whether a step may begin before the one before it is known not to have ruined the weights."""

    @property
    def state(self) -> Mapping[str, Any]:
        """What a checkpoint holds besides the model and the optimizer, as `shardwise.save` takes it."""
        return {}

    @property
    @abstractmethod
    def has_held_out(self) -> bool: ...

    @abstractmethod
    def is_sound(self, figures: dict[str, float], baseline: Baseline) -> bool:
        """Whether a step with these finite figures shows that the weights which it began from can train."""

    @abstractmethod
    def symptom(self, baseline: Baseline) -> str | None:
        """Collective. What shows that the model is ruined as it is now, if anything does."""

    @abstractmethod
    def gradients(self, step: int, rank: int, world_size: int) -> ReadFigures:
        """Collective. Call `TrainState.gradients` on the step's samples. Its figures gain at least `tokens`."""

    @abstractmethod
    def evaluate(self, step: int) -> Evaluation:
        """Collective. It changes nothing that a later step depends on."""

    def completions(self, step: int) -> Sequence[dict[str, Any]]:
        """Rows for the log of sample completions, of a step that was taken lately. All ranks have the same."""
        return ()

    def warning(self, step: int, baseline: Baseline) -> str | None:
        """For rank 0, after each step. What the user should know now, and not only at the end."""
        return None

    def futility(self, baseline: Baseline) -> str | None:
        """Why all the run's steps have taught the model nothing, if that is so."""
        return None

    def close(self) -> None:
        """Drop any work that was begun for later steps, and let go of what did it."""
        return None


class _Batch(NamedTuple):
    key: tuple[int, int, int]
    """The step, the rank and the number of ranks that it is for."""
    microbatches: list[Uploaded]
    tokens: int


@dataclass
class SupervisedObjective(Objective):
    """Supervised fine-tuning: the mean loss per token of the step's samples."""

    train_state: TrainState
    corpus: Corpus
    order: SampleOrder | TokenOrder
    last_step: int
    _next: _Batch | None = field(default=None, init=False)

    headline = LOSS
    can_run_ahead = True

    @property
    def has_held_out(self) -> bool:
        return bool(self.corpus.held_out_parts)

    def evaluate(self, step: int) -> Evaluation:
        sums = {source: self.train_state.summed_loss(part) for source, part in self.corpus.held_out_parts.items()}
        loss = sum(total for total, _ in sums.values()) / sum(tokens for _, tokens in sums.values())
        return Evaluation({"loss": loss}, {source: total / tokens for source, (total, tokens) in sums.items()})

    def is_sound(self, figures: dict[str, float], baseline: Baseline) -> bool:
        return figures["loss"] <= loss_limit(self.train_state.vocabulary, baseline.first.get("loss"))

    def symptom(self, baseline: Baseline) -> str | None:
        """It is tried on the first batch, so that a hard batch is not taken for a bad model."""
        batch = list(self.order.take(1, self.corpus.train))
        return self.train_state.symptom(batch, loss_limit(self.train_state.vocabulary, baseline.first.get("loss")))

    def gradients(self, step: int, rank: int, world_size: int) -> ReadFigures:
        key = step, rank, world_size  # After a fault, a step is taken again, and maybe on other ranks.
        batch = self._next if self._next and self._next.key == key else self._prepare(*key)
        read, tokens = self.train_state.gradients(batch.microbatches), batch.tokens
        # A GPU is still busy with this step.
        self._next = self._prepare(step + 1, rank, world_size) if step < self.last_step else None
        return lambda: {**read(), "tokens": tokens}

    def _prepare(self, step: int, rank: int, world_size: int) -> _Batch:
        batch = self.order.take(step, self.corpus.train)
        share = self.train_state.share(batch, batch.lengths, np.arange(len(batch)), rank, world_size)
        return _Batch((step, rank, world_size), self.train_state.upload(share), self.order.tokens(batch))
