"""From settings to a job that is known to be able to start: all the checks that need no ranks."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import transformers

from shardwise.errors import ShardwiseError
from shardwise.train.batches import SampleOrder
from shardwise.train.data import Corpus, prepare
from shardwise.train.folder import Recipe, RunFolder
from shardwise.train.learner import Learner
from shardwise.train.objective import Imitation, Objective
from shardwise.train.pretrained import Pretrained, sequence_length
from shardwise.train.settings import Settings


@dataclass(frozen=True)
class BaseJob(ABC):
    """What the jobs of all recipes share."""

    settings_type: ClassVar[type[Settings]] = Settings

    settings: Settings
    pretrained: Pretrained

    @classmethod
    @abstractmethod
    def _with_data(cls, settings: Any, pretrained: Pretrained, seq_len: int) -> Self: ...

    @abstractmethod
    def start(self, device: torch.device) -> tuple[Learner, Objective]:
        """Collective: shard the model."""

    @property
    @abstractmethod
    def order(self) -> SampleOrder: ...

    @property
    @abstractmethod
    def data_notes(self) -> list[str]: ...

    @property
    @abstractmethod
    def data_fingerprint(self) -> str: ...

    @classmethod
    def prepare(cls, settings: Settings, *, offline: bool = False, quiet: bool = False) -> Self:
        """Slow the first time, which fills the caches of the model and the data, and quick after that."""
        if quiet or not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        for source in filter(None, (settings.data, settings.eval_data)):
            if RunFolder(settings.out).path.resolve().is_relative_to(Path(source).expanduser().resolve()):
                raise ShardwiseError(f"--out lies inside {source}, so its logs would be read as data. Choose another.")
        pretrained = Pretrained.find(settings.model, offline=offline)
        seq_len = sequence_length(settings, pretrained.config)
        if settings.lora_rank:
            pretrained.check_lora(settings)
        return cls._with_data(settings, pretrained, seq_len)

    @property
    def total_steps(self) -> int:
        return self.settings.total_steps(self.order.steps_per_epoch)

    def recipe(self) -> Recipe:
        settings = self.settings
        fixed: dict[str, Any] = {
            "--seed": settings.seed,
            "--batch-size": settings.batch_size,
            "--lora-rank": settings.lora_rank,
            "--lora-alpha": settings.lora_scale,
            "--lora-targets": settings.lora_targets,
        }
        adjustable: dict[str, Any] = {
            "--lr": settings.peak_lr,
            "--warmup-steps": settings.warmup_steps,
            "--schedule": settings.schedule,
            "--min-lr-ratio": settings.min_lr_ratio,
            "--weight-decay": settings.weight_decay,
            "--max-grad-norm": settings.max_grad_norm,
            "--lora-dropout": settings.lora_dropout,
        }
        return Recipe(
            model=settings.model,
            model_fingerprint=self.pretrained.fingerprint(),
            data=settings.data,
            data_fingerprint=self.data_fingerprint,
            steps=self.total_steps,
            fixed=fixed,
            adjustable=adjustable,
        )


@dataclass(frozen=True)
class Job(BaseJob):
    """Supervised fine-tuning."""

    corpus: Corpus

    @classmethod
    def _with_data(cls, settings: Settings, pretrained: Pretrained, seq_len: int) -> Self:
        corpus = prepare(
            settings.data,
            pretrained.tokenizer,
            seq_len=seq_len,
            eval_source=settings.eval_data,
            eval_fraction=settings.eval_fraction,
            seed=settings.seed,
        )
        return cls(settings, pretrained, corpus)

    def start(self, device: torch.device) -> tuple[Learner, Objective]:
        longest = max(int(part.lengths.max(initial=0)) for part in (self.corpus.train, self.corpus.held_out))
        learner = Learner(self.settings, self.pretrained, device, longest=longest)
        return learner, Imitation(learner, self.corpus, self.order)

    @property
    def order(self) -> SampleOrder:
        return SampleOrder(len(self.corpus.train), self.settings.batch_size, self.settings.seed)

    @property
    def data_notes(self) -> list[str]:
        return self.corpus.notes

    @property
    def data_fingerprint(self) -> str:
        return self.corpus.fingerprint
