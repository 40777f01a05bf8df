"""One call of `Elastic.run`: when to save, when to end, and what to do when anything is cut short."""

import logging
import signal
import time
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from shardwise import comm
from shardwise.comm import abort, regrouping
from shardwise.diagnosis.recorder import recorder
from shardwise.elastic.membership.eviction import Eviction
from shardwise.elastic.membership.faults import FatalError, StateLostError, is_comm_error, may_be_fault, without_frames
from shardwise.elastic.membership.job_store import StoreLostError
from shardwise.elastic.membership.quorum import RESTARTING, Membership, Quorum
from shardwise.elastic.protocol import CommitProtocol
from shardwise.elastic.state.checkpointer import Checkpointer
from shardwise.elastic.state.recovery_point import Decays, RecoveryPoint
from shardwise.elastic.state.tracked import TrackedState
from shardwise.elastic.step import Change, Reason, Result
from shardwise.elastic.stepper import Stepper, UserFunctions
from shardwise.errors import CorruptionError, RemoteRankError, ShardwiseError
from shardwise.launch.console import describe
from shardwise.launch.signals import StopRequest

_logger = logging.getLogger("shardwise")


class Limits(NamedTuple):
    steps: int | None
    save_every: int | None
    min_ranks: int
    timeout: float
    eviction: Eviction


class Loop:
    def __init__(
        self,
        tracked: TrackedState,
        recovery: RecoveryPoint,
        members: Membership,
        checkpointer: Checkpointer | None,
        functions: UserFunctions,
        limits: Limits,
    ) -> None:
        self._recovery, self._members, self._checkpointer, self._limits = recovery, members, checkpointer, limits
        self._device = tracked.device
        self._protocol = CommitProtocol(tracked, recovery, members, checkpointer)
        self._stepper = Stepper(tracked, recovery, members, self._protocol, functions)
        self._stop = StopRequest(on_second=_interrupt, on_first=self._stepper.limit_step_time)
        self._no_decays: Decays = [[] for _ in tracked.emas]
        self._changes: list[Change] = []
        self._false_alarm_at: int | None = None
        """The step in which the communicators were last aborted although no rank was lost."""
        self._lost_store: StoreLostError | None = None

    def run(self, step: int | None) -> Result:
        """`step` is where an earlier run ended, if there was one."""
        try:
            return self._run(step)
        except StateLostError:
            # No step is left to save, and a program that starts again must not miss the request to stop.
            if self._members.restarts and (asked := self._stop.signal or self._stepper.signal):
                signal.raise_signal(asked)
            raise

    def _run(self, step: int | None) -> Result:
        with ExitStack() as stack:
            stack.enter_context(abort.recovering(self._limits.timeout))
            if self._checkpointer:
                self._members.fence_in(self._checkpointer.checkpoints.folder)
            stack.enter_context(self._members.in_run(self._limits.timeout))
            stack.enter_context(self._recovery.tracking())
            if self._checkpointer:
                self._checkpointer.checkpoints.set_fence(self._members.confirm)
                stack.callback(self._checkpointer.checkpoints.release)
                stack.callback(self._checkpointer.settle)
            self._recovery.capture()
            if comm.joining() and not self._members.await_invitation():
                return Result(self._limits.steps or 0, "finished", 0, 1)
            with suppress(ValueError):  # Not the main thread.
                stack.enter_context(self._stop)
            try:
                return self._train_through_faults(step)
            except BaseException as error:
                if self._checkpointer and not isinstance(error, KeyboardInterrupt):
                    self._checkpointer.settle()  # The next start can resume from it. The abort would cut it short.
                if self._lost_store is None and not (self._members.restarts and isinstance(error, StateLostError)):
                    self._members.fail(f"Rank {self._members.rank} failed: {describe(error)}")
                abort.abort_all()
                raise

    def _train_through_faults(self, step: int | None) -> Result:
        fault: BaseException | None = None
        # An NCCL communicator keeps the settings it was made with. A program that restarts made them for recovery.
        needs_new_communicators = self._members.nccl and not self._members.restarts
        while True:
            try:
                if fault is not None:
                    self._regroup(fault)
                elif needs_new_communicators and not comm.joining():
                    # The old ones are aborted, which would turn the program's collectives in flight into garbage.
                    regrouping.synchronize_device(self._device, "to begin")
                    self._regroup(None)
                elif comm.joining():
                    self._recover(self._no_decays, time.monotonic())
                if not self._protocol.progress.has_begun:
                    self._members.require_shared_folder(self._protocol.host_group)
                    self._stepper.begin(step, self._checkpointer)
                return self._train()
            except FatalError as fatal:
                raise fatal.error from fatal.error.__cause__
            except BaseException as error:
                if isinstance(error, CorruptionError) and self._protocol.progress.has_begun:
                    if self._protocol.host_group.rank == 0:  # A recovery leaves a corrupt shard out.
                        _logger.warning("%s The job goes back to its last commit, from sound copies.", error.cause)
                elif not may_be_fault(error):
                    raise
                abort.abort_all()
                self._stepper.is_computing, fault = False, without_frames(error)

    def _train(self) -> Result:
        stepper, every = self._stepper, self._limits.save_every
        while True:
            stepper.run_callbacks()
            has_joiners = stepper.commit_callbacks(self._stop.signal)
            step, reason = self._protocol.progress.step, self._reason()
            if self._checkpointer and step and (reason or stepper.saves or (every and step % every == 0)):
                is_last = bool(reason or self._lost_store)
                self._checkpointer.save(step, prune=self._lost_store is None, wait=is_last or has_joiners)
            elif self._checkpointer:  # Taking in joiners would cut a save short.
                self._checkpointer.poll(wait=has_joiners)
            stepper.saves = False
            if self._checkpointer and self._lost_store:
                # An error, as the ranks that still reach the store may go on, and these must not pass for the job.
                path = self._checkpointer.checkpoints.path(step)
                saved = f"Step {step} is saved in {path}" if step else "No step was committed"
                raise FatalError(ShardwiseError(f"{self._lost_store}, so these ranks stop. {saved}."))
            if reason in ("finished", "stopped"):
                stepper.finish()
            if not (reason or has_joiners):
                recorder.step = step
                self._limits.eviction.evict_if_slow(self._protocol.host_group)
                stepper.compute()
            elif self._regroup(None, leaving=bool(reason), admit=not reason) and reason:
                host_group = self._protocol.host_group
                return Result(step, reason, host_group.rank, host_group.size, tuple(self._changes), stepper.signal)

    def _reason(self) -> Reason | None:
        protocol, limits = self._protocol, self._limits
        reasons: dict[Reason, Any] = {
            "finished": limits.steps is not None and protocol.progress.step >= limits.steps,
            "stopped": self._stepper.stops,
            "signal": self._stepper.signal,
            "min_ranks": protocol.host_group.size < limits.min_ranks,
            "memory": protocol.is_emergency,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _regroup(self, fault: BaseException | None, *, leaving: bool = False, admit: bool = False) -> bool:
        """Form a quorum: after a `fault`, to take in joiners, or to leave. Returns whether all may leave."""
        began, protocol, stepper = time.monotonic(), self._protocol, self._stepper
        quorum = self._next_quorum(fault, leaving=leaving, admit=admit)
        if not (quorum.lost or quorum.has_moved) and all(report["leaving"] for report in quorum.reports):
            with suppress(ShardwiseError):  # One of the ranks may hold the store, which the others still read.
                protocol.host_group.barrier()
            return True
        has_lost = bool(quorum.lost) or quorum.has_moved
        protocol.note_quorum(quorum)
        while (decays := self._reconcile(quorum)) is None:
            quorum = self._next_quorum(fault, leaving=False, admit=False)
            has_lost |= bool(quorum.lost) or quorum.has_moved
            protocol.note_quorum(quorum)
        stepper.signal = max(report["signal"] for report in quorum.reports)
        if fault is not None and not (has_lost or stepper.signal or self._lost_store):
            if self._false_alarm_at == protocol.progress.step:
                raise FatalError(fault)
            self._false_alarm_at = protocol.progress.step
        self._recover(decays, began)
        return False

    def _next_quorum(self, fault: BaseException | None, *, leaving: bool, admit: bool) -> Quorum:
        try:
            quorum = self._await_quorum(is_fault=fault is not None, leaving=leaving, admit=admit)
        except RemoteRankError as remote:  # This rank may have come to the same error by itself.
            raise FatalError(remote if fault is None or is_comm_error(fault) else fault) from None
        except ShardwiseError as error:
            raise FatalError(error) from None
        if RESTARTING in quorum.reports:
            raise FatalError(StateLostError("A fault came before all ranks had the job's state."))
        return quorum

    def _await_quorum(self, *, is_fault: bool, leaving: bool, admit: bool) -> Quorum:
        protocol, members, stepper = self._protocol, self._members, self._stepper
        members.watchdog.disarm()
        report = {
            "commits": protocol.progress.commits,
            "outcome": protocol.outcome,
            "callbacks": stepper.callback_status,
            "edited": stepper.callback_status == "done" and self._recovery.is_edited(),
            "decays": self._recovery.pending_decays,
            "signal": stepper.signal or self._stop.signal,
            "leaving": leaving and not abort.aborted.is_set(),
        }
        max_wait = protocol.host_group.timeout
        try:
            return members.await_quorum(report, alarm=is_fault, admit=admit, max_wait=max_wait)
        except StoreLostError as error:
            if members.lacks_fence:
                raise ShardwiseError(f"{error}. To outlive the store's host, give Elastic a checkpoint_dir.") from error
            if self._checkpointer is None or self._lost_store:
                raise
            self._lost_store = error
        members.move_to_files(self._checkpointer.checkpoints.folder)
        return members.await_quorum(report | {"leaving": False}, alarm=True, admit=False, max_wait=max_wait)

    def _reconcile(self, quorum: Quorum) -> Decays | None:
        """Local, and alike on all survivors: come to the latest commit.

        Returns the EMAs' updates since then, or None if the ranks need one more quorum.
        """
        protocol, stepper = self._protocol, self._stepper
        commits = max(report["commits"] for report in quorum.reports)
        leading = [report for report in quorum.reports if report["commits"] == commits]
        if protocol.progress.commits < commits and protocol.pending is not None:
            protocol.catch_up(leading[0]["outcome"])
        statuses, is_edited = {report["callbacks"] for report in leading}, any(each["edited"] for each in leading)
        if stepper.has_callbacks_due and "done" in statuses and "running" not in statuses and not is_edited:
            # Some rank has finished the callbacks. It need not repeat them if the others can run them alone.
            if "due" in statuses or len(leading) < len(quorum.reports):
                if stepper.callback_status == "due":
                    with suppress(Exception):  # The status stays "running", so all ranks repeat them and raise then.
                        stepper.run_callbacks(alone=True)
                return None
            stepper.finish_callbacks(None)
            protocol.progress.commits = commits + 1
            return self._no_decays
        return [max(each, key=len) for each in zip(*(report["decays"] for report in leading), strict=True)]

    def _recover(self, decays: Decays, began: float) -> None:
        self._stepper.start_over()
        emergency = len(self._members.members) < self._limits.min_ranks or self._lost_store is not None
        self._protocol.recover(decays, began, emergency=emergency, then=self._announce)
        if self._checkpointer:
            self._checkpointer.checkpoints.claim(self._protocol.host_group)
            self._stepper.saves |= self._checkpointer.has_lost_a_save()

    def _announce(self, change: Change) -> None:
        if change.from_checkpoint:  # The step that asked to stop has been taken back.
            self._stepper.stops = False
        if (change.lost or change.joined or change.from_checkpoint) and self._lost_store is None:
            self._changes.append(change)
            self._stepper.unannounced = change.after(self._stepper.unannounced)
            if self._protocol.host_group.rank == 0:
                _logger.warning("%s", change)


def _interrupt() -> None:
    raise KeyboardInterrupt
