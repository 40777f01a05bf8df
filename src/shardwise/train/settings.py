"""Everything the user chose for a run, as plain data. The command line's defaults come from here, without torch."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from shardwise.errors import ShardwiseError
from shardwise.layout.dimensions import Sizes
from shardwise.object_store import is_url
from shardwise.train.data_source import DataSource, Sources, sources_of

OPTIMIZERS = {"adamw": "AdamW", "adamw-8bit": "8-bit AdamW", "muon": "Muon"}
"""What `--optimizer` takes, and what each is called in a sentence."""
QUANTIZATIONS = ("nf4",)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the option of the same name; docs/train-options.md explains them."""

    not_options: ClassVar[tuple[str, ...]] = ()
    """The fields that this recipe's command does not take."""

    model: str
    data: Sources
    out: str
    revision: str | None = None
    chat_template: str | None = None
    template_date: str | None = None

    steps: int | None = None
    epochs: float | None = None
    max_tokens: int | None = None
    batch_size: int = 8
    batch_tokens: int | None = None
    seq_len: int | None = None
    seed: int = 0

    optimizer: str = "adamw"
    lr: float | None = None
    warmup_steps: int = 0
    schedule: str = "constant"
    min_lr_ratio: float = 0.1
    rewarm: bool = False
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0

    lora_rank: int = 0
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    lora_targets: str = "all-linear"
    quantize: str | None = None

    eval_data: Sources | None = None
    eval_fraction: float = 0.0
    eval_every: int | None = None
    keep_best: bool = False
    patience: int | None = None
    tensorboard: bool = False
    report_to: Sequence[str] = ()
    profile: bool = False

    save_every: int | None = None
    save_minutes: float = 10.0
    keep: int = 3
    export_dtype: str | None = None

    strategy: str = "full"
    replicas: int = 1
    context: int = 1
    tensor: int = 1
    expert: int = 1
    precision: str = "auto"
    float8: bool = False
    reduce_dtype: str = "fp32"
    grad_dtype: str = "fp32"
    residual: bool = False
    offload: bool = False
    offload_state: float = 0.0
    micro_batch_size: int | None = None
    micro_batch_tokens: int = 4096
    packing: bool = True
    recompute: bool = False
    recompute_units: int = 0
    offload_inputs: bool = False
    tile_tokens: int = 0
    compile: bool = False
    keep_bytes: int | None = None
    bucket_mib: float | None = None
    prefetch: bool = True
    overlap: bool = True
    lockstep: bool = False
    checksums: bool = False
    timeout: float = 600.0

    copies: int = 1
    copies_on_host: bool = False
    min_ranks: int = 1
    max_evictions: int = 0
    respawn: bool = False

    def check_ranks(self, ranks: int) -> None:
        for name, size in {"replicas": self.replicas, **self.sizes._asdict()}.items():
            if ranks % size:
                raise ShardwiseError(f"--{name} {size} does not divide the number of ranks, {ranks}.")
        if misfit := self.sizes.misfit(ranks, ranks // self.replicas):
            raise ShardwiseError(misfit)
        if self.strategy == "none" and max(self.tensor, self.expert) > 1:
            raise ShardwiseError(
                "--tensor and --expert divide the weights, and --strategy none keeps them whole. Use --strategy "
                "optimizer, with as many --replicas as there are groups."
            )
        if ranks < self.min_ranks:
            raise ShardwiseError(f"--min-ranks {self.min_ranks} is more than the number of ranks, {ranks}.")

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.context, self.tensor, self.expert)

    @property
    def sources(self) -> tuple[DataSource, ...]:
        return sources_of(self.data)

    @property
    def eval_sources(self) -> tuple[DataSource, ...]:
        return sources_of(self.eval_data or ())

    @property
    def keeps_best(self) -> bool:
        return self.keep_best or self.patience is not None

    def as_config(self) -> dict[str, Any]:
        """As --config takes them, with paths that hold in any working folder."""
        config = {name: value for name, value in vars(self).items() if name not in self.not_options}
        config |= {
            "lr": self.peak_lr,
            "out": self.out if is_url(self.out) else os.path.abspath(os.path.expanduser(self.out)),
        }
        config |= {"model": anchored(self.model), "report_to": list(self.report_to)}
        config["chat_template"] = self.chat_template and anchored(self.chat_template)
        for name, sources in (("data", self.sources), ("eval_data", self.eval_sources)):
            if name in config:
                config[name] = [replace(source, path=anchored(source.path)).plain() for source in sources]
        return {name.replace("_", "-"): value for name, value in config.items()}

    @property
    def peak_lr(self) -> float:
        return self.lr if self.lr is not None else 2e-4 if self.lora_rank else 2e-5

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha or 2.0 * self.lora_rank

    def total_steps(self, steps_per_epoch: float) -> int:
        """Whichever of `steps`, `epochs` and `max_tokens` ends first; one epoch if none is given."""
        limits = [self.steps] if self.steps else []
        if self.max_tokens and self.batch_tokens:
            limits.append(self.max_tokens // self.batch_tokens)
        if self.epochs or not limits:
            limits.append(math.ceil(round((self.epochs or 1) * steps_per_epoch, 6)))
        return max(1, min(limits))

    def lr_at(self, step: int, total_steps: int, ceiling: float | None = None) -> float:
        """A pure function of the step (counted from 1), so a resumed run has no scheduler to restore."""
        if step <= self.warmup_steps:
            return self.peak_lr * step / self.warmup_steps
        elapsed = (step - 1 - self.warmup_steps) / (total_steps - self.warmup_steps)
        left = {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}[self.schedule]
        rate = self.peak_lr * (1 - (1 - self.min_lr_ratio) * (1 - left))
        return rate if ceiling is None else min(rate, ceiling)


def anchored(name: str) -> str:
    """An absolute path, unless this is a URL or a name on the hub. A selector such as `@test` may follow it."""
    path = os.path.expanduser(name)
    is_here = os.path.lexists(path) or os.path.isdir(re.sub(r"[:@][^/]*$", "", path))
    return os.path.abspath(path) if is_here and not is_url(name) else name
