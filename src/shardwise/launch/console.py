"""Messages for the person at the terminal."""

import os
import sys
from contextlib import suppress

from shardwise.errors import ShardwiseError
from shardwise.terminal import printable

TRACEBACK_VARIABLE = "SHARDWISE_TRACEBACK"

_LONGEST_MESSAGE = 1500


def say(text: str) -> None:
    """Write a line to standard error, in one piece so that the lines of several ranks do not mix."""
    # Ctrl-C also ends the `tee` that reads us, and that must not cost the checkpoint we are about to write.
    with suppress(OSError):
        sys.stderr.write(printable(text) + "\n")
        sys.stderr.flush()


def describe(error: BaseException) -> str:
    """A short account of an exception. Ours are written for users; for the others, the type is half the story."""
    text = str(error).strip()
    if not isinstance(error, ShardwiseError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + " [...]"


def wants_tracebacks() -> bool:
    return os.environ.get(TRACEBACK_VARIABLE, "0") not in ("", "0")
