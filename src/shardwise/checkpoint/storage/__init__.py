"""Files on a shared file system or in a bucket: durable writes, locks, and atomic replacement of a folder's files."""

from shardwise.checkpoint.storage.disk import file_timeout, size_seen, wait_until
from shardwise.checkpoint.storage.lease import Lease
from shardwise.checkpoint.storage.lock import FolderLock, exclusively
from shardwise.checkpoint.storage.once import read_once, write_once
from shardwise.object_store import AnyPath, ObjectPath

Lock = FolderLock | Lease


def lock_for(folder: AnyPath) -> Lock:
    """What keeps other jobs out of `folder`, once it is taken."""
    return Lease(folder) if isinstance(folder, ObjectPath) else FolderLock(folder)


__all__ = ["Lock", "exclusively", "file_timeout", "lock_for", "read_once", "size_seen", "wait_until", "write_once"]
