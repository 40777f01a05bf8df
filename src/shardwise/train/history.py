"""The record of a run's steps: JSON Lines, TensorBoard, trackers and the plot. Only rank 0 keeps it."""

import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.launch.console import describe, say
from shardwise.train.divergence import Baseline
from shardwise.train.folder import LogFiles
from shardwise.train.logs import Logs
from shardwise.train.settings import Settings
from shardwise.train.trackers import Trackers

_AXES = {"loss": "loss per token", "reward": "mean reward"}


class History:
    def __init__(self, logs: Logs, resumed_step: int, headline: str, settings: Settings) -> None:
        """What an earlier attempt recorded past `resumed_step` is dropped, since those steps will be taken again."""
        self._logs, self._files = logs, (files := logs.files)
        self._headline = headline
        self._last_evaluated = _truncate(files.evaluations, resumed_step if resumed_step else -1)
        self._last_step = _truncate(files.metrics, resumed_step)
        self._board: Any = None
        name = logs.folder.path.resolve().name
        self._trackers = Trackers(files, name, settings, resumed=bool(resumed_step)) if settings.report_to else None
        if settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(files.tensorboard, purge_step=resumed_step + 1 if resumed_step else 0)

    def has_step(self, step: int) -> bool:
        return step <= (self._last_step or 0)

    def has_evaluation(self, step: int) -> bool:
        return self._last_evaluated == step

    def add_step(self, step: int, **values: float) -> None:
        self._add(self._files.metrics, "train", step, values, {})
        self._last_step = step

    def add_evaluation(self, step: int, loss: float, by_source: dict[str, float]) -> None:
        self._add(self._files.evaluations, "eval", step, {"loss": loss}, by_source if len(by_source) > 1 else {})
        self._last_evaluated = step

    def evaluations_since_best(self) -> int:
        losses = list(held_out_losses(self._files).values())
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0

    def sync(self) -> None:
        """Call before a save: a checkpoint that outlived the lines of its steps would leave a gap in them."""
        for path in (self._files.metrics, self._files.evaluations):
            if path.exists():
                with path.open("ab") as file:
                    os.fsync(file.fileno())
        if self._board is not None:
            self._board.flush()
        self._logs.publish()

    def close(self) -> None:
        """A full disk here must not hide the error that ended the run, nor stand between it and its export."""
        if self._trackers is not None:
            self._trackers.close()
        try:
            if self._board is not None:
                self._board.close()
            _plot(self._files, self._headline)
        except OSError as error:
            say(f"Could not finish the logs and the plot in {self._files.path}: {describe(error)}")

    def _add(self, path: Path, section: str, step: int, values: dict[str, float], by_source: dict[str, float]) -> None:
        row = {"step": step, **_for_json(values)} | ({"losses": _for_json(by_source)} if by_source else {})
        with path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        # MLflow takes few characters in a name, and no name that looks like an absolute path.
        labels = [re.sub(r"[^\w.-]+", "_", Path(source).name).strip(".") for source in by_source]
        labels = [label if labels.count(label) == 1 else f"{label}_{at}" for at, label in enumerate(labels, 1)]
        named = values | {f"loss_{label}": loss for label, loss in zip(labels, by_source.values(), strict=True)}
        figures = {f"{section}/{name}": value for name, value in named.items() if math.isfinite(value)}
        if self._trackers is not None:
            self._trackers.log(figures, step)
        if self._board is not None:
            for name, value in figures.items():
                self._board.add_scalar(name, value, step)


def recorded_baseline(files: LogFiles) -> Baseline:
    baseline = Baseline()
    for row, _ in _rows(files.metrics):
        baseline.add(row["step"], row)
    return baseline


def held_out_losses(files: LogFiles) -> dict[int, float]:
    """By step, without that of the model that the run began with."""
    rows = (row for row, _ in _rows(files.evaluations) if row["step"])
    return {row["step"]: math.inf if row["loss"] is None else row["loss"] for row in rows}


def _for_json(values: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def _rows(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each row and the offset of its end, up to the first line that a crash tore."""
    if not path.exists():
        return
    end = 0
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                return
            if not line.endswith(b"\n"):
                return
            end += len(line)
            yield row, end


def _truncate(path: Path, last_step: int) -> int | None:
    """Drop the rows after `last_step`. Return the step of the last one left."""
    kept, size = None, 0
    for row, end in _rows(path):
        if row["step"] > last_step:
            break
        kept, size = row["step"], end
    if path.exists():
        os.truncate(path, size)
    return kept


def _plot(files: LogFiles, name: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for path, label, marker in ((files.metrics, "training", ""), (files.evaluations, "held out", "o")):
        if points := [(row["step"], row[name]) for row, _ in _rows(path) if row[name] is not None]:
            axes.plot(*zip(*points, strict=True), label=label, marker=marker if len(points) > 1 else "o", linewidth=1.2)
    if axes.lines:
        axes.set(xlabel="step", ylabel=_AXES[name])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(files.plots[name], dpi=120)
