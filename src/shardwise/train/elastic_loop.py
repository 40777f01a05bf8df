"""The loop of a run with `--copies`, which goes on when ranks are lost."""

from contextlib import ExitStack, suppress

import shardwise as sw
from shardwise.elastic import Step
from shardwise.train.loop import Loop


class ElasticLoop(Loop):
    """Whichever rank is rank 0 keeps the records. `Elastic` counts steps from 0, and a run from 1."""

    _taken: tuple[int, dict[str, float]] = 0, {}
    """The last step that this rank has seen committed, with its figures."""

    def run(self) -> int:
        settings, learner = self._settings, self._learner
        elastic = sw.Elastic(
            learner.model,
            learner.optimizer,
            state=self._checkpoints.state,
            copies=settings.copies,
            checkpoint_dir=self._folder.checkpoints if settings.keep else None,
            keep=max(settings.keep, 1),
            min_ranks=settings.min_ranks,
            copies_on_host=settings.copies_on_host or None,
            trainable_only=bool(settings.lora_rank),
        )
        self._has_lock = self._team.rank == 0 and not sw.joining()
        if self._has_lock:
            self._record_start()
        with ExitStack() as self._lock:
            with ExitStack() as self._reports:
                result = elastic.run(
                    self._step,
                    steps=self._recipe.steps,
                    after_step=self._after,
                    on_resize=self._resize,
                    on_start=self._start,
                )
            if result.reason == "min_ranks":
                self._say(f"Only {result.world_size} of the {settings.min_ranks} ranks of --min-ranks are left.")
            elif result.reason == "memory":
                self._say(f"The run does not fit the {result.world_size} ranks that are left.")
            self._conclude(result.step, is_finished=result.reason in ("finished", "stopped"))
        return result.exit_code

    def _start(self, step: Step) -> None:
        if step.rank == 0 and self._history is None:
            self._introduce(step.index)
            self._take_over(step.index)
        self._judge(step, step.index)

    def _judge(self, step: Step, number: int) -> None:
        self._evaluate_if_due(number)
        if self._is_out_of_patience:
            step.stop()

    def _resize(self, step: Step) -> None:
        assert step.change is not None
        if step.rank == 0 and (self._history is None or step.change.from_checkpoint):
            self._take_over(step.index)
            if self._taken[0] == step.index and not step.change.from_checkpoint:  # The last rank 0 may have missed it.
                self._figures = self._taken[1]
                self._report(step.index)

    def _take_over(self, step: int) -> None:
        self._reports.close()
        self._open_reports(step, self._reports)

    def _step(self, step: Step) -> None:
        self._gradients(step.index + 1, step.rank, step.world_size)
        if self._learner.has_overflowed(self._figures["grad_norm"]):
            step.skip()
        self._learner.scaler.update()

    def _after(self, step: Step) -> None:
        number = step.index + 1
        self._taken = number, self._figures
        self._report(number)
        if step.rank == 0 and not self._has_lock:
            with suppress(sw.ShardwiseError):  # A frozen rank holds it until it is killed.
                self._lock.enter_context(self._folder.locked())
                self._has_lock = True
        if self._history is not None and self._checkpoints.due(number):
            self._history.sync()
            self._checkpoints.note_saved(number)
            step.save()
        self._judge(step, number)
