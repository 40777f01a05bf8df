"""From settings to a GRPO job that is known to be able to start, and from that to its model and engine."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from shardwise.errors import ShardwiseError
from shardwise.grpo.objective import Reinforcement
from shardwise.grpo.reward import Reward
from shardwise.grpo.settings import GrpoSettings
from shardwise.grpo.vllm_start import start_vllm
from shardwise.rollout import Rollout
from shardwise.train.batches import SampleOrder
from shardwise.train.data import Prompts, read_prompts
from shardwise.train.folder import Recipe
from shardwise.train.job import BaseJob
from shardwise.train.learner import DTYPES, Learner
from shardwise.train.objective import Objective
from shardwise.train.pretrained import Pretrained, sequence_length


@dataclass(frozen=True)
class GrpoJob(BaseJob):
    settings_type = GrpoSettings

    settings: GrpoSettings
    prompts: Prompts
    reward: Reward

    @classmethod
    def _with_data(cls, settings: GrpoSettings, pretrained: Pretrained, seq_len: int) -> Self:
        if settings.max_new_tokens >= seq_len:
            raise ShardwiseError(
                f"--max-new-tokens {settings.max_new_tokens} leaves no room for a prompt in a sequence of {seq_len}. "
                "Lower it, or raise --seq-len."
            )
        reward = Reward(settings.reward)
        prompts = read_prompts(settings.data, pretrained.tokenizer, most_tokens=seq_len - settings.max_new_tokens)
        for prompt in prompts.items:
            reward.check(prompt)
        return cls(settings, pretrained, prompts, reward)

    def start(self, device: torch.device) -> tuple[Learner, Objective]:
        settings, engine = self.settings, None
        longest = max(len(prompt.ids) for prompt in self.prompts.items) + settings.max_new_tokens
        learner = Learner(settings, self.pretrained, device, longest=longest, temperature=settings.temperature)
        learner.model.eval()  # With dropout, the policy that learns would not be the one that was sampled.
        if settings.engine == "vllm":
            seq_len = sequence_length(settings, self.pretrained.config)
            engine = start_vllm(settings, str(self.pretrained.folder), device, DTYPES[learner.precision], seq_len)
        # The weights change at every step, so the engine need not keep them.
        rollout = Rollout(
            learner.model, engine, tp=settings.tp, seed=settings.seed, verify=settings.verify, keep_weights=False
        )
        return learner, Reinforcement(
            settings=settings,
            learner=learner,
            rollout=rollout,
            prompts=self.prompts.items,
            order=self.order,
            reward=self.reward,
            tokenizer=self.pretrained.tokenizer,
            stop_tokens=_stop_tokens(learner.model, self.pretrained.tokenizer),
        )

    @property
    def order(self) -> SampleOrder:
        return SampleOrder(len(self.prompts.items), self.settings.batch_size, self.settings.seed)

    @property
    def data_notes(self) -> list[str]:
        return self.prompts.notes

    @property
    def data_fingerprint(self) -> str:
        return self.prompts.fingerprint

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
    """A chat model's end of turn may be named by its tokenizer alone, or by its generation config alone."""
    listed = getattr(model.generation_config, "eos_token_id", None)
    tokens = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
    return sorted(token for token in tokens if token is not None and token < len(tokenizer))
