"""From settings to a job that is known to be able to start: all the checks that need no ranks."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
import transformers

from shardwise.errors import ShardwiseError
from shardwise.train.chat_template import choose_template
from shardwise.train.data import Corpus, Prompts, Sample, prepare, with_patterns_expanded
from shardwise.train.data_source import HUB_SCHEME, weights_of
from shardwise.train.folder import Recipe, Record, RunFolder
from shardwise.train.locations import lies_in, location
from shardwise.train.objective import Objective, SupervisedObjective
from shardwise.train.order import SampleOrder, TokenOrder
from shardwise.train.pretrained import Pretrained, position_limit, sequence_length
from shardwise.train.settings import Settings, anchored
from shardwise.train.train_state import TrainState


@dataclass(frozen=True)
class BaseJob(ABC):
    """What the jobs of all recipes share."""

    settings_type: ClassVar[type[Settings]] = Settings
    unrecorded: ClassVar[dict[str, Any]] = {"--optimizer": "adamw"}
    """By option, what a run had if its record does not say."""
    evaluated_with: ClassVar[tuple[str, ...]] = ()
    """The adjustable options that change what the same weights get on the held-out data."""

    settings: Settings
    """With the model's commit and the template's date filled in, so that every rank and every resume has the same."""
    pretrained: Pretrained
    template_notes: list[str] = field(default_factory=list, kw_only=True)
    implied_seq_len: int | None = field(default=None, kw_only=True)

    @classmethod
    @abstractmethod
    def _with_data(cls, settings: Any, pretrained: Pretrained, seq_len: int | None, today: date) -> Self:
        """Without `seq_len`, the limit is the model's and nothing may be cut."""

    @abstractmethod
    def start(self, device: torch.device) -> tuple[TrainState, Objective]:
        """Collective: shard the model."""

    @abstractmethod
    def sample(self, index: int) -> Sample: ...

    @property
    @abstractmethod
    def order(self) -> SampleOrder | TokenOrder: ...

    @property
    @abstractmethod
    def data(self) -> Corpus | Prompts: ...

    @classmethod
    def prepare(cls, settings: Settings, *, offline: bool = False, quiet: bool = False) -> Self:
        """Slow the first time, which fills the caches of the model and the data, and quick after that."""
        if quiet or not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        held_out = settings.eval_data and with_patterns_expanded(settings.eval_data)
        settings = replace(settings, data=with_patterns_expanded(settings.data), eval_data=held_out)
        record = _earlier_record(settings)
        before = record.recipe if record else None
        revision = settings.revision or (before.revision if before and before.model == settings.model else None)
        pretrained = Pretrained.find(settings.model, revision=revision, offline=offline)
        today = settings.template_date or (before and before.template_date) or date.today().isoformat()
        settings = replace(settings, revision=pretrained.revision, template_date=today)
        window, implied = sequence_length(settings, pretrained.config), None
        if record and not settings.seq_len:  # In version 1 the window was the default for rows too.
            implied = window if record.version == 1 else record.recipe.implied_seq_len
        pretrained.check_layers(settings)
        _ = pretrained.balancing  # Its refusal comes before the data is read.

        tokenizer, own = pretrained.tokenizer, pretrained.tokenizer.chat_template
        tokenizer.chat_template, notes = choose_template(tokenizer, settings.chat_template, offline=offline)
        job = cls._with_data(settings, pretrained, settings.seq_len or implied, date.fromisoformat(today))
        if not job.data.has_conversations:
            if settings.chat_template:
                raise ShardwiseError(
                    "--chat-template does nothing, as the data has no conversations. To make them of `prompt` and "
                    "`completion`, give the source `columns: {instruction: prompt, output: completion}` in a "
                    "--config file."
                )
            tokenizer.chat_template, notes = own, []
        return replace(job, template_notes=notes, implied_seq_len=implied)

    @property
    def notes(self) -> list[str]:
        return self.data.notes + self.template_notes

    @property
    def stop_tokens(self) -> list[int]:
        """Those that the model learns to end with."""
        tokens = [*self.data.stop_tokens, self.pretrained.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(tokens) if token is not None]

    @property
    def steps_per_epoch(self) -> float:
        return self.order.steps_per_epoch

    @property
    def total_steps(self) -> int:
        return self.settings.total_steps(self.steps_per_epoch)

    def recipe(self) -> Recipe:
        settings = self.settings
        fixed: dict[str, Any] = {
            "the sources' weights": weights_of(settings.sources),
            "--batch-tokens": settings.batch_tokens,
            "--seed": settings.seed,
            "--batch-size": settings.batch_size,
            "--lora-rank": settings.lora_rank,
            "--lora-alpha": settings.lora_scale,
            "--lora-targets": settings.lora_targets,
            "--quantize": settings.quantize,
            "--optimizer": settings.optimizer,
        }
        adjustable: dict[str, Any] = {
            "--lr": settings.peak_lr,
            "--warmup-steps": settings.warmup_steps,
            "--schedule": settings.schedule,
            "--min-lr-ratio": settings.min_lr_ratio,
            "--weight-decay": settings.weight_decay,
            "--max-grad-norm": settings.max_grad_norm,
            "--lora-dropout": settings.lora_dropout,
            "--keep-best": settings.keeps_best or None,
            "--patience": settings.patience,
        }
        return Recipe(
            model=anchored(settings.model),
            model_fingerprint=self.pretrained.fingerprint(),
            data=", ".join(source.path for source in settings.sources),
            data_fingerprint=self.data.fingerprint,
            steps=self.total_steps,
            fixed=fixed,
            adjustable=adjustable,
            revision=settings.revision,
            template_date=settings.template_date,
            implied_seq_len=self.implied_seq_len,
            chat_template=self.pretrained.tokenizer.chat_template,
            stop_tokens=self.stop_tokens,
        )


def _earlier_record(settings: Settings) -> Record | None:
    if not settings.out:  # A preview needs none.
        return None
    folder = RunFolder(settings.out)
    for source in settings.sources + settings.eval_sources:
        if source.path and not source.path.startswith(HUB_SCHEME) and lies_in(folder.path, location(source.path)):
            raise ShardwiseError(f"--out lies inside {source.path}, which is read as data. Choose another.")
    if location(settings.model).resolve() in (folder.model.resolve(), folder.adapter.resolve()):
        raise ShardwiseError(f"The run would replace MODEL, {settings.model}, by its export. Choose another --out.")
    return folder.binding_record()


@dataclass(frozen=True)
class Job(BaseJob):
    """Supervised fine-tuning."""

    corpus: Corpus

    @classmethod
    def _with_data(cls, settings: Settings, pretrained: Pretrained, seq_len: int | None, today: date) -> Self:
        corpus = prepare(
            settings.sources,
            pretrained.tokenizer,
            seq_len=seq_len,
            positions=position_limit(pretrained.config),
            eval_source=settings.eval_sources,
            eval_fraction=settings.eval_fraction,
            seed=settings.seed,
            today=today,
        )
        if settings.batch_tokens and corpus.has_prompts:
            raise ShardwiseError(
                "--batch-tokens cuts a row where a step ends, which would part an answer from its prompt. Use it for "
                "plain text only, and --batch-size for this data."
            )
        return cls(settings, pretrained, corpus)

    def start(self, device: torch.device) -> tuple[TrainState, Objective]:
        longest = max(int(part.lengths.max(initial=0)) for part in (self.corpus.train, self.corpus.held_out))
        train_state = TrainState(self.settings, self.pretrained, device, longest=longest, stop_tokens=self.stop_tokens)
        return train_state, SupervisedObjective(train_state, self.corpus, self.order, self.total_steps)

    def sample(self, index: int) -> Sample:
        return self.corpus.train[index]

    @cached_property
    def order(self) -> SampleOrder | TokenOrder:
        settings, train = self.settings, self.corpus.train
        mixture = settings.seed, self.corpus.sizes, weights_of(settings.sources)
        if settings.batch_tokens:
            return TokenOrder(train.lengths, settings.batch_tokens, *mixture)
        return SampleOrder(len(train), settings.batch_size, *mixture)

    @property
    def data(self) -> Corpus:
        return self.corpus
