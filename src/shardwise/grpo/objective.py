"""The steps of GRPO: draw a group of episodes for each prompt, and move towards those that beat their group.

A step is one update. A batch is drawn and scored in the first of its `--updates` steps, and kept for the others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from shardwise import comm
from shardwise.grpo import health, held_out
from shardwise.grpo.batch import Batch, UnfinishedBatch
from shardwise.grpo.overlap import Overlap
from shardwise.grpo.policy import Policy
from shardwise.grpo.sampler import Sampler
from shardwise.grpo.scoring import Scorer, advantages
from shardwise.grpo.trajectory import Trajectory
from shardwise.train.data import Prompt
from shardwise.train.divergence import Baseline
from shardwise.train.evaluation import REWARD, Evaluation
from shardwise.train.objective import Objective
from shardwise.train.train_state import ReadFigures, TrainState

_BATCHES_BEFORE_WARNING = 3
_REMEMBERED_STEPS = 1000  # A new rank 0 logs the samples that the last one had not written or uploaded.


class GrpoObjective(Objective):
    headline = REWARD
    can_run_ahead = False

    def __init__(
        self,
        train_state: TrainState,
        policy: Policy,
        sampler: Sampler,
        scorer: Scorer,
        held_out_parts: Mapping[str, Sequence[Prompt]],
        drawn_with: dict[str, Any],
    ) -> None:
        self._settings, self._policy, self._sampler, self._scorer = sampler.settings, policy, sampler, scorer
        self._held_out = held_out_parts
        self._unfinished = UnfinishedBatch(drawn_with)
        self._overlap = Overlap(sampler, self._batch_of(scorer.total_steps)) if self._settings.max_staleness else None
        first_prompts = [sampler.prompts[index] for index in sampler.order.batch(1)[: health.PROBED_PROMPTS]]
        self._probe = health.CollapseProbe(train_state, first_prompts)
        self._samples: dict[int, list[dict[str, Any]]] = {}
        self._has_warned = False

    @property
    def state(self) -> dict[str, Any]:
        return {"rollout": self._sampler.rollout, "batch": self._unfinished}

    @property
    def has_held_out(self) -> bool:
        return bool(self._held_out)

    def gradients(self, step: int, rank: int, world_size: int) -> ReadFigures:
        batch = self._unfinished.batch
        self._samples.pop(step - (_REMEMBERED_STEPS if self._settings.copies > 1 else 1), None)
        if batch is None or batch.number != self._batch_of(step):
            batch = self._draw(step, rank, world_size)
        self._unfinished.batch = batch if step % self._settings.updates else None
        figures = batch.figures | {"prompt_loss": self._probe.prompt_loss()}
        read = self._policy.gradients(batch.trajectories, rank, world_size)
        return lambda: read() | figures

    def evaluate(self, step: int) -> Evaluation:
        return held_out.evaluate(self._sampler, self._scorer, self._held_out, step)

    def completions(self, step: int) -> list[dict[str, Any]]:
        return self._samples.get(step, [])

    def is_sound(self, figures: dict[str, float], baseline: Baseline) -> bool:
        knows_prompts = self._probe.knows_prompts(figures["prompt_loss"], baseline)
        return knows_prompts or health.keeps_its_gain(figures["reward"], baseline)

    def symptom(self, baseline: Baseline) -> str | None:
        if symptom := self._probe.numerical_symptom():
            return symptom
        if self._probe.knows_prompts(loss := self._probe.prompt_loss(), baseline):
            return None
        reward = self._scorer.score(self._sampler.batch(1), 0).figures()["reward"]
        if health.keeps_its_gain(reward, baseline):
            return None
        return f"on the first batch the reward is now {reward:.4g}, and the loss of the prompts {loss:.4g}"

    def warning(self, step: int, baseline: Baseline) -> str | None:
        if self._has_warned or self._batch_of(step) < _BATCHES_BEFORE_WARNING or step == self._scorer.total_steps:
            return None
        self._has_warned = True
        cause = health.why_nothing_is_learned(baseline)
        return cause and f"The model has learned nothing in {step} steps: {cause}"

    def futility(self, baseline: Baseline) -> str | None:
        cause = health.why_nothing_is_learned(baseline)
        return cause and (
            f"The run has learned nothing, and nothing was exported: {cause} Then start again with another --out, "
            "or carry on here with more --steps."
        )

    def close(self) -> None:
        self._sampler.rollout.close()

    def _batch_of(self, step: int) -> int:
        return (step - 1) // self._settings.updates + 1

    def _draw(self, step: int, rank: int, world_size: int) -> Batch:
        number, settings, host_group = self._batch_of(step), self._settings, comm.world()
        episodes = (self._overlap or self._sampler).batch(number)
        scored = self._scorer.score(episodes, step - 1)
        self._samples[step] = scored.samples
        # Every rank learns of all trajectories, so that they can be shared out again by their lengths.
        by_rank = host_group.exchange([each.trajectory.to_plain() for each in episodes])
        trajectories = [
            replace(Trajectory.from_plain(plain), advantage=advantage)
            for plain, advantage in zip(chain(*by_rank), advantages(scored.rewards).ravel().tolist(), strict=True)
        ]
        useful = [bool(each.advantage) and not (settings.mask_truncated and each.is_truncated) for each in trajectories]
        figures = scored.figures()
        figures |= {"useful": float(np.mean(useful)), "tokens": sum(len(each.ids) for each in trajectories)}
        if self._overlap:
            ages = host_group.exchange([self._sampler.rollout.version - each.version for each in episodes])
            figures["staleness"] = max(chain(*ages))
        return Batch(number, self._policy.prepare(trajectories, rank, world_size), figures)
