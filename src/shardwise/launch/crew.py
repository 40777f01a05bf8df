"""This host's ranks as members of a job that may be elastic: which losses it bears, and who replaces them."""

import uuid

import torch.distributed as dist

from shardwise.launch import board
from shardwise.launch.console import say
from shardwise.launch.credentials import secret_environment
from shardwise.launch.environment import joiner_environment, rank_environment
from shardwise.launch.processes import Program, RankProcess, RankProcesses
from shardwise.launch.site import Site, open_store


class Crew:
    def __init__(self, site: Site, processes: RankProcesses, program: Program, respawns: int) -> None:
        self._site, self._processes, self._program, self._respawns = site, processes, program, respawns
        self.lost: list[RankProcess] = []
        """Those whose end is no failure of the job's, unless the others turn out to have needed them."""
        self._outside: dict[str, dist.Store] = {}
        """The joiners that have not been taken in, each with the store of its world of one."""
        self.is_stopping = False
        self._secret = secret_environment(joins=site.hosts.join)
        self._is_elastic = False
        self._joiners = 0
        for local_rank in range(site.nproc):
            if site.hosts.join:
                self._start_joiner(local_rank)
            else:
                environment = rank_environment(site, local_rank) | self._secret
                name = environment["RANK"]
                processes.start(program, environment, name=name, label=f"rank {name}")

    def _start_joiner(self, local_rank: int) -> None:
        name, store, self._joiners = uuid.uuid4().hex, open_store(), self._joiners + 1
        self._outside[name] = store
        environment = joiner_environment(self._site, local_rank, name, store.port) | self._secret
        self._processes.start(self._program, environment, name=name, label=f"joiner {self._joiners}")

    @property
    def members(self) -> list[RankProcess]:
        """Those that are, or ended as, ranks of the job."""
        return [rank for rank in self._processes.ranks if rank not in self.lost and rank.name not in self._outside]

    @property
    def waiting(self) -> list[RankProcess]:
        return [rank for rank in self._processes.ranks if rank.name in self._outside and rank.running]

    @property
    def missed(self) -> list[RankProcess]:
        """The lost that the job did not drop: they went outside `Elastic.run`, or nobody was left to drop them."""
        if self._site.has(board.COMPLETE):
            return []
        return [rank for rank in self.lost_members if not self._site.has(board.dropped(rank.name))]

    @property
    def lost_members(self) -> list[RankProcess]:
        return [rank for rank in self.lost if rank.name not in self._outside]

    def may_bear(self, rank: RankProcess) -> bool:
        """Whether the job goes on without a rank that has ended badly. An exception in a member ends it."""
        return rank.name in self._outside or (self._is_elastic and not rank.report.exists())

    def tend(self, *, respawn: bool) -> None:
        """Bury the dead that the job can do without, and kill the frozen that it has dropped."""
        site = self._site
        self._is_elastic = self._is_elastic or site.has(board.ELASTIC)
        for rank in [rank for rank in self._processes.ranks if rank not in self.lost]:
            if rank.name in self._outside and site.has(board.invitation(rank.name)):
                del self._outside[rank.name]
            if self._is_elastic and rank.running and site.has(board.dropped(rank.name)):
                rank.kill()
            if (failure := rank.failure()) is None:
                continue
            if self.may_bear(rank):
                self.lost.append(rank)
                self._processes.bury(rank)  # Its children may hold its sockets open.
                site.post(board.exited(rank.name))
                replaces = respawn and self._respawns > 0 and not rank.report.exists()
                if not (self.is_stopping and failure.interrupted):
                    say(
                        f"shardwise: {rank.label} is lost: {failure.message.rstrip('.')}."
                        + " Starting another." * replaces
                    )
                if replaces:
                    self._respawns -= 1
                    self._start_joiner(rank.local_rank)
