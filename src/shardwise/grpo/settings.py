"""The options that `shardwise grpo` adds to those of `train`. It imports no torch."""

from dataclasses import dataclass
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.train.settings import Settings, anchored


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(Settings):
    """`data` names the prompts, and `batch_size` counts them. docs/grpo.md explains the rest."""

    not_options = (
        *("max_tokens", "batch_tokens", "lora_dropout", "eval_data", "eval_fraction", "eval_every", "keep_best"),
        *("patience", "copies", "copies_on_host", "min_ranks", "max_evictions", "respawn", "float8"),
    )

    reward: str
    generations: int = 8
    max_new_tokens: int = 256
    temperature: float = 1.0

    engine: str = "embedded"
    tp: int = 1
    engine_memory: float = 0.5
    verify: bool = True
    keep_bytes: int | None = 0  # What training leaves is the engine's.

    def check_ranks(self, ranks: int) -> None:
        super().check_ranks(ranks)
        if ranks % self.tp:
            raise ShardwiseError(f"--tp {self.tp} does not divide the number of ranks, {ranks}.")

    def as_config(self) -> dict[str, Any]:
        file, _, function = self.reward.rpartition(":")
        return super().as_config() | {"reward": f"{anchored(file)}:{function}"}

    @property
    def peak_lr(self) -> float:
        return self.lr if self.lr is not None else 1e-5 if self.lora_rank else 1e-6
