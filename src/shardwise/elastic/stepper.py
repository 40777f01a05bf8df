"""Training while nothing fails: a step and its commit, then the user's callbacks and their commit, and so on."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from shardwise import comm
from shardwise.comm import regrouping
from shardwise.elastic.membership.quorum import Membership
from shardwise.elastic.protocol import CommitProtocol
from shardwise.elastic.state.checkpointer import Checkpointer
from shardwise.elastic.state.recovery_point import RecoveryPoint
from shardwise.elastic.state.replica import ShardReplica
from shardwise.elastic.state.snapshot import random_state, set_random_state
from shardwise.elastic.state.tracked import TrackedState
from shardwise.elastic.step import Change, Step
from shardwise.engine import (
    PreparedUpdate,
    ShardedParam,
    data_rank,
    is_per_tensor,
    needs_other_ranks,
    prepare_step,
    prepare_update,
    sharded_params_in,
    step_alone,
    stepped_by,
    sync_point,
    sync_point_for_step,
)
from shardwise.errors import ShardwiseError

_CHECK_EVERY = 16
_REFRESH_EVERY = 256  # For replicas that other kernels update.
_GRACE_AFTER_SIGNAL = 5.0  # A longer step is given up, as the launcher's grace is short.
_DRIFT = "A shard replica had drifted from its primary by step %d, and is sent anew."
_ALWAYS_DRIFTS = (
    "A fresh shard replica differs from its primary after one update, so a recovery would give wrong weights. The "
    "optimizer is not element-wise or not deterministic, or a hook changes its result. Move such a change to "
    "after_step, or pass copies=1 to recover from checkpoints."
)
_logger = logging.getLogger("shardwise")

Callback = Callable[[Step], Any]


class UserFunctions(NamedTuple):
    gradients: Callback
    after_step: Callback | None
    on_resize: Callback | None
    on_start: Callback | None
    on_finish: Callback | None


class Stepper:
    """The *callbacks* are the user's functions that run between two steps: `on_start`, `on_resize` and `after_step`."""

    def __init__(
        self,
        tracked: TrackedState,
        recovery: RecoveryPoint,
        members: Membership,
        protocol: CommitProtocol,
        functions: UserFunctions,
    ) -> None:
        self._tracked, self._recovery, self._members, self._protocol = tracked, recovery, members, protocol
        self._functions = functions
        self.unannounced: Change | None = None
        self._on_start_due, self._is_time_limited = not comm.joining(), False
        self.stops, self.saves, self.signal = False, False, 0
        """What has been asked for and not yet done. After a commit, it is what any rank has asked for."""
        self.start_over()

    def start_over(self) -> None:
        """After a recovery, which has dropped all that was done since the last commit."""
        self.callback_status: Literal["due", "running", "done"] = "due"
        self.is_computing = self._is_stale = self._has_drifted = False
        self._unchecked = math.inf
        """How many updates the replicas have made since they were last compared."""

    def begin(self, step: int | None, checkpointer: Checkpointer | None) -> None:
        """Resume, unless an earlier run ended at `step`, and make the first replicas."""
        protocol, recovery = self._protocol, self._recovery
        protocol.progress.step = step or 0
        regrouping.warm_up_p2p(protocol.host_group)
        recovery.choose_replica_holders(protocol.host_group, self._members.hosts)
        if step is None and checkpointer:
            step = checkpointer.resume()
        elif checkpointer:
            checkpointer.checkpoints.claim(protocol.host_group)
        self._tracked.require_ignored_equal()
        replicas = recovery.replicate(protocol.host_group)

        def on_commit(_: Sequence[int]) -> None:
            protocol.progress.step, protocol.progress.has_begun, recovery.replicas = step or 0, True, replicas
            recovery.capture()

        protocol.commit([0], on_commit, "to start")

    def compute(self) -> None:
        """Take a step."""
        tracked, recovery, protocol, watchdog = self._tracked, self._recovery, self._protocol, self._members.watchdog
        step = self._step(protocol.progress.step)
        # NCCL's own watchdog is off, so nothing else would end a wait for a GPU that has stopped.
        watchdog.deadline = time.monotonic() + protocol.host_group.timeout if self._members.nccl else math.inf
        self.is_computing = True
        if self._is_time_limited:  # The signal came too late for the last commit, during a save for example.
            self.limit_step_time()
        recovery.lent.expect_writes()
        self._functions.gradients(step)
        params = agree_on_update(tracked)
        refreshed = self._refreshed_replicas()
        replicas = recovery.replicas if refreshed is None else refreshed
        recovery.send_gradients(protocol.host_group, params, replicas)
        if prepared := prepare_updates(tracked, protocol.host_group, is_skipped=step.skipped):
            recovery.send_prepared(protocol.host_group, prepared, replicas)

        def on_commit(outcome: Sequence[int]) -> None:
            progress = protocol.progress
            self.is_computing, watchdog.deadline = False, math.inf
            progress.skipped, self.stops, self.saves = map(bool, outcome)
            recovery.update_replicas(refreshed)
            recovery.on_edit(None)
            if not progress.skipped:
                make_update(tracked, params, recovery.replicas, prepared)
            tracked.clear_gradients()
            progress.step, progress.after_step_due = progress.step + 1, True
            self.callback_status, self._unchecked = "due", self._unchecked + 1
            recovery.capture()

        protocol.commit([step.skipped, step.stops, step.saves], on_commit, "to commit a step")
        self._is_stale = self._needs_refresh()

    def limit_step_time(self) -> None:
        self._is_time_limited = True
        if self.is_computing:
            self._members.watchdog.deadline = time.monotonic() + _GRACE_AFTER_SIGNAL

    @property
    def has_callbacks_due(self) -> bool:
        return bool(self._protocol.progress.after_step_due or self.unannounced or self._on_start_due)

    def run_callbacks(self, *, alone: bool = False) -> None:
        """`alone` is for a rank that catches up after a fault, without the others."""
        progress, functions = self._protocol.progress, self._functions
        self.callback_status = "running"
        if self._on_start_due:
            self._call(functions.on_start, self._step(progress.step))
        if self.unannounced:
            self._call(functions.on_resize, self._step(progress.step, change=self.unannounced))
        if progress.after_step_due:
            self._call(functions.after_step, self._step(progress.step - 1, skipped=progress.skipped))
        if self._members.nccl and not alone:  # An aborted collective gave the user garbage, and raised nothing.
            regrouping.synchronize_device(self._tracked.device, "at the end of a step")
        self.callback_status = "done"

    def commit_callbacks(self, signal: int) -> bool:
        """Replicate the callbacks' edits, and agree on what comes next. Returns whether any rank waits to join."""
        sync_point(self._tracked.roots, "the end of after_step")
        refreshed = self._refreshed_replicas(force=self._is_stale)

        def on_commit(outcome: Sequence[int]) -> None:
            self.stops, self.saves, self.signal = bool(outcome[0]), bool(outcome[1]), outcome[2]
            self.finish_callbacks(refreshed)

        flags = [self.stops, self.saves, self.signal or signal, self._members.has_joiners()]
        return bool(self._protocol.commit(flags, on_commit, "at the end of a step")[3])

    def finish(self) -> None:
        """A recovery after this puts the state back and comes here again, as no commit follows."""
        if self._functions.on_finish is not None:
            self._recovery.lent.expect_writes()
            self._functions.on_finish(self._step(self._protocol.progress.step))
            sync_point(self._tracked.roots, "the end of on_finish")

    def finish_callbacks(self, refreshed: list[ShardReplica] | None) -> None:
        self._protocol.progress.after_step_due, self.unannounced, self._on_start_due = False, None, False
        self._recovery.update_replicas(refreshed)
        self._recovery.capture()

    def _step(self, index: int, **fields: Any) -> Step:
        host_group = self._protocol.host_group
        context = host_group.size // data_rank(self._tracked.roots)[1]
        return Step(index, host_group.rank, host_group.size, context=context, **fields)

    def _call(self, callback: Callback | None, step: Step) -> None:
        if callback is not None:
            self._recovery.lent.expect_writes()
            callback(step)
        self.stops |= step.stops
        self.saves |= step.saves

    def _needs_refresh(self) -> bool:
        """Collective, just after a commit."""
        recovery, host_group, step = self._recovery, self._protocol.host_group, self._protocol.progress.step
        if self._unchecked >= _CHECK_EVERY:
            if self._tracked.has_ignored:  # A forward may change buffers that were equal at the start.
                self._tracked.require_ignored_equal()
            if host_group.any(recovery.has_drifted(host_group), "to compare shard replicas"):
                if self._has_drifted:
                    raise ShardwiseError(_ALWAYS_DRIFTS)
                if host_group.rank == 0:
                    _logger.warning(_DRIFT, step)
                self._has_drifted = True
                return True
            self._unchecked, self._has_drifted = 0, False
        return not recovery.is_exact and step % _REFRESH_EVERY == 0

    def _refreshed_replicas(self, *, force: bool = False) -> list[ShardReplica] | None:
        """Collective. New replicas if any rank's shard has been edited since the last commit."""
        host_group = self._protocol.host_group
        self._recovery.lent.refuse_lost_writes()
        for ema in self._tracked.emas:  # Or a new shadow would start in the update, and the replicas would lack it.
            ema.track_trainable()
        if not host_group.any(force or self._recovery.is_edited(), "to learn whether the state was edited"):
            return None
        return self._recovery.replicate(host_group)


def agree_on_update(tracked: TrackedState) -> list[ShardedParam]:
    """Collective. Returns the parameters whose gradients the replicas need, which are the same on all ranks."""
    tracked.require_ignored_frozen()
    tracked.require_preparable()
    found: dict[ShardedParam, bool] = {}
    for optimizer in tracked.stepped:
        if params := prepare_step(optimizer):
            sync_point_for_step(optimizer, params)
            found |= dict.fromkeys(params, not is_per_tensor(optimizer))
    if not found:
        sync_point(tracked.roots, "the commit of a step")
    return [param for param, is_needed in found.items() if is_needed and param.grad is not None]


def prepare_updates(
    tracked: TrackedState, host_group: comm.HostGroup, *, is_skipped: bool
) -> dict[int, PreparedUpdate]:
    """Collective. Before the commit, do what the steps need other ranks for. The keys are optimizers' numbers."""
    optimizers = {
        number: optimizer
        for number, optimizer in enumerate(tracked.stepped)
        if needs_other_ranks(optimizer) and sharded_params_in(stepped_by(optimizer))
    }
    if not optimizers or host_group.any(is_skipped, "to learn whether the step is skipped"):
        return {}
    return {number: prepare_update(optimizer) for number, optimizer in optimizers.items()}


def make_update(
    tracked: TrackedState, params: list[ShardedParam], replicas: list[ShardReplica], prepared: dict[int, PreparedUpdate]
) -> None:
    """Local, so that a rank can finish a committed step whoever has gone since."""
    for owner, optimizer in enumerate(tracked.stepped):
        for replica in replicas:  # First, as an optimizer may count its steps in attributes of its own.
            before = random_state(tracked.device)  # And one that adds noise must draw the same for each.
            replica.update(owner, set(params), prepared.get(owner))
            set_random_state(before, tracked.device)
        step_alone(optimizer, tracked.models[0], prepared.get(owner))
    for scheduler in tracked.schedulers:
        scheduler.step()
