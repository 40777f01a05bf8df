"""An object as a file to read or to write, in bounded memory."""

import errno
import io
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

from shardwise.object_store.client import Client, Stat, StoreError

T = TypeVar("T")

PART_BYTES = 16 << 20
"""How much one request carries."""
PARALLEL_REQUESTS = 8
_MOST_PARTS = 9000  # S3 and GCS allow 10,000, and an upload's size is only an estimate.


def in_parallel(call: Callable[[T], None], items: Iterable[T], threads: int) -> None:
    """One at a time if this is a background save that has outlived the main thread: Python then stops all pools."""
    pool, futures = ThreadPoolExecutor(threads), []
    try:
        for item in items:
            try:
                futures.append(pool.submit(call, item))
            except RuntimeError:
                call(item)
        for future in futures:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


class Download(io.RawIOBase):
    def __init__(self, name: str, size: int, read_range: Callable[[int, int], memoryview]) -> None:
        self.name, self._size, self._read_range, self._position = name, size, read_range, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, "Invalid argument")  # As a local file does, which zipfile relies on.
        self._position = position
        return position

    def readall(self) -> bytes:
        data = bytearray(max(0, self._size - self._position))
        self.readinto(data)
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        into, first = memoryview(buffer).cast("B")[: max(0, self._size - self._position)], self._position

        def fill(start: int) -> None:
            part = into[start : start + PART_BYTES]
            part[:] = self._read_range(first + start, first + start + len(part))

        if len(into) <= PART_BYTES:
            fill(0)
        else:
            in_parallel(fill, range(0, len(into), PART_BYTES), PARALLEL_REQUESTS)
        self._position += len(into)
        return len(into)


class Upload:
    """The object appears, whole, at `close`, and never if the `with` block fails.

    Parts are sent while later ones are written. Bytes written beyond a gap wait in memory until it is filled.
    """

    def __init__(self, client: Client, name: str, key: str, size: int) -> None:
        self.name, self._client, self._key = name, client, key
        self._part_bytes = max(PART_BYTES, -(-size // _MOST_PARTS))
        self._first_part = bytearray()
        self._writer: Any = None
        self._replaced: Stat | None = None
        self._early: dict[int, bytes] = {}
        self._position = self.size = 0
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is None:
            self.close()
        self._writer, self._is_closed = None, True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int) -> None:
        assert offset >= self.size, "What has been sent cannot be written again."
        self._position = offset

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        if self._position == self.size:
            self._append(view)
            while self.size in self._early:
                self._append(memoryview(self._early.pop(self.size)))
        elif view:
            self._early[self._position] = bytes(view)
        self._position += len(view)
        return len(view)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        if self._is_closed:
            return
        assert not self._early
        self._is_closed = True
        if self._writer is None:
            data = bytes(self._first_part)
            self._client.request(self.name, lambda store: store.put(self._key, data, use_multipart=False))
            return
        try:
            self._client.once(self.name, self._writer.close)
        except OSError as error:
            # If the reply that ends the upload is lost, asking again finds no such upload.
            if (found := self._stat()) and found != self._replaced and found.st_size == self.size:
                return
            raise _unless_aborted(error, self.name) from None

    def _append(self, view: memoryview) -> None:
        self.size += len(view)
        if self._writer is None:
            room = self._part_bytes + 1 - len(self._first_part)
            self._first_part += view[:room]
            if len(view) < room:
                return
            view, self._replaced = view[room:], self._stat()
            self._writer, self._first_part = self._client.request(self.name, self._begin), bytearray()
        try:
            for start in range(0, len(view), self._part_bytes):
                # obstore sends from the memory that it is given, after it has returned. The caller may reuse that.
                self._client.once(self.name, partial(self._writer.write, bytes(view[start : start + self._part_bytes])))
        except OSError as error:
            raise _unless_aborted(error, self.name) from None

    def _stat(self) -> Stat | None:
        with suppress(FileNotFoundError):
            return Stat.of(self._client.request(self.name, lambda store: store.head(self._key)))
        return None

    def _begin(self, store: Any) -> Any:
        """More than a part starts the upload. That part is still at hand, so this can be tried again."""
        from obstore import open_writer

        options: dict[str, Any] = {"buffer_size": self._part_bytes, "max_concurrency": PARALLEL_REQUESTS}
        writer = open_writer(self._client.patient_store, self._key, **options)
        writer.write(self._first_part)
        return writer


def _unless_aborted(error: OSError, name: str) -> OSError:
    if isinstance(error, FileNotFoundError):
        return StoreError(errno.EIO, f"The upload of {name} was aborted by another job, or by a rule of the bucket.")
    return error
