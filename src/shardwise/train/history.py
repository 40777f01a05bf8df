"""The record of a run's steps: JSON Lines, TensorBoard, trackers and the plot. Only rank 0 keeps it."""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shardwise.launch.console import describe, say
from shardwise.train.divergence import Baseline
from shardwise.train.evaluation import Evaluation, Headline
from shardwise.train.folder import LogFiles
from shardwise.train.logs import Logs
from shardwise.train.settings import Settings
from shardwise.train.trackers import Trackers

# Some readers end a line at these, a terminal obeys them, or UTF-8 cannot hold them. JSON escapes those below a space.
_UNSAFE = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LOADS_PER_STEP = 256


class History:
    def __init__(self, logs: Logs, resumed_step: int, headline: Headline, settings: Settings) -> None:
        """What an earlier attempt recorded past `resumed_step` is dropped, since those steps will be taken again."""
        self._logs, self._files = logs, (files := logs.files)
        self._headline = headline
        self._last_evaluated = _truncate(files.evaluations, resumed_step if resumed_step else -1)
        self._last_step = _truncate(files.metrics, resumed_step)
        # Completions are written before the line of their figures, and so are whole only if that line is there.
        _truncate(files.completions, self._last_step or 0)
        _truncate(files.expert_load, self._last_step or 0)
        _truncate(files.held_out_completions, -1 if self._last_evaluated is None else self._last_evaluated)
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

    def add_step(self, step: int, completions: Sequence[dict[str, Any]] = (), /, **values: float) -> None:
        _append_rows(self._files.completions, step, completions)
        self._add(self._files.metrics, "train", step, values, {})
        self._last_step = step

    def add_loads(self, step: int, loads: dict[str, list[int]]) -> None:
        """Call before `add_step`. A model with many experts leaves out steps, so that its log grows no faster."""
        if (step - 1) % math.ceil(sum(map(len, loads.values())) / _LOADS_PER_STEP) == 0:
            _append_rows(self._files.expert_load, step, [{"layers": loads}])

    def add_evaluation(self, step: int, evaluation: Evaluation) -> None:
        _append_rows(self._files.held_out_completions, step, evaluation.completions)
        by_source = evaluation.by_source if len(evaluation.by_source) > 1 else {}
        self._add(self._files.evaluations, "eval", step, evaluation.figures, by_source)
        self._last_evaluated = step

    def evaluations_since_best(self) -> int:
        results = held_out_results(self._files, self._headline)
        return sum(step > best for best in self._headline.ranked(results)[:1] for step in results)

    def sync(self) -> None:
        """Call before a save: a checkpoint that outlived the lines of its steps would leave a gap in them."""
        for path in self._files.lines:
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
        headline = self._headline
        row = {"step": step, **_for_json(values)} | ({headline.plural: _for_json(by_source)} if by_source else {})
        with path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        labels = [_label(Path(source).name) for source in by_source]
        labels = [label if labels.count(label) == 1 else f"{label}_{at}" for at, label in enumerate(labels, 1)]
        named = {"/".join(map(_label, name.split("/", 1))): value for name, value in values.items()}
        named |= {f"{headline.name}_{label}": each for label, each in zip(labels, by_source.values(), strict=True)}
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


def held_out_results(files: LogFiles, headline: Headline) -> dict[int, float | None]:
    """By step, without that of the model that the run began with."""
    return {row["step"]: row[headline.name] for row, _ in _rows(files.evaluations) if row["step"]}


def _append_rows(path: Path, step: int, rows: Sequence[dict[str, Any]]) -> None:
    """Text in any script stays readable, and comes back as it was."""
    if rows:
        lines = (json.dumps({"step": step, **row}, ensure_ascii=False) + "\n" for row in rows)
        with path.open("ab") as file:
            file.write(_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", "".join(lines)).encode())


def _label(name: str) -> str:
    """MLflow takes few characters in a name, and no name that looks like an absolute path."""
    return re.sub(r"[^\w.-]+", "_", name).strip(".")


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


def _plot(files: LogFiles, headline: Headline) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    name = headline.name
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for path, label, marker in ((files.metrics, "training", ""), (files.evaluations, "held out", "o")):
        if points := [(row["step"], row[name]) for row, _ in _rows(path) if row[name] is not None]:
            axes.plot(*zip(*points, strict=True), label=label, marker=marker if len(points) > 1 else "o", linewidth=1.2)
    if axes.lines:
        axes.set(xlabel="step", ylabel=headline.axis)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(files.plots[name], dpi=120)
