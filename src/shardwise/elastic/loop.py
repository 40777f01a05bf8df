"""One call of `Elastic.run`: steps, what happens between them, and what to do when either is cut short."""

import logging
import math
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from shardwise import comm
from shardwise.comm import regrouping, severing
from shardwise.elastic.checkpoints import Checkpoints
from shardwise.elastic.faults import is_broken_link, may_be_fault
from shardwise.elastic.membership import Membership, Roll, StoreLostError
from shardwise.elastic.protocol import Protocol
from shardwise.elastic.safe import Safe
from shardwise.elastic.standby import Standby
from shardwise.elastic.step import Change, Reason, Result, Step
from shardwise.elastic.tracked import Tracked
from shardwise.elastic.update import agree_on_update, make_update
from shardwise.errors import EchoedError, ShardwiseError
from shardwise.launch.console import describe
from shardwise.launch.signals import StopRequest

_CHECK_EVERY = 16
_REFRESH_EVERY = 256  # For standbys that other kernels update.
_PATIENCE_AFTER_SIGNAL = 5.0  # A longer step is given up, as the launcher's grace is short.
_MOST_FALSE_ALARMS = 1
_DRIFT = (
    "A standby copy had drifted from its shard by step %d, and is sent anew. If this repeats, the optimizer is not "
    "element-wise or not deterministic, or a hook changes its result, and a recovery may not be exact."
)
_logger = logging.getLogger("shardwise")

Callback = Callable[[Step], Any]


class Callbacks(NamedTuple):
    gradients: Callback
    after_step: Callback | None
    on_resize: Callback | None
    on_start: Callback | None


class Limits(NamedTuple):
    steps: int | None
    save_every: int | None
    min_ranks: int
    timeout: float


class Loop:
    def __init__(
        self,
        tracked: Tracked,
        safe: Safe,
        members: Membership,
        checkpoints: Checkpoints | None,
        callbacks: Callbacks,
        limits: Limits,
    ) -> None:
        self._tracked, self._safe, self._members, self._checkpoints = tracked, safe, members, checkpoints
        self._callbacks, self._limits = callbacks, limits
        self._protocol = Protocol(tracked, safe, members, checkpoints)
        self._stop = StopRequest(on_insist=_interrupt, on_first=self._hurry)
        self._changes: list[Change] = []
        self._unannounced: Change | None = None
        self._owes_start = not comm.joining()
        self._interlude: Literal["due", "running", "done"] = "due"
        """What the user does between two steps: `on_start`, `on_resize` and `after_step`."""
        self._asked = Step(0, 0, 0)
        """What any step has asked for and has not been done yet."""
        self._signal = 0
        self._is_computing = False
        self._unchecked = math.inf
        """How many updates the standbys have made since they were last compared."""
        self._is_stale = False
        self._false_alarms = 0
        self._lost_store: StoreLostError | None = None

    def run(self, step: int | None) -> Result:
        """`step` is where an earlier run ended, if there was one."""
        timeout = self._limits.timeout
        with ExitStack() as stack:
            stack.enter_context(severing.recovering(timeout))
            stack.enter_context(self._members.taking_part(timeout))
            stack.enter_context(self._safe.following())
            self._safe.mark()
            if comm.joining() and not self._members.await_invitation():
                return Result(self._limits.steps or 0, "finished", 0, 1)
            with suppress(ValueError):  # Not the main thread.
                stack.enter_context(self._stop)
            try:
                return self._outlive_faults(lambda: self._begin(step))
            except BaseException as error:
                if self._lost_store is None:
                    self._members.fail(f"Rank {self._members.rank} failed: {describe(error)}")
                severing.sever()
                raise

    def _outlive_faults(self, begin: Callable[[], Result | None]) -> Result:
        fault: BaseException | None = None
        while True:
            try:
                result = begin() if fault is None else self._regroup(fault)
                while result is None:
                    result = self._train()
                return result
            except BaseException as error:
                if isinstance(error, _FinalError):
                    raise error.args[0] from error.args[0].__cause__
                if not may_be_fault(error):
                    raise
                severing.sever()
                self._is_computing, fault = False, _without_frames(error)

    def _begin(self, step: int | None) -> None:
        protocol, safe = self._protocol, self._safe
        needs_new_links = regrouping.calm_watchdog()
        if comm.joining():
            return self._recover([[] for _ in self._tracked.averages], time.monotonic())
        protocol.position.step = step or 0
        if needs_new_links:
            self._regroup(None, quietly=True)
        regrouping.open_trade(protocol.team)
        safe.choose_keepers(protocol.team, self._members.hosts)
        if step is None and self._checkpoints and (steps := self._checkpoints.steps()):
            safe.distrust_own()
            step = self._checkpoints.resume(steps)
        standbys = safe.copy_shares(protocol.team)

        def adopt(_: Sequence[int]) -> None:
            protocol.position.step, safe.standbys = step or 0, standbys
            safe.mark()

        protocol.vote([0], adopt, "to start")

    # The ordinary way.

    def _train(self) -> Result | None:
        """Go on until the end, or until joiners have been taken in."""
        protocol, members = self._protocol, self._members
        while True:
            if self._interlude != "done":
                self._run_interlude()
            has_joiners = self._close_interlude()
            step, reason = protocol.position.step, self._reason()
            every = self._limits.save_every
            if self._checkpoints and step and (reason or self._asked.saves or (every and step % every == 0)):
                self._checkpoints.save(step, members.watcher.confirm, prune=self._lost_store is None)
            self._asked.saves = False
            if self._lost_store is not None:
                self._end_without_store()
            if reason or has_joiners:
                return self._regroup(None, leaving=reason)
            self._compute()

    def _step(self, index: int, **fields: Any) -> Step:
        return Step(index, self._protocol.team.rank, self._protocol.team.size, **fields)

    def _call(self, callback: Callback | None, step: Step) -> None:
        if callback is not None:
            callback(step)
        self._asked.stops |= step.stops
        self._asked.saves |= step.saves

    def _run_interlude(self) -> None:
        position, callbacks = self._protocol.position, self._callbacks
        self._interlude = "running"
        if self._owes_start:
            self._call(callbacks.on_start, self._step(position.step))
        if self._unannounced:
            self._call(callbacks.on_resize, self._step(position.step, change=self._unannounced))
        if position.owes_after_step:
            self._call(callbacks.after_step, self._step(position.step - 1, skipped=position.skipped))
        self._interlude = "done"

    def _end_interlude(self) -> None:
        self._protocol.position.owes_after_step, self._unannounced, self._owes_start = False, None, False

    def _close_interlude(self) -> bool:
        """Make what the user did safe, and agree on what comes next. Returns whether any rank waits to join."""
        protocol, safe, members = self._protocol, self._safe, self._members
        self._tracked.models[0].coordinator.meet("the end of after_step")
        standbys = self._refreshed_standbys(force=self._is_stale)

        def adopt(outcome: Sequence[int]) -> None:
            self._adopt(standbys)
            self._end_interlude()
            self._asked.stops, self._asked.saves, self._signal = bool(outcome[0]), bool(outcome[1]), outcome[2]
            safe.mark()

        has_joiners = members.watcher.joiners > members.admitted
        flags = [self._asked.stops, self._asked.saves, self._signal or self._stop.signal, has_joiners]
        return bool(protocol.vote(flags, adopt, "at the end of a step")[3])

    def _needs_refresh(self) -> bool:
        """Collective, just after a commit."""
        safe, team, step = self._safe, self._protocol.team, self._protocol.position.step
        if self._unchecked >= _CHECK_EVERY:
            self._unchecked = 0
            if team.any(safe.has_drifted(team), "to compare standby copies"):
                if team.rank == 0:
                    _logger.warning(_DRIFT, step)
                self._unchecked = math.inf
                return True
        return not safe.is_exact and step % _REFRESH_EVERY == 0

    def _refreshed_standbys(self, *, force: bool = False) -> list[Standby] | None:
        """Collective. New standbys if any rank's share has been edited since the last vote."""
        team = self._protocol.team
        for average in self._tracked.averages:  # Or it would begin in the update, and the standbys would lack it.
            average.track_trainable()
        if not team.any(force or self._safe.is_edited(), "to learn whether the state was edited"):
            return None
        return self._safe.copy_shares(team)

    def _adopt(self, standbys: list[Standby] | None) -> None:
        if standbys is None:
            self._safe.update_standby_averages()
        else:
            self._safe.standbys = standbys

    def _reason(self) -> Reason | None:
        protocol, limits = self._protocol, self._limits
        reasons: dict[Reason, Any] = {
            "finished": limits.steps is not None and protocol.position.step >= limits.steps,
            "signal": self._signal,
            "stopped": self._asked.stops,
            "min_ranks": protocol.team.size < limits.min_ranks,
            "memory": protocol.is_parked,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _compute(self) -> None:
        tracked, safe, protocol, watcher = self._tracked, self._safe, self._protocol, self._members.watcher
        step = self._step(protocol.position.step)
        # Without its watchdog, nothing else would end a wait for a GPU that has stopped.
        watcher.deadline = time.monotonic() + protocol.team.timeout if regrouping.uses_nccl() else math.inf
        self._is_computing = True
        self._callbacks.gradients(step)
        slots = agree_on_update(tracked)
        refreshed = self._refreshed_standbys()
        safe.send_gradients(protocol.team, slots, safe.standbys if refreshed is None else refreshed)

        def commit(outcome: Sequence[int]) -> None:
            position = protocol.position
            self._is_computing, watcher.deadline = False, math.inf
            self._adopt(refreshed)
            safe.on_edit(None)
            position.skipped = bool(outcome[0])
            if not position.skipped:
                make_update(tracked, slots, safe.standbys)
                for scheduler in tracked.schedulers:
                    scheduler.step()
            tracked.clear_gradients()
            position.step, position.owes_after_step = position.step + 1, True
            self._asked.stops, self._asked.saves = bool(outcome[1]), bool(outcome[2])
            self._interlude, self._unchecked, self._false_alarms = "due", self._unchecked + 1, 0
            safe.mark()

        protocol.vote([step.skipped, step.stops, step.saves], commit, "to commit a step")
        self._is_stale = self._needs_refresh()

    def _hurry(self) -> None:
        if self._is_computing:
            self._members.watcher.deadline = time.monotonic() + _PATIENCE_AFTER_SIGNAL

    # When the ranks change.

    def _regroup(
        self, fault: BaseException | None, *, leaving: Reason | None = None, quietly: bool = False
    ) -> Result | None:
        """Meet through the store: after a `fault`, to take in joiners, or to leave together."""
        began, protocol = time.monotonic(), self._protocol
        try:
            roll = self._check_in(is_fault=fault is not None, leaving=leaving, admit=not (fault or leaving or quietly))
        except EchoedError as echo:  # This rank may have come to the same error by itself.
            raise _FinalError(echo if fault is None or is_broken_link(fault) else fault) from None
        except ShardwiseError as error:
            raise _FinalError(error) from None
        if leaving and not roll.lost and all(report["leaving"] for report in roll.reports):
            with suppress(ShardwiseError):  # One of the ranks may hold the store, which the others still read.
                protocol.team.barrier()
            team, changes = protocol.team, tuple(self._changes)
            return Result(protocol.position.step, leaving, team.rank, team.size, changes, self._signal)
        self._signal = max(report["signal"] for report in roll.reports)
        if fault is not None and not (roll.lost or self._signal or self._lost_store):
            self._false_alarms += 1
            if self._false_alarms > _MOST_FALSE_ALARMS:
                raise _FinalError(fault)
        protocol.note_roll(roll)
        self._recover(self._reconcile(roll), began, quietly=quietly)
        return None

    def _check_in(self, *, is_fault: bool, leaving: Reason | None, admit: bool) -> Roll:
        protocol, members = self._protocol, self._members
        members.watcher.rest()
        report = {
            "votes": protocol.position.votes,
            "outcome": protocol.outcome,
            "interlude": self._interlude,
            "edited": self._interlude == "done" and not self._safe.is_detached and self._safe.is_edited(),
            "decays": self._safe.noted(),
            "signal": self._signal or self._stop.signal,
            "leaving": bool(leaving) and not severing.severed.is_set(),
        }
        try:
            return members.check_in(report, alarm=is_fault, admit=admit, patience=protocol.team.timeout)
        except StoreLostError as error:
            if self._checkpoints is None or self._lost_store:
                raise
            self._lost_store = error
        members.move_to_files(self._checkpoints.folder)
        return members.check_in(report | {"leaving": False}, alarm=True, admit=False, patience=protocol.team.timeout)

    def _reconcile(self, roll: Roll) -> list[list[float]]:
        """Local, and alike on all survivors: come to the latest vote. Returns the EMAs' updates since then."""
        protocol = self._protocol
        votes = max(report["votes"] for report in roll.reports)
        leading = [report for report in roll.reports if report["votes"] == votes]
        if protocol.position.votes < votes and protocol.pending is not None:
            protocol.catch_up(leading[0]["outcome"])
        interludes = {report["interlude"] for report in leading}
        is_open = protocol.position.owes_after_step or self._unannounced or self._owes_start
        if is_open and "done" in interludes and "running" not in interludes and not any(r["edited"] for r in leading):
            # It has ended on some rank, so if it has not begun here it needs no others. Nobody repeats it.
            if self._interlude == "due":
                self._run_interlude()
            self._end_interlude()
            self._safe.update_standby_averages()
            self._safe.mark()
            protocol.position.votes, protocol.pending = votes + 1, None
            return [[] for _ in self._tracked.averages]
        return [max(each, key=len) for each in zip(*(report["decays"] for report in leading), strict=True)]

    def _recover(self, decays: list[list[float]], began: float, *, quietly: bool = False) -> None:
        self._interlude, self._unchecked, self._is_stale = "due", math.inf, False
        park = len(self._members.members) < self._limits.min_ranks or self._lost_store is not None
        self._protocol.recover(decays, began, park=park, then=None if quietly or self._lost_store else self._announce)

    def _announce(self, change: Change) -> None:
        if change.lost or change.joined:
            self._changes.append(change)
            earlier = self._unannounced or replace(change, lost=(), joined=0)
            self._unannounced = replace(change, lost=earlier.lost + change.lost, joined=earlier.joined + change.joined)
            if self._protocol.team.rank == 0:
                _logger.warning("%s", change)

    def _end_without_store(self) -> None:
        """An error, as the ranks that still reach the store may go on, and this side must not pass for the job."""
        assert self._checkpoints is not None
        step = self._protocol.position.step
        saved = f"Step {step} is saved in {self._checkpoints.path(step)}" if step else "No step was committed"
        raise _FinalError(ShardwiseError(f"{self._lost_store}, so these ranks stop. {saved}."))


class _FinalError(Exception):
    """Carries an error that no recovery can mend."""


def _without_frames(error: BaseException) -> BaseException:
    """Its frames hold a pass's activations, which must not stay beside the new shards."""
    cause: BaseException | None = error
    while cause is not None:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__cause__ or cause.__context__
    return error


def _interrupt() -> None:
    raise KeyboardInterrupt
