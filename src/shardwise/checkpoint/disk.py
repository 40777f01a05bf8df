"""Making files durable, and waiting for those of other ranks to show on a shared file system."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from shardwise.errors import CheckpointError


def patience() -> float:
    """How many seconds a file that another rank can see may take to show up on this one."""
    given = os.environ.get("SHARDWISE_FILE_TIMEOUT") or "60"
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given)
    raise CheckpointError(f"SHARDWISE_FILE_TIMEOUT is {given!r}. Set it to a number of seconds, 0 or more.")


def wait_until(condition: Callable[[], bool], deadline: float) -> bool:
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True


def size_seen(path: Path) -> int | None:
    """The size of a file, or None if it is absent, asked in a way that gets past the caches of NFS clients."""
    for _ in range(2):
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            with suppress(OSError):
                os.scandir(path.parent).close()
            continue
        try:
            return os.fstat(descriptor).st_size
        finally:
            os.close(descriptor)
    return None


def sync(path: Path) -> int:
    """Make a file, or a folder's list of names, durable. Returns the size."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)
    return path.stat().st_size
