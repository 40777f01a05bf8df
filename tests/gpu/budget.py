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
class Job:
    name: str
    command: Sequence[str]
    seconds: float
    alone: bool = True
    skip: str = ""
    """Why it cannot run here."""


@dataclass(frozen=True)
class Result:
    job: Job
    outcome: str
    seconds: float
    allowed: float


def stages(jobs: Sequence[Job]) -> list[list[Job]]:
    """The jobs that can share the machine go first and together, and then each of the others."""
    together = [job for job in jobs if not job.alone]
    return [together] * bool(together) + [[job] for job in jobs if job.alone]


def longest(jobs: Sequence[Job]) -> float:
    """The seconds that `run` takes if no job ever ends."""
    return sum(max(job.seconds for job in stage) for stage in stages(jobs)) + GRACE


def run(jobs: Sequence[Job], logs: Path, environment: Mapping[str, str]) -> Iterator[Result]:
    """Each job's output goes to `logs/NAME.log`. Time that a stage leaves unused goes to the next."""
    due = time.monotonic()
    for stage in stages(jobs):
        yield from (Result(job, SKIPPED, 0, job.seconds) for job in stage if job.skip)
        yield from _run_together([job for job in stage if not job.skip], due, logs, environment)
        due += max(job.seconds for job in stage)


def _run_together(jobs: list[Job], due: float, logs: Path, environment: Mapping[str, str]) -> Iterator[Result]:
    start, interrupted = time.monotonic(), set()
    with _noting_stop_signals() as signals, ExitStack() as stack:
        running = {stack.enter_context(_started(job, logs, environment)): job for job in jobs}
        while running and not signals:
            time.sleep(0.05)
            for process, job in list(running.items()):
                late = time.monotonic() - due - job.seconds
                if (code := process.poll()) is not None:
                    del running[process]
                    outcome = OUT_OF_TIME if process in interrupted else FAILED if code else PASSED
                    yield Result(job, outcome, time.monotonic() - start, due + job.seconds - start)
                elif late > GRACE:
                    interrupted.add(process)
                    _signal_group(process, signal.SIGKILL)
                elif late > 0 and process not in interrupted:
                    interrupted.add(process)
                    _signal_group(process, signal.SIGINT)


@contextmanager
def _noting_stop_signals() -> Iterator[list[int]]:
    """Exit after the block if a stop signal came during it. The jobs are in sessions that it does not reach.

    A handler that raised could do so between the start of a job and the arrangement to kill it.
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
def _started(job: Job, logs: Path, environment: Mapping[str, str]) -> Iterator[subprocess.Popen]:
    """However it ends, neither its ranks nor its temporary checkpoints are left."""
    print(f"running {job.name}", file=sys.stderr, flush=True)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        (logs / f"{job.name}.log").open("wb") as log,
        subprocess.Popen(
            job.command,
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
