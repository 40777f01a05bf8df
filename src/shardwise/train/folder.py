"""The folder that `--out` names: whose it is, and what run it holds."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shardwise.checkpoint import Checkpoints
from shardwise.checkpoint.formats import format_in
from shardwise.errors import ShardwiseError

_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What decides a run's result. How it is spread over ranks does not, and may change at any restart."""

    model: str
    model_fingerprint: str
    data: str
    data_fingerprint: str
    steps: int
    fixed: dict[str, Any]  # By option: these decide the order of samples, or what a checkpoint holds.
    adjustable: dict[str, Any]  # By option: these may change when a run is resumed.
    # What a resumed run keeps, though the hub, the date or a default has moved since.
    revision: str | None = None
    template_date: str | None = None
    implied_seq_len: int | None = None
    lr_ceiling: float | None = None
    # What an export needs besides the weights.
    chat_template: str | dict[str, str] | None = None
    stop_tokens: list[int] = field(default_factory=list)
    precision: str = "fp32"  # Version 1 does not say, and this loses nothing.
    export_dtype: str | None = None


@dataclass(frozen=True)
class Record:
    recipe: Recipe
    finished: bool
    last_step: int  # Of a finished run, which may have stopped early.
    version: int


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
        self.trace = self.path / "trace.json"
        self.wandb, self.mlflow = self.path / "wandb", self.path / "mlflow"
        self.tracker_ids = self.path / "trackers.json"
        self.best = self.path / "best-held-out"  # Not "best", which users may have made in a folder of version 1.
        self.best_record = self.best / "best.json"
        self.config = self.path / "resolved-config.yaml"
        self._record = self.path / "run.json"

    @property
    def outputs(self) -> list[Path]:
        """All that a run may write here, besides its record."""
        logs = self.metrics, self.evaluations, *self.plots.values(), self.tensorboard, self.mlflow, self.tracker_ids
        return [self.model, self.adapter, self.checkpoints, self.best, self.config, self.trace, *logs]

    def wrote(self, name: str) -> bool:
        """Whether this folder holds a run, and `name` is one of the files or folders that a run writes in it."""
        if self.path / name not in (self._record, self.wandb, *self.outputs):
            return False
        try:
            return self.record() is not None
        except (ShardwiseError, OSError):
            return False

    def checkpoint(self, step: int) -> Path:
        return Checkpoints(self.checkpoints).path(step)

    def checkpoint_steps(self) -> list[int]:
        """Newest first, without any whose save was cut short."""
        return Checkpoints(self.checkpoints).steps()

    def best_checkpoint(self, step: int) -> Path:
        return self.best / self.checkpoint(step).name

    def best_step(self) -> tuple[int, float] | None:
        """With its held-out loss."""
        if not self.best_record.exists():
            return None
        kept = json.loads(self.best_record.read_text())
        return kept["step"], kept["loss"]

    def check_ours(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ShardwiseError(f"--out {self.path} is a file, not a folder.")
        if self.record() is None and (taken := [path.name for path in self.outputs if self._is_taken(path)]):
            raise self.refusal(f"holds {', '.join(taken)}, which no run of `shardwise train` is on record for")

    def _is_taken(self, path: Path) -> bool:
        """A run takes the lock of its checkpoints before it writes its record, and may be killed in between."""
        if path == self.checkpoints and path.is_dir():
            return any(not name.startswith(".shardwise-") for name in os.listdir(path))
        return os.path.lexists(path)

    def write_record(self, recipe: Recipe, *, finished_at: int | None = None) -> None:
        record = {"version": _VERSION, "shardwise_run": asdict(recipe), "finished": finished_at is not None}
        replace_text(self._record, json.dumps(record | {"last_step": finished_at}, indent=2) + "\n")

    def record(self) -> Record | None:
        if not os.path.lexists(self._record):
            return None
        try:
            fields = json.loads(self._record.read_text())
            if (version := fields.get("version", 1)) > _VERSION and "shardwise_run" in fields:
                raise ShardwiseError(f"{self.path} holds a run of a later release. Upgrade Shardwise to go on with it.")
            recipe = Recipe(**fields["shardwise_run"])
            finished = fields["finished"] and self.model.is_dir()
            return Record(recipe, finished, fields.get("last_step") or recipe.steps, version)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self.refusal("holds a run.json that is damaged or belongs to another program") from None

    def binding_record(self) -> Record | None:
        """An attempt that left nothing to resume or to lose binds nobody."""
        record, has_saves = self.record(), any(self.checkpoints.glob("step-????????/[!.]*"))
        return record if record and (record.finished or has_saves or self.best_step()) else None

    def refusal(self, reason: str) -> ShardwiseError:
        return ShardwiseError(f"{self.path} {reason}. Choose another --out to start a new run.")


def is_complete(checkpoint: Path) -> bool:
    return checkpoint.is_dir() and format_in(checkpoint) is not None


def replace_text(path: Path, text: str) -> None:
    """A crash leaves the old text or the new."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
