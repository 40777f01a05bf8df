"""Making files durable, waiting for those of other ranks on a shared file system, and telling a disk's errors."""

import errno
import os
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardwise.errors import CheckpointError, DamagedError


def files_under(folder: Path, *, within: Container[str] | None = None) -> list[str]:
    """The relative paths of its files and links, and of those in its subfolders, or in the ones that `within` names."""
    names = []
    for path in sorted(folder.iterdir()):
        if path.is_symlink() or not path.is_dir():
            names.append(path.name)
        elif within is None or path.name in within:
            names += [f"{path.name}/{name}" for name in files_under(path)]
    return names


def file_timeout() -> float:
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


def raise_if_transient(error: BaseException) -> None:
    """Call this before blaming the bytes for a parser's error, which may wrap a failure of the disk or of memory."""
    cause: BaseException | None = error
    while cause is not None:
        is_system_error = isinstance(cause, OSError) and cause.errno is not None
        if is_system_error or isinstance(cause, MemoryError) or "can't allocate memory" in str(cause):
            raise cause
        cause = cause.__cause__ or cause.__context__


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Around a parser. Whatever it fails with is damage to `source`, unless the disk or memory has failed."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise_if_transient(error)
        reason = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise DamagedError(
            f"{source} is damaged or unsafe to load: {reason}. Copy it again, or use another checkpoint."
        ) from error
