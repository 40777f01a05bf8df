"""Telling a checkpoint whose bytes are wrong from one that could not be read just now."""

from shardwise.errors import CheckpointError


class DamagedError(CheckpointError):
    """The files are not as they were saved, so trying again cannot help. Only this lets a resume pass them over."""


def raise_if_passing(error: BaseException) -> None:
    """Call this before blaming the bytes for a parser's error, which may wrap a failure of the disk or of memory."""
    cause: BaseException | None = error
    while cause is not None:
        is_system_error = isinstance(cause, OSError) and cause.errno is not None
        if is_system_error or isinstance(cause, MemoryError) or "can't allocate memory" in str(cause):
            raise cause
        cause = cause.__cause__ or cause.__context__
