"""The folder that `--out` names: whose it is, what run it holds, and whether a command may carry that run on."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from shardwise.errors import ShardwiseError


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What decides a run's result. How it is spread over ranks does not, and may change at any restart."""

    model: str
    model_fingerprint: str
    data: str
    data_fingerprint: str
    steps: int
    fixed: dict[str, Any]  # By option: these decide the order of samples or the parameters trained.
    adjustable: dict[str, Any]  # By option: these may change when a run is resumed.


@dataclass(frozen=True)
class Verdict:
    finished: bool
    notes: list[str]


class RunFolder:
    """Nothing but the names below is ever written or removed here, and only once `run.json` shows they are ours."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.evaluations = self.path / "eval.jsonl"
        self.plots = {name: self.path / f"{name}.png" for name in ("loss", "reward")}
        self.tensorboard = self.path / "tensorboard"
        self._record = self.path / "run.json"

    @property
    def outputs(self) -> list[Path]:
        """All that a run may write here, besides its record."""
        logs = self.metrics, self.evaluations, *self.plots.values(), self.tensorboard
        return [self.model, self.adapter, self.checkpoints, *logs]

    def wrote(self, name: str) -> bool:
        """Whether this folder holds a run, and `name` is one of the files or folders that a run writes in it."""
        if self.path / name not in (self._record, *self.outputs):
            return False
        try:
            return self._read() is not None
        except (ShardwiseError, OSError):
            return False

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def checkpoint_steps(self) -> list[int]:
        """Newest first."""
        names = os.listdir(self.checkpoints) if self.checkpoints.is_dir() else []
        return sorted((int(name[5:]) for name in names if re.fullmatch(r"step-[0-9]{8}", name)), reverse=True)

    def check_ours(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ShardwiseError(f"--out {self.path} is a file, not a folder.")
        if self._read() is None and (taken := [path.name for path in self.outputs if os.path.lexists(path)]):
            raise self._refusal(f"holds {', '.join(taken)}, which no run of `shardwise train` is on record for")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its holder dies, so a killed run never blocks the next."""
        self.check_ours()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".shardwise.lock").acquire(timeout=0)
        except Timeout:
            raise self._refusal("is in use by a run that is still going") from None
        with held:
            yield

    def review(self, recipe: Recipe) -> Verdict:
        """Raise unless `recipe` can be run here without losing anything. Changes nothing."""
        record, saved = self._read(), self.checkpoint_steps()
        if record is None:
            return Verdict(False, [])
        before, finished = record
        finished = finished and self.model.is_dir()
        if not saved and not finished:
            return Verdict(False, [])  # An attempt that left nothing to resume binds nobody.

        if before.model_fingerprint != recipe.model_fingerprint:
            raise self._refusal(f"holds a run of another model ({before.model}, as it was then)")
        if changes := _changes(before.fixed, recipe.fixed):
            raise self._refusal(f"holds a run with other settings ({changes})")
        if before.data_fingerprint != recipe.data_fingerprint:
            raise self._refusal(
                f"holds a run on other data ({before.data}, as it was then), or with another --seq-len or held-out part"
            )
        reached = max([*saved, before.steps if finished else 0])
        if reached > recipe.steps:
            raise self._refusal(f"holds a run that is already at step {reached}, past the {recipe.steps} asked for")
        if reached == recipe.steps and (changes := _changes(before.adjustable, recipe.adjustable)):
            raise self._refusal(f"holds a run that took all its steps with other settings ({changes})")
        if finished and before.steps == recipe.steps:
            return Verdict(True, [f"This run is already finished, at step {reached}. Its model is in {self.model}"])
        if not saved:
            raise self._refusal("holds a finished run with no checkpoint to carry on from")
        changes = _changes({"steps": before.steps, **before.adjustable}, {"steps": recipe.steps, **recipe.adjustable})
        return Verdict(False, [f"Settings have changed since this run last went: {changes}."] if changes else [])

    def record(self, recipe: Recipe, *, finished: bool) -> None:
        replace_text(self._record, json.dumps({"shardwise_run": asdict(recipe), "finished": finished}, indent=2) + "\n")

    def _read(self) -> tuple[Recipe, bool] | None:
        if not os.path.lexists(self._record):
            return None
        try:
            record = json.loads(self._record.read_text())
            return Recipe(**record["shardwise_run"]), record["finished"]
        except (ValueError, KeyError, TypeError):
            raise self._refusal("holds a run.json that is damaged or belongs to another program") from None

    def _refusal(self, reason: str) -> ShardwiseError:
        return ShardwiseError(f"{self.path} {reason}. Choose another --out to start a new run.")


def _changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    return "; ".join(
        f"{key} was {before.get(key)}, now {value}" for key, value in now.items() if before.get(key) != value
    )


def replace_text(path: Path, text: str) -> None:
    """A crash leaves the old text or the new."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
