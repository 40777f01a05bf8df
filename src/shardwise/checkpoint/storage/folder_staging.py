"""Replacing a folder's files on a file system.

New files are written to a hidden staging folder inside the folder, made durable, and moved up.

- If no other new file has the name of an old one, replacing the *marker*, the file that readers open first, is the
  commit.
- Otherwise all are switched at one instant; see `switching`.
- On a file system without links, the commit is a journal in the staging folder. The old marker goes first and the new
  one comes last, so other programs find nothing to open while the files move.

After a kill, `finish_interrupted` completes either of the last two.
"""

import json
import os
import re
import shutil
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from shardwise.checkpoint.storage.disk import file_timeout, files_under, size_seen, sync, wait_until
from shardwise.checkpoint.storage.lock import exclusively, try_flock
from shardwise.checkpoint.storage.staging import STAGING_PREFIX, TOKEN, Staging
from shardwise.checkpoint.storage.switching import NEW, finish_switch, is_switching, prepare_switch, switch
from shardwise.errors import CheckpointError

_LOCK = ".shardwise-lock"
_JOURNAL = ".shardwise-journal"


class FolderStaging(Staging):
    can_rewrite = True

    def __init__(self, folder: Path, token: str, marker: str, owns: str) -> None:
        super().__init__(token, marker, owns)
        self._new = folder / f"{STAGING_PREFIX}{token}" / NEW
        self._names: set[str] = set()
        self._cleanup = ExitStack()

    def create(self, name: str, size: int) -> BinaryIO:
        self._names.add(name)
        return (self._new / name).open("wb")

    def make_durable(self, name: str) -> None:
        sync(self._new / name)

    def local_folder(self) -> Path:
        return self._new

    def begin(self) -> None:
        staged, folder = self._new.parents[:2]
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for path in created:
            sync(path.parent)
        with _locked(folder):
            _clear_leftovers(folder)
            self._new.mkdir(parents=True)
            # Held until the save ends or its process dies: that is how other saves tell it from a leftover.
            alive = os.open(staged / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            self._cleanup.callback(_discard, staged, alive)
            try_flock(alive)

    def writing(self) -> AbstractContextManager[object]:
        # On a shared file system, rank 0's folder may not show here yet.
        self._new.mkdir(parents=True, exist_ok=True)
        return nullcontext()

    def finish_writing(self) -> dict[str, int]:
        return {name: sync(self._new / name) for name in self._names}

    def commit(self, sizes: dict[str, int]) -> None:
        new, marker, owns, deadline = self._new, self.marker, self.owns, time.monotonic() + file_timeout()
        staged, folder = new.parents[:2]
        for name, size in sizes.items():
            if not wait_until(lambda: size_seen(new / name) == size, deadline):  # noqa: B023
                raise CheckpointError(
                    f"Rank 0 does not see the whole of {new / name} after {file_timeout():g} s. Save to a file "
                    "system that all ranks share; if it is only slow, raise SHARDWISE_FILE_TIMEOUT."
                )
        names = set(files_under(new)) | set(sizes)
        if marker not in names:
            raise CheckpointError(f"The save to {folder} did not write {marker}.")
        for name in names - set(sizes):
            sync(new / name)
        with _locked(folder):
            _clear_leftovers(folder, keep=staged)
            subfolders = {
                name for name in os.listdir(folder) if re.fullmatch(owns, f"{name}/") or (new / name).is_dir()
            }
            present = set(files_under(folder, within=subfolders))
            obsolete = sorted(name for name in present - names if re.fullmatch(owns, name))
            # Files that carry no token may be opened without the marker, so they must not come or go on their own.
            by_marker = all(re.search(TOKEN, name) for name in (names | set(obsolete)) - {marker})
            if by_marker or not (present & names or obsolete):
                try:
                    _move_up(new, folder, marker, obsolete)
                except OSError:
                    if (new / marker).exists():  # Not committed, so nothing refers to what has moved.
                        _delete(folder, sorted(names - {marker}))
                    raise
            elif prepare_switch(staged, changed := [*sorted(names), *obsolete]):
                switch(staged, changed)
            else:
                draft = staged / f"{_JOURNAL}.draft"
                draft.write_text(json.dumps({"marker": marker, "obsolete": obsolete}))
                sync(draft)
                draft.replace(staged / _JOURNAL)
                for each in (new, staged, folder):
                    sync(each)
                _replay(staged)

    def close(self) -> None:
        self._cleanup.close()


def finish_interrupted(folder: Path) -> None:
    """Complete a replacement that was killed after its commit. Call it before reading the folder."""
    if any(_is_committing(staged) for staged in _staging_folders(folder)):
        with _locked(folder):
            _clear_leftovers(folder)


def _discard(staged: Path, alive: int) -> None:
    os.close(alive)
    if not _is_committing(staged):
        shutil.rmtree(staged, ignore_errors=True)


def _is_committing(staged: Path) -> bool:
    return (staged / _JOURNAL).exists() or is_switching(staged)


def _move_up(new: Path, folder: Path, marker: str, obsolete: list[str]) -> None:
    for name in sorted(set(files_under(new)) - {marker, _LOCK, _JOURNAL}):
        if "/" in name:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(new / name, folder / name)
    sync(folder)
    os.replace(new / marker, folder / marker)
    sync(folder)
    _delete(folder, obsolete)


def _replay(staged: Path) -> None:
    """Carry out a journal. Safe to repeat from any point: the marker leaves the staging folder last."""
    try:
        journal = json.loads((staged / _JOURNAL).read_bytes())
        marker, obsolete = journal["marker"], journal["obsolete"]
        if any({"", ".."} & set(name.split("/")) for name in (marker, *obsolete)):
            raise ValueError("it points outside the folder")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CheckpointError(f"{staged / _JOURNAL} is damaged ({error}). Delete {staged}.") from error
    new = staged / NEW if (staged / NEW).exists() else staged  # Earlier releases staged the files beside the journal.
    if (new / marker).exists():
        _delete(staged.parent, [marker, *obsolete])
        sync(staged.parent)
        _move_up(new, staged.parent, marker, [])
    (staged / _JOURNAL).unlink()


def _delete(folder: Path, names: list[str]) -> None:
    for name in names:
        # A file that will not go is no reason to fail a save that is committed; the next one tries again.
        with suppress(OSError):
            (folder / name).unlink()


def _clear_leftovers(folder: Path, keep: Path | None = None) -> None:
    """With the folder locked: finish the dead saves that had committed, and delete those that had not."""
    for staged in _staging_folders(folder):
        if staged == keep:
            continue
        if (staged / _JOURNAL).exists():
            _replay(staged)
        if is_switching(staged):
            finish_switch(staged)
        if not _is_alive(staged):
            shutil.rmtree(staged, ignore_errors=True)


def _staging_folders(folder: Path) -> list[Path]:
    found = folder.glob(f"{STAGING_PREFIX}*") if folder.is_dir() else ()
    pattern = re.escape(STAGING_PREFIX) + TOKEN
    return [path for path in found if re.fullmatch(pattern, path.name) and not path.is_symlink()]


def _is_alive(staged: Path) -> bool:
    """Without `flock` a live save passes for a leftover, and then fails for lack of its files."""
    try:
        with open(staged / _LOCK, "r+b") as lock:
            return try_flock(lock.fileno()) is False
    except OSError:
        return False


def _locked(folder: Path) -> AbstractContextManager[None]:
    """Keep other processes from committing to `folder`."""
    return exclusively(folder / _LOCK, file_timeout())
