"""Where the new files of a save wait for its commit."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from shardwise.object_store import Upload

TOKEN = "[0-9a-f]{16}"
"""Matches `Staging.token`, for building the pattern `owns`."""
STAGING_PREFIX = ".shardwise-staging-"


class Staging(ABC):
    """`replacing` makes one on each rank. Writers use the methods down to `local_folder`, and it calls the others."""

    can_rewrite: bool
    """Whether a file's bytes may be written a second time. In any case they may be written out of order."""

    def __init__(self, token: str, marker: str, owns: str) -> None:
        self.token = token
        """Unique to this save and the same on every rank. Put it in the names of data files where the format allows."""
        self.marker, self.owns = marker, owns
        """Rank 0 may change these until the end of the block."""
        self.stamp: dict[str, str] = {}
        """A marker that does not hold the token must hold these entries."""

    @abstractmethod
    def create(self, name: str, size: int) -> BinaryIO | Upload:
        """The new file `name`, of about `size` bytes. Close it. Only rank 0 may use a name without the token."""

    def write(self, name: str, data: bytes) -> None:
        with self.create(name, len(data)) as file:
            file.write(data)

    @abstractmethod
    def make_durable(self, name: str) -> None:
        """Do now for a closed file what the end of the block would do for all."""

    @abstractmethod
    def local_folder(self) -> Path:
        """For rank 0. The files that a library writes here are saved too."""

    @abstractmethod
    def begin(self) -> None:
        """On rank 0, before any rank writes."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[object]:
        """Around each rank's writes."""

    @abstractmethod
    def finish_writing(self) -> dict[str, int]:
        """Make this rank's files durable, and return their sizes."""

    @abstractmethod
    def commit(self, sizes: dict[str, int]) -> None:
        """On rank 0, with the files of all ranks."""

    @abstractmethod
    def close(self) -> None:
        """Remove what a save that failed has left, if that is safe."""
