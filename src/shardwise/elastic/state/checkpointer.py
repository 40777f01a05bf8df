"""What an elastic job puts in its `Checkpoints`: all that it tracks, and each rank's random generators."""

import logging
from typing import Any

import numpy as np

from shardwise import comm
from shardwise.checkpoint import Checkpoints
from shardwise.checkpoint.live import SaveFuture
from shardwise.elastic.state.snapshot import RandomState, common_part, digests, random_state, set_random_state
from shardwise.elastic.state.tracked import TrackedState
from shardwise.errors import CheckpointError

_logger = logging.getLogger("shardwise")


class Checkpointer:
    """Its methods are collective, but for `settle`. At most one save is in flight."""

    def __init__(self, checkpoints: Checkpoints, tracked: TrackedState, *, trainable_only: bool) -> None:
        self.checkpoints, self._tracked, self._trainable_only = checkpoints, tracked, trainable_only
        self._saving: SaveFuture | None = None
        self._unconfirmed: int | None = None
        """The step of the last save in the background, until that is known to be whole."""

    @property
    def lacks_frozen(self) -> bool:
        return self._trainable_only and not all(parameter.requires_grad for parameter in self._tracked.parameters)

    def steps(self) -> list[int]:
        """Newest first, as rank 0 sees them."""
        host_group = comm.world()
        with host_group.raise_on_all_ranks(CheckpointError, f"Could not use {self.checkpoints.folder} for checkpoints"):
            found = self.checkpoints.steps() if host_group.rank == 0 else []
        return host_group.exchange(found)[0]

    def resume(self) -> int | None:
        tracked = self._tracked
        resumed = self.checkpoints.resume(
            tracked.model, tracked.optimizer, state=tracked.state, trainable_only=self._trainable_only
        )
        if resumed is None:
            return None
        set_random_state(_random_state_for(comm.world().rank, resumed.per_rank), tracked.device)
        return resumed.step

    def save(self, step: int, *, prune: bool, wait: bool) -> None:
        """A step is saved only once, though a recovery may come to it again."""
        tracked = self._tracked
        self.finish()
        if step not in self.steps():
            saving = self.checkpoints.save(
                step,
                tracked.model,
                tracked.optimizer,
                state=tracked.state,
                extra={"step": step},
                per_rank={"random": random_state(tracked.device)},
                trainable_only=self._trainable_only,
                prune=prune,
                wait=wait,
            )
            if isinstance(saving, SaveFuture):
                saving.logs_failure = False  # It is either raised by `finish`, or mended by another save.
                self._saving, self._unconfirmed = saving, step
                return
        self._unconfirmed = None

    def poll(self, *, wait: bool) -> None:
        """Between two steps. `finish` the save in flight if it has ended, or in any case with `wait`."""
        if self._saving is not None and (wait or comm.world().any(self._saving.done(), "to learn of a save's end")):
            self.finish()

    def finish(self) -> None:
        """Wait for the save in flight. Its failure is the same on all ranks, unless one of them was lost."""
        if self._saving is not None:
            self._saving.result()
            self._saving = self._unconfirmed = None

    def settle(self) -> None:
        """Wait for the save in flight, and raise nothing. It fails soon if the communicators have been aborted."""
        if self._saving is not None and self._saving.exception() is None:
            self._unconfirmed = None
        self._saving = None

    def has_lost_a_save(self) -> bool:
        """After a recovery. Rank 0 may have completed a save of whose end the others never heard."""
        host_group = comm.world()
        step = int(host_group.combine(np.array([self._unconfirmed or 0]), np.maximum, "to learn of a lost save")[0])
        if not step or step in self.steps():
            self._unconfirmed = None
            return False
        if host_group.rank == 0:
            _logger.warning("The checkpoint of step %d was cut short. Another is written now.", step)
        return True


def _random_state_for(rank: int, per_rank: list[Any]) -> RandomState:
    states = [each["random"] for each in per_rank if isinstance(each, dict) and "random" in each]
    if rank < len(states):
        return states[rank]
    return common_part(states[0], list(map(digests, states))) if states else {}
