"""The weights that had the best held-out result so far. They lie apart from the rolling checkpoints."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import shardwise as sw
from shardwise import comm
from shardwise.checkpoint.formats import MARKERS, remove_from_bucket
from shardwise.errors import DamagedError
from shardwise.object_store import AnyPath, ObjectPath
from shardwise.train.evaluation import Headline
from shardwise.train.folder import is_complete, put_fenced
from shardwise.train.history import held_out_results
from shardwise.train.logs import Logs
from shardwise.train.train_state import TrainState


class Best:
    """A step counts only while `eval.jsonl` has its line, which is written after its weights are whole.

    So a step that a resume takes back, and one whose save was cut short, drop out by themselves.
    """

    def __init__(self, logs: Logs, train_state: TrainState, headline: Headline, *, trainable_only: bool) -> None:
        self._logs, self._folder = logs, logs.folder
        self._train_state = train_state
        self._headline = headline
        self._trainable_only = trainable_only

    def offer(self, step: int, result: float) -> None:
        """Collective."""
        kept, cost = self._kept(), self._headline.cost
        if cost(result) < cost(kept[1] if kept else None):
            path = self._folder.best_checkpoint(step)
            sw.save(path, self._train_state.model, extra={"step": step}, trainable_only=self._trainable_only)

    def restore(self) -> tuple[int, float] | None:
        """Collective. Put them into the model, and return their step and result."""
        if kept := self._kept():
            path = self._folder.best_checkpoint(kept[0])
            try:
                sw.load(path, self._train_state.model, trainable_only=self._trainable_only)
            except DamagedError as error:
                raise sw.CheckpointError(
                    f"The best step's weights are damaged. Delete {path} and run the command again, to export the best "
                    f"of the other checkpoints. ({error})"
                ) from error
        return kept

    def adopt(self) -> None:
        """For rank 0, at the start. The best step may lie among the checkpoints from before --keep-best was given."""
        folder, ranked = self._folder, self.ranked()
        saved = {*self._whole_steps(ranked), *folder.checkpoint_steps()}
        step = next((step for step in ranked if step in saved and ranked[step] is not None), None)
        if step is not None and not is_complete(target := folder.best_checkpoint(step)):
            self._remove(target)
            self._copy(folder.checkpoint(step), target)

    def prune(self) -> None:
        """For rank 0. Until a checkpoint has passed the best step, a resume would need the best before it."""
        folder, results = self._folder, self.ranked()
        ranked = self._whole_steps(results)
        resumable = max(folder.checkpoint_steps(), default=0)
        needed = ranked[:1] + [step for step in ranked if step <= resumable][:1]
        if ranked:
            folder.write_json(folder.best_record, {"step": ranked[0], self._headline.name: results[ranked[0]]})
        elif folder.best_record.exists():
            folder.confirm()
            folder.best_record.unlink(missing_ok=True)
        for path in self._present() - set(map(folder.best_checkpoint, needed)):
            with suppress(OSError):  # The next prune tries again.
                self._remove(path)

    def ranked(self) -> dict[int, float | None]:
        """For rank 0. The result of each step that was evaluated, kept or not, with the best first."""
        results = held_out_results(self._logs.files, self._headline)
        return {step: results[step] for step in self._headline.ranked(results)}

    def _present(self) -> set[AnyPath]:
        return set(self._folder.best.glob("step-*"))

    def _whole_steps(self, evaluated: Iterable[int]) -> list[int]:
        """The folder is listed first, as a bucket would be asked about every step that was ever evaluated."""
        present = self._present()
        return [
            step for step in evaluated if (path := self._folder.best_checkpoint(step)) in present and is_complete(path)
        ]

    def _remove(self, path: AnyPath) -> None:
        if isinstance(path, ObjectPath):
            remove_from_bucket(path, self._folder.confirm)
        else:
            shutil.rmtree(path, ignore_errors=True)

    def _copy(self, source: AnyPath, target: AnyPath) -> None:
        """The copy is a checkpoint only once it is whole."""
        if isinstance(source, Path) and isinstance(target, Path):
            self._remove(draft := target.with_suffix(".draft"))
            shutil.copytree(source, draft)
            draft.rename(target)
            return
        assert isinstance(source, ObjectPath) and isinstance(target, ObjectPath)
        (manifest,) = MARKERS["native"]
        for name in source.files().keys() - {manifest}:
            (source / name).copy_to(target / name)
        put_fenced(target / manifest, (source / manifest).read_bytes(), self._folder.confirm)

    def _kept(self) -> tuple[int, float] | None:
        host_group = comm.world()
        with host_group.raise_on_all_ranks():
            kept = self._folder.best_step() if host_group.rank == 0 else None
        return host_group.exchange(kept)[0]
