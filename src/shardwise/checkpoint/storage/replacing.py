"""Replace some files of a folder, from several ranks, so that a reader finds the old set or the new one, never a mix.

`folder_staging` does it on a file system, and `bucket_staging` in an object store.
"""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.checkpoint.storage import bucket_staging, folder_staging
from shardwise.checkpoint.storage.staging import Staging
from shardwise.comm import HostGroup
from shardwise.errors import CheckpointError
from shardwise.object_store import AnyPath, ObjectPath


@contextmanager
def replacing(folder: AnyPath, host_group: HostGroup, *, marker: str, owns: str) -> Iterator[Staging]:
    """Collective. What the block writes to the `Staging` replaces the old files when it ends.

    `marker` is the file that readers open first. `owns` is a regular expression for the whole names of files that an
    earlier save of this kind would have left. Those are deleted after the commit; nothing else is. The block need not
    fsync. If it fails on any rank, all raise `CheckpointError` and the folder is as it was.

    Of several saves at once, on a file system the last to commit stays. In a bucket the first does, and the others
    raise `ConflictError`.
    """
    leads, doing = host_group.rank == 0, f"Could not save to {folder}"
    token = host_group.broadcast_bytes(secrets.token_hex(8).encode() if leads else None).decode()
    staging: Staging
    if isinstance(folder, ObjectPath):
        staging = bucket_staging.BucketStaging(folder, token, marker, owns)
    else:
        staging = folder_staging.FolderStaging(folder, token, marker, owns)
    try:
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            if leads:
                staging.begin()
        with host_group.raise_on_all_ranks(CheckpointError, doing), staging.writing():
            yield staging
            sizes = staging.finish_writing()
        reports = host_group.gather_bytes(json.dumps(sizes).encode())
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            if reports is not None:
                staging.commit({name: size for report in reports for name, size in json.loads(report).items()})
    finally:
        staging.close()


def finish_interrupted(folder: AnyPath) -> None:
    """Complete a replacement that was killed after its commit. Call it before reading the folder."""
    if isinstance(folder, ObjectPath):
        bucket_staging.finish_interrupted(folder)
    else:
        folder_staging.finish_interrupted(folder)
