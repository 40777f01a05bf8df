"""Messages for the person at the terminal."""

import os
import re
import sys
from contextlib import suppress

from shardwise.errors import ShardwiseError

TRACEBACK_VARIABLE = "SHARDWISE_TRACEBACK"

_LONGEST_MESSAGE = 1500
# Control characters other than tab and newline, the marks that reorder text, and bytes that were not valid Unicode.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out what a terminal would obey. File names, data and model output all end up in messages."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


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
