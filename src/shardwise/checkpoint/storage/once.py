"""A small record that only its first writer sets, on a shared file system or in a bucket."""

import secrets
import shutil
import time
from contextlib import suppress

from shardwise.checkpoint.storage.disk import file_timeout, size_seen, sync, wait_until
from shardwise.errors import ConflictError
from shardwise.object_store import AnyPath, ObjectPath

_FILE = "record"


def write_once(path: AnyPath, data: bytes) -> bytes:
    """Returns what `path` holds afterwards: `data`, or an earlier writer's."""
    if isinstance(path, ObjectPath):
        with suppress(ConflictError):
            path.put_if(data, None)
            return data
        return path.read_bytes()
    # No file system renames a folder onto one that has a file in it, whereas some lack links or exclusive creation.
    draft = path.with_name(f"{path.name}-draft-{secrets.token_hex(8)}")
    draft.mkdir(parents=True)
    try:
        (draft / _FILE).write_bytes(data)
        sync(draft / _FILE)
        draft.rename(path)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not wait_until(lambda: size_seen(path / _FILE) is not None, time.monotonic() + file_timeout() / 20):
            raise
    return (path / _FILE).read_bytes()


def read_once(path: AnyPath) -> bytes | None:
    """None if nobody has written it."""
    with suppress(FileNotFoundError):
        if isinstance(path, ObjectPath):
            return path.read_bytes()
        if size_seen(path / _FILE) is not None:
            return (path / _FILE).read_bytes()
    return None
