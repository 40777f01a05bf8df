"""Objects in S3, GCS and Azure, behind the calls of a path. docs/object-stores.md is the guide.

Importing this needs no extra: obstore is loaded when the first URL is used.
"""

from shardwise.object_store.client import Stat, StoreError, Version, impatiently
from shardwise.object_store.conditions import require_conditional_puts
from shardwise.object_store.path import AnyPath, ObjectPath, PathLike, is_url, locate, uploading
from shardwise.object_store.prefetch import Prefetcher
from shardwise.object_store.streams import PART_BYTES, Upload, in_parallel

__all__ = [
    "PART_BYTES",
    "AnyPath",
    "ObjectPath",
    "PathLike",
    "Prefetcher",
    "Stat",
    "StoreError",
    "Upload",
    "Version",
    "impatiently",
    "in_parallel",
    "is_url",
    "locate",
    "require_conditional_puts",
    "uploading",
]
