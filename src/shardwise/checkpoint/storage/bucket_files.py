"""Reading ranges of a checkpoint's files from a bucket."""

import errno
import os
import re
from collections.abc import Iterable

from shardwise.checkpoint.storage.staging import TOKEN
from shardwise.comm import available_host_memory
from shardwise.object_store import ObjectPath, Prefetcher, StoreError

_SHARE_OF_FREE_MEMORY = 0.25


class BucketFiles:
    """Rank 0 has seen that all files are there, so one that is gone now has been replaced, and is not damaged."""

    def __init__(self, folder: ObjectPath) -> None:
        self._folder, self._prefetcher = folder, Prefetcher()
        self._paths: dict[str, ObjectPath] = {}

    def expect(self, ranges: Iterable[tuple[str, int, int]], *, twice: bool) -> None:
        """With `twice`, all are verified and then all are read, so as many stay in memory as there is room for."""
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE") or 8)
        room = int((available_host_memory() or 0) * _SHARE_OF_FREE_MEMORY / ranks_here) if twice else 0
        self._prefetcher.expect(((self._path(name), start, stop) for name, start, stop in ranges), room)

    def read(self, name: str, start: int, stop: int) -> memoryview:
        """It is shorter than asked for if the file ends before `stop`."""
        try:
            return self._prefetcher.read(self._path(name), start, stop)
        except FileNotFoundError:
            raise StoreError(
                errno.ESTALE, f"{self._folder / name} is gone: another job has replaced or pruned it. Load again."
            ) from None

    def close(self) -> None:
        self._prefetcher.close()

    def _path(self, name: str) -> ObjectPath:
        if name not in self._paths:
            path = self._folder / name
            # A later save may put other bytes under a name that has no token.
            self._paths[name] = path if re.search(TOKEN, name) else path.pinned()
        return self._paths[name]
