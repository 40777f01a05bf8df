"""An elastic job's rolling checkpoints."""

import logging
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardwise import comm
from shardwise.checkpoint import load, save
from shardwise.checkpoint.disk import sync
from shardwise.checkpoint.formats import format_in
from shardwise.checkpoint.together import failing_together
from shardwise.comm.severing import severed
from shardwise.elastic.randomness import RandomState, common_part, digests, random_state, set_random_state
from shardwise.elastic.tracked import Tracked
from shardwise.errors import CheckpointError

_DRAFT = ".draft-"
_logger = logging.getLogger("shardwise")


class Checkpoints:
    """Each is written under a name of its own and then renamed, so a rank that froze in a save holds nobody up."""

    def __init__(self, folder: Path, tracked: Tracked, keep: int, *, trainable_only: bool) -> None:
        self.folder, self._tracked, self._keep, self._trainable_only = folder, tracked, keep, trainable_only

    @property
    def lacks_frozen(self) -> bool:
        return self._trainable_only and not all(param.requires_grad for param in self._tracked.params)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Collective. Newest first."""
        team = comm.world()
        with failing_together(team, f"Could not use {self.folder} for checkpoints"):
            found = self._list() if team.rank == 0 else []
        return team.exchange(found)[0]

    def _list(self) -> list[int]:
        self.folder.mkdir(parents=True, exist_ok=True)
        steps = (int(name[5:]) for name in os.listdir(self.folder) if re.fullmatch("step-[0-9]{8,}", name))
        return sorted((step for step in steps if format_in(self.path(step))), reverse=True)

    def resume(self, steps: list[int]) -> int:
        """Collective. Load the first of `steps` that is sound, and return it."""
        tracked, team, errors = self._tracked, comm.world(), []
        for step in steps:
            try:
                path = self.path(step)
                loaded = load(
                    path, tracked.model, tracked.optimizer, state=tracked.state, trainable_only=self._trainable_only
                )
            except CheckpointError as error:
                if severed.is_set():
                    raise
                errors.append(error)
                continue
            set_random_state(_random_state_for(team.rank, loaded.per_rank), tracked.device)
            with failing_together(team, f"Could not set damaged checkpoints in {self.folder} aside"):
                for damaged, reason in zip(steps, errors if team.rank == 0 else (), strict=False):
                    _logger.warning("The checkpoint of step %d is passed over, and set aside: %s", damaged, reason)
                    shutil.rmtree(aside := self.path(damaged).with_suffix(".damaged"), ignore_errors=True)
                    self.path(damaged).rename(aside)
            return step
        raise CheckpointError(f"No checkpoint in {self.folder} loads. The newest says: {errors[0]}") from errors[0]

    def save(self, step: int, confirm: Callable[[], None], *, prune: bool) -> None:
        """Collective. `confirm` returns only on a rank that is still a member. A step is saved only once."""
        tracked, team = self._tracked, comm.world()
        if step in self.steps():
            return
        draft = self.folder / team.broadcast_bytes(f"{_DRAFT}{step}-{os.urandom(8).hex()}".encode()).decode()
        with failing_together(team, f"Could not save to {self.folder}"):
            if team.rank == 0 and prune:  # A dropped rank that wakes then has nothing left to rename.
                confirm()
                for stale in self.folder.glob(f"{_DRAFT}*"):
                    shutil.rmtree(stale, ignore_errors=True)
        own = {"random": random_state(tracked.device)}
        options = {"state": tracked.state, "extra": {"step": step}, "trainable_only": self._trainable_only}
        save(draft, tracked.model, tracked.optimizer, per_rank=own, **options)  # type: ignore[arg-type]
        with failing_together(team, f"Could not save to {self.folder}"):
            if team.rank == 0:
                confirm()
                self._publish(draft, step, prune=prune)

    def _publish(self, draft: Path, step: int, *, prune: bool) -> None:
        if step in self._list():  # The other side of a partition was quicker.
            shutil.rmtree(draft, ignore_errors=True)
            return
        shutil.rmtree(self.path(step), ignore_errors=True)
        draft.rename(self.path(step))
        sync(self.folder)
        for old in self._list()[self._keep :] if prune else ():
            # Renamed first, so that a kill leaves no half of it under a checkpoint's name.
            shutil.rmtree(self.path(old).rename(self.folder / f"{_DRAFT}{old}"), ignore_errors=True)


def _random_state_for(rank: int, per_rank: list[Any]) -> RandomState:
    states = [each["random"] for each in per_rank if isinstance(each, dict) and "random" in each]
    if rank < len(states):
        return states[rank]
    return common_part(states[0], list(map(digests, states))) if states else {}
