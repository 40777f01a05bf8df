"""What `Elastic.run` gives to the user's functions, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch.distributed as dist

from shardwise.terminal import counted

Reason = Literal["finished", "stopped", "signal", "min_ranks", "memory"]


@dataclass(frozen=True)
class Change:
    """One recovery, or one growth."""

    step: int
    """How many steps were committed when training went on."""
    world_size: int
    lost: tuple[str, ...]
    """Each rank that went, by its last number, with how it went."""
    joined: int
    steps_lost: int
    """More than 0 only after falling back to a checkpoint."""
    from_checkpoint: bool
    seconds: float

    def after(self, earlier: "Change | None") -> "Change":
        """Both as one."""
        if earlier is None:
            return self
        sums = {
            name: getattr(earlier, name) + getattr(self, name) for name in ("lost", "joined", "steps_lost", "seconds")
        }
        return replace(self, from_checkpoint=earlier.from_checkpoint or self.from_checkpoint, **sums)

    def __str__(self) -> str:
        events = [f"Lost {', '.join(self.lost)}."] if self.lost else []
        if self.joined:
            events.append(f"{counted(self.joined, 'rank')} joined.")
        source = "memory"
        if self.from_checkpoint:
            events.append("Every copy of some shard was lost.")
            source = f"a checkpoint, which lost {counted(self.steps_lost, 'step')}"
        ranks = counted(self.world_size, "rank")
        return " ".join([*events, f"Recovered step {self.step} on {ranks} in {self.seconds:.1f} s, from {source}."])


@dataclass(frozen=True)
class Result:
    step: int
    """How many steps are committed, those before a resume included."""
    reason: Reason
    rank: int
    world_size: int
    changes: tuple[Change, ...] = ()
    signal: int = 0

    @property
    def exit_code(self) -> int:
        """For `sys.exit`: 0 if nothing is left to do, so that a launcher can tell whether to start the job again."""
        return 0 if self.reason in ("finished", "stopped") else 128 + self.signal if self.signal else 1


@dataclass
class Step:
    index: int
    """From 0: how many steps came before this one."""
    rank: int
    world_size: int
    change: Change | None = None
    """In `on_resize`, what happened."""
    skipped: bool = False
    """In `after_step`, whether any rank called `skip`."""
    stops: bool = False
    saves: bool = False
    context: int = 1
    """How many ranks take one batch, under context or tensor parallelism, as they are now."""

    @property
    def group(self) -> dist.ProcessGroup:
        """The ranks as they are now. It is also the default group."""
        assert dist.group.WORLD is not None
        return dist.group.WORLD

    def share(self, items: Any) -> Any:
        """This rank's part of a global batch, or its group's: a sequence, a tensor, or a dict of those.

        It may be empty.
        """
        if isinstance(items, Mapping):
            return {name: self.share(values) for name, values in items.items()}
        index, count = self.rank // self.context, self.world_size // self.context
        each, extra = divmod(len(items), count)
        start = index * each + min(index, extra)
        return items[start : start + each + (index < extra)]

    def skip(self) -> None:
        """Count this step, but leave out the optimizer's and the scheduler's. One rank's call holds for all."""
        self.skipped = True

    def stop(self) -> None:
        """End the run after this step. One rank's call holds for all."""
        self.stops = True

    def save(self) -> None:
        """Write a checkpoint after this step. One rank's call holds for all."""
        self.saves = True
