"""From settings to a job that is known to be able to start: all the checks that need no ranks."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from shardwise.errors import ShardwiseError
from shardwise.train.batches import SampleOrder
from shardwise.train.data import Corpus, prepare
from shardwise.train.folder import Recipe, RunFolder
from shardwise.train.pretrained import Pretrained, sequence_length
from shardwise.train.settings import Settings


@dataclass(frozen=True)
class Job:
    settings: Settings
    pretrained: Pretrained
    corpus: Corpus

    @staticmethod
    def prepare(settings: Settings, *, offline: bool = False, quiet: bool = False) -> "Job":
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
        corpus = prepare(
            settings.data,
            pretrained.tokenizer,
            seq_len=seq_len,
            eval_source=settings.eval_data,
            eval_fraction=settings.eval_fraction,
            seed=settings.seed,
        )
        return Job(settings, pretrained, corpus)

    @property
    def order(self) -> SampleOrder:
        return SampleOrder(len(self.corpus.train), self.settings.batch_size, self.settings.seed)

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
            data_fingerprint=self.corpus.fingerprint,
            steps=self.total_steps,
            fixed=fixed,
            adjustable=adjustable,
        )
