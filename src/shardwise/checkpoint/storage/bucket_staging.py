"""Replacing a folder's files in an object store, which has no rename but can put an object on a condition.

Files with the save's token in their names go straight to their places, where nothing refers to them yet. The others go
to the save's staging folder.

- If the marker is the only other one, the commit is a put of the marker, if that is as the save found it.
- Otherwise the commit is such a put of a journal, and the files are then copied up, the marker last. After a kill,
  `finish_interrupted` completes that.

Leftovers are listed before the commit and deleted after it. Whatever save wrote them began before this commit, so its
own condition can no longer hold. A save that begins later is never touched.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shardwise.checkpoint.storage.disk import files_under
from shardwise.checkpoint.storage.lease import lease_over
from shardwise.checkpoint.storage.staging import STAGING_PREFIX, TOKEN, Staging
from shardwise.errors import CheckpointError, ConflictError
from shardwise.object_store import ObjectPath, Upload, Version, impatiently, in_parallel, require_conditional_puts

JOURNAL = ".shardwise-commit"
_BEGUN = ".begun"
PLACEHOLDER = (
    b"Shardwise is replacing these files. If it was killed, run `shardwise checkpoint verify` on the folder.\n"
)
_LARGE_COPY_BYTES = 64 << 20


class BucketStaging(Staging):
    can_rewrite = False

    def __init__(self, folder: ObjectPath, token: str, marker: str, owns: str) -> None:
        super().__init__(token, marker, owns)
        # No two saves may have equal markers, or a condition could hold again after it had failed.
        self.stamp = {"shardwise_save": token}
        # Saves with another marker are not fenced by this one's commit, so their staging folders are told apart.
        self._folder, self._kind = folder, marker
        self._staged = folder / f"{STAGING_PREFIX}{token}-{marker}"
        self._uploads: dict[str, Upload] = {}
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._found: dict[str, Version | None] = {}
        """The marker and the journal, as they were at the start."""
        self._may_discard = False

    def create(self, name: str, size: int) -> Upload:
        self._uploads[name] = ((self._folder if self.token in name else self._staged) / name).upload(size)
        return self._uploads[name]

    def make_durable(self, name: str) -> None:
        pass

    def local_folder(self) -> Path:
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="shardwise-")
        return Path(self._scratch.name)

    def begin(self) -> None:
        self._confirm()
        self._found = {JOURNAL: finish_interrupted(self._folder), self._kind: (self._folder / self._kind).version()}
        if self._found[JOURNAL]:
            _delete_completed(self._folder)
        self._may_discard = True
        # This object also tells the files of a killed save from those of a checkpoint that has lost its marker.
        require_conditional_puts(self._staged / _BEGUN)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, OSError):
            # A save that has won aborts this one's uploads, and that is then the cause to report.
            with suppress(OSError), impatiently():
                if any((self._folder / name).version() != found for name, found in self._found.items()):
                    raise self._conflict() from None
            raise

    def finish_writing(self) -> dict[str, int]:
        for name in files_under(self.local_folder()) if self._scratch else ():
            path = self.local_folder() / name
            with path.open("rb") as file, self.create(name, path.stat().st_size) as upload:
                shutil.copyfileobj(file, upload)
        return {name: upload.size for name, upload in self._uploads.items()}

    def commit(self, sizes: dict[str, int]) -> None:
        folder, fixed = self._folder, sorted(name for name in sizes if self.token not in name)
        present, uploads = self._listing(sizes), folder.unfinished_uploads()
        obsolete = sorted(name for name in present.keys() - sizes.keys() if re.fullmatch(self.owns, name))
        is_by_marker = fixed == [self._kind] and len(sizes) > 1 and all(re.search(TOKEN, name) for name in obsolete)
        with self.writing():
            self._require_written(sizes, present)
            marker = (self._staged / self._kind).read_bytes() if is_by_marker else None
        try:
            if marker is not None:
                self._put_if_unchanged(self._kind, marker)
            else:
                self._commit_journal(fixed, obsolete, present)
        except ConflictError:
            self._may_discard = True
            raise self._conflict() from None
        # Files that will not go are no reason to fail a save that is committed: the next one tries again.
        with suppress(OSError, CheckpointError):
            self._confirm()
            folder.abort(upload for upload, name in uploads.items() if self._is_ours(name))
            # Staging folders go first. A dead save's commit that a lease still names then finds nothing to put.
            folder.delete({*filter(self._is_staged, present), f"{self._staged.name}/{JOURNAL}"})
            folder.delete(name for name in obsolete if re.search(TOKEN, name))

    def close(self) -> None:
        self._uploads = {}
        if self._scratch:
            self._scratch.cleanup()
        if self._may_discard:
            with suppress(OSError), impatiently():
                folder = self._folder
                folder.abort(upload for upload, name in folder.unfinished_uploads().items() if self.token in name)
                folder.delete(name for name in folder.files() if self.token in name)
                self._staged.delete(self._staged.files(recursive=True))

    def _listing(self, new: dict[str, int]) -> dict[str, tuple[int, Version]]:
        """The folder may hold much else, so only the subfolders that matter are entered."""
        files, subfolders = self._folder.children()
        for subfolder in subfolders:
            if self._is_ours(f"{subfolder}/") or any(name.startswith(f"{subfolder}/") for name in new):
                below = (self._folder / subfolder).files(recursive=True)
                files |= {f"{subfolder}/{name}": stat for name, stat in below.items()}
        return {name: (stat.st_size, stat.version) for name, stat in files.items()}

    def _is_staged(self, name: str) -> bool:
        return bool(re.match(rf"{re.escape(STAGING_PREFIX)}{TOKEN}-{re.escape(self._kind)}/", name))

    def _is_ours(self, name: str) -> bool:
        return self._is_staged(name) or bool(re.fullmatch(self.owns, name))

    def _require_written(self, sizes: dict[str, int], present: dict[str, tuple[int, Version]]) -> None:
        if self.marker not in sizes:
            raise CheckpointError(f"The save to {self._folder} did not write {self.marker}.")
        for name, size in sizes.items():
            key = name if self.token in name else f"{self._staged.name}/{name}"
            if key not in present or present[key][0] != size:
                raise CheckpointError(
                    f"Rank 0 does not find the whole of {self._folder / key}, which was just uploaded. Give all ranks "
                    "the same endpoint, and let no other program delete from the folder."
                )

    def _commit_journal(self, fixed: list[str], obsolete: list[str], present: dict[str, tuple[int, Version]]) -> None:
        old_marker = (self._folder / self.marker).version() if self.marker in present else None
        journal = {
            "staged": self._staged.name,
            "marker": self.marker,
            "old_marker": old_marker,
            "sizes": {name: present[f"{self._staged.name}/{name}"][0] for name in fixed},
            "obsolete": [name for name in obsolete if not re.search(TOKEN, name)],
        }
        (self._staged / JOURNAL).write_bytes(data := json.dumps(journal).encode())
        try:
            self._put_if_unchanged(JOURNAL, data)
        except ConflictError:
            # The reply may have been lost, and another process may since have carried the journal out.
            if (self._folder / JOURNAL).read_bytes() != _done(self._staged.name):
                raise
        finish_interrupted(self._folder)

    def _put_if_unchanged(self, name: str, data: bytes) -> None:
        target, expected = self._folder / name, self._found[name]
        # From here on the save may be committed even if this process hears otherwise, so its files have to stay.
        self._may_discard = False
        if lease := lease_over(self._folder):
            lease.announce(self._staged / name, target, expected)
        target.put_if(data, expected)

    def _confirm(self) -> None:
        if lease := lease_over(self._folder):
            lease.confirm()

    def _conflict(self) -> ConflictError:
        return ConflictError(
            f"Another job saved to {self._folder} while this one was saving there. That job's files stay, and this "
            "one's are not saved. Give each job a folder of its own. Save a plain model on one rank only."
        )


def reserve(folder: ObjectPath, marker: str) -> None:
    """Leave in `folder` what a save with this marker leaves if it is killed at its start."""
    (folder / f"{STAGING_PREFIX}{'0' * 16}-{marker}" / _BEGUN).write_bytes(b"\n")


def finish_interrupted(folder: ObjectPath) -> Version | None:
    """Carry out the journal unless that has been done, and return its version then.

    Several processes may do so at once, as all copy the same bytes. One that falls behind cannot overwrite a later
    save's files: that save begins by deleting those that it copies from.
    """
    path = folder / JOURNAL
    while True:
        try:
            data, stat = path.read_versioned()
        except FileNotFoundError:
            return None
        journal = _parse(data, path)
        if journal is None:
            return stat.version
        try:
            _replay(folder, journal)
        except FileNotFoundError:
            if path.read_bytes() == data:
                raise CheckpointError(
                    f"A save to {folder} was cut short, and the files in {journal['staged']} that would complete it "
                    f"are gone. Delete {path}, and save again."
                ) from None
            continue
        with suppress(ConflictError):
            return path.put_if(_done(journal["staged"]), stat.version)


def _delete_completed(folder: ObjectPath) -> None:
    """Delete the staged files of the last journal, if that is done. They remain if its save was killed."""
    staged = json.loads((folder / JOURNAL).read_bytes()).get("done")
    if isinstance(staged, str) and re.fullmatch(rf"{re.escape(STAGING_PREFIX)}{TOKEN}-[^/]+", staged):
        (folder / staged).delete((folder / staged).files(recursive=True))


def _done(staged: str) -> bytes:
    return json.dumps({"done": staged}).encode()


def _parse(data: bytes, path: ObjectPath) -> dict[str, Any] | None:
    """None if it has been carried out."""
    try:
        journal = json.loads(data)
        if "done" in journal:
            return None
        if not all(isinstance(name, str) for name in (journal["staged"], journal["marker"], *journal["obsolete"])):
            raise ValueError("a name is not a string")
        old_marker = journal["old_marker"] and Version(*journal["old_marker"])
        return journal | {"old_marker": old_marker, "sizes": {name: int(n) for name, n in journal["sizes"].items()}}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CheckpointError(f"{path} is damaged ({error!r}). Delete it, and save again.") from error


def _replay(folder: ObjectPath, journal: dict[str, Any]) -> None:
    staged, marker, sizes = folder / journal["staged"], journal["marker"], journal["sizes"]
    others = [name for name in sizes if name != marker]
    (staged / marker).stat()
    if journal["old_marker"] and others:
        # While the files change, other programs must fail to open the folder. Unlike a deletion, this has a condition.
        with suppress(ConflictError):
            (folder / marker).put_if(PLACEHOLDER, journal["old_marker"])
    folder.delete(journal["obsolete"])

    def copy(name: str) -> None:
        (staged / name).copy_to(folder / name)

    large = [name for name in others if sizes[name] > _LARGE_COPY_BYTES]
    in_parallel(copy, large, 16)
    for name in (*(name for name in others if name not in large), marker):
        copy(name)
