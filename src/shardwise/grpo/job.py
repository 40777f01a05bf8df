"""From settings to a GRPO job that is known to be able to start, and from that to its model and engine."""

from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from shardwise.errors import ShardwiseError
from shardwise.grpo.objective import GrpoObjective
from shardwise.grpo.reward import Reward
from shardwise.grpo.settings import GrpoSettings
from shardwise.grpo.vllm_start import start_vllm
from shardwise.rollout import Rollout
from shardwise.train.data import NO_LOSS, Prompts, Sample, read_prompts
from shardwise.train.data_source import weights_of
from shardwise.train.folder import Recipe
from shardwise.train.job import BaseJob
from shardwise.train.objective import Objective
from shardwise.train.order import SampleOrder
from shardwise.train.pretrained import Pretrained, position_limit, sequence_length, stop_tokens_of
from shardwise.train.train_state import TrainState


@dataclass(frozen=True)
class GrpoJob(BaseJob):
    settings_type = GrpoSettings

    settings: GrpoSettings
    prompts: Prompts
    reward: Reward

    @classmethod
    def _with_data(cls, settings: GrpoSettings, pretrained: Pretrained, seq_len: int | None, today: date) -> Self:
        limit = seq_len or position_limit(pretrained.config)
        if limit and settings.max_new_tokens >= limit:
            raise ShardwiseError(
                f"--max-new-tokens {settings.max_new_tokens} leaves no room for a prompt in a sequence of {limit}. "
                f"Lower it{', or raise --seq-len' if seq_len else ''}."
            )
        if pretrained.is_packed and settings.engine == "vllm":
            raise ShardwiseError(
                f"{pretrained.name} is stored quantized by bitsandbytes, so vLLM could not take the trainer's weights. "
                "Use the original model with --quantize nf4, or --engine embedded."
            )
        reward = Reward(settings.reward[0])
        most = limit and limit - settings.max_new_tokens
        prompts = read_prompts(
            settings.sources, pretrained.tokenizer, most_tokens=most, drop_longer=bool(seq_len), today=today
        )
        for prompt in prompts.items:
            reward.check(prompt)
        return cls(settings, pretrained, prompts, reward)

    def start(self, device: torch.device) -> tuple[TrainState, Objective]:
        settings, engine = self.settings, None
        longest = max(len(prompt.ids) for prompt in self.prompts.items) + settings.max_new_tokens
        train_state = TrainState(
            settings,
            self.pretrained,
            device,
            longest=longest,
            stop_tokens=self.stop_tokens,
            temperature=settings.temperature,
        )
        train_state.model.eval()  # With dropout, the policy that learns would not be the one that was sampled.
        if settings.engine == "vllm":
            # The check of the weights has prompts of its own, which may be longer than any of the run's.
            seq_len = max(longest, sequence_length(settings, self.pretrained.config))
            engine = start_vllm(settings, str(self.pretrained.folder), train_state, device, seq_len)
        # The weights change at every step, so the engine need not keep them.
        rollout = Rollout(
            train_state.model, engine, tp=settings.tp, seed=settings.seed, verify=settings.verify, keep_weights=False
        )
        return train_state, GrpoObjective(
            settings=settings,
            train_state=train_state,
            rollout=rollout,
            prompts=self.prompts.items,
            order=self.order,
            reward=self.reward,
            tokenizer=self.pretrained.tokenizer,
            stop_tokens=_stop_tokens(train_state.model, self.pretrained.tokenizer),
        )

    def sample(self, index: int) -> Sample:
        ids = self.prompts.items[index].ids
        return Sample(ids, np.full_like(ids, NO_LOSS))

    @cached_property
    def order(self) -> SampleOrder:
        settings, prompts = self.settings, self.prompts
        return SampleOrder(
            len(prompts.items), settings.batch_size, settings.seed, prompts.sizes, weights_of(settings.sources)
        )

    @property
    def data(self) -> Prompts:
        return self.prompts

    def recipe(self) -> Recipe:
        recipe, settings = super().recipe(), self.settings
        added = {
            "--reward": self.reward.identity,
            "--generations": settings.generations,
            "--max-new-tokens": settings.max_new_tokens,
            "--temperature": settings.temperature,
        }
        return replace(recipe, adjustable=recipe.adjustable | added)


def _stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Those of the generation config, to which `TrainState` has added the tokenizer's and the chat template's."""
    return sorted({token for token in stop_tokens_of(model) if token < len(tokenizer)})
