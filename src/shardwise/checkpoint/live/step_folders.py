"""How the folder of one step appears, is set aside and goes, so that it is whole or absent at every moment.

`Checkpoints` decides which steps those are. Rank 0 alone makes these calls, but for `path`.
"""

import re
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Generic, TypeVar

from shardwise.checkpoint.formats.registry import MARKERS, format_in, remove_from_bucket
from shardwise.checkpoint.storage.disk import sync
from shardwise.checkpoint.storage.staging import STAGING_PREFIX, TOKEN
from shardwise.object_store import ObjectPath

P = TypeVar("P", Path, ObjectPath)

_DRAFT = ".draft-"
# A save that does not prune may be the last of ranks that a partition has cut off. The others must let it finish.
_SPARED_DRAFT = ".spared-draft-"
_REASONS = (".damaged", ".diverged")


class StepFolders(ABC, Generic[P]):
    def __init__(self, folder: P, confirm: Callable[[], None]) -> None:
        """`confirm` raises if this job may no longer change the folder."""
        self._folder: P = folder
        self._confirm = confirm

    def path(self, step: int) -> P:
        return self._folder / f"step-{step:08d}"

    def numbered(self) -> list[int]:
        """The steps that have a folder, whatever is in it, newest first."""
        names = []
        with suppress(FileNotFoundError):
            names = [path.name for path in self._folder.iterdir()]
        steps = (int(name[5:]) for name in names if re.fullmatch("step-([0-9]{8}|[1-9][0-9]{8,})", name))
        return sorted(steps, reverse=True)

    def is_ours(self, step: int) -> bool:
        """Whether it is a checkpoint, complete or not. Anything else under such a name is left alone."""
        return bool(format_in(self.path(step))) or any(re.search(TOKEN, name) for name in self.files_in(step))

    def is_cut_short(self, step: int) -> bool:
        """Whether it holds only what a killed save or deletion has left."""
        return not self.files_in(step)

    @abstractmethod
    def files_in(self, step: int) -> list[str]:
        """Without those of a save that was cut short."""

    @abstractmethod
    def draft(self, step: int, *, has_diverged: bool, is_spared: bool) -> str:
        """The name of the folder to save to, for a step that has no checkpoint yet or that has diverged."""

    @abstractmethod
    def publish(self, draft: P, step: int) -> None: ...

    @abstractmethod
    def set_aside(self, path: P, step: int, why: str) -> P:
        """Keep it from being resumed or pruned, and return where it is then."""

    @abstractmethod
    def delete(self, paths: Iterable[P]) -> None:
        """One that will not go is no reason to fail a save that is committed: the next tries again."""

    def note_leftovers(self) -> None:
        """Called when this job takes the folder."""

    def delete_drafts(self, spared_step: int | None) -> None:
        """Called before a save that prunes."""

    def _free_name(self, step: int, why: str) -> P:
        names = (self.path(step).with_suffix(f".{why}{f'-{number}' if number > 1 else ''}") for number in count(1))
        return next(name for name in names if not name.exists())


class DiskSteps(StepFolders[Path]):
    """Each checkpoint is written under a name of its own, and then renamed."""

    _leftovers: Iterable[Path] = ()

    def files_in(self, step: int) -> list[str]:
        with suppress(FileNotFoundError):
            return [path.name for path in self.path(step).iterdir() if not path.name.startswith(".shardwise-")]
        return []

    def draft(self, step: int, *, has_diverged: bool, is_spared: bool) -> str:
        return f"{_SPARED_DRAFT if is_spared else _DRAFT}{step}-{secrets.token_hex(8)}"

    def publish(self, draft: Path, step: int) -> None:
        path = self.path(step)
        if path.exists() and not format_in(path):
            self.set_aside(path, step, "damaged") if self.files_in(step) else self.delete([path])
        self._confirm()
        try:
            draft.rename(path)
        except OSError:
            if not format_in(path):
                raise
            self.delete([draft])  # Another rank that saves alone, or the other side of a partition, was quicker.
        sync(self._folder)

    def set_aside(self, path: Path, step: int, why: str) -> Path:
        self._confirm()
        return path.rename(self._free_name(step, why))

    def delete(self, paths: Iterable[Path]) -> None:
        for path in list(paths):
            self._confirm()
            # Renamed first, so that a kill leaves no half of it under a checkpoint's name.
            with suppress(OSError):
                shutil.rmtree(path.rename(self._folder / f"{_DRAFT}{secrets.token_hex(8)}"))

    def note_leftovers(self) -> None:
        self._leftovers = list(self._folder.glob(f"{_SPARED_DRAFT}*"))

    def delete_drafts(self, spared_step: int | None) -> None:
        """A dropped rank that wakes then has nothing left to rename."""
        drafts = self._folder.glob(f"{_DRAFT}*")
        self.delete(path for path in drafts if not path.name.startswith(f"{_DRAFT}{spared_step}-"))
        self.delete(self._leftovers)
        self._leftovers = ()


class BucketSteps(StepFolders[ObjectPath]):
    """Nothing can be renamed, so each checkpoint is written in its place, and is one only while it has its marker."""

    def files_in(self, step: int) -> list[str]:
        files, subfolders = self.path(step).children()
        if any(name.endswith(_REASONS) for name in files) and not format_in(self.path(step)):
            return []
        names = [name for name in (*files, *subfolders) if not name.startswith(".shardwise-")]
        if any(name.startswith(STAGING_PREFIX) for name in subfolders) and not format_in(self.path(step)):
            return [name for name in names if not re.search(rf"{TOKEN}|^(common\.pt|metadata\.json)$", name)]
        return names

    def is_cut_short(self, step: int) -> bool:
        return not self.files_in(step) and not self._flags(step)

    def draft(self, step: int, *, has_diverged: bool, is_spared: bool) -> str:
        return (self._free_name(step, "diverged") if has_diverged else self.path(step)).name

    def publish(self, draft: ObjectPath, step: int) -> None:
        """It has replaced any checkpoint of this step that was set aside."""
        draft.delete(self._flags(step))

    def set_aside(self, path: ObjectPath, step: int, why: str) -> ObjectPath:
        """Only the marker is moved, as copying the rest could take longer than the other ranks wait."""
        if path != self.path(step):
            return path
        marker = path / MARKERS[format_in(path) or "native"][0]
        aside = marker.with_name(f"{marker.name}.{why}")
        self._confirm()
        aside.write_bytes(marker.read_bytes() if marker.is_file() else b"")
        self._confirm()
        marker.unlink(missing_ok=True)
        return aside

    def delete(self, paths: Iterable[ObjectPath]) -> None:
        for path in list(paths):
            with suppress(OSError):
                remove_from_bucket(path, self._confirm)

    def _flags(self, step: int) -> list[str]:
        return [name for name in self.path(step).files() if name.endswith(_REASONS)]
