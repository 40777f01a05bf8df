"""torch's rendezvous store in a bucket: an object for each key, changed by conditional puts."""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import wraps
from typing import Any, TypeVar, cast

import torch.distributed as dist
import xxhash

from shardwise.errors import CheckpointError, ConflictError
from shardwise.object_store import ObjectPath, Version

F = TypeVar("F", bound=Callable[..., Any])

_NONCE_BYTES = 8
_POLL_SECONDS = 0.05


def _failing_as_a_store(method: F) -> F:
    """Callers take a `RuntimeError` that is not one of Shardwise's for the loss of the store."""

    @wraps(method)
    def call(*args: Any) -> Any:
        try:
            return method(*args)
        except (OSError, CheckpointError) as error:
            raise dist.DistStoreError(str(error)) from None

    return cast(F, call)


class BucketStore(dist.Store):
    """Keep a reference to it: torch's own keep only its C++ half alive."""

    def __init__(self, folder: ObjectPath, timeout: float) -> None:
        super().__init__()
        self._folder, self._seconds = folder, timeout

    @_failing_as_a_store
    def set(self, key: str, value: Any) -> None:
        self._path(key).write_bytes(_stored(_as_bytes(value)))

    @_failing_as_a_store
    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._read(key)[0] or b""

    @_failing_as_a_store
    def check(self, keys: list[str]) -> bool:
        return all(self._path(key).version() for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        deadline = time.monotonic() + (timeout.total_seconds() if timeout else self._seconds)
        for key in keys:
            while not self.check([key]):
                if time.monotonic() > deadline:
                    raise dist.DistStoreError(f"Timed out waiting for {key} in {self._folder}")
                time.sleep(_POLL_SECONDS)

    def add(self, key: str, amount: int) -> int:
        return int(self._update(key, lambda old: b"%d" % (int(old or 0) + amount) if amount else old) or 0)

    def append(self, key: str, value: Any) -> None:
        self._update(key, lambda old: (old or b"") + _as_bytes(value))

    def compare_set(self, key: str, expected: Any, desired: Any) -> bytes:
        found = self._update(key, lambda old: _as_bytes(desired) if (old or b"") == _as_bytes(expected) else old)
        return _as_bytes(expected) if found is None else found

    @_failing_as_a_store
    def _update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        while True:
            old, version = self._read(key)
            if (new := change(old)) is None or new == old:
                return old
            with suppress(ConflictError):
                self._path(key).put_if(_stored(new), version)
                return new

    def _read(self, key: str) -> tuple[bytes | None, Version | None]:
        with suppress(FileNotFoundError):
            data, stat = self._path(key).read_versioned()
            return data[_NONCE_BYTES:], stat.version
        return None, None

    def _path(self, key: str) -> ObjectPath:
        """Keys have empty and repeated parts, which names of objects may not."""
        return self._folder / xxhash.xxh3_128_hexdigest(key.encode())


def _stored(value: bytes) -> bytes:
    """A conditional put is told from another rank's by its bytes."""
    return secrets.token_bytes(_NONCE_BYTES) + value


def _as_bytes(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
