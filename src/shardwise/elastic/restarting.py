"""Surviving a lost rank before there are any replicas: while the ranks start, connect and build their model.

Nothing is lost then but time. So the ranks that are left form a new group, and build everything again from the disk.
They do the same if `Elastic.run` later loses state that no checkpoint can give back in place.
"""

import gc
import logging
import os
from collections.abc import Callable
from contextlib import suppress

from shardwise import comm
from shardwise.comm import abort, regrouping
from shardwise.comm.joiner import note_joined
from shardwise.elastic.membership.faults import StateLostError, may_be_fault, without_frames
from shardwise.elastic.membership.quorum import RESTARTING, Membership, membership
from shardwise.launch import keys, rendezvous
from shardwise.launch.console import describe
from shardwise.object_store import AnyPath

_CONNECT_SECONDS = 30.0
_logger = logging.getLogger("shardwise")

Build = Callable[[], Callable[[], int]]
"""Collective, and may be called again on other ranks. It returns the rest of the job, which gives an exit code."""


def run_restarting(build: Build, timeout: float, folder: AnyPath | None = None) -> int:
    """Call this before there is a process group. Only a launcher of ours keeps the ranks alive that it needs.

    With a `folder` that all hosts share, the job also outlives the host of its store.
    """
    if rendezvous.ADDRESS_VARIABLE not in os.environ:
        return build()()
    if comm.joining():
        comm.init()
        members = membership(timeout)
    else:
        members = Membership(timeout, launched=int(os.environ["WORLD_SIZE"]))
    members.restarts = True
    members.fence_in(folder)
    while True:
        try:
            code = (build() if comm.joining() else _regroup_and_build(members, build, timeout))()
        except StateLostError as error:
            if members.rank == 0:
                _logger.warning("%s The ranks that are left start again from the disk.", error.cause)
            note_joined()
            members.runs -= 1  # Joiners that wait for that run are taken into the one that replaces it.
            continue
        if not code and not comm.joining():
            members.announce(keys.COMPLETE)
        return code


def _regroup_and_build(members: Membership, build: Build, timeout: float) -> Callable[[], int]:
    """A rank may be silent for all of `timeout` here, as loading libraries and files can hold the GIL for long."""
    fault: BaseException | None = None
    false_alarms = 0
    with abort.recovering(min(_CONNECT_SECONDS, timeout)), members.watching(timeout):
        while True:
            has_lost = _await_restart_quorum(members, timeout, alarm=fault is not None)
            false_alarms += fault is not None and not has_lost
            try:
                if fault is not None and false_alarms > 1:
                    raise fault
                regrouping.destroy_groups()
                gc.collect()  # The last attempt's model must not stay beside the new one.
                members.exchange_members(members.form_group(timeout))
                return build()
            except BaseException as error:
                if error is fault or not may_be_fault(error):
                    members.fail(f"Rank {members.rank} failed: {describe(error)}")
                    raise
                with suppress(RuntimeError):
                    abort.abort_all()
                fault = without_frames(error)


def _await_restart_quorum(members: Membership, timeout: float, *, alarm: bool) -> bool:
    """Returns whether a rank or the store was lost. Ranks that had got to `Elastic.run` need one more round."""
    lost: list[str] = []
    has_moved = False
    while True:
        members.watchdog.disarm()
        quorum = members.await_quorum(RESTARTING, alarm=alarm, admit=False, max_wait=timeout)
        lost += quorum.lost
        has_moved |= quorum.has_moved
        if all(report == RESTARTING for report in quorum.reports):
            break
    if lost and members.rank == 0:
        _logger.warning(
            "Lost %s before training began. Going on with the other %d.", ", ".join(lost), len(members.members)
        )
    return bool(lost) or has_moved
