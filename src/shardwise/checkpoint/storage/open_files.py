"""The files that a reader keeps open. One that a later save replaces or deletes stays readable as it was."""

from collections.abc import Callable
from typing import Generic, TypeVar

F = TypeVar("F")

_MOST_OPEN = 256


class OpenFiles(Generic[F]):
    """A checkpoint may have more files than a process can open, so the oldest is closed to make room."""

    def __init__(self, close: Callable[[F], None]) -> None:
        self._files: dict[str, F] = {}
        self._close = close

    def get(self, name: str, open_file: Callable[[], F]) -> F:
        if name not in self._files:
            if len(self._files) >= _MOST_OPEN:
                self._close(self._files.pop(next(iter(self._files))))
            self._files[name] = open_file()
        return self._files[name]

    def close(self) -> None:
        while self._files:
            self._close(self._files.popitem()[1])
