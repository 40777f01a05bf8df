"""One job at a time in a folder of a bucket, and a fence against a job that has been replaced.

The lease is one object, which names its job and changes only by conditional puts. Rank 0 renews it every few seconds.
Another job takes it over once it has stood unchanged for `LEASE_SECONDS`, or its process is known to be dead.

Checking the lease and then committing would leave a gap, in which a job could stand still and be replaced. So a holder
first *announces* each commit in the lease, and a job that takes over carries out what was announced before it looks at
the folder. A commit is therefore either refused, or seen by the next job from its start.
"""

import json
import os
import secrets
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

from shardwise.checkpoint.storage import lock
from shardwise.comm import HostGroup
from shardwise.comm.identity import job_id
from shardwise.errors import CheckpointError, ConflictError
from shardwise.object_store import ObjectPath, Stat, Version, impatiently, require_conditional_puts

_NAME = ".shardwise-lease"
_RENEWALS_PER_LEASE = 5

_held: "weakref.WeakSet[Lease]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_held.clear)


def lease_over(folder: ObjectPath) -> "Lease | None":
    """The innermost lease of this process that covers `folder`, even if it has been lost."""
    covering = [lease for lease in list(_held) if folder.is_relative_to(lease.folder)]
    return max(covering, key=lambda lease: len(lease.folder.key), default=None)


class Lease:
    """As `FolderLock`. Processes of one job share it."""

    def __init__(self, folder: ObjectPath) -> None:
        self.folder, self._path = folder, folder / _NAME
        self._record: _Record | None = None
        self._finalizer: Any = None
        self._job_has_held = False
        self._old_probes: list[str] = []
        """Those that killed jobs may have left. They go at `close`, by when no job that lives is still using one."""

    def acquire(self, host_group: HostGroup) -> None:
        """Collective. Call it again after the ranks have changed."""
        with host_group.raise_on_all_ranks(CheckpointError):
            if host_group.rank == 0:
                self.take()
        self._job_has_held = True

    def take(self) -> None:
        """In this process alone."""
        if self._record is not None:
            self.confirm()
            return
        with suppress(OSError), impatiently():
            self._old_probes = [name for name in self.folder.files() if name.startswith(f"{_NAME}-probe-")]
        record = None
        while record is None:
            with suppress(ConflictError):  # Another job came at the same moment.
                record = self._take_once()
        self._record, self._finalizer = record, weakref.finalize(self, record.release)
        record.keep_renewing()
        _held.add(self)

    def confirm(self) -> None:
        """Raise if another job has taken the folder over."""
        if self._record is not None:
            self._record.update()

    def announce(self, source: ObjectPath, target: ObjectPath, expected: Version | None) -> None:
        """Commit to putting the bytes of `source` at `target` if that is as `expected`. Raises as `confirm` does."""
        assert self._record is not None
        self._record.update(commit=[source.relative_to(self.folder), target.relative_to(self.folder), expected])

    def close(self) -> None:
        self._job_has_held = False
        if self._record is not None:
            _held.discard(self)
            with suppress(OSError), impatiently():
                self.folder.delete(self._old_probes)
            self._finalizer()
            self._record, self._old_probes = None, []

    def _take_once(self) -> "_Record":
        job, (fields, stat) = job_id(), _read(self._path)
        is_foreign = fields.get("job") != job
        if is_foreign and stat and self._job_has_held:
            raise _lost(self.folder)
        if is_foreign:
            now = self._store_time()
            if stat and not fields.get("released"):
                self._await_expiry(fields, stat, now)
        record = _Record(self._path, job, fields.get("commits", {}), stat and stat.version)
        record.put()
        for source, target, expected in record.commits.values() if is_foreign else ():
            # Its source is deleted once a commit is done.
            with suppress(FileNotFoundError, ConflictError):
                (self.folder / target).put_if((self.folder / source).read_bytes(), expected and Version(*expected))
        if is_foreign:
            record.commits = {}
        return record

    def _store_time(self) -> float:
        """By the store's clock, as hosts' may differ. This also finds out a store that ignores conditions."""
        probe = self.folder / f"{_NAME}-probe-{secrets.token_hex(8)}"
        try:
            require_conditional_puts(probe)
            return probe.stat().st_mtime
        finally:
            with suppress(OSError), impatiently():
                probe.unlink(missing_ok=True)

    def _await_expiry(self, fields: dict[str, Any], stat: Stat, now: float) -> None:
        age = max(0, now - stat.st_mtime - 1)  # Stores give whole seconds.
        deadline = time.monotonic() + lock.LEASE_SECONDS - age
        while time.monotonic() < deadline and lock.is_alive(fields) is not False:
            time.sleep(lock.LEASE_SECONDS / 40)
            newer, newer_stat = _read(self._path)
            if newer_stat is None or newer.get("released"):
                raise ConflictError("The lease has been given up, and has to be read again.")
            if newer != fields:
                raise lock.in_use(self.folder, newer)


class _Record:
    """What this process knows of the lease's object. It is apart from `Lease`, which the thread must not keep alive."""

    def __init__(self, path: ObjectPath, job: str, commits: dict[str, Any], version: Version | None) -> None:
        self._path, self._job, self.commits, self._version = path, job, commits, version
        self._name, self._pid = secrets.token_hex(8), os.getpid()
        self._mutex, self._ended = threading.Lock(), threading.Event()

    def put(self, *, released: bool = False) -> None:
        fields = {"job": self._job, "released": released, "commits": self.commits, "beat": secrets.token_hex(8)}
        self._version = self._path.put_if(json.dumps(fields | lock.this_process()).encode(), self._version)

    def update(self, *, commit: Any = None, released: bool = False) -> None:
        with self._mutex:
            self._update(commit, released)

    def keep_renewing(self) -> None:
        threading.Thread(target=self._renew, name="shardwise-lease", daemon=True).start()

    def release(self) -> None:
        """The object stays, as a deletion has no condition and could remove a successor's lease."""
        if os.getpid() == self._pid:  # A forked child, such as a data loader's worker, has a copy of the lease.
            self._ended.set()
            with suppress(OSError, CheckpointError), impatiently():
                self.update(released=True)

    def _update(self, commit: Any, released: bool) -> None:
        while True:
            if commit:
                self.commits[self._name] = commit
            with suppress(ConflictError):
                return self.put(released=released)
            # Another process of this job may have renewed it, or the user may have deleted the folder.
            fields, stat = _read(self._path)
            if stat and fields.get("job") != self._job:
                raise _lost(self._path.parent)
            self.commits, self._version = fields.get("commits", {}), stat and stat.version

    def _renew(self) -> None:
        while not self._ended.wait(lock.LEASE_SECONDS / _RENEWALS_PER_LEASE):
            try:
                with suppress(OSError), impatiently(), self._mutex:  # A passing error costs one renewal.
                    if not self._ended.is_set():
                        self._update(None, False)
            except CheckpointError:
                return


def _read(path: ObjectPath) -> tuple[dict[str, Any], Stat | None]:
    try:
        data, stat = path.read_versioned()
    except FileNotFoundError:
        return {}, None
    with suppress(ValueError):
        if isinstance(fields := json.loads(data), dict) and fields.keys() >= {"job", *lock.this_process()}:
            return fields, stat
    raise CheckpointError(f"{path} is damaged. Make sure that no job is using its folder, and delete it.")


def _lost(folder: ObjectPath) -> CheckpointError:
    return CheckpointError(
        f"This job has lost {folder}: it stood still or was cut off for over {lock.LEASE_SECONDS:g} s, and another "
        "took the folder over. It writes nothing more there."
    )
