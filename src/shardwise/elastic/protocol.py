"""Commits and recoveries: how all ranks stay at the same point of training, whichever die and whenever.

Training advances by *commits*. A commit is an all-reduce of a few flags, followed by a local action. A rank does all
that can fail before it enters the all-reduce. If the all-reduce returns on any rank, all have entered it, so every
survivor can take the action even if its own wait failed. A recovery therefore first brings all survivors to the latest
commit that any of them passed, then drops what was done since. A step's gradients, the callbacks between steps, and a
recovery itself each end in a commit.
"""

import json
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardwise import comm
from shardwise.checkpoint.live import finish_earlier_saves
from shardwise.checkpoint.schema import plain
from shardwise.comm import abort, regrouping, return_memory
from shardwise.comm.joiner import as_member, note_joined
from shardwise.elastic.membership.faults import FatalError, StateLostError, is_comm_error
from shardwise.elastic.membership.quorum import Membership, Quorum
from shardwise.elastic.membership.watchdog import exit_now
from shardwise.elastic.state import resharding
from shardwise.elastic.state.checkpointer import Checkpointer
from shardwise.elastic.state.recovery_point import RecoveryPoint
from shardwise.elastic.state.replica import coords_of
from shardwise.elastic.state.shards import StateShard
from shardwise.elastic.state.snapshot import common_part, digests, restore_snapshot
from shardwise.elastic.state.tracked import TrackedState
from shardwise.elastic.state.transfer import agree_on_schema, is_covered, transfer
from shardwise.elastic.step import Change
from shardwise.engine import allocate, relayout
from shardwise.errors import CheckpointError, ShardwiseError

_NEEDED_OTHERS = (
    "A rank was lost while an optimizer, a scheduler or a hook of theirs waited for it, so the update is half made. "
    "Under Elastic each rank must be able to finish it alone. Move that collective to after_step."
)


@dataclass
class Progress:
    """Where the job is. It is the same on all ranks that have passed the same commit."""

    commits: int = 0
    has_begun: bool = False
    """The run has resumed, if it had to, and made its first replicas."""
    step: int = 0
    """How many steps are committed."""
    after_step_due: bool = False
    skipped: bool = False


class CommitProtocol:
    def __init__(
        self, tracked: TrackedState, recovery: RecoveryPoint, members: Membership, checkpointer: Checkpointer | None
    ) -> None:
        self._tracked, self._recovery, self._members, self._checkpointer = tracked, recovery, members, checkpointer
        self.progress = Progress()
        self.host_group = comm.world()
        self.pending: Callable[[Sequence[int]], None] | None = None
        """The action of the commit that this rank has entered and not passed."""
        self.outcome: list[int] = []
        """The reduced flags of the last commit."""
        self.is_emergency = False
        self._timeout = self.host_group.timeout
        self._rows = [model.mesh.shards if model.mesh.replicas > 1 else 0 for model in tracked.models]
        self._lost: list[str] = []
        self._joined = 0

    def commit(self, flags: Sequence[int], action: Callable[[Sequence[int]], None], what: str) -> list[int]:
        """Collective. Reduce `flags` to their maximum over the ranks, pass the result to `action`, and return it."""
        regrouping.synchronize_device(self._tracked.device, what)
        self.pending = action
        self.catch_up(self.host_group.combine(np.array(flags, dtype=np.int64), np.maximum, what).tolist())
        return self.outcome

    def catch_up(self, outcome: list[int]) -> None:
        action, self.pending, self.outcome = self.pending, None, outcome
        assert action is not None
        self.progress.commits += 1
        try:
            action(outcome)
        except Exception as error:  # Half an update can be neither finished nor taken back, so this is never a fault.
            if not is_comm_error(error):
                raise FatalError(error) from None
            refusal = ShardwiseError(_NEEDED_OTHERS)
            refusal.__cause__ = error
            raise FatalError(refusal) from None

    def note_quorum(self, quorum: Quorum) -> None:
        self._lost += quorum.lost
        self._joined += quorum.joined

    def recover(
        self, decays: list[list[float]], began: float, *, emergency: bool, then: Callable[[Change], None]
    ) -> None:
        """Collective over the new members. With `emergency`, the state goes to the host, only to be saved."""
        tracked, recovery, members = self._tracked, self._recovery, self._members
        self.pending = None
        # A save's thread aborts all communicators as it fails, so it must have ended before there are new ones.
        abort.abort_all()
        if self._checkpointer:
            self._checkpointer.settle()
        with suppress(CheckpointError):  # The user's own, which failed with the rank that went.
            finish_earlier_saves()
        regrouping.destroy_groups()
        with torch.inference_mode(False), torch.no_grad():
            sources = [] if comm.joining() else recovery.detach(decays)
            resharding.empty_models(tracked)
            self.host_group = members.form_group(self._timeout)
            members.admission.exchange_keys(self.host_group)
            self._rebuild(sources, began, emergency=emergency, then=then)

    def _rebuild(
        self, sources: list[StateShard], began: float, *, emergency: bool, then: Callable[[Change], None]
    ) -> None:
        tracked, recovery, host_group = self._tracked, self._recovery, self.host_group
        random = None if comm.joining() else digests(recovery.snapshot["random"])
        reports = host_group.exchange({"coords": [shard.coords for shard in sources], "random": random})
        held = [report["coords"] for report in reports]
        promoted = self._sync_joiners([report["random"] for report in reports if report["random"]])
        restore_snapshot(tracked, recovery.snapshot)
        schema = agree_on_schema(host_group, len(tracked.params), sources)
        is_complete, before = is_covered(tracked, held), self.progress.step
        hosts = self._members.hosts

        def reshard(*, emergency: bool) -> list[Any]:
            self.is_emergency = emergency
            to_host = emergency and tracked.device.type != "cpu"
            relayout(tracked.models, host_group, self._rows, nccl=self._members.nccl, parked=to_host)
            recovery.choose_replica_holders(host_group, hosts, copies=1 if emergency else None)
            replicated = recovery.replica_coords()
            on_device = 0 if recovery.on_host else len(replicated[host_group.rank])
            with host_group.raise_on_all_ranks(resharding.ShardsDoNotFitError):
                resharding.require_memory(tracked, schema, replicas=on_device)
                allocate(tracked.models, promoted)
            if not is_complete:
                return []
            own, replicas = resharding.ShardLoader(tracked, schema), recovery.new_replicas(host_group, schema)
            wanted = [[coords_of(tracked, rank), *coords] for rank, coords in enumerate(replicated)]
            targets = [own.target, *(replica.target() for replica in replicas)]
            transfer(tracked, host_group, schema, held=held, wanted=wanted, sources=sources, targets=targets)
            own.finish(recovery.ema_updates)
            return replicas

        try:
            replicas = reshard(emergency=emergency)
        except resharding.ShardsDoNotFitError:
            if emergency:
                raise
            resharding.empty_models(tracked)
            return_memory(tracked.device)
            replicas = reshard(emergency=True)
        step = before
        if not is_complete:
            resharding.ShardLoader(tracked, schema).finish(recovery.ema_updates)
            with as_member():
                step = self._fall_back()
            replicas = recovery.replicate(host_group)

        def on_commit(_: Sequence[int]) -> None:
            note_joined()
            recovery.replicas = replicas
            if is_complete:
                recovery.capture_shards()
            else:
                self.progress.step, self.progress.after_step_due, self.progress.has_begun = step, False, True
                recovery.capture()
            lost, joined, self._lost, self._joined = tuple(self._lost), self._joined, [], 0
            steps_lost, seconds = max(before - step, 0), time.monotonic() - began
            then(Change(step, host_group.size, lost, joined, steps_lost, not is_complete, seconds))

        self.commit([0], on_commit, "to finish a recovery")

    def _sync_joiners(self, random_digests: list[dict[str, int]]) -> list[bool]:
        """Send joiners the unsharded state of rank 0, the oldest member. Returns which flats have master weights."""
        tracked, recovery, host_group = self._tracked, self._recovery, self.host_group
        if host_group.rank == 0 and comm.joining():
            raise StateLostError("Every rank that had the job's state was lost.", "Start the job again to resume it.")
        promoted = [flat.is_trained for model in tracked.models for flat in model.flats]
        shapes = [[param.name, list(param.shape)] for param in tracked.params]
        signature = zlib.crc32(json.dumps([shapes, list(tracked.objects), len(tracked.optimizers)]).encode())
        emas = [recovery.ema_updates, recovery.updates_ahead]
        facts = [promoted, self._rows, vars(self.progress), emas, self._joined, signature]
        facts = json.loads(host_group.broadcast_bytes(json.dumps(facts).encode()))
        if any(host_group.exchange(comm.joining())):
            data = host_group.broadcast_bytes(plain.dumps(recovery.snapshot) if host_group.rank == 0 else None)
            if comm.joining():
                if facts[-1] != signature:
                    exit_now("its model, optimizers or state are not those of the job")
                own_random = recovery.snapshot["random"]
                recovery.snapshot = plain.loads(data, "What rank 0 sent")
                recovery.snapshot["random"] = own_random | common_part(recovery.snapshot["random"], random_digests)
                _, self._rows, progress, (recovery.ema_updates, recovery.updates_ahead), self._joined, _ = facts
                self.progress = Progress(**progress)
        if vars(self.progress) != facts[2]:
            raise ShardwiseError(f"The ranks could not come to one point after a fault: {self.progress}, {facts[2]}.")
        return facts[0]

    def _fall_back(self) -> int:
        lost, checkpointer = ", ".join(self._lost) or "a shard to a flipped bit", self._checkpointer
        if checkpointer and checkpointer.lacks_frozen and (steps := checkpointer.steps()):
            raise StateLostError(
                f"Lost {lost}, and with that every copy of some frozen weights, which checkpoints leave out.",
                f"Start the job again: it resumes from step {steps[0]}.",
            )
        if checkpointer is None or (step := checkpointer.resume()) is None:
            raise StateLostError(
                f"Lost {lost} after step {self.progress.step}, and with that every sound copy of a shard. There is no "
                "checkpoint to fall back to.",
                "Raise copies=, or pass checkpoint_dir= and save_every=.",
            )
        return step
