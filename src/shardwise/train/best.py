"""The weights that had the lowest held-out loss so far. They lie apart from the rolling checkpoints."""

import json
import shutil

import shardwise as sw
from shardwise import comm
from shardwise.train.folder import RunFolder, replace_text
from shardwise.train.learner import Learner


class Best:
    """Every method is collective. Rank 0 alone reads and writes the record, which always names a whole checkpoint."""

    def __init__(self, folder: RunFolder, learner: Learner, *, trainable_only: bool) -> None:
        self._folder = folder
        self._learner = learner
        self._trainable_only = trainable_only

    def offer(self, step: int, loss: float) -> None:
        kept = self._kept()
        if not loss < (kept[1] if kept else float("inf")):
            return
        path, team = self._folder.best_checkpoint(step), comm.world()
        sw.save(path, self._learner.model, extra={"step": step}, trainable_only=self._trainable_only)
        with team.together():
            if team.rank == 0:
                replace_text(self._folder.best_record, json.dumps({"step": step, "loss": loss}) + "\n")
                for older in set(self._folder.best.glob("step-*")) - {path}:
                    shutil.rmtree(older, ignore_errors=True)

    def restore(self) -> tuple[int, float] | None:
        """Put them into the model. Return their step and loss."""
        if kept := self._kept():
            sw.load(self._folder.best_checkpoint(kept[0]), self._learner.model, trainable_only=self._trainable_only)
        return kept

    def _kept(self) -> tuple[int, float] | None:
        team = comm.world()
        with team.together():
            kept = self._folder.best_step() if team.rank == 0 else None
        return team.exchange(kept)[0]
