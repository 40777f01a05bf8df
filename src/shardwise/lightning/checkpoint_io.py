"""The checkpoint plugin: Lightning's single files, and folders in which each rank writes its own ranges."""

import os
import re
import shutil
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.utilities.cloud_io import get_filesystem

from shardwise.checkpoint import formats
from shardwise.checkpoint.formats import FILE, read_file
from shardwise.checkpoint.live import save_statefuls
from shardwise.comm import world
from shardwise.errors import CheckpointError
from shardwise.lightning.contents import LIVE, SAVED, Saved
from shardwise.lightning.plain_data import as_plain
from shardwise.object_store import AnyPath, ObjectPath, is_url, locate

AUTO = "auto"

# The thread that saves and the one that trains both carry out removals.
_removing = threading.Lock()


class ShardwiseCheckpointIO(TorchCheckpointIO):
    """For a folder, `save_checkpoint` is called on every rank. For a file it is called on rank 0, as any plugin's is.

    Args:
        format: `"lightning"` for a file; `"native"`, `"dcp"` or `"megatron"` for a folder; or `"auto"`, for a file
            where one can hold the state, and else a native folder.
        async_save: Write folders, and return once the save has begun. `wait` and the next save or load wait for it.
    """

    def __init__(self, format: str = "native", async_save: bool = False) -> None:
        if format not in (known := (AUTO, FILE, *formats.MARKERS)):
            raise CheckpointError(f"There is no checkpoint format {format!r}. Choose from {', '.join(known)}.")
        if async_save and format == FILE:
            raise CheckpointError("Only folders are saved in the background. For files, use AsyncCheckpointIO.")
        self.format, self.async_save = "native" if async_save and format == AUTO else format, async_save
        self._saving: Future[None] | None = None
        self._obsolete: list[AnyPath] = []

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options:
            raise CheckpointError(f"{type(self).__name__} takes no storage_options. Leave them out, or subclass it.")
        path = with_single_slashes(path)
        if LIVE in checkpoint:
            self._save_folder(checkpoint, locate(path))
        elif filesystem := _filesystem_of(path):
            if filesystem.isdir(path):
                raise CheckpointError(
                    f"{path} is a folder, and this checkpoint is one file. Delete it, or choose another name."
                )
            super().save_checkpoint(checkpoint, path)
        elif isinstance(target := locate(path), Path) and target.is_dir() and formats.format_in(target):
            formats.write_file(draft := formats.draft_beside(target), checkpoint)
            _replace(target, draft)
        else:  # Lightning's own would hold the file in memory too.
            formats.require_file_path(target)
            formats.write_file(target, checkpoint)

    def _save_folder(self, checkpoint: dict[str, Any], path: AnyPath) -> None:
        self.wait()
        statefuls, format = checkpoint[LIVE].statefuls(), "native" if self.format == AUTO else self.format
        host_group, folder, extra = statefuls.host_group, path, None
        if host_group.size == 1 and world().rank != 0:  # Nothing is sharded, so rank 0 has all of it.
            return
        with host_group.raise_on_all_ranks(CheckpointError, f"Could not save to {path}"):
            if host_group.rank == 0:
                extra = as_plain({key: value for key, value in checkpoint.items() if key != LIVE})
                if isinstance(path, Path):
                    folder = self._make_room(path)
                elif self.async_save:  # As `_make_room` takes the name on a disk.
                    formats.reserve_in_bucket(path, format)
                    _forget_listings(path)
        folder = locate(os.fsdecode(host_group.broadcast_bytes(os.fsencode(str(folder)))))
        options: dict[str, Any] = {"then": partial(_forget_listings, path)}
        if folder != path:
            options = {"then": partial(_replace, cast(Path, path), cast(Path, folder))}
        self._saving = save_statefuls(
            folder, statefuls, extra=extra, format=format, wait=not self.async_save, **options
        )

    def _make_room(self, path: Path) -> Path:
        """Where to write the folder that is to be at `path`."""
        with suppress(OSError):  # `save` reports whatever is wrong with the path.
            # A `last.ckpt` that was a link must not overwrite the checkpoint that it points to.
            if path.is_symlink() and (not path.is_dir() or formats.format_in(path)):
                path.unlink()
            if path.is_file():
                return formats.draft_beside(path)
            if self.async_save:  # Lightning numbers a name that is taken, and may look before the thread starts.
                path.mkdir(parents=True, exist_ok=True)
        return path

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        """Of a folder, the plain data; the strategy then reads each rank's ranges. Nothing unpickles unrestricted."""
        self.wait()
        if filesystem := _filesystem_of_file(path := _as_stored(path)):
            with filesystem.open(path, "rb") as file:
                return read_file(file, path)[0]
        source = locate(path)
        if not source.exists():
            raise CheckpointError(f"There is no checkpoint at {source}. Give the path of a checkpoint folder or file.")
        if source.is_file() and formats.format_in(source.parent) is None:
            return read_file(source, source)[0]
        formats.detect(source)
        saved = Saved(source)
        extra = saved.plain.extra if isinstance(saved.plain.extra, dict) else {}
        return {key: value for key, value in extra.items() if key != formats.PICKLED} | {SAVED: saved}

    def remove_checkpoint(self, path: Any) -> None:
        """Called on rank 0. What a background save replaces stays until that save has succeeded."""
        if _filesystem_of_file(path := _as_stored(path)):
            super().remove_checkpoint(path)
        elif self._saving is None:
            _remove(locate(path))
        else:
            with _removing:
                self._obsolete.append(locate(path))
            self._saving.add_done_callback(self._remove_obsolete)

    def wait(self) -> None:
        """Wait for the background save, if there is one, and raise its failure."""
        saving, self._saving = self._saving, None
        if saving is not None:
            Future.exception(saving)
            self._remove_obsolete(saving)
            saving.result()

    def teardown(self) -> None:
        self.wait()

    def _remove_obsolete(self, finished: Future[None]) -> None:
        # The base class's method, as ours would count the failure as one that the user has been told of.
        succeeded = Future.exception(finished) is None
        with _removing:
            obsolete, self._obsolete = self._obsolete, []
            for path in obsolete if succeeded else ():
                _remove(path)


def with_single_slashes(path: Any) -> Any:
    """To fsspec `a//b` and `a/b` are two places in a bucket, so Lightning would not find the folders that we write."""
    return re.sub("(?<=[^:/])//+", "/", path) if isinstance(path, str) and is_url(path) else path


def _as_stored(path: Any) -> Any:
    """Another strategy may have written a file under the very name that is given."""
    if (tidy := with_single_slashes(path)) != path and (filesystem := _filesystem_of(path)) and filesystem.isfile(path):
        return path
    return tidy


def _filesystem_of(path: Any) -> Any:
    """For a URL, Lightning's own way to it, if its package is installed. Single files go that way, as under DDP."""
    with suppress(ImportError):
        return get_filesystem(str(path)) if is_url(path) else None
    return None


def _filesystem_of_file(path: Any) -> Any:
    """None for a folder, too."""
    _forget_listings(path)
    filesystem = _filesystem_of(path)
    return filesystem if filesystem and not filesystem.isdir(str(path)) else None


def _forget_listings(path: Any) -> None:
    """fsspec remembers what it has listed, and Lightning asks it which checkpoints exist."""
    if filesystem := _filesystem_of(path):
        filesystem.invalidate_cache()


def _replace(path: Path, new: Path) -> None:
    """A file by a folder, or a folder by a file, which no single rename does."""
    old = path.rename(formats.draft_beside(path))
    new.rename(path)
    _remove(old)


def _remove(path: AnyPath) -> None:
    if isinstance(path, ObjectPath):
        path.unlink(missing_ok=True) if path.is_file() else formats.remove_from_bucket(path)
        _forget_listings(path)
        return
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    # First what makes it a checkpoint, so that a kill leaves none and not a damaged one.
    for markers in formats.MARKERS.values():
        (path / markers[0]).unlink(missing_ok=True)
    shutil.rmtree(path)
