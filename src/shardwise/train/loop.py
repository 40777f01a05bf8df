"""One rank's part in a run, from resuming to the exported model."""

import math
import signal
import time
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
import yaml

import shardwise as sw
from shardwise import comm
from shardwise.checkpoint.storage import Lock
from shardwise.diagnosis.recorder import recorder
from shardwise.engine import origin_of_nan
from shardwise.launch.console import say
from shardwise.launch.signals import STOP_SIGNALS, StopRequest
from shardwise.train.best import Best
from shardwise.train.divergence import Baseline, diverged
from shardwise.train.exporting import write_export
from shardwise.train.folder import Recipe, RunFolder
from shardwise.train.history import History, recorded_baseline
from shardwise.train.job import BaseJob
from shardwise.train.logs import logs_of
from shardwise.train.profiling import StepProfiler
from shardwise.train.progress import Progress
from shardwise.train.train_state import ReadFigures


class Loop:
    """Making one is collective. Rank 0 alone writes the record, and has a history and a progress bar."""

    def __init__(self, job: BaseJob, recipe: Recipe, device: torch.device, lock: Lock) -> None:
        self._job = job
        self._settings = job.settings
        self._device = device
        self._lock = lock
        self._folder = RunFolder(job.settings.out, lock.confirm)
        self._logs = logs_of(self._folder)
        self._train_state, self._objective = job.start(device)
        self._headline, scaler = self._objective.headline, self._train_state.scaler
        self._state = {**self._objective.state, **({"scaler": scaler} if scaler.is_enabled() else {})}
        self._checkpoints = sw.Checkpoints(self._folder.checkpoints, keep=max(job.settings.keep, 1))
        self._saving: Future[None] | None = None
        self._saved_at = 0, time.perf_counter()
        """The step and the time of the last save."""
        self._baseline = Baseline()
        self._recipe = replace(recipe, precision=self._train_state.precision, export_dtype=job.settings.export_dtype)
        self._best = Best(self._logs, self._train_state, self._headline, trainable_only=bool(job.settings.lora_rank))
        self._is_out_of_patience = False
        self._stop = StopRequest(on_second=_die)
        self._history: History | None = None
        self._progress: Progress | None = None
        self._profiler: StepProfiler | None = None
        self._figures: dict[str, float] = {}
        self._unsettled: tuple[int, ReadFigures, comm.Stopwatch] | None = None
        """The last step, if its figures have not been read yet."""
        self._prepare()
        self._mark_sound(-1)

    @property
    def _host_group(self) -> comm.HostGroup:
        """Never kept, as the ranks may change between steps."""
        return comm.world()

    def run(self) -> int:
        """Return 0, or 128 + the signal that stopped the run."""
        try:
            return self._run()
        finally:
            if self._saving is not None:  # It must end while the folder is still this run's.
                wait([self._saving])
            self._checkpoints.release()
            self._logs.discard()
            self._objective.close()

    def _prepare(self) -> None:
        """Collective."""

    def _run(self) -> int:
        step = recorder.step = self._resume()
        with self._stop, ExitStack() as reports:
            with self._host_group.raise_on_all_ranks():
                if self._host_group.rank == 0:
                    self._record_start()
                    self._introduce(step)
                    self._open_reports(step, reports)
            step, stopped_by = self._train(step)
            if not stopped_by:
                self._finish(step)
            reports.close()
            self._conclude(step, is_finished=not stopped_by)
        return 128 + stopped_by if stopped_by else 0

    def _resume(self) -> int:
        """What --keep says does not matter to the checkpoints that exist."""
        model, optimizer, is_lora = self._train_state.model, self._train_state.optimizer, bool(self._settings.lora_rank)
        if not self._host_group.exchange(bool(self._settings.keep) or self._folder.checkpoints.exists())[0]:
            return 0
        resumed = self._checkpoints.resume(model, optimizer, state=self._state, trainable_only=is_lora)
        self._saved_at = resumed.step if resumed else 0, time.perf_counter()
        return self._saved_at[0]

    def _record_start(self) -> None:
        self._folder.write_record(self._recipe)
        self._folder.write_text(
            self._folder.config, yaml.safe_dump(self._settings.as_config(), sort_keys=False, allow_unicode=True)
        )

    def _conclude(self, step: int, *, is_finished: bool) -> None:
        if is_finished:
            if step < self._recipe.steps:
                self._say(f"Stopping at step {step}: --patience {self._settings.patience} has run out.")
            self._say(f"Finished. The model is in {self._folder.model}")
        else:
            again = "Run the same command to carry on." if self._settings.keep else "With --keep 0 nothing is saved."
            self._say(f"Stopped after step {step}. {again}")
        self._host_group.barrier()  # Under torchrun, the first rank to exit with a code other than 0 ends the rest.

    def _introduce(self, step: int) -> None:
        train_state, total, ranks = self._train_state, self._recipe.steps, self._host_group.size
        where = f"{ranks} {self._device.type} rank{'s' * (ranks > 1)}"
        say(
            f"Training {train_state.trainable:,} of {train_state.parameters:,} parameters for {total:,} steps, "
            f"on {where} in {train_state.precision}, with {'packed' if train_state.packs else 'padded'} sequences."
        )
        if train_state.quantized:
            is_little = 2 * train_state.quantized < train_state.parameters
            rest = " Embeddings, the head and experts that have adapters are not. See --lora-targets." * is_little
            say(f"{train_state.quantized:,} parameters are kept as NF4.{rest}")
        if train_state.float8_layers:
            emulated = " The CPU emulates that, which rounds alike and saves no time." * (self._device.type == "cpu")
            say(f"{train_state.float8_layers:,} linear layers compute in float8.{emulated}")
        if step:
            say(f"Resuming from step {step}.")

    def _open_reports(self, step: int, reports: ExitStack) -> None:
        self._logs.open()
        reports.callback(self._logs.close)
        self._history = History(self._logs, step, self._headline, self._settings)
        reports.callback(self._history.close)
        self._logs.publish()  # The lines that were dropped must go before the weights that they stand for.
        if self._settings.keeps_best:
            self._best.adopt()
        self._best.prune()
        self._baseline = recorded_baseline(self._logs.files)
        self._progress = Progress(step, self._recipe.steps, self._headline.name, self._device)
        reports.callback(self._progress.close)
        if self._settings.profile:
            self._profiler = StepProfiler(self._logs.files.trace, self._folder.path, step, self._recipe.steps)
            reports.callback(self._profiler.close)

    def _train(self, step: int) -> tuple[int, int]:
        """Return the last step taken, and the signal that stopped the run, or 0.

        A GPU is given each step before the figures of the one before are read, so that it never waits for the host.
        """
        stopped_by, runs_ahead = 0, self._device.type != "cpu" and self._objective.can_run_ahead
        self._evaluate_if_due(step)
        while step < self._recipe.steps and not stopped_by and not self._is_out_of_patience:
            step += 1
            self._profile(step)
            stopwatch = comm.Stopwatch(self._device)
            read = self._gradients(step, self._host_group.rank, self._host_group.size)
            self._train_state.update()
            stopwatch.stop()
            self._settle()
            self._unsettled = step, read, stopwatch
            if not runs_ahead:
                self._settle()
            stopped_by = self._after_step(step)
        if self._is_out_of_patience:
            self._save(step)
        self._await_save()
        return step, stopped_by

    def _gradients(self, step: int, rank: int, world_size: int) -> ReadFigures:
        """All of a step, counted from 1, but its update. It can be called again, on other ranks too."""
        self._train_state.set_rate(self._lr_at(step))
        # Dropout then repeats after a resume, with no generator state to save.
        torch.manual_seed(int(np.random.SeedSequence([self._settings.seed, step, rank]).generate_state(1)[0]))
        return self._objective.gradients(step, rank, world_size)

    def _profile(self, step: int) -> None:
        if self._profiler is not None:
            self._profiler.before_step(step)

    def _lr_at(self, step: int) -> float:
        return self._settings.lr_at(step, self._recipe.steps, self._recipe.lr_ceiling)

    def _settle(self) -> None:
        """Collective. Judge and report the last step. Until then, nothing may be saved, evaluated or exported."""
        if self._unsettled is not None:
            (step, read, stopwatch), self._unsettled = self._unsettled, None
            self._check_figures(step, read())
            self._report(step, self._figures, stopwatch.seconds(), self._host_group.size)

    def _check_figures(self, step: int, figures: dict[str, float]) -> None:
        loss, grad_norm = figures.pop("loss"), figures.pop("grad_norm")
        self._refuse_divergence(step, loss, grad_norm)
        self._figures = {"loss": loss, "grad_norm": grad_norm, "lr": self._lr_at(step), **figures}
        self._baseline.add(step, self._figures)
        if math.isfinite(grad_norm) and self._objective.is_sound(self._figures, self._baseline):
            self._mark_sound(step - 1)

    def _mark_sound(self, step: int) -> None:
        self._sound_step = step
        self._checkpoints.mark_sound(step)

    def _after_step(self, step: int) -> int:
        """Save and evaluate. Return the signal that stops the run, or 0."""
        # A signal or a timer reaches each rank at its own moment. All act on it here, after the same step.
        asked = [self._stop.signal == number for number in STOP_SIGNALS]
        has_ended = self._saving is not None and self._saving.done()
        due, ended, *votes = self._host_group.sum([self._is_save_due(step), has_ended, *asked])
        stopped_by = next((number for number, vote in zip(STOP_SIGNALS, votes, strict=True) if vote), 0)
        if step == self._recipe.steps:  # Only the export is left, and a stop now could cost the model.
            stopped_by = 0
        if ended:
            self._await_save()
        if due or stopped_by or step == self._recipe.steps:
            self._settle()
            self._save(step)
        if not stopped_by:
            self._evaluate_if_due(step)
        return stopped_by

    def _is_save_due(self, step: int) -> bool:
        """Clocks differ, so the ranks must agree on the answer before they act on it."""
        if self._settings.save_every:
            return step % self._settings.save_every == 0
        return time.perf_counter() - self._saved_at[1] >= 60 * self._settings.save_minutes

    def _save(self, step: int) -> None:
        """Start a save in the background, after the one before has ended."""
        if not self._settings.keep or step == self._saved_at[0]:
            return
        if self._history is not None:
            self._history.sync()
        self._await_save()
        self._saving = self._checkpoints.save(
            step,
            self._train_state.model,
            self._train_state.optimizer,
            state=self._state,
            extra={"step": step},
            trainable_only=bool(self._settings.lora_rank),
            wait=False,
        )
        self._saved_at = step, time.perf_counter()

    def _await_save(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def _report(self, step: int, figures: dict[str, Any], seconds: float, world_size: int) -> None:
        if self._history is not None and self._progress is not None and not self._history.has_step(step):
            self._logs.before_step()
            figures = dict(figures)
            if "seconds_at_peak" in figures:
                figures["mfu"] = figures.pop("seconds_at_peak") / seconds
            if loads := figures.pop("expert_load", None):
                self._history.add_loads(step, loads)
            completions = self._objective.completions(step)
            self._history.add_step(step, completions, **figures, seconds=seconds, world_size=world_size)
            self._progress.advance(step, figures[self._headline.name], figures["tokens"] / seconds, figures.get("mfu"))
            if warning := self._objective.warning(step, self._baseline):
                self._say(warning)

    def _refuse_divergence(self, step: int, loss: float, grad_norm: float) -> None:
        if math.isfinite(loss) and self._train_state.has_overflowed(grad_norm):
            self._say(f"Step {step} overflowed in fp16, so it made no update, and the loss scale was lowered.")
        elif not (math.isfinite(loss) and math.isfinite(grad_norm)):
            origin = origin_of_nan(self._train_state.model)
            self._give_up(f"at step {step}: the loss is {loss:g} and the gradient norm {grad_norm:g}", origin)

    def _give_up(self, symptom: str, origin: str = "") -> NoReturn:
        """Collective. Leave the folder so that a lower rate can go on from the last checkpoint that could train."""
        self._await_save()
        with self._host_group.raise_on_all_ranks():
            if self._host_group.rank == 0:
                retired, steps = self._checkpoints.retire_unproven(), self._checkpoints.steps()
                suspect, fp16 = bool(steps) and steps[0] > self._sound_step, self._train_state.scaler.is_enabled()
                left = list(map(self._checkpoints.path, steps))
                raise diverged(symptom, origin, retired=retired, left=left, suspect=suspect, fp16=fp16)
        raise AssertionError("Rank 0's error is raised on all ranks.")

    def _evaluate_if_due(self, step: int) -> None:
        every = self._settings.eval_every
        if not self._objective.has_held_out or not (step in (0, self._recipe.steps) or (every and step % every == 0)):
            return
        self._settle()
        history, patience = self._history, self._settings.patience
        if not any(self._host_group.exchange(history is not None and history.has_evaluation(step))):
            self._evaluate(step)
        if patience:
            waited = history.evaluations_since_best() if history is not None else 0
            self._is_out_of_patience = max(self._host_group.exchange(waited)) >= patience

    def _evaluate(self, step: int) -> None:
        evaluation, name = self._objective.evaluate(step), self._headline.name
        result, by_source = evaluation.figures[name], evaluation.by_source
        if step and self._settings.keeps_best:  # Before its line is written, after which it is not done again.
            self._await_save()
            self._best.offer(step, result)
        if self._history is not None:
            self._history.add_evaluation(step, evaluation)
            if self._settings.keeps_best or self._settings.copies > 1:  # The next rank 0 goes by this line.
                self._history.sync()
            if self._settings.keeps_best:
                self._best.prune()
        parts = ", ".join(f"{source} {value:.4f}" for source, value in by_source.items())
        self._say(f"Held-out {name} at step {step}: {result:.4f}" + (f" ({parts})" if len(by_source) > 1 else ""))

    def _finish(self, step: int) -> None:
        """Collective. Export the model, unless training has ruined it. It can be called again, on other ranks too."""
        settings, folder = self._settings, self._folder
        if self._profiler is not None:
            self._profiler.close()
        self._lock.acquire(self._host_group)
        baseline = Baseline(**self._host_group.exchange(vars(self._baseline))[0])
        if symptom := self._objective.symptom(baseline):
            self._give_up(f"by step {step}: {symptom}")
        with self._host_group.raise_on_all_ranks():
            if futility := self._objective.futility(baseline):
                raise sw.ShardwiseError(futility)
        if settings.keeps_best:
            self._restore_best()
        adapter = folder.adapter if settings.lora_rank else None
        write_export(
            self._train_state.model, self._job.pretrained.tokenizer, folder.model, adapter, settings.export_dtype
        )
        with self._host_group.raise_on_all_ranks():
            if self._history is not None:
                if settings.keep:
                    self._mark_sound(step)
                    self._checkpoints.prune()
                self._best.prune()
                self._history.sync()  # No later start would add the lines that a finished run lacks.
                folder.write_record(self._recipe, finished_at=step)

    def _restore_best(self) -> None:
        if not (kept := self._best.restore()) or self._history is None:
            return
        (step, result), headline = kept, self._headline
        merit = f"the {headline.best} held-out {headline.name}"
        self._say(f"Exporting step {step}, which of those kept has {merit}, {result:.4f}.")
        if headline.cost(best := next(iter(self._best.ranked().values()))) < headline.cost(result):
            self._say(f"A step from before --keep-best was given had {best:.4f}, and was not kept.")

    def _say(self, text: str) -> None:
        if self._progress is not None:
            self._progress.say(text)


def _die() -> None:
    """Not by an exception, which would wait for the background save. Checkpoints are whole or absent anyway."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)
