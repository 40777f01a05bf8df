"""From a batch of trajectories with advantages to one update's gradients. docs/grpo-loss.md has the formula."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from shardwise.grpo.formula import Terms, TokenWeights
from shardwise.grpo.reference import reference_of
from shardwise.grpo.settings import GrpoSettings
from shardwise.grpo.trajectory import Trajectory
from shardwise.train.data import NO_LOSS, Sample
from shardwise.train.pretrained import Pretrained
from shardwise.train.train_state import ReadFigures, TrainState


class Policy:
    """Making one is collective. It keeps nothing that a checkpoint or a recovery would have to restore."""

    def __init__(self, settings: GrpoSettings, pretrained: Pretrained, train_state: TrainState) -> None:
        self._settings, self._train_state = settings, train_state
        train_state.model.eval()  # With dropout, the policy that learns would not be the one that was sampled.
        self._reference = reference_of(pretrained, train_state) if settings.kl else None

    def prepare(self, trajectories: Sequence[Trajectory], rank: int, world_size: int) -> list[Trajectory]:
        """Collective, with the whole batch on all ranks, before its first update. Add the log-probabilities it needs.

        That takes one forward pass for the reference, and one if there are to be several updates. Those that are there
        already are kept, so a second call costs nothing.
        """
        prepared, learning = list(trajectories), self._learning(trajectories)

        def fill(field: str, logprobs_of: Callable[[list[Sample], int, int], list[np.ndarray]]) -> None:
            if lacking := [index for index in learning if getattr(prepared[index], field) is None]:
                found = logprobs_of([_sample(prepared[index]) for index in lacking], rank, world_size)
                for index, logprobs in zip(lacking, found, strict=True):
                    prepared[index] = replace(prepared[index], **{field: logprobs})  # type: ignore[arg-type]

        if self._has_several_updates(trajectories):
            fill("old_logprobs", self._train_state.logprobs)
        if self._reference is not None:
            fill("reference_logprobs", self._reference.logprobs)
        return prepared

    def gradients(self, trajectories: Sequence[Trajectory], rank: int, world_size: int) -> ReadFigures:
        """Collective, with the whole prepared batch on all ranks. It adds to `TrainState.gradients`'s figures."""
        settings, train_state = self._settings, self._train_state
        trajectories = self.prepare(trajectories, rank, world_size)  # A resumed run may have options that need more.
        learning = [trajectories[index] for index in self._learning(trajectories)]
        counted = max(sum(each.sampled_tokens for each in trajectories if self._counts(each)), 1)
        run = sum(each.sampled_tokens for each in learning)
        scale = run / counted  # `TrainState` takes the mean over the tokens that are run.
        # If there is nothing to learn from, something is still run, so that the gradient is zero and not None.
        samples = [_sample(each, each.advantage * scale) for each in learning] or [_sample(trajectories[0], 0.0)]
        lengths = np.array([len(sample.input_ids) for sample in samples])
        own = train_state.split(lengths, np.arange(len(samples)), rank, world_size)
        microbatches = train_state.upload([samples[index] for index in indices] for indices in own)

        has_terms = settings.kl or settings.importance_mode != "none" or self._has_several_updates(trajectories)
        if not (learning and has_terms):  # Each token's weight is its advantage.
            read = train_state.gradients(microbatches)
            loss = sum(-each.advantage * each.sampled_tokens for each in learning)
            return lambda: read() | self._figures(Terms(loss, 0.0, 0.0, 0.0, 0.0, 0.0), counted, run)

        weightings = []
        for number, indices in enumerate(own):
            if indices:
                weightings.append(TokenWeights(settings, [learning[i] for i in indices], scale, train_state.device))
                microbatches[number] = microbatches[number].weighted_by(weightings[-1])
        read = train_state.gradients(microbatches)
        zeros = torch.zeros(len(Terms._fields), dtype=torch.float64, device=train_state.device)
        own_sums = train_state.download(sum((each.sums() for each in weightings), zeros))
        return lambda: read() | self._figures(Terms(*train_state.sum_over_batches(own_sums())), counted, run)

    def _figures(self, sums: Terms[float], counted: int, run: int) -> dict[str, float]:
        figures = {"grpo_loss": sums.loss / counted}
        if self._settings.kl:
            figures["kl"] = sums.kl / counted
        if self._settings.updates > 1:
            figures["clipped"] = sums.clipped / counted
        if self._settings.importance_mode != "none" and run:
            figures["importance"] = sums.importance / run
            figures["importance_capped"] = sums.capped / run
            figures["logprob_gap"] = sums.gap / run
        return figures

    def _has_several_updates(self, trajectories: Sequence[Trajectory]) -> bool:
        """A run may resume in the middle of a batch with a lower `--updates`."""
        return self._settings.updates > 1 or any(each.old_logprobs is not None for each in trajectories)

    def _counts(self, trajectory: Trajectory) -> bool:
        return trajectory.sampled_tokens > 0 and not (self._settings.mask_truncated and trajectory.is_truncated)

    def _learning(self, trajectories: Sequence[Trajectory]) -> list[int]:
        """Those that have a gradient. The others are never run."""
        has_kl = bool(self._settings.kl)
        return [index for index, each in enumerate(trajectories) if self._counts(each) and (each.advantage or has_kl)]


def _sample(trajectory: Trajectory, weight: float = 1.0) -> Sample:
    """What follows the last sampled token bears on no loss."""
    end = len(trajectory.ids) - int(trajectory.sampled[::-1].argmax())
    return Sample(trajectory.ids[:end], np.where(trajectory.sampled, trajectory.ids, NO_LOSS)[:end], weight)
