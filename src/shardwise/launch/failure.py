"""Why a rank ended badly: written by the rank if it can, else inferred by the launcher."""

import json
import math
import signal
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from shardwise.errors import RemoteRankError, ShardwiseError
from shardwise.launch.console import describe, say, wants_tracebacks
from shardwise.launch.signals import STOP_SIGNALS
from shardwise.terminal import printable


@dataclass(frozen=True)
class Failure:
    message: str
    when: float  # One failure sets off others in the ranks that talk to it. The earliest is the cause.
    traceback: str = ""
    interrupted: bool = False  # What a stop signal does to a program that does not handle it.
    is_remote: bool = False  # It only quotes another rank's.

    @staticmethod
    def of_exception(error: BaseException) -> "Failure":
        now = time.monotonic()
        if isinstance(error, SystemExit):
            return Failure(f"exit code {error.code}" if isinstance(error.code, int) else str(error.code), now)
        details = "".join(traceback.format_exception(error))
        if isinstance(error, RemoteRankError):
            return Failure(describe(error), math.inf, details, is_remote=True)
        return Failure(describe(error), now, details, isinstance(error, KeyboardInterrupt))

    @staticmethod
    def of_silent_exit(code: int) -> "Failure":
        """A rank that left no report had no time to. So it went first, unless it aborted, as NCCL does on a loss."""
        if code > 0:
            return Failure(f"exit code {code}", -math.inf)
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        hint = " (was the machine out of memory?)" if -code == signal.SIGKILL else ""
        when = time.monotonic() if -code == signal.SIGABRT else -math.inf
        return Failure(f"killed by {name}{hint}", when, interrupted=-code in STOP_SIGNALS)

    @staticmethod
    def read(path: Path) -> "Failure | None":
        return Failure(**json.loads(path.read_text())) if path.exists() else None

    def write(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)

    def as_error(self, label: str) -> ShardwiseError:
        """One short message. The traceback goes to a file that it names, or to the screen if the user asked."""
        message = self.message if self.is_remote else f"{label} failed: {self.message}"
        if self.traceback and wants_tracebacks():
            say(self.traceback)
        elif self.traceback:
            with (
                suppress(OSError),
                tempfile.NamedTemporaryFile("w", prefix="shardwise-", suffix=".log", delete=False) as log,
            ):
                log.write(printable(self.traceback))
                message += f"\nFull traceback: {log.name}"
        return ShardwiseError(message)
