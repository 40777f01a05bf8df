"""Messages for the person at the terminal."""

import logging
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.terminal import printable

TRACEBACK_VARIABLE = "SHARDWISE_TRACEBACK"

_LONGEST_MESSAGE = 1500
_PACKAGE = Path(__file__).parents[1]


def say(text: str) -> None:
    """Write a line to standard error, in one piece so that the lines of several ranks do not mix."""
    # Ctrl-C also ends the `tee` that reads us, and that must not cost the checkpoint we are about to write.
    with suppress(OSError):
        sys.stderr.write(printable(text) + "\n")
        sys.stderr.flush()


def tidy_warnings() -> None:
    """For the processes of a command, whose user has written no Python that a file and a line could point to."""
    show = warnings.showwarning

    def show_ours_plainly(message: Warning | str, category: Any, filename: str, *rest: Any, **options: Any) -> None:
        if Path(filename).is_relative_to(_PACKAGE):
            say(f"shardwise: {message}")
        else:
            show(message, category, filename, *rest, **options)

    warnings.showwarning = show_ours_plainly
    # On some CPUs it asks users to trust a kernel from the hub, which training never calls.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def describe(error: BaseException) -> str:
    """A short account of an exception. Ours are written for users; for the others, the type is half the story."""
    text = str(error).strip()
    if not isinstance(error, ShardwiseError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + " [...]"


def wants_tracebacks() -> bool:
    return os.environ.get(TRACEBACK_VARIABLE, "0") not in ("", "0")
