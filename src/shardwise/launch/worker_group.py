"""This host's ranks as members of a job that may be elastic: which may be lost, and who replaces them."""

import uuid

import torch.distributed as dist

from shardwise.launch import keys
from shardwise.launch.console import say
from shardwise.launch.credentials import secret_environment
from shardwise.launch.environment import joiner_environment, rank_environment
from shardwise.launch.processes import Program, RankProcess, RankProcesses
from shardwise.launch.rendezvous import RendezvousStore, open_store


class WorkerGroup:
    def __init__(self, store: RendezvousStore, processes: RankProcesses, program: Program, respawns: int) -> None:
        self._store, self._processes, self._program, self._respawns = store, processes, program, respawns
        self.lost: list[RankProcess] = []
        """Dead ranks whose end is no failure of the job's, unless the others turn out to have needed them."""
        self._unadmitted: dict[str, dist.Store] = {}
        """The joiners that have not been taken in, each with the store of its world of one."""
        self.is_stopping = False
        self._secret = secret_environment(joins=store.node.join)
        self._is_elastic = False
        self._dropped: set[str] = set()
        """Kept here too, as the store may be gone by the end."""
        self._joiners = 0
        for local_rank in range(store.nproc):
            if store.node.join:
                self._start_joiner(local_rank)
            else:
                environment = rank_environment(store, local_rank) | self._secret
                name = environment["RANK"]
                processes.start(program, environment, name=name, label=f"rank {name}")

    def _start_joiner(self, local_rank: int) -> None:
        name, own_store, self._joiners = uuid.uuid4().hex, open_store(), self._joiners + 1
        self._unadmitted[name] = own_store
        environment = joiner_environment(self._store, local_rank, name, own_store.port) | self._secret
        self._processes.start(self._program, environment, name=name, label=f"joiner {self._joiners}")

    @property
    def members(self) -> list[RankProcess]:
        """The processes that are, or ended as, ranks of the job."""
        return [rank for rank in self._processes.ranks if rank not in self.lost and rank.name not in self._unadmitted]

    @property
    def waiting(self) -> list[RankProcess]:
        return [rank for rank in self._processes.ranks if rank.name in self._unadmitted and rank.running]

    @property
    def undropped(self) -> list[RankProcess]:
        """Lost ranks that the job did not drop: they died outside `Elastic.run`, or nobody was left to drop them."""
        if self._store.has(keys.COMPLETE):
            return []
        return [rank for rank in self.lost_members if not self._is_dropped(rank)]

    def _is_dropped(self, rank: RankProcess) -> bool:
        if self._is_elastic and rank.name not in self._dropped and self._store.has(keys.dropped(rank.name)):
            self._dropped.add(rank.name)
        return rank.name in self._dropped

    @property
    def lost_members(self) -> list[RankProcess]:
        return [rank for rank in self.lost if rank.name not in self._unadmitted]

    def can_survive(self, rank: RankProcess) -> bool:
        """Whether the job goes on without a rank that has ended badly. An exception in a member ends it."""
        is_outside = rank.name in self._unadmitted or self._is_dropped(rank)
        return is_outside or (self._is_elastic and not rank.report.exists())

    def monitor(self, *, respawn: bool) -> None:
        """Reap and replace the dead ranks that the job can do without, and kill frozen ranks that it has dropped."""
        store = self._store
        self._is_elastic = self._is_elastic or store.has(keys.ELASTIC)
        for rank in self.lost_members:
            self._is_dropped(rank)
        for rank in [rank for rank in self._processes.ranks if rank not in self.lost]:
            if rank.name in self._unadmitted and store.has(keys.invitation(rank.name)):
                del self._unadmitted[rank.name]
            if rank.running and self._is_dropped(rank):
                rank.killed_as = "the others have gone on without it"
                rank.kill()
            if (failure := rank.failure()) is None:
                continue
            if self.can_survive(rank):
                self.lost.append(rank)
                self._processes.reap(rank)  # Its children may hold its sockets open.
                store.put(keys.exited(rank.name))
                replaces = respawn and self._respawns > 0 and not rank.report.exists()
                if not (self.is_stopping and failure.interrupted):
                    cause = failure.message.rstrip(".")
                    say(f"shardwise: {rank.label} is lost: {cause}." + " Starting another." * replaces)
                if replaces:
                    self._respawns -= 1
                    self._start_joiner(rank.local_rank)
