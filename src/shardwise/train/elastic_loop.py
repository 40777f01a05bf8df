"""The loop of a run with `--copies`, which goes on when ranks are lost."""

import time
from collections import deque
from contextlib import ExitStack, suppress

import shardwise as sw
from shardwise.checkpoint.live import finish_earlier_saves
from shardwise.elastic import Step
from shardwise.train.loop import Loop

_REMEMBERED_STEPS = 20_000  # Far more than lie between two uploads of the logs.


class ElasticLoop(Loop):
    """Whichever rank is rank 0 keeps the records. `Elastic` counts steps from 0, and a run from 1."""

    _step_began = 0.0

    def _prepare(self) -> None:
        settings, train_state = self._settings, self._train_state
        self._taken: deque[tuple[int, dict[str, float], float, int]] = deque(maxlen=_REMEMBERED_STEPS)
        """What `_report` takes, for the last steps that this rank has seen committed."""
        # With --keep 0, `Elastic` gets no folder to save to, and so none to resume from.
        self._first_step = None if settings.keep or sw.joining() else self._resume()
        self._elastic = sw.Elastic(
            train_state.model,
            train_state.optimizer,
            state=self._state,
            copies=settings.copies,
            checkpoint_dir=self._folder.checkpoints if settings.keep else None,
            keep=max(settings.keep, 1),
            min_ranks=settings.min_ranks,
            max_evictions=settings.max_evictions,
            copies_on_host=settings.copies_on_host or None,
            trainable_only=bool(settings.lora_rank),
            fingerprint=f"{self._recipe.model_fingerprint} {self._recipe.data_fingerprint} {self._recipe.steps}",
        )
        self._checkpoints = self._elastic.checkpoints or self._checkpoints

    def _run(self) -> int:
        settings = self._settings
        with ExitStack() as self._reports:
            result = self._elastic.run(
                self._step,
                steps=self._recipe.steps,
                first_step=self._first_step,
                after_step=self._after,
                on_resize=self._resize,
                on_start=self._start,
                on_finish=lambda step: self._finish(step.index),
            )
        if sw.joining():  # The job ended without it.
            return 0
        if result.reason == "min_ranks":
            self._say(f"Only {result.world_size} of the {settings.min_ranks} ranks of --min-ranks are left.")
        elif result.reason == "memory":
            self._say(f"The run does not fit the {result.world_size} ranks that are left.")
        with suppress(sw.ShardwiseError):  # Nothing is left to do that a lost rank could spoil.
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
        self._lock.acquire(self._host_group)
        while self._taken and self._taken[-1][0] > step.index:
            self._taken.pop()
        if step.rank == 0 and (self._history is None or step.change.from_checkpoint):
            self._take_over(step.index)
            for taken in self._taken:  # The last rank 0 may have missed a step, or not uploaded its last lines.
                self._baseline.add(*taken[:2])
                self._report(*taken)
        if self._history is not None:
            self._logs.publish()  # A rank that has just joined remembers no steps.
        if step.change.from_checkpoint:
            self._mark_sound(step.index - 1)
            self._is_out_of_patience = False
        self._judge(step, step.index)  # The last rank 0 may have died before it wrote that evaluation down.

    def _await_save(self) -> None:
        finish_earlier_saves()  # `Elastic` has started it.

    def _take_over(self, step: int) -> None:
        self._lock.take()  # In a bucket only rank 0 holds it, and this rank may have just become that.
        self._reports.close()
        self._record_start()
        self._open_reports(step, self._reports)

    def _step(self, step: Step) -> None:
        """A commit promises that the step is good, so here the host does wait for its figures."""
        self._profile(step.index + 1)
        self._step_began = time.perf_counter()
        self._check_figures(step.index + 1, self._gradients(step.index + 1, step.rank, step.world_size)())
        if self._train_state.has_overflowed(self._figures["grad_norm"]):
            step.skip()
        self._train_state.adapt_loss_scale()

    def _after(self, step: Step) -> None:
        number = step.index + 1
        self._taken.append((number, self._figures, time.perf_counter() - self._step_began, self._host_group.size))
        self._report(*self._taken[-1])
        if self._history is not None and self._is_save_due(number):
            self._history.sync()
            self._saved_at = number, self._step_began
            step.save()
        self._judge(step, number)
