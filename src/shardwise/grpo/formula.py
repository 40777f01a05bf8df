"""GRPO's loss for each token, and its derivative.

With `p` a sampled token's log-probability and `A` its trajectory's advantage, the loss is

    -importance * min(ratio * A, clip(ratio) * A) + kl * ratio * (exp(reference - p) - (reference - p) - 1)

where `ratio` is `exp(p - old)`, and `importance` is `exp(old - engine)` with a cap. It depends on the model through `p`
alone. So the head takes minus the derivative as the token's weight, and holds no more logits than in fine-tuning.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from shardwise.grpo.settings import GrpoSettings
from shardwise.grpo.trajectory import Trajectory
from shardwise.train.loss import to_device

T = TypeVar("T")


class Terms(NamedTuple, Generic[T]):
    """For each token, or summed over tokens."""

    loss: T
    kl: T
    clipped: T
    importance: T
    capped: T
    gap: T
    """How far the engine's log-probability is from the trainer's."""


class TokenWeights:
    """The `Weighting` of one microbatch. Nothing here waits for the device."""

    def __init__(
        self, settings: GrpoSettings, trajectories: Sequence[Trajectory], scale: float, device: torch.device
    ) -> None:
        def column(parts: list[np.ndarray | None]) -> Tensor | None:
            given = [part for part in parts if part is not None]
            return to_device(np.concatenate(given), device) if len(given) == len(parts) else None

        self._settings, self._scale = settings, scale
        advantages = np.array([each.advantage for each in trajectories], np.float32)
        self._advantages = to_device(advantages.repeat([each.sampled_tokens for each in trajectories]), device)
        self._old = column([each.old_logprobs for each in trajectories])
        self._reference = column([each.reference_logprobs for each in trajectories]) if settings.kl else None
        is_weighted = settings.importance_mode != "none"
        self._engine = column([each.engine_logprobs for each in trajectories]) if is_weighted else None
        self._logprobs = torch.empty_like(self._advantages)

    def __call__(self, rows: slice | Tensor, logprobs: Tensor) -> Tensor:
        self._logprobs[rows] = logprobs
        return self._evaluate(rows)[0] * self._scale

    def sums(self) -> Tensor:
        """Of each of `Terms`, once the microbatch has been run."""
        return torch.stack([term.sum(dtype=torch.float64) for term in self._evaluate(slice(None))[1]])

    def _evaluate(self, rows: slice | Tensor) -> tuple[Tensor, Terms[Tensor]]:
        """Minus the loss's derivative, and the terms."""
        settings, logprobs, advantages = self._settings, self._logprobs[rows], self._advantages[rows]
        old = logprobs if self._old is None else self._old[rows]  # A batch's only update starts from these weights.
        ratio = (logprobs - old).exp()
        bounded = ratio.clamp(1 - settings.clip_low, 1 + settings.upper_clip)
        clipped = (ratio - bounded) * advantages > 0  # The token has moved far enough in the way that it should.
        gain = torch.where(clipped, bounded, ratio) * advantages

        kl = importance = capped = gap = logprobs.new_zeros(())
        if self._engine is not None:
            # A token that the engine could not score gets no correction.
            gap = (old - self._engine[rows]).masked_fill(self._engine[rows].isnan(), 0.0)
            importance = gap.exp()
            capped = importance > settings.importance_cap
            beyond = settings.importance_cap if settings.importance_mode == "truncate" else 0.0
            importance = importance.masked_fill(capped, beyond)
            gain = gain * importance
        weights = gain.masked_fill(clipped, 0.0)
        if self._reference is not None:
            distance = self._reference[rows] - logprobs
            kl = ratio * (distance.expm1() - distance)
            weights = weights + settings.kl * ratio * distance  # The product rule leaves only this.
        return weights, Terms(settings.kl * kl - gain, kl, clipped, importance, capped, gap.abs())
