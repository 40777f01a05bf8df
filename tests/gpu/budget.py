"""Running commands within a time budget, so that one that hangs costs the others nothing."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

PASSED, FAILED, OUT_OF_TIME, SKIPPED = "passed", "FAILED", "OUT OF TIME", "skipped"
GRACE = 3
"""Seconds from the interrupt, on which pytest still reports what it has found, to the kill."""
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str]
    seconds: float
    alone: bool = True
    skip: str = ""
    """Why it cannot run here."""


@dataclass(frozen=True)
class Result:
    part: Part
    outcome: str
    seconds: float
    allowed: float


def stages(parts: Sequence[Part]) -> list[list[Part]]:
    """The parts that can share the machine go first and together, and then each of the others."""
    together = [part for part in parts if not part.alone]
    return [together] * bool(together) + [[part] for part in parts if part.alone]


def longest(parts: Sequence[Part]) -> float:
    """The seconds that `run` takes if no part ever ends."""
    return sum(max(part.seconds for part in stage) for stage in stages(parts)) + GRACE


def run(parts: Sequence[Part], logs: Path, environment: Mapping[str, str]) -> Iterator[Result]:
    """Each part's output goes to `logs/NAME.log`. Time that a stage leaves unused goes to the next."""
    due = time.monotonic()
    for stage in stages(parts):
        yield from (Result(part, SKIPPED, 0, part.seconds) for part in stage if part.skip)
        yield from _run_together([part for part in stage if not part.skip], due, logs, environment)
        due += max(part.seconds for part in stage)


def _run_together(parts: list[Part], due: float, logs: Path, environment: Mapping[str, str]) -> Iterator[Result]:
    start, interrupted = time.monotonic(), set()
    with _noting_stop_signals() as signals, ExitStack() as stack:
        running = {stack.enter_context(_started(part, logs, environment)): part for part in parts}
        while running and not signals:
            time.sleep(0.05)
            for process, part in list(running.items()):
                late = time.monotonic() - due - part.seconds
                if (code := process.poll()) is not None:
                    del running[process]
                    outcome = OUT_OF_TIME if process in interrupted else FAILED if code else PASSED
                    yield Result(part, outcome, time.monotonic() - start, due + part.seconds - start)
                elif late > GRACE:
                    interrupted.add(process)
                    _signal_group(process, signal.SIGKILL)
                elif late > 0 and process not in interrupted:
                    interrupted.add(process)
                    _signal_group(process, signal.SIGINT)


@contextmanager
def _noting_stop_signals() -> Iterator[list[int]]:
    """Exit after the block if a stop signal came during it. The parts are in sessions that it does not reach.

    A handler that raised could do so between the start of a part and the arrangement to kill it.
    """
    signals: list[int] = []
    previous = {number: signal.signal(number, lambda number, _: signals.append(number)) for number in _STOP_SIGNALS}
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if signals:
        sys.exit(128 + signals[0])


@contextmanager
def _started(part: Part, logs: Path, environment: Mapping[str, str]) -> Iterator[subprocess.Popen]:
    """However it ends, neither its ranks nor its temporary checkpoints are left."""
    print(f"running {part.name}", file=sys.stderr, flush=True)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        (logs / f"{part.name}.log").open("wb") as log,
        subprocess.Popen(
            part.command,
            env={**environment, "TMPDIR": scratch},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            _signal_group(process, signal.SIGKILL)


def _signal_group(process: subprocess.Popen, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)
