"""The options that `shardwise grpo` adds to those of `train`. It imports no torch."""

import os
from dataclasses import dataclass
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.object_store import is_url
from shardwise.train.settings import Settings, anchored

LOCAL_ENGINES = ("embedded", "vllm")
IMPORTANCE_MODES = ("none", "truncate", "mask")


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(Settings):
    """`data` names the prompts, and `batch_size` counts them. docs/grpo.md explains the rest."""

    not_options = ("max_tokens", "batch_tokens", "lora_dropout", "float8")

    reward: tuple[str, ...]
    reward_weights: tuple[float, ...] = ()
    tools: tuple[str, ...] = ()
    max_turns: int = 4

    generations: int = 8
    max_new_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    log_samples: int = 4

    kl: float = 0.0
    updates: int = 1
    clip_low: float = 0.2
    clip_high: float | None = None
    importance: str | None = None
    importance_cap: float = 3.0
    mask_truncated: bool = False

    engine: str = "embedded"
    """One of `LOCAL_ENGINES`, or the URLs of servers with commas between them."""
    via: str | None = None
    max_staleness: int = 0
    tp: int = 1
    engine_memory: float = 0.5
    verify: bool = True
    keep_bytes: int | None = 0  # What training leaves is the engine's.

    def __post_init__(self) -> None:
        """A caller may give one function as a string, and the ranks get their settings as JSON, which has lists."""
        for name in ("reward", "reward_weights", "tools"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))

    def check_ranks(self, ranks: int) -> None:
        super().check_ranks(ranks)
        if ranks % self.tp:
            raise ShardwiseError(f"--tp {self.tp} does not divide the number of ranks, {ranks}.")

    def check_pairs(self) -> None:
        """Refuse options that cannot work together."""
        if self.copies > 1 and self.engine == "vllm":
            raise ShardwiseError(
                "--copies cannot be used with --engine vllm, whose process groups do not outlive a rank. Use --engine "
                "embedded, or leave out --copies."
            )
        if self.copies > 1 and self.tp > 1:
            raise ShardwiseError(
                "--copies cannot be used with --tp: the loss of a rank would leave its group part of a model. Leave "
                "one out."
            )
        if self.max_staleness and self.tools:
            raise ShardwiseError(
                "--max-staleness cannot be used with --tool: the ranks run the tools between an episode's turns, and "
                "cannot while they train. Leave one out."
            )
        if self.max_staleness and (self.eval_every or 0) % self.updates:
            raise ShardwiseError(
                f"With --max-staleness, --eval-every must be a multiple of --updates, {self.updates}. An evaluation "
                "within a batch would give the servers one more version, and outdate what they have drawn ahead."
            )
        # A probability at another temperature depends on all the logits, and an engine reports only the chosen token's.
        if self.importance_mode != "none" and self.temperature != 1:
            asked = f"--importance {self.importance}" if self.importance else "--max-staleness"
            raise ShardwiseError(
                f"{asked} weighs each token by the engine's log-probability, which is known only at temperature 1, and "
                f"not at --temperature {self.temperature:g}. Leave out --temperature, or add --importance none to "
                "train with no correction."
            )

    def as_config(self) -> dict[str, Any]:
        config = super().as_config()
        del config["reward-weights"], config["tools"]
        return config | {
            "reward": list(map(_anchored_function, self.reward)),
            "reward-weight": list(self.reward_weights),
            "tool": list(map(_anchored_function, self.tools)),
            "via": self.via if not self.via or is_url(self.via) else os.path.abspath(os.path.expanduser(self.via)),
        }

    @property
    def peak_lr(self) -> float:
        return self.lr if self.lr is not None else 1e-5 if self.lora_rank else 1e-6

    @property
    def urls(self) -> list[str]:
        """Of the servers that generate. There are none if the ranks do."""
        return [] if self.engine in LOCAL_ENGINES else self.engine.split(",")

    @property
    def importance_mode(self) -> str:
        return self.importance or ("truncate" if self.max_staleness else "none")

    @property
    def upper_clip(self) -> float:
        return self.clip_low if self.clip_high is None else self.clip_high


def _anchored_function(spec: str) -> str:
    file, _, function = spec.rpartition(":")
    return f"{anchored(file)}:{function}"
