"""From settings to a GRPO job that is known to be able to start, and from that to its model and engine."""

from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from shardwise.errors import ShardwiseError
from shardwise.grpo.objective import GrpoObjective
from shardwise.grpo.policy import Policy
from shardwise.grpo.reward import Rewards
from shardwise.grpo.sampler import Sampler
from shardwise.grpo.scoring import Scorer
from shardwise.grpo.settings import GrpoSettings
from shardwise.grpo.tools import Tools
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

_DEFAULTS = GrpoSettings(model="", data="", out="", reward=())


def _loss_options(settings: GrpoSettings) -> dict[str, Any]:
    return {
        "--kl": settings.kl,
        "--clip-low": settings.clip_low,
        "--clip-high": settings.upper_clip,
        "--importance": settings.importance_mode,
        "--importance-cap": settings.importance_cap,
        "--max-staleness": settings.max_staleness,
    }


@dataclass(frozen=True)
class GrpoJob(BaseJob):
    settings_type = GrpoSettings
    unrecorded = BaseJob.unrecorded | {
        "--updates": 1,
        "--top-p": 1.0,
        "--mask-truncated": False,
        **_loss_options(_DEFAULTS),
    }
    evaluated_with = (
        "--reward",
        "--tool",
        "--max-turns",
        "--generations",
        "--max-new-tokens",
        "--temperature",
        "--top-p",
    )

    settings: GrpoSettings
    prompts: Prompts
    rewards: Rewards
    tools: Tools

    @classmethod
    def _with_data(cls, settings: GrpoSettings, pretrained: Pretrained, seq_len: int | None, today: date) -> Self:
        settings.check_pairs()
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
        rewards, tools = Rewards(settings.reward, settings.reward_weights), Tools(settings.tools)
        tools.check(pretrained.tokenizer)
        prompts = read_prompts(
            settings.sources,
            pretrained.tokenizer,
            most_tokens=limit and limit - settings.max_new_tokens,
            drop_longer=bool(seq_len),
            today=today,
            tools=tools.schemas,
            check=rewards.check,
            eval_source=settings.eval_sources,
            eval_fraction=settings.eval_fraction,
            seed=settings.seed,
        )
        return cls(settings, pretrained, prompts, rewards, tools)

    def start(self, device: torch.device) -> tuple[TrainState, Objective]:
        settings, tokenizer = self.settings, self.pretrained.tokenizer
        longest = self.prompts.longest + settings.max_new_tokens
        train_state = TrainState(
            settings,
            self.pretrained,
            device,
            longest=longest,
            stop_tokens=self.stop_tokens,
            temperature=settings.temperature,
        )
        policy = Policy(settings, self.pretrained, train_state)  # Before vLLM measures what its reference leaves.
        sampler = Sampler(
            settings=settings,
            rollout=self._rollout(train_state, device, longest),
            prompts=self.prompts.items,
            order=self.order,
            tokenizer=tokenizer,
            tools=self.tools,
            stop_tokens=_stop_tokens(train_state.model, tokenizer),
        )
        scorer = Scorer(settings, self.rewards, self.total_steps, self.steps_per_epoch)
        held_out = self.prompts.held_out_parts
        return train_state, GrpoObjective(train_state, policy, sampler, scorer, held_out, self._batch_options())

    def _rollout(self, train_state: TrainState, device: torch.device, longest: int) -> Rollout:
        settings, engine = self.settings, None
        if settings.urls:
            return _on_servers(settings, train_state, longest)
        if settings.engine == "vllm":
            # The check of the weights has prompts of its own, which may be longer than any of the run's.
            seq_len = max(longest, sequence_length(settings, self.pretrained.config))
            engine = start_vllm(settings, str(self.pretrained.folder), train_state, device, seq_len)
        # The weights change between any two batches, so the engine need not keep them.
        return Rollout(
            train_state.model, engine, tp=settings.tp, seed=settings.seed, verify=settings.verify, keep_weights=False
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

    @property
    def steps_per_epoch(self) -> float:
        return self.order.steps_per_epoch * self.settings.updates

    def recipe(self) -> Recipe:
        recipe, settings = super().recipe(), self.settings
        return replace(
            recipe,
            fixed=recipe.fixed | {"--updates": settings.updates},  # It decides which batch a step belongs to.
            adjustable=recipe.adjustable | self._batch_options() | _loss_options(settings),
        )

    def _batch_options(self) -> dict[str, Any]:
        """Those that decide what a batch holds."""
        settings = self.settings
        return {
            "--reward": self.rewards.identity,
            "--tool": self.tools.identity,
            "--max-turns": settings.max_turns if self.tools else None,
            "--generations": settings.generations,
            "--max-new-tokens": settings.max_new_tokens,
            "--temperature": settings.temperature,
            "--top-p": settings.top_p,
            "--mask-truncated": settings.mask_truncated,
        }


def _on_servers(settings: GrpoSettings, train_state: TrainState, longest: int) -> Rollout:
    rollout = Rollout(
        train_state.model,
        settings.urls,
        via=settings.via,
        max_staleness=settings.max_staleness,
        timeout=settings.timeout / 2,  # A rank that waits for the servers must give up before those that wait for it.
        seed=settings.seed,
        verify=settings.verify,
    )
    if (positions := rollout.engine.positions) < longest:
        rollout.close()
        raise ShardwiseError(
            f"The longest prompt and --max-new-tokens take {longest:,} tokens, and the servers' --max-model-len is "
            f"{positions:,}, so they would cut completions short. Raise that, or add --seq-len {positions}."
        )
    return rollout


def _stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Those of the generation config, to which `TrainState` has added the tokenizer's and the chat template's."""
    return sorted({token for token in stop_tokens_of(model) if token < len(tokenizer)})
