"""Telling a run that has diverged from one that trains, so that it costs neither a checkpoint nor an export."""

import math
from dataclasses import dataclass, field

from shardwise.errors import ShardwiseError
from shardwise.object_store import AnyPath


@dataclass
class Baseline:
    """What a run's steps are judged against."""

    first: dict[str, float] = field(default_factory=dict)
    """The figures of step 1, which are those of the model that the run began with."""
    best_reward: float = -math.inf
    have_rewards_differed: bool = False
    """Within any group of any step."""
    has_learned: bool = False
    """Whether any completion with an advantage has been in a loss."""

    def add(self, step: int, figures: dict[str, float]) -> None:
        self.first = figures if step == 1 else self.first
        if figures.get("reward") is not None:
            self.best_reward = max(self.best_reward, figures["reward"])
            # Earlier releases did not log `useful`, and rounding left a trace of a deviation among equal rewards.
            differ = figures.get("useful", 0) > 0 or figures["reward_std"] > 1e-14 * abs(figures["reward"])
            self.have_rewards_differed |= differ
            self.has_learned |= figures.get("useful", differ) > 0


def loss_limit(vocabulary: int, first_loss: float | None) -> float:
    """A model with a higher loss per token is ruined: hardly better than guessing, and twice as bad as it began."""
    guessing = math.log(vocabulary)
    return max(0.9 * guessing, 2 * (guessing if first_loss is None else first_loss))


def diverged(
    symptom: str, origin: str, *, retired: list[AnyPath], left: list[AnyPath], suspect: bool, fp16: bool
) -> ShardwiseError:
    """`left` are the checkpoints that remain, newest first. The first is `suspect` if no sound step has followed it."""
    cure = f"Run the command again with a lower --lr{', or with --precision bf16' if fp16 else ''}."
    sentences = [f"Training diverged {symptom}.", *[origin] * bool(origin), "Nothing was exported."]
    if retired:
        # In a bucket only a checkpoint's manifest is renamed.
        names = (path.name if path.name.startswith("step-") else f"{path.parent.name}/{path.name}" for path in retired)
        sentences.append(f"No sound step followed what is now {', '.join(names)}.")
    sentences += [cure, f"It resumes from {left[0].name}." if left else "It starts from the first step."]
    if left and suspect:
        sentences.append(f"If it is refused or diverges at once, that checkpoint is ruined: first delete {left[0]}")
    return ShardwiseError(" ".join(sentences))
