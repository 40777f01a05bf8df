"""A run's rolling checkpoints: saving in the background, keeping the last few, resuming from the newest that loads."""

import shutil
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import shardwise as sw
from shardwise import comm
from shardwise.launch.console import say
from shardwise.train.folder import RunFolder, is_whole
from shardwise.train.learner import Learner
from shardwise.train.settings import Settings


class Checkpoints:
    """Every method but `due` and `note_saved` is collective. Rank 0 alone lists, renames and deletes."""

    def __init__(self, folder: RunFolder, settings: Settings, learner: Learner, state: Mapping[str, Any]) -> None:
        self._folder = folder
        self._settings = settings
        self._learner = learner
        self.state = dict(state) | ({"scaler": learner.scaler} if learner.scaler.is_enabled() else {})
        self._pending: Future[None] | None = None
        self._last_step = 0
        self._last_time = time.monotonic()

    @property
    def _team(self) -> comm.Team:
        return comm.world()

    def resume(self) -> int:
        """Load the newest sound checkpoint and return its step; 0 if none was ever finished."""
        with self._team.together():
            steps = self._finished_steps() if self._team.rank == 0 else []
        damaged = []
        for step in self._team.exchange(steps)[0]:
            try:
                sw.load(
                    self._folder.checkpoint(step),
                    self._learner.model,
                    self._learner.optimizer,
                    state=self.state,
                    trainable_only=bool(self._settings.lora_rank),
                )
            except sw.CheckpointError as error:
                damaged.append(step)
                if self._team.rank == 0:
                    say(f"The checkpoint of step {step} is damaged, and is passed over: {error}")
                continue
            with self._team.together():
                if self._team.rank == 0:
                    self._set_aside(damaged)
            self._last_step = step
            return step
        if damaged:
            raise sw.CheckpointError(f"No checkpoint loads. To start again, delete {self._folder.checkpoints}")
        return 0

    def due(self, step: int) -> bool:
        """Clocks differ, so the ranks must agree on the answer before they act on it."""
        if self._settings.save_every:
            return step % self._settings.save_every == 0
        return time.monotonic() - self._last_time >= 60 * self._settings.save_minutes

    def save(self, step: int) -> None:
        """Start a save in the background, after the one before has ended."""
        if not self._settings.keep or step == self._last_step:
            return
        self.wait()
        self._pending = sw.save(
            self._folder.checkpoint(step),
            self._learner.model,
            self._learner.optimizer,
            state=self.state,
            extra={"step": step},
            trainable_only=bool(self._settings.lora_rank),
            wait=False,
        )
        self.note_saved(step)

    def note_saved(self, step: int) -> None:
        self._last_step, self._last_time = step, time.monotonic()

    @property
    def save_has_ended(self) -> bool:
        """Local. Once it holds on any rank, `wait` is quick."""
        return self._pending is not None and self._pending.done()

    def wait(self) -> None:
        """Raise if the background save failed. Old checkpoints go only after a newer one is known to be whole."""
        if self._pending is None:
            return
        pending, self._pending = self._pending, None
        pending.result()
        if self._team.rank == 0:
            for step in self._folder.checkpoint_steps()[self._settings.keep :]:
                shutil.rmtree(self._folder.checkpoint(step), ignore_errors=True)

    def _finished_steps(self) -> list[int]:
        steps = self._folder.checkpoint_steps()
        # Saves go one at a time, so only the newest can have been cut short by a kill.
        if steps and not is_whole(self._folder.checkpoint(steps[0])):
            say(f"The checkpoint of step {steps[0]} is incomplete, and is discarded.")
            shutil.rmtree(self._folder.checkpoint(steps.pop(0)))
        return steps

    def _set_aside(self, steps: list[int]) -> None:
        """Left under their names, these would count among the newest, and sound ones would be deleted instead."""
        for step in steps:
            path = self._folder.checkpoint(step)
            aside = path.with_suffix(".damaged")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
