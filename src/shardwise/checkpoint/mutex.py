"""One process at a time in a short stretch of work on shared files. A process that dies in it holds nobody up."""

import fcntl
import math
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardwise.checkpoint.disk import wait_until
from shardwise.checkpoint.lock import FolderInUseError, FolderLock
from shardwise.errors import CheckpointError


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
