"""Making a rank that is steadily slow leave the job, which the others then recover from as from any loss."""

import os

import numpy as np

from shardwise.comm import HostGroup
from shardwise.comm.loopback import launcher_has_store
from shardwise.diagnosis.watcher import is_enabled, slowest_rank
from shardwise.elastic.membership.watchdog import exit_now
from shardwise.errors import ShardwiseError
from shardwise.launch.rendezvous import ADDRESS_VARIABLE


class Eviction:
    """The count is the job's. A joiner learns it from the others, so replacing slow ranks comes to an end."""

    def __init__(self, most: int, *, copies: int, min_ranks: int) -> None:
        if most and copies < 2:
            raise ShardwiseError("max_evictions needs copies=2 or more, or an evicted rank's shards would be lost.")
        if most and not is_enabled():
            raise ShardwiseError("max_evictions needs the ranks' timings. Leave out SHARDWISE_DIAGNOSIS=0.")
        if most and "TORCHELASTIC_RUN_ID" in os.environ and ADDRESS_VARIABLE not in os.environ:
            raise ShardwiseError("max_evictions cannot be used under torchrun, which ends all ranks when one leaves.")
        self._most, self._min_ranks, self._count = most, min_ranks, 0

    def evict_if_slow(self, host_group: HostGroup) -> None:
        """Collective, just after a commit, when every shard has a current copy on another rank."""
        if not self._most or host_group.size <= self._min_ranks:
            return
        slowest = slowest_rank()
        if slowest is None or (slowest == 0 and not launcher_has_store()):  # Rank 0 then holds the store.
            slowest = -1
        what = "to learn whether a rank is evicted"
        slowest, self._count = host_group.combine(np.array([slowest, self._count]), np.maximum, what).tolist()
        if slowest >= 0 and self._count < self._most:
            self._count += 1
            host_group.barrier(what)  # So that all have counted it.
            if host_group.rank == slowest:
                exit_now(f"rank {slowest} is slow and evicted ({self._count} of at most {self._most})")
