"""One episode's tokens, as the loss takes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.errors import ShardwiseError

_LOGPROBS = ("engine_logprobs", "old_logprobs", "reference_logprobs")


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Lists are taken for arrays. Each array of log-probabilities has one entry for each sampled token."""

    ids: np.ndarray
    """The prompt, the model's turns, and the tools' results between them."""
    sampled: np.ndarray
    """For each of `ids`, whether the model chose it. Only these tokens have a loss."""
    engine_logprobs: np.ndarray
    """As the engine reported them, before temperature and top-p."""
    is_truncated: bool
    advantage: float = 0.0
    old_logprobs: np.ndarray | None = None
    """The trainer's own, before the batch's first update. `Policy.prepare` fills in this and the next, if needed."""
    reference_logprobs: np.ndarray | None = None

    def __post_init__(self) -> None:
        for name, dtype in (("ids", np.int64), ("sampled", bool), *((name, np.float32) for name in _LOGPROBS)):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, np.asarray(values, dtype))
        if self.sampled.shape != self.ids.shape:
            raise ShardwiseError(f"A trajectory has {len(self.ids)} tokens, and a mask of {len(self.sampled)}.")
        if self.sampled[:1].any():
            raise ShardwiseError("A trajectory's first token cannot have been sampled, as nothing comes before it.")
        for name in _LOGPROBS:
            if (values := getattr(self, name)) is not None and values.shape != (self.sampled_tokens,):
                raise ShardwiseError(
                    f"A trajectory has {self.sampled_tokens} sampled tokens, and {len(values)} {name}."
                )

    @property
    def sampled_tokens(self) -> int:
        return int(np.count_nonzero(self.sampled))

    def to_plain(self) -> dict[str, Any]:
        """Lists and numbers, which a checkpoint's `state` and `HostGroup.exchange` take. No bit is lost."""
        return {name: None if value is None else np.asarray(value).tolist() for name, value in vars(self).items()}

    @staticmethod
    def from_plain(data: Mapping[str, Any]) -> "Trajectory":
        return Trajectory(**data)
