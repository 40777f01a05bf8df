"""Where rank 0 keeps the files that grow while a run goes on.

An object cannot be appended to. So the logs of a run in a bucket grow in a temporary folder, and each that has
changed is uploaded whole, at intervals and before whatever relies on it.
"""

import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path

from shardwise.errors import CheckpointError
from shardwise.launch.console import describe, say
from shardwise.object_store import ObjectPath, StoreError, Version, impatiently
from shardwise.train.folder import LogFiles, RunFolder, put_fenced, put_over

_UPLOAD_SECONDS = 15.0  # Less than a lease, so a job that stood still until it was replaced learns that at once.
_BYTES_PER_SECOND = 1e6  # Long logs are uploaded less often.
_WRITER = ".shardwise-log-writer"


class Logs:
    """Those of a run on a file system, which are written in their places."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    @cached_property
    def files(self) -> LogFiles:
        assert isinstance(self.folder.path, Path)
        return LogFiles(self.folder.path)

    def open(self) -> None:
        """Take them over from whichever process wrote them last."""

    def before_step(self) -> None:
        """Call before a step is logged. Raises if the job is found to have been replaced."""
        self.folder.confirm()

    def publish(self) -> None:
        """Put all that has been written where a job on another host would find it."""

    def close(self) -> None:
        """Call when all writers have closed their files. It may be opened again."""

    def discard(self) -> None:
        """Call when this process is done with the run."""


class BucketLogs(Logs):
    def __init__(self, folder: RunFolder, path: ObjectPath) -> None:
        super().__init__(folder)
        self._path, self._token = path, secrets.token_hex(8).encode()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._published: dict[str, tuple[tuple[int, int], Version | None]] = {}
        """By name: the file's size and time, and the object's version, when the two were last the same."""
        self._due = 0.0

    @cached_property
    def files(self) -> LogFiles:
        self._scratch = tempfile.TemporaryDirectory(prefix="shardwise-logs-", ignore_cleanup_errors=True)
        return LogFiles(Path(self._scratch.name))

    def open(self) -> None:
        if self._scratch is not None:
            return
        put_fenced(self._path / _WRITER, self._token, self.folder.confirm)
        files = self.files
        names = [path.name for path in (*files.lines, files.tracker_ids)]
        names += [f"{files.mlflow.name}/{name}" for name in (self._path / files.mlflow.name).files(recursive=True)]
        for name in names:
            with suppress(FileNotFoundError):
                data, stat = (self._path / name).read_versioned()
                (file := files.path / name).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
                self._published[name] = _stamp(file), stat.version

    def before_step(self) -> None:
        if time.monotonic() >= self._due:
            with suppress(StoreError), impatiently():  # Training need not wait for an outage until it has to save.
                self.publish()

    def publish(self) -> None:
        sent = 0
        try:
            with suppress(_Superseded):
                sent = self._upload()
        finally:
            self._due = time.monotonic() + max(_UPLOAD_SECONDS, sent / _BYTES_PER_SECOND)

    def close(self) -> None:
        """A failure here must not hide the error that ended the run, nor wait for the same outage again."""
        has_failed = sys.exception() is not None
        try:
            with impatiently() if has_failed else nullcontext():
                self.publish()
        except OSError as error:
            say(f"Could not upload the last of the logs to {self._path}: {describe(error)}")
        except CheckpointError:
            if not has_failed:
                raise

    def discard(self) -> None:
        if self._scratch is not None:
            self._scratch.cleanup()

    def _upload(self) -> int:
        """Returns how many bytes that was."""
        self._confirm()
        sent = 0
        for file in self._written():
            name = file.relative_to(self.files.path).as_posix()
            before, version = self._published.get(name, (None, None))
            try:
                if (stamp := _stamp(file)) == before:
                    continue
                data = file.read_bytes()
            except FileNotFoundError:  # A tracker's own temporary file.
                continue
            self._published[name] = stamp, put_over(self._path / name, version, data, self._confirm)
            sent += len(data)
        return sent

    def _written(self) -> Iterator[Path]:
        """Of Weights & Biases only what `wandb sync` needs: its other files are debugging logs and links."""
        files = self.files
        yield from filter(Path.is_file, (*files.lines, files.trace, *files.plots.values()))
        for folder in (files.tensorboard, files.mlflow):
            yield from filter(Path.is_file, folder.rglob("*"))
        yield from files.wandb.glob("offline-run-*/*.wandb")
        yield from filter(Path.is_file, files.wandb.glob("offline-run-*/files/*"))
        yield from filter(Path.is_file, [files.tracker_ids])  # After the runs that it names.

    def _confirm(self) -> None:
        """The lease is the whole job's, so it does not stop a rank 0 that the other ranks have dropped."""
        self.folder.confirm()
        with suppress(FileNotFoundError):
            if (self._path / _WRITER).read_bytes() != self._token:
                raise _Superseded


class _Superseded(Exception):
    """Another rank of this job has taken the logs over."""


def logs_of(folder: RunFolder) -> Logs:
    return BucketLogs(folder, folder.path) if isinstance(folder.path, ObjectPath) else Logs(folder)


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
