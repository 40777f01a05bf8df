"""Run a program on several ranks of this host, and end them all together."""

import math
import signal
import time

from shardwise.launch.console import say
from shardwise.launch.environment import open_store, rank_environments
from shardwise.launch.failure import Failure
from shardwise.launch.processes import Program, RankProcess, RankProcesses
from shardwise.launch.signals import StopRequest

_POLL_SECONDS = 0.05
_SETTLE_SECONDS = 0.2  # A rank can report a broken connection just before the death that broke it shows.
_GRACE_AFTER_FAILURE_SECONDS = 2.0


def launch(program: Program, *, nproc: int, grace: float) -> int:
    """Return 0, or 128 + the signal that stopped the job. Raise the first failing rank's error.

    A stop signal is passed on to the ranks, which then have `grace` seconds, or until a second Ctrl-C.
    """
    store = open_store()
    with RankProcesses() as processes, StopRequest(on_insist=_interrupt) as stop:
        for rank, environment in enumerate(rank_environments(nproc, store.port)):
            processes.start(rank, program, environment)
        return _watch(processes.ranks, stop, grace)


def _interrupt() -> None:
    raise KeyboardInterrupt


def _watch(ranks: list[RankProcess], stop: StopRequest, grace: float) -> int:
    stopping, deadline = 0, math.inf
    while True:
        running = [rank for rank in ranks if rank.running]
        if not stopping and (stopping := stop.signal or max(rank.stopped_by for rank in ranks)):
            deadline = time.monotonic() + grace
            if stop.signal:
                _send(running, stop.signal)
                if stop.signal == signal.SIGINT:
                    say("\nStopping. Press Ctrl-C again to end at once.")
        _raise_first_failure(ranks, stop)
        if not running:
            return 128 + stopping if any(rank.process.returncode for rank in ranks) else 0
        if time.monotonic() > deadline:
            say(f"Killing {len(running)} of {len(ranks)} ranks, still running {grace:g} s after the request to stop.")
            return 128 + stopping
        time.sleep(_POLL_SECONDS)


def _raise_first_failure(ranks: list[RankProcess], stop: StopRequest) -> None:
    def cause() -> tuple[Failure, int] | None:
        failures = [(failure, rank.rank) for rank in ranks if (failure := rank.failure())]
        first = min(failures, key=lambda pair: pair[0].when, default=None)
        # A rank that fell to the signal we passed on has not failed, nor have those that then missed it.
        return None if first and first[0].interrupted and stop.signal else first

    if not cause():
        return
    time.sleep(_SETTLE_SECONDS)
    if first := cause():
        _send([rank for rank in ranks if not rank.failure()], signal.SIGTERM)  # The failed are on their way out.
        deadline = time.monotonic() + _GRACE_AFTER_FAILURE_SECONDS
        while time.monotonic() < deadline and any(rank.running for rank in ranks):
            time.sleep(_POLL_SECONDS)
        failure, rank = first
        raise failure.as_error(rank)


def _send(ranks: list[RankProcess], number: int) -> None:
    for rank in ranks:
        rank.process.send_signal(number)
