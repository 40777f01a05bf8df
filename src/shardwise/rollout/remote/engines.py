"""A `Rollout`'s engines when they are servers: publishing each version, and waiting for it as long as is needed."""

import json
import math
import os
import weakref
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.object_store import PathLike, locate
from shardwise.rollout import probe
from shardwise.rollout.phases import Phases, log
from shardwise.rollout.protocol import Completion, Sampling
from shardwise.rollout.remote.drawing import Pending
from shardwise.rollout.remote.fleet import Fleet, Target
from shardwise.rollout.remote.server import DamagedUpdateError, Server
from shardwise.rollout.trainer import Trainer
from shardwise.rollout.updates.manifest import Label
from shardwise.rollout.updates.publisher import Publisher, delete_versions
from shardwise.rollout.updates.recipes import dtype_named


class RemoteEngines:
    """Making one is collective."""

    tp = 1

    def __init__(
        self,
        trainer: Trainer,
        phases: Phases,
        urls: Sequence[str],
        *,
        via: PathLike,
        max_staleness: int,
        api_key: str | None,
        timeout: float,
        verify: bool,
        tolerance: float | None,
    ) -> None:
        self.version = self.transfers = 0
        self._trainer, self._phases, self._max_staleness = trainer, phases, max_staleness
        self._verify, self._tolerance, self._schedule = verify, tolerance, probe.Schedule()
        self._published: Hashable = None
        self._resent_to: set[Server] = set()
        host_group = trainer.host_group
        with host_group.raise_on_all_ranks():
            folder = locate(via)
            self.fleet = fleet = Fleet(urls, api_key or os.environ.get("VLLM_API_KEY"), timeout)
            self._exits = ExitStack()
            self._exits.callback(fleet.close)
            self.close = weakref.finalize(self, _close, self._exits, os.getpid())
            facts = fleet.run(fleet.meet()) if host_group.rank == 0 else None
        fleet.facts = self._from_rank_0(facts)
        with host_group.raise_on_all_ranks():
            self.publisher = Publisher(trainer, folder, dtype_named(fleet.facts["dtype"]))
        self._exits.push(lambda *_, publisher=self.publisher: _delete_own_files(fleet, publisher))

    @property
    def positions(self) -> int:
        """The servers' `--max-model-len`."""
        return self.fleet.facts["positions"]

    @property
    def is_synced(self) -> bool:
        return self._published is not None

    def holds(self, weights: Hashable) -> bool:
        return self._published == weights

    def require_asleep(self) -> None:
        """Servers never sleep."""

    def update(self, weights: Hashable, exits: ExitStack | None) -> None:
        """Collective. Publish the weights if they have changed, and wait until a server has a version that will do."""
        trainer = self._trainer
        own = [not self.holds(weights) or not trainer.counts_every_change(), self.version, self._schedule.is_due]
        is_stale, self.version, probes = trainer.host_group.combine(np.array(own), np.maximum, "to sync").tolist()
        if not is_stale:
            log.info("publish: skipped, as nothing has changed")
            return
        with trainer.host_group.raise_on_all_ranks():
            self.fleet.require_open()  # Before there are files that nothing would delete.
        self._published = expected = None
        if self._verify and probes:
            with self._phases.measure("probe trainer"):
                expected = probe.Probe(trainer)
        if not self._publish_and_wait(expected is not None, is_retry=False):
            self._publish_and_wait(expected is not None, is_retry=True)
        self.transfers += 1
        with trainer.host_group.raise_on_all_ranks():
            if trainer.host_group.rank == 0:
                self.publisher.prune(self._oldest())
                if expected is not None:
                    with self._phases.measure("probe engine"):
                        self._probe(expected)
        self._schedule.note(probed=expected is not None)
        self._published = weights

    def generate(self, prompts: Sequence[list[int]], sampling: Sampling) -> list[Completion]:
        return self._start(prompts, sampling, self._oldest()).result()

    def submit(self, prompts: Sequence[list[int]], sampling: Sampling) -> Pending:
        """From the newest version, since an older one may be too old by the time that they are wanted."""
        return self._start(prompts, sampling, self.version)

    def _start(self, prompts: Sequence[list[int]], sampling: Sampling, version: int) -> Pending:
        return Pending(self.fleet, prompts, sampling, version, self._oldest, self._trainer.host_group.rank)

    def _oldest(self) -> int:
        return max(self.version - self._max_staleness, 1)

    def _publish_and_wait(self, needs_newest: bool, *, is_retry: bool) -> bool:
        """False if the servers found the files damaged, which a whole version can mend."""
        fleet, publisher, host_group = self.fleet, self.publisher, self._trainer.host_group
        self.version += 1
        is_damaged = self._has_found_damage()
        with self._phases.measure("publish"):
            publisher.publish(self.version, whole=is_retry or is_damaged)
        label = Label(publisher.run, self.version)
        target = Target(label, str(publisher.folder), publisher.chain, updates_servers=host_group.rank == 0)
        labels = None
        with host_group.raise_on_all_ranks(), self._phases.measure("wait for servers"):
            fleet.run(fleet.follow(target))
            try:
                if target.updates_servers:
                    fleet.run(fleet.catch_up(self.version if needs_newest else self._oldest()))
                    labels = [server.label for server in fleet.servers]
            except ShardwiseError:
                if is_retry or not self._has_found_damage():
                    raise
        if (labels := self._from_rank_0(labels)) and not target.updates_servers:
            fleet.run(fleet.follow(target, [each and Label(*each) for each in labels]))
        return labels is not None

    def _has_found_damage(self) -> bool:
        """Once for each server, until it has recovered: one that cannot see the files at all is helped by none."""
        fleet = self.fleet
        self._resent_to -= {each for each in fleet.servers if fleet.holds(each, self.version - 1) and not each.problem}
        damaged = {each for each in fleet.servers if isinstance(each.problem, DamagedUpdateError)} - self._resent_to
        self._resent_to |= damaged
        return bool(damaged)

    def _probe(self, expected: probe.Probe) -> None:
        """The servers have one configuration and, by their checksums, the same weights. So any of them will do."""
        completions = self.submit(expected.prompts, probe.SAMPLING).result()
        expected.check(completions, dtype_named(self.fleet.facts["dtype"]), self._tolerance)

    def _from_rank_0(self, value: Any) -> Any:
        return json.loads(self._trainer.host_group.broadcast_bytes(json.dumps(value).encode()))


def _delete_own_files(fleet: Fleet, publisher: Publisher) -> None:
    if fleet.target and fleet.target.updates_servers:
        delete_versions(publisher.folder, publisher.run, before=math.inf, others=False)


def _close(exits: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A forked process has neither the thread nor any say over the files.
        exits.close()
