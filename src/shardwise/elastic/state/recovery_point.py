"""The state as it was at the last commit, which is where a recovery starts from, and its replicas."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import HostGroup
from shardwise.comm.regrouping import PeerTensor, send_recv
from shardwise.elastic.state.lent import LentTensors
from shardwise.elastic.state.replica import ShardReplica, coords_of, fingerprint, matches, update_ema
from shardwise.elastic.state.shards import StateShard, is_same, live_shard, read, versions
from shardwise.elastic.state.snapshot import take_snapshot
from shardwise.elastic.state.stale_grads import mark_stale_grads, refusing_stale_grads
from shardwise.elastic.state.tracked import TrackedState
from shardwise.elastic.state.transfer import StateSchema, agree_on_schema, transfer
from shardwise.elastic.state.whole_state import send_states
from shardwise.engine import (
    PackedState,
    PreparedUpdate,
    ShardedParam,
    has_corrupt_shard,
    is_per_tensor,
    seal_shards,
    sharded_params_in,
    verify_checksums,
)
from shardwise.layout.replicas import choose_replica_holders

Decays = list[list[float]]
"""For each EMA, the decays of some updates."""


class RecoveryPoint:
    """Nothing is copied while the state changes only by committed updates.

    Any other change is an *edit*: a load, a write-back, a call of `local`, the step of an optimizer in `state`. Before
    the first, this rank copies its shard to the host, and at the next commit the replicas are sent anew. An EMA's
    update is too common for that. Its decay is recorded, and applied to the replicas at the next commit.
    """

    def __init__(self, tracked: TrackedState, copies: int, *, on_host: bool) -> None:
        self._tracked, self._copies, self.on_host = tracked, copies, on_host
        self.replicas: list[ShardReplica] = []
        self.lent = LentTensors(tracked)
        self._primaries: list[list[int]] = []
        """For each rank, the ranks whose shards it holds replicas of."""
        self._holders: list[int] = []
        self._live: StateShard | None = None
        self._backup: StateShard | None = None
        self._detached: list[StateShard] = []
        """All the shards, once the models have been emptied."""
        self.snapshot: dict[str, Any] = {}
        self.ema_updates: list[int] = []
        self.pending_decays: Decays = [[] for _ in tracked.emas]
        """The updates since the commit that this rank's shard has and its replicas lack."""
        self.updates_ahead = [0 for _ in tracked.emas]
        """How many updates since the commit all shards have. A redo leaves that many out."""

    # Tracking the live state.

    @contextmanager
    def tracking(self) -> Iterator[None]:
        for owner, ema in enumerate(self._tracked.emas):
            ema.on_update = partial(self._note_update, owner)
        for model in self._tracked.models:
            model.is_in_elastic = True
        try:
            with refusing_stale_grads(self._tracked):
                yield
        finally:
            self.on_edit(None)
            for model in self._tracked.models:
                model.is_in_elastic = False
            # A fault's traceback may keep this object until the next garbage collection.
            self.replicas, self._detached, self._live, self._backup, self.snapshot = [], [], None, None, {}
            for ema in self._tracked.emas:
                ema.on_update = None

    def on_edit(self, hook: Callable[[], None] | None) -> None:
        for model in self._tracked.models:
            model.before_edit = hook

    def capture(self) -> None:
        """Make the live state the one that a recovery returns to. The replicas must equal it."""
        self.snapshot = take_snapshot(self._tracked)
        mark_stale_grads(self._tracked)
        self.ema_updates = [ema.updates for ema in self._tracked.emas]
        self.updates_ahead = [0 for _ in self.updates_ahead]
        self.capture_shards()

    def capture_shards(self) -> None:
        self._live, self._backup, self._detached = live_shard(self._tracked), None, []
        self._versions = versions(self._live)
        self._dtypes = [flat.master_dtype for model in self._tracked.models for flat in model.flats]
        self.pending_decays = [[] for _ in self.pending_decays]
        seal_shards(self._tracked.models)
        self.on_edit(self._back_up)

    def _back_up(self) -> None:
        self.on_edit(None)
        if self._live is not None and self._is_intact():
            self._backup = self._live.detached(clone=True)
        self._live = None

    def _is_intact(self) -> bool:
        """False after an edit that gave no warning."""
        return self._live is not None and versions(self._live) == self._versions

    def is_edited(self) -> bool:
        if self._live is None or not self._is_intact() or not is_same(self._live, live_shard(self._tracked)):
            return True
        return self._dtypes != [flat.master_dtype for model in self._tracked.models for flat in model.flats]

    def _note_update(self, owner: int, decay: float) -> None:
        ema = self._tracked.emas[owner]
        if ema.updates - self.ema_updates[owner] <= self.updates_ahead[owner]:
            return
        was_intact = self._is_intact()
        ema.blend(decay)
        if self._live is not None and was_intact:  # Otherwise it is a part of the edit.
            self.pending_decays[owner].append(decay)
            self._versions = versions(self._live)

    def update_replicas(self, refreshed: list[ShardReplica] | None) -> None:
        """After a commit: take these for the replicas, or else bring the EMAs of the old ones up to date."""
        if refreshed is not None:
            self.replicas = refreshed
            return
        for owner, decays in enumerate(self.pending_decays):
            for decay in decays:
                for replica in self.replicas:
                    update_ema(replica.shard, owner, decay)

    # The replicas.

    def choose_replica_holders(self, host_group: HostGroup, hosts: Sequence[str], *, copies: int | None = None) -> None:
        shards = max(model.mesh.shards for model in self._tracked.models)
        if any(shards % model.mesh.shards for model in self._tracked.models):
            shards = host_group.size
        holders = choose_replica_holders(hosts, shards, copies or self._copies)
        self._holders, self._primaries = holders[host_group.rank], [[] for _ in holders]
        for primary, chosen in enumerate(holders):
            for holder in chosen:
                self._primaries[holder].append(primary)

    def new_replicas(self, host_group: HostGroup, schema: StateSchema) -> list[ShardReplica]:
        primaries = self._primaries[host_group.rank]
        return [ShardReplica(self._tracked, primary, schema, on_host=self.on_host) for primary in primaries]

    def replica_coords(self) -> list[list[list[tuple[int, int]]]]:
        """By rank."""
        return [[coords_of(self._tracked, primary) for primary in primaries] for primaries in self._primaries]

    def replicate(self, host_group: HostGroup) -> list[ShardReplica]:
        """Collective. New replicas, from the live state. The old ones stay until all ranks are known to have theirs."""
        verify_checksums(self._tracked.roots)  # The old replicas are what would mend a corrupt shard.
        if not any(self._primaries):
            return []
        tracked, own = self._tracked, live_shard(self._tracked)
        schema = agree_on_schema(host_group, len(tracked.params), [own])
        replicas = self.new_replicas(host_group, schema)
        held = [[coords_of(tracked, rank)] for rank in range(host_group.size)]
        targets = [replica.target() for replica in replicas]
        transfer(tracked, host_group, schema, held=held, wanted=self.replica_coords(), sources=[own], targets=targets)
        return replicas

    def send_gradients(self, host_group: HostGroup, params: list[ShardedParam], replicas: list[ShardReplica]) -> None:
        """Collective."""
        grads = {param: read(param.grad) for param in params if param.grad is not None}
        self._send(host_group, grads, replicas, ShardReplica.grad_buffer)

    def send_prepared(
        self, host_group: HostGroup, prepared: dict[int, PreparedUpdate], replicas: list[ShardReplica]
    ) -> None:
        """Collective. `prepared` is by the optimizer's number."""
        tracked = self._tracked
        results = {
            param: update.results[param.parameter]
            for update in prepared.values()
            for param in sharded_params_in(update.results)
        }
        self._send(host_group, results, replicas, lambda each, param: each.result_buffer(param, results[param].dtype))
        if any(is_per_tensor(tracked.stepped[number]) for number in prepared):
            states = {
                (number, tracked.indices[param]): PackedState.of(update.states[param.parameter])
                for number, update in prepared.items()
                for param in sharded_params_in(update.states)
            }
            outgoing, primaries = dict.fromkeys(self._holders, states), [replica.primary for replica in replicas]
            received = send_states(tracked, host_group, outgoing, primaries, to_host=self.on_host)
            for replica in replicas:
                replica.new_states = dict(received[replica.primary])

    def _send(
        self,
        host_group: HostGroup,
        tensors: dict[ShardedParam, Tensor],
        replicas: list[ShardReplica],
        buffer_for: Callable[[ShardReplica, ShardedParam], Tensor],
    ) -> None:
        params = list(tensors)
        # NCCL takes what is on the host through the device, which may have room for only a little of it.
        for batch in [[param] for param in params] if self._goes_through_device(params) else [params]:
            sends: list[PeerTensor] = [(holder, tensors[param]) for holder in self._holders for param in batch]
            receives = [(replica.primary, buffer_for(replica, param)) for replica in replicas for param in batch]
            send_recv(host_group, sends, receives, "for the update of a shard replica")

    def _goes_through_device(self, params: list[ShardedParam]) -> bool:
        return self._tracked.device.type != "cpu" and (self.on_host or any(param.context.on_host for param in params))

    @property
    def is_exact(self) -> bool:
        """Whether the replicas are updated by the kernels that update their primaries."""
        if self._tracked.device.type == "cpu":
            return True
        is_split = any(self._tracked.host_shares)
        return not is_split and all(model.on_host == self.on_host for model in self._tracked.models)

    def has_drifted(self, host_group: HostGroup) -> bool:
        """Collective, just after a commit. Whether any replica on this rank differs from its primary."""
        assert self._live is not None
        if not any(self._primaries):
            return False
        exact = self.is_exact
        own = fingerprint(self._live, exact=exact)
        theirs = [(replica.primary, torch.empty_like(own)) for replica in self.replicas]
        send_recv(host_group, [(holder, own) for holder in self._holders], theirs, "to compare shard replicas")
        return not all(
            matches(fingerprint(replica.shard, exact=exact), expected, exact=exact)
            for replica, (_, expected) in zip(self.replicas, theirs, strict=True)
        )

    # Going back.

    def detach(self, decays: Decays) -> list[StateShard]:
        """Every sound shard of this rank's, free of the models, with these updates of the EMAs since the commit."""
        self.on_edit(None)
        own = self._live.detached(clone=False) if self._live is not None and self._is_intact() else self._backup
        if has_corrupt_shard(self._tracked.models):
            own = None
        self.lent.orphan()
        others = [*self._detached, *(replica.shard.detached(clone=False) for replica in self.replicas)]
        for owner, (all_decays, made) in enumerate(zip(decays, self.pending_decays, strict=True)):
            for index, decay in enumerate(all_decays):
                for shard in others if own is None or index < len(made) else [own, *others]:
                    update_ema(shard, owner, decay)
            self.updates_ahead[owner] += len(all_decays)
        self._detached = others if own is None else [own, *others]
        self._live, self._backup, self.replicas, self.pending_decays = None, None, [], [[] for _ in decays]
        return self._detached
