"""Everything the user chose for a run, as plain data. The command line's defaults come from here, without torch."""

import math
from dataclasses import dataclass

from shardwise.errors import ShardwiseError


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the option of the same name; docs/train.md explains them."""

    model: str
    data: str
    out: str

    steps: int | None = None
    epochs: float | None = None
    batch_size: int = 8
    seq_len: int | None = None
    seed: int = 0

    lr: float | None = None
    warmup_steps: int = 0
    schedule: str = "constant"
    min_lr_ratio: float = 0.1
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0

    lora_rank: int = 0
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    lora_targets: str = "all-linear"

    eval_data: str | None = None
    eval_fraction: float = 0.0
    eval_every: int | None = None
    tensorboard: bool = False

    save_every: int | None = None
    save_minutes: float = 10.0
    keep: int = 3
    export_dtype: str | None = None

    strategy: str = "full"
    replicas: int = 1
    precision: str = "auto"
    reduce_dtype: str = "fp32"
    grad_dtype: str = "fp32"
    residual: bool = False
    offload: bool = False
    offload_state: float = 0.0
    micro_batch_size: int | None = None
    micro_batch_tokens: int = 4096
    packing: bool = True
    recompute: bool = False
    compile: bool = False
    bucket_mib: float | None = None
    prefetch: bool = True
    overlap: bool = True
    lockstep: bool = False
    timeout: float = 600.0

    copies: int = 1
    copies_on_host: bool = False
    min_ranks: int = 1
    respawn: bool = False

    def check_ranks(self, ranks: int) -> None:
        if ranks % self.replicas:
            raise ShardwiseError(f"--replicas {self.replicas} does not divide the number of ranks, {ranks}.")
        if ranks < self.min_ranks:
            raise ShardwiseError(f"--min-ranks {self.min_ranks} is more than the number of ranks, {ranks}.")

    @property
    def peak_lr(self) -> float:
        return self.lr if self.lr is not None else 2e-4 if self.lora_rank else 2e-5

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha or 2.0 * self.lora_rank

    def total_steps(self, steps_per_epoch: int) -> int:
        """Whichever of `steps` and `epochs` ends first; one epoch if neither is given."""
        if self.epochs is None:
            return self.steps or steps_per_epoch
        by_epochs = max(1, math.ceil(round(self.epochs * steps_per_epoch, 6)))
        return min(by_epochs, self.steps or by_epochs)

    def lr_at(self, step: int, total_steps: int) -> float:
        """A pure function of the step (counted from 1), so a resumed run has no scheduler to restore."""
        if step <= self.warmup_steps:
            return self.peak_lr * step / self.warmup_steps
        elapsed = (step - 1 - self.warmup_steps) / (total_steps - self.warmup_steps)
        left = {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}[self.schedule]
        return self.peak_lr * (1 - (1 - self.min_lr_ratio) * (1 - left))
