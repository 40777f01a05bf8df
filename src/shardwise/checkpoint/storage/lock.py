"""One job at a time in a folder, on any shared file system. It needs no `flock`, and no one rank has to live.

Several ranks of the job each keep a file in the folder, and rewrite it every few seconds. The folder is taken while
another job's file belongs to a live process. On the same host that is looked up at once. From another host, a file
that stays unchanged for the length of a lease is a dead process's, and is deleted. Should that process wake after all,
`confirm` tells it that it has lost the folder.
"""

import fcntl
import json
import math
import os
import random
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shardwise.checkpoint.storage.disk import wait_until
from shardwise.comm import HostGroup
from shardwise.comm.identity import job_id, namespace, start_time
from shardwise.errors import CheckpointError

LEASE_SECONDS = 20.0
_BEATS_PER_LEASE = 10
_MOST_HOLDERS = 16
_PREFIX = ".shardwise-holder-"


class FolderInUseError(CheckpointError):
    pass


class FolderLock:
    """Held from `acquire` until `close`, or until this object or its process is gone."""

    def __init__(self, folder: Path, *, job: str | None = None, prefix: str = _PREFIX) -> None:
        """Locks of one `job` do not exclude each other, and nor do those with different prefixes."""
        self._folder, self._job, self._prefix = folder, job, prefix
        self._own: Path | None = None
        self._finalizer: Any = None
        self._job_has_held = False

    def acquire(self, host_group: HostGroup) -> None:
        """Collective. Call it again after the ranks have changed."""
        with host_group.raise_on_all_ranks(CheckpointError):
            if host_group.rank == 0:
                # A rank with no file of its own learns of a takeover from its job's, which the other job has deleted.
                is_new = self._job_has_held and self._own is None
                if is_new and self._folder.exists() and set(self._holders()) <= set(self._rivals()):
                    raise self._lost()
                self.take()
        with host_group.raise_on_all_ranks(CheckpointError):
            # Spread over the job, so that some outlive any one host, and few enough to spare the file system.
            if self._own is None and host_group.rank % -(-host_group.size // _MOST_HOLDERS) == 0:
                self._hold()
        self._job_has_held = True

    def take(self) -> None:
        """In this process alone."""
        if self._own is not None:
            self._sweep()
        while self._own is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            if holder := self._live_rival():
                raise in_use(self._folder, holder)
            self._hold()
            if self._rivals():  # Two jobs came at the same moment. Both step back, and one is first next time.
                self.close()
                time.sleep(random.SystemRandom().uniform(0.01, 0.3))
        self.confirm()

    def confirm(self) -> None:
        """Raise if another job has taken the folder over."""
        if self._own is not None and _read(self._own) is None:
            if self._rivals() or self._folder.exists():
                raise self._lost()
            self.close()  # The user has deleted the folder, so no job's work is in it.
            self.take()

    def close(self) -> None:
        self._job_has_held = False
        if self._own is not None:
            self._finalizer()
            self._own = None

    def _lost(self) -> CheckpointError:
        return CheckpointError(
            f"This job has lost {self._folder}: it stood still for over {LEASE_SECONDS:g} s and another took "
            "the folder over, or its lock file was deleted. It writes nothing more there. Start it again."
        )

    def _hold(self) -> None:
        path = self._folder / f"{self._prefix}{self._job or job_id()}-{secrets.token_hex(4)}"
        holder = this_process() | {"path": str(path.absolute())}
        ended = threading.Event()
        try:
            _write(path, holder, "xb")
        except OSError:
            _let_go(path, ended, os.getpid())
            raise
        self._own, self._finalizer = path, weakref.finalize(self, _let_go, path.absolute(), ended, os.getpid())
        arguments = path.absolute(), holder, ended
        threading.Thread(target=_beat, args=arguments, name="shardwise-lock", daemon=True).start()

    def _holders(self) -> list[Path]:
        return [self._folder / name for name in os.listdir(self._folder) if name.startswith(self._prefix)]

    def _rivals(self) -> list[Path]:
        ours = f"{self._prefix}{self._job or job_id()}-"
        return [path for path in self._holders() if not path.name.startswith(ours)] if self._folder.exists() else []

    def _sweep(self) -> None:
        """Delete the files of this host's dead processes, whichever job they were in."""
        for path in self._holders() if self._folder.exists() else ():
            if _is_running(_read(path), path) is False:
                path.unlink(missing_ok=True)

    def _live_rival(self) -> dict[str, Any] | None:
        """Deletes the files of the dead."""
        self._sweep()
        first, deadline = {path: _read(path) for path in self._rivals()}, time.monotonic() + LEASE_SECONDS
        while now := {path: holder for path in first if (holder := _read(path)) is not None}:
            for path, holder in now.items():
                if holder and (holder != first[path] or _is_running(holder, path)):
                    return holder
            if time.monotonic() > deadline:
                for path in now:
                    path.unlink(missing_ok=True)
            time.sleep(0.05)
        return None


def this_process() -> dict[str, Any]:
    pid = os.getpid()
    return {"host": socket.gethostname(), "pid": pid, "processes": namespace("pid"), "started": start_time(pid)}


def is_alive(holder: dict[str, Any]) -> bool | None:
    """Of what `this_process` gave. None if that cannot be told, as of a process on another host."""
    if not namespace("pid") or holder["processes"] != namespace("pid"):
        return None
    if (started := start_time(holder["pid"])) is None and _exists(holder["pid"]):
        return None
    return started == holder["started"]


def in_use(folder: object, holder: dict[str, Any]) -> FolderInUseError:
    return FolderInUseError(
        f"{folder} is in use by a job that is still going (process {holder['pid']} on {holder['host']}). End that job "
        "or let it end, or choose another folder."
    )


def _is_running(holder: dict[str, Any] | None, path: Path) -> bool | None:
    """None if only its beats can tell: it is on another host, or its file came along in a copy of the folder."""
    if not holder:
        return None
    if not (alive := is_alive(holder)):
        return alive
    with suppress(OSError):
        return path.samefile(holder["path"])
    return None


def _exists(pid: int) -> bool:
    """Whether it is another user's process, which /proc may hide."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _read(path: Path) -> dict[str, Any] | None:
    """None if it is gone, and empty if it is half written. Opening a file gets past the caches of NFS clients."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        return {}


def _write(path: Path, holder: dict[str, Any], mode: str) -> None:
    """Always at one length and in place, so that a beat needs no room on a full disk."""
    with path.open(mode) as file:
        file.write(json.dumps(holder | {"beat": secrets.token_hex(8)}).encode())


def _beat(path: Path, holder: dict[str, Any], ended: threading.Event) -> None:
    while not ended.wait(LEASE_SECONDS / _BEATS_PER_LEASE):
        with suppress(OSError):  # A passing error costs one beat. A file that a rival deleted is not made again.
            _write(path, holder, "r+b")


def _let_go(path: Path, ended: threading.Event, pid: int) -> None:
    if os.getpid() == pid:  # A forked child, such as a data loader's worker, has a copy of the lock.
        ended.set()
        with suppress(OSError):
            path.unlink()


@contextmanager
def exclusively(path: Path, seconds: float = math.inf) -> Iterator[None]:
    """Wait at most `seconds` for the others that name this `path`. The file exists only while it is held."""
    deadline = time.monotonic() + seconds
    overdue = CheckpointError(f"Another process has held {path} for {seconds:g} s. End it, or let it end.")
    while True:
        with open(path, "a+b") as file:
            if try_flock(file.fileno()) is None:
                break
            if not wait_until(lambda: bool(try_flock(file.fileno())), deadline):
                raise overdue
            # The last holder deleted the file that it had locked; a lock on that one keeps nobody out.
            try:
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return

    path.unlink(missing_ok=True)
    lease = FolderLock(path.parent, job=secrets.token_hex(8), prefix=f"{path.name}-")

    def take() -> bool:
        with suppress(FolderInUseError):
            lease.take()
            return True
        return False

    if not wait_until(take, deadline):
        raise overdue
    try:
        yield
    finally:
        lease.close()


def try_flock(descriptor: int) -> bool | None:
    """None if the file system has no such locks, as some Lustre and NFS mounts do not."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
