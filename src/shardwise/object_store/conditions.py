"""Some stores that speak S3 accept a conditional put and ignore the condition. Nothing could be fenced there."""

import errno
import secrets

from shardwise.errors import CheckpointError, ConflictError
from shardwise.object_store.client import StoreError, Version
from shardwise.object_store.path import ObjectPath


def require_conditional_puts(probe: ObjectPath) -> None:
    """Try each condition, both where it holds and where it does not, on the new object `probe`, which stays."""
    try:
        first = probe.put_if(secrets.token_bytes(16), None)
        probe.put_if(secrets.token_bytes(16), first)
        if _is_refused(probe, None) and _is_refused(probe, first):
            return
    except StoreError as error:
        if error.status not in (400, 501) and error.errno != errno.EEXIST:
            raise
    raise CheckpointError(
        f"The store of {probe.root} does not honour conditional puts (If-Match and If-None-Match), so two jobs could "
        "corrupt each other's files there. Upgrade the server or its proxy, or save to a disk and copy from there."
    )


def _is_refused(probe: ObjectPath, expected: Version | None) -> bool:
    try:
        probe.put_if(secrets.token_bytes(16), expected)
    except ConflictError:
        return True
    return False
