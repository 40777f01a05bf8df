"""The record of a run's steps: JSON Lines, TensorBoard and the plot. Only rank 0 keeps it."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.launch.console import describe, say
from shardwise.train.folder import RunFolder

_AXES = {"loss": "loss per token", "reward": "mean reward"}


class History:
    def __init__(self, folder: RunFolder, resumed_step: int, headline: str, *, tensorboard: bool) -> None:
        """What an earlier attempt recorded past `resumed_step` is dropped, since those steps will be taken again."""
        self._folder = folder
        self._headline = headline
        self._last_evaluated = _truncate(folder.evaluations, resumed_step if resumed_step else -1)
        self._last_step = _truncate(folder.metrics, resumed_step)
        self._board: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(folder.tensorboard, purge_step=resumed_step + 1 if resumed_step else 0)

    def has_step(self, step: int) -> bool:
        return self._last_step == step

    def has_evaluation(self, step: int) -> bool:
        return self._last_evaluated == step

    def add_step(self, step: int, **values: float) -> None:
        self._add(self._folder.metrics, "train", step, values)
        self._last_step = step

    def add_evaluation(self, step: int, loss: float) -> None:
        self._add(self._folder.evaluations, "eval", step, {"loss": loss})
        self._last_evaluated = step

    def sync(self) -> None:
        """Call before a save: a checkpoint that outlived the lines of its steps would leave a gap in them."""
        for path in (self._folder.metrics, self._folder.evaluations):
            if path.exists():
                with path.open("ab") as file:
                    os.fsync(file.fileno())
        if self._board is not None:
            self._board.flush()

    def close(self) -> None:
        """A full disk here must not hide the error that ended the run, nor stand between it and its export."""
        try:
            if self._board is not None:
                self._board.close()
            _plot(self._folder, self._headline)
        except OSError as error:
            say(f"Could not finish the logs and the plot in {self._folder.path}: {describe(error)}")

    def _add(self, path: Path, section: str, step: int, values: dict[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        with path.open("a") as file:  # JSON has no NaN or infinity; they are written as null.
            file.write(json.dumps({"step": step, **dict.fromkeys(values), **finite}) + "\n")
        if self._board is not None:
            for name, value in finite.items():
                self._board.add_scalar(f"{section}/{name}", value, step)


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


def _plot(folder: RunFolder, name: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for path, label, marker in ((folder.metrics, "training", ""), (folder.evaluations, "held out", "o")):
        if points := [(row["step"], row[name]) for row, _ in _rows(path) if row[name] is not None]:
            axes.plot(*zip(*points, strict=True), label=label, marker=marker if len(points) > 1 else "o", linewidth=1.2)
    if axes.lines:
        axes.set(xlabel="step", ylabel=_AXES[name])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(folder.plots[name], dpi=120)
