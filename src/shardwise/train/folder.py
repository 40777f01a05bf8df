"""The folder that `--out` names: whose it is, and what run it holds."""

import json
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shardwise.checkpoint import Checkpoints
from shardwise.checkpoint.formats import format_in
from shardwise.errors import ConflictError, ShardwiseError
from shardwise.object_store import AnyPath, ObjectPath, StoreError, Version
from shardwise.train.locations import exists, location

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


class LogFiles:
    """The files that grow while a run goes on, or that libraries write, in the folder `path` of this host."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.evaluations = path / "eval.jsonl"
        # Not "completions.jsonl", which may well be the name of a user's data in the same folder.
        self.completions = path / "sampled-completions.jsonl"
        self.held_out_completions = path / "eval-completions.jsonl"
        self.expert_load = path / "expert-load.jsonl"
        self.lines = self.completions, self.held_out_completions, self.expert_load, self.metrics, self.evaluations
        """The JSON Lines, in the order in which they must reach the disk or the bucket."""
        self.plots = {name: path / f"{name}.png" for name in ("loss", "reward")}
        self.tensorboard = path / "tensorboard"
        self.trace = path / "trace.json"
        self.wandb, self.mlflow = path / "wandb", path / "mlflow"
        self.tracker_ids = path / "trackers.json"


class RunFolder:
    """Nothing but its `names` is ever written or removed here, and only once `run.json` shows they are ours."""

    def __init__(self, path: str, confirm: Callable[[], None] = lambda: None) -> None:
        """`path` may be a URL. A job that writes gives `confirm`, which raises once another job has the folder."""
        self.path, self.confirm = location(path), confirm
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.checkpoints = self.path / "checkpoints"
        self.best = self.path / "best-held-out"  # Not "best", which users may have made in a folder of version 1.
        self.best_record = self.best / "best.json"
        self.config = self.path / "resolved-config.yaml"
        self._record = self.path / "run.json"

    @property
    def outputs(self) -> list[AnyPath]:
        """All that a run may write here, besides its record and the folder that W&B shares between programs."""
        logs = LogFiles(Path())
        files = logs.trace, *logs.lines, *logs.plots.values(), logs.tensorboard, logs.mlflow
        named = (self.path / file.name for file in (*files, logs.tracker_ids))
        return [self.model, self.adapter, self.checkpoints, self.best, self.config, *named]

    @property
    def names(self) -> set[str]:
        """Of all the files and folders that a run writes here."""
        return {path.name for path in (self._record, LogFiles(Path()).wandb, *self.outputs)}

    def holds_run(self) -> bool:
        try:
            return self.record() is not None
        except StoreError:
            raise
        except (ShardwiseError, OSError):
            return False

    def checkpoint(self, step: int) -> AnyPath:
        return Checkpoints(self.checkpoints).path(step)

    def checkpoint_steps(self) -> list[int]:
        """Newest first, without any whose save was cut short."""
        return Checkpoints(self.checkpoints).steps()

    def best_checkpoint(self, step: int) -> AnyPath:
        return self.best / self.checkpoint(step).name

    def best_step(self) -> tuple[int, float] | None:
        """With its held-out loss or reward."""
        if not self.best_record.exists():
            return None
        kept = json.loads(self.best_record.read_text())
        return kept["step"], kept["loss" if "loss" in kept else "reward"]

    def check_ours(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ShardwiseError(f"--out {self.path} is a file, not a folder.")
        if self.record() is None and (taken := self._taken_names()):
            raise self.refusal(f"holds {', '.join(taken)}, which no run of `shardwise train` is on record for")

    def _taken_names(self) -> list[str]:
        outputs = self.outputs
        if isinstance(self.path, ObjectPath):  # One listing, in place of requests for each name.
            present = set(self.path.iterdir())
            outputs = [path for path in outputs if path in present]
        return [path.name for path in outputs if self._is_taken(path)]

    def _is_taken(self, path: AnyPath) -> bool:
        """A run takes the lock of its checkpoints before it writes its record, and may be killed in between."""
        if path == self.checkpoints and path.is_dir():
            return any(not each.name.startswith(".shardwise-") for each in path.iterdir())
        return exists(path)

    def write_text(self, path: AnyPath, text: str) -> None:
        """A crash leaves the old text or the new."""
        if isinstance(path, ObjectPath):
            put_fenced(path, text.encode(), self.confirm)
        else:
            replace_text(path, text)

    def write_json(self, path: AnyPath, fields: dict[str, Any], indent: int | None = None) -> None:
        # On S3 equal bytes have equal versions, so a replaced job's condition would hold again.
        stamp = {"stamp": secrets.token_hex(8)} if isinstance(path, ObjectPath) else {}
        self.write_text(path, json.dumps(fields | stamp, indent=indent) + "\n")

    def write_record(self, recipe: Recipe, *, finished_at: int | None = None) -> None:
        record = {"version": _VERSION, "shardwise_run": asdict(recipe), "finished": finished_at is not None}
        self.write_json(self._record, record | {"last_step": finished_at}, indent=2)

    def record(self) -> Record | None:
        if not exists(self._record):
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
        record = self.record()
        return record if record and (record.finished or self._has_saves() or self.best_step()) else None

    def _has_saves(self) -> bool:
        if isinstance(self.checkpoints, ObjectPath):  # There a save that was cut short has the name of a whole one.
            return bool(self.checkpoint_steps())
        return any(self.checkpoints.glob("step-????????/[!.]*"))

    def refusal(self, reason: str) -> ShardwiseError:
        return ShardwiseError(f"{self.path} {reason}. Choose another --out to start a new run.")


def is_complete(checkpoint: AnyPath) -> bool:
    return checkpoint.is_dir() and format_in(checkpoint) is not None


def put_fenced(path: ObjectPath, data: bytes, confirm: Callable[[], None]) -> Version:
    """Replace the object, but never what a successor has put there, however long this job stands still.

    The put's condition is a version from before `confirm` passed, and so from before any successor began.
    """
    while True:
        version = path.version()
        confirm()
        with suppress(ConflictError):
            return path.put_if(data, version)


def put_over(path: ObjectPath, version: Version | None, data: bytes, confirm: Callable[[], None]) -> Version:
    """As `put_fenced`, in one request if the object is still as this job last saw it, before `confirm` last passed."""
    with suppress(ConflictError):
        return path.put_if(data, version)
    return put_fenced(path, data, confirm)


def replace_text(path: Path, text: str) -> None:
    """A crash leaves the old text or the new."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
