"""Run a program on this host's ranks, and end them all together."""

import math
import signal
import time

from shardwise.errors import ShardwiseError
from shardwise.launch import keys
from shardwise.launch.console import say
from shardwise.launch.failure import Failure
from shardwise.launch.processes import Program, RankProcess, RankProcesses
from shardwise.launch.rendezvous import BUSY, IDLE, LEFT, NodeSpec, RendezvousStore
from shardwise.launch.signals import StopRequest
from shardwise.launch.worker_group import WorkerGroup

_POLL_SECONDS = 0.05
_LATE_EXIT_SECONDS = 0.2  # A rank can report a broken connection just before the death that broke it shows.
_GRACE_AFTER_FAILURE_SECONDS = 2.0
_SERVE_AFTER_FAILURE_SECONDS = 4 * _GRACE_AFTER_FAILURE_SECONDS
_SUCCEEDED = "succeeded"


def launch(
    program: Program,
    *,
    nproc: int,
    grace: float,
    node: NodeSpec | None = None,
    respawns: int = 0,
    elastic: bool = False,
) -> int:
    """Return 0, or 128 + the signal that stopped the job. Raise the first failing rank's error.

    A stop signal is passed on to the ranks, which then have `grace` seconds, or until a second Ctrl-C. Once the
    program is in `Elastic.run`, a rank that dies is no failure, and up to `respawns` of them are replaced. For
    a program that is `elastic`, that holds from its first moment.
    """
    store = RendezvousStore(node or NodeSpec(), nproc)
    if elastic:
        store.put(keys.ELASTIC)
    try:
        with RankProcesses() as processes, StopRequest(on_second=_interrupt) as stop:
            try:
                code = _supervise(WorkerGroup(store, processes, program, respawns), store, stop, grace)
            finally:
                store.heartbeat(LEFT)
    except ShardwiseError:
        # If the store went at once, the other hosts would take this one for lost, and go on without it.
        _serve_others(store, _SERVE_AFTER_FAILURE_SECONDS)
        raise
    _serve_others(store, grace if stop.signal else math.inf)
    return code


def _serve_others(store: RendezvousStore, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while store.holds_store and store.other_states() - {LEFT} and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _interrupt() -> None:
    raise KeyboardInterrupt


def _supervise(workers: WorkerGroup, store: RendezvousStore, stop: StopRequest, grace: float) -> int:
    stopping, deadline, failed_at, completed_at = 0, math.inf, math.inf, math.inf
    while True:
        # Before `monitor`, so that it sees every exit that this line does.
        alive = [rank for rank in workers.members if rank.running]
        workers.is_stopping = bool(stopping or stop.signal)
        store.follow()
        workers.monitor(respawn=not stopping and not stop.signal)
        members, running = workers.members, [rank for rank in workers.members if rank.running or rank in alive]
        store.heartbeat(BUSY if members else IDLE)  # Also if they have ended, until the outcome is in the store.
        if not stopping and (stopping := stop.signal or max((rank.stopped_by for rank in members), default=0)):
            deadline = time.monotonic() + grace
            if stop.signal:
                _send([*running, *workers.waiting], stop.signal)
                if stop.signal == signal.SIGINT:
                    say("\nStopping. Press Ctrl-C again to end at once.")
        _raise_first_failure(workers, store, stop)
        if not running and (members or stopping or not _job_goes_on(workers, store)):
            return _outcome(workers, store, stopping)
        if time.monotonic() > deadline:
            say(f"Killing {len(running)} of {len(members)} ranks, still running {grace:g} s after the request to stop.")
            return 128 + stopping
        if len(running) < len(members) and store.has(keys.COMPLETE):
            completed_at = min(completed_at, time.monotonic())
            if time.monotonic() > completed_at + grace:
                say(f"The job is complete. Killing {len(running)} ranks that have not exited {grace:g} s later.")
                return 0
        has_others = store.node.nnodes > 1 or store.node.join or not store.holds_store
        if has_others and (message := store.get(keys.FAILED)):  # Our ranks may be waiting for that host's.
            failed_at = min(failed_at, time.monotonic())
            if time.monotonic() > failed_at + 2 * _GRACE_AFTER_FAILURE_SECONDS:
                raise ShardwiseError(message)
        time.sleep(_POLL_SECONDS)


def _job_goes_on(workers: WorkerGroup, store: RendezvousStore) -> bool:
    """Without any rank of this host."""
    if store.node.join and not workers.waiting and not workers.lost_members:  # None of them was ever taken in.
        return False
    return (store.node.join and bool(workers.waiting)) or store.is_another_busy()


def _outcome(workers: WorkerGroup, store: RendezvousStore, stopping: int) -> int:
    if stopping and (not workers.members or any(rank.process.returncode for rank in workers.members)):
        return 128 + stopping
    has_succeeded = bool(workers.members) or store.has(_SUCCEEDED) or store.has(keys.COMPLETE)
    for rank in workers.undropped or ([] if has_succeeded else workers.lost):
        if failure := rank.failure():
            raise failure.as_error(rank.label)
    if workers.members:
        store.put(_SUCCEEDED)
    return 0


def _raise_first_failure(workers: WorkerGroup, store: RendezvousStore, stop: StopRequest) -> None:
    def cause() -> tuple[Failure, RankProcess] | None:
        workers.monitor(respawn=False)
        failures = [(failure, rank) for rank in workers.members if (failure := rank.failure())]
        failures += [(failure, rank) for rank in workers.undropped if failures and (failure := rank.failure())]
        first = min(failures, key=lambda pair: pair[0].when, default=None)
        # A rank that fell to the signal we passed on has not failed, nor have those that then missed it.
        return None if first and first[0].interrupted and stop.signal else first

    if not any(rank.failure() and not workers.can_survive(rank) for rank in workers.members) or not cause():
        return
    time.sleep(_LATE_EXIT_SECONDS)
    if first := cause():
        failure, rank = first
        store.put(keys.FAILED, f"{rank.label} failed: {failure.message}")
        # Ranks that have failed are exiting already.
        _send([rank for rank in workers.members if not rank.failure()], signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_AFTER_FAILURE_SECONDS
        while time.monotonic() < deadline and any(rank.running for rank in workers.members):
            time.sleep(_POLL_SECONDS)
        if failure.is_remote:  # The rank that it quotes has had time to leave its own report.
            failure, rank = cause() or first
        raise failure.as_error(rank.label)


def _send(ranks: list[RankProcess], number: int) -> None:
    for rank in ranks:
        rank.process.send_signal(number)
