"""Who is in the job. It changes only by a *quorum*, in which the members that are left decide on the next generation.

`decision` says how they do that in a store, `job_store` what they do when the store is lost, `fence` why two stores
never give two jobs, and `joiners` how a new process asks to be taken in.
"""

import atexit
import json
import os
import secrets
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from shardwise import comm
from shardwise.comm.identity import job_id, set_job_id
from shardwise.comm.monitoring import job_store
from shardwise.comm.regrouping import regroup, uses_nccl
from shardwise.comm.startup import prepare_process
from shardwise.elastic.membership.admission import Admission
from shardwise.elastic.membership.bucket_store import BucketStore
from shardwise.elastic.membership.chair import Chair
from shardwise.elastic.membership.decision import Decision, Round
from shardwise.elastic.membership.fence import Fence
from shardwise.elastic.membership.job_store import JobStore, StoreLostError, reaching_store
from shardwise.elastic.membership.joiners import Invitation, Joiners
from shardwise.elastic.membership.watchdog import Member, Watchdog, alarm_key, exit_now
from shardwise.errors import ShardwiseError
from shardwise.launch import keys, rendezvous
from shardwise.launch.rendezvous import ADDRESS_VARIABLE
from shardwise.launch.store_client import quietly
from shardwise.object_store import AnyPath, ObjectPath

RESTARTING = "restarting"
"""The report of a rank that has no state; see `restarting`."""


@dataclass(frozen=True)
class Quorum:
    """The members of a new generation. Survivors keep their order, and joiners follow them."""

    reports: list[Any]
    """The different ones among the survivors'."""
    lost: list[str]
    joined: int
    has_moved: bool
    """Whether the store is another than at the last quorum."""


class Membership:
    """One for each process, as a job may call `Elastic.run` several times. Making it is collective."""

    def __init__(self, timeout: float, *, launched: int = 0) -> None:
        """With the number of ranks that were `launched`, it is local and needs no process group."""
        self.generation, self.runs, self.admitted = 0, 0, 0
        self.restarts = False
        """Whether the program starts again when state is lost, so that this is no failure."""
        self.nccl = prepare_process() if launched else uses_nccl()
        address = os.environ.get(ADDRESS_VARIABLE)
        self.admission = Admission(is_open=bool(address))
        self._token = ""
        if comm.joining():
            if not address:
                raise ShardwiseError(f"A joiner needs {ADDRESS_VARIABLE}. Start it with `shardwise run --join`.")
            self.me = Member.this(os.environ.get(rendezvous.MEMBER_VARIABLE) or uuid.uuid4().hex)
            self.members = [self.me]
        elif launched:  # Until they meet, the others are known only by name and launcher.
            self.me = Member.this(os.environ["RANK"])
            standbys = rendezvous.first_standbys() or [""] * launched
            self.members = [Member(str(rank), "", "", "", 0, standby) for rank, standby in enumerate(standbys)]
            self.members[int(self.me.name)] = self.me
        else:
            host_group = comm.world()
            self.me = Member.this(str(host_group.rank))
            self.exchange_members(host_group)
            self._token = host_group.broadcast_bytes(secrets.token_hex(8).encode()).decode()
        self._dropped: list[str] = []
        self._folder: AnyPath | None = None
        # Another launcher's store may have served an earlier job.
        fallback = None if address else _root_of(job_store())
        self._stores = JobStore(timeout, fallback=fallback, prefix="" if address else self._token)
        self._joiners = Joiners(self._stores, self.admission, self.me)
        if launched:
            self._token = self._store.compare_set("token", "", secrets.token_hex(8)).decode()
            set_job_id(self._token)
        self._job = job_id()
        atexit.register(self._note_end)

    def exchange_members(self, host_group: comm.HostGroup) -> None:
        """Collective over the members."""
        self.members = [Member(*fields) for fields in host_group.exchange(self.me)]
        self.admission.exchange_keys(host_group)

    def _note_end(self) -> None:
        if not comm.joining():  # One that was never taken in does not speak for the job.
            self.announce(keys.ENDED)

    @property
    def _store(self) -> dist.Store:
        return self._stores.main

    @property
    def _has_standby(self) -> bool:
        """Whether the store has anywhere to move to. Its own launcher may have no ranks left."""
        is_elsewhere = self.me.standby not in ("", self._stores.home)
        is_member = bool(self._token)
        return len({member.standby for member in self.members}) > 1 or (is_elsewhere and is_member)

    @property
    def _fence(self) -> Fence | None:
        return Fence(self._folder, self._token) if self._has_standby and self._folder and self._stores.address else None

    def fence_in(self, folder: AnyPath | None) -> None:
        """With a folder that all hosts share, the job outlives the host of its store."""
        # In a program that restarts, ranks in `Elastic.run` and ranks before it must keep to the one that it has named.
        self._folder = (self.restarts and self._folder) or folder

    def require_shared_folder(self, host_group: comm.HostGroup) -> None:
        """Collective over the members."""
        if fence := self._fence:
            first_here = next(member for member in self.members if member.standby == self.me.standby)
            fence.require_shared(host_group, looks=first_here == self.me)

    @property
    def lacks_fence(self) -> bool:
        """Whether the store could move, if only there were a folder."""
        return self._folder is None and self._has_standby

    def confirm(self) -> None:
        """Return only if the others have not gone on without this rank, even in a store that it knows nothing of."""
        self.watchdog.fence()
        if (fence := self._fence) and (decision := fence.recorded(self.generation)):
            self._leave_if_lost(decision)

    @property
    def rank(self) -> int:
        return self.members.index(self.me)

    @property
    def hosts(self) -> list[str]:
        """By rank, what is likely to fail together: a machine, or if there is only one, a launcher."""
        machines = [member.machine for member in self.members]
        return machines if len(set(machines)) > 1 else [member.launcher for member in self.members]

    @contextmanager
    def watching(self, timeout: float) -> Iterator[None]:
        self._stores.timeout = timeout
        with ExitStack() as self._watching:
            self._start_watchdog()
            if not comm.joining():
                self.announce(keys.ELASTIC)  # If the store is lost by now, the next quorum says this in the new one.
            yield

    @contextmanager
    def in_run(self, timeout: float) -> Iterator[None]:
        """In one call of `Elastic.run`."""
        self.runs += 1
        with self.watching(timeout):
            if not comm.joining():
                self.announce(f"run/{self.runs}")
                self.watchdog.watch(self.generation, self.members, self.rank)
            yield

    def _start_watchdog(self) -> None:
        self._watching.close()
        self._stores.can_move = self._fence is not None
        self.watchdog = self._watching.enter_context(Watchdog(self._stores, self.me.name, self._standbys))

    def _standbys(self) -> list[str]:
        """Where the store may move to, in the order that every member has."""
        return list(dict.fromkeys(member.standby for member in self.members if member.standby)) if self._fence else []

    def form_group(self, timeout: float) -> comm.HostGroup:
        """Collective, after `destroy_groups`: make this generation's members the default process group."""
        global _current
        self._stores.can_move = self._fence is not None
        self.watchdog.watch(self.generation, self.members, self.rank)
        with reaching_store():
            store = dist.PrefixStore(f"group/{self.generation}", self._stores.connect())
            if self._stores.address != self._stores.home:
                raise dist.DistStoreError("It was lost just after a quorum.")
        host_group = regroup(store, self.rank, len(self.members), nccl=self.nccl, timeout=timeout)
        _current = dist.group.WORLD, self
        return host_group

    def fail(self, message: str) -> None:
        """End the job on every rank, with this message."""
        self.watchdog.fence()  # A rank that wakes from a freeze to an error of its own may have been dropped.
        with suppress(RuntimeError), quietly():
            comm.publish_failure(self._store, message)
        self.announce(alarm_key(self.generation))

    def announce(self, key: str, value: str = "") -> None:
        with suppress(RuntimeError), quietly():
            self._store.set(key, value)

    def await_quorum(self, report: Any, *, alarm: bool, admit: bool, max_wait: float) -> Quorum:
        """Move to the next generation. A member that lives but does not come within `max_wait` seconds is dropped."""
        entry = {"report": report, "joiners": self.watchdog.joiners if admit else 0}
        while True:
            moves = self._stores.moves
            try:
                with reaching_store():
                    decision = self._decide(entry, alarm=alarm, max_wait=max_wait)
                break
            except StoreLostError:
                if not self._stores.move_on(moves, self._standbys()):
                    raise
        self._leave_if_lost(decision)
        lost = [f"rank {rank} ({how})" for rank, how in decision.lost]
        self._dropped += [self.members[rank].name for rank, _ in decision.lost]
        self.members, self.generation = self._members_after(decision), self.generation + 1
        self.admitted = decision.admitted
        if decision.store:
            self._joiners.start_from(decision.admitted)
        self._stores.settle(decision.store)
        # If the decision is an earlier store's and that is gone, `form_group` fails, and the next quorum is here.
        if self._stores.home:
            self._stores.go_to(self._stores.home)
        return Quorum(decision.reports, lost, len(decision.newcomers), bool(decision.store))

    def _decide(self, entry: dict[str, Any], *, alarm: bool, max_wait: float) -> Decision:
        stores = self._stores
        store, address = stores.snapshot()
        moved_to = address if address != stores.home else None
        if alarm or moved_to:
            store.set(alarm_key(self.generation), "")
        options: dict[str, Any] = {"timeout": stores.timeout, "admission": self.admission, "admitted": self.admitted}
        options |= {"moved_to": moved_to, "fence": self._fence, "announce": self._announce_decision}
        chair = Chair(store, self.generation, self.members, **options)
        return Round(store, self.generation, self.members, stores.timeout, max_wait).decide(self.me, entry, chair)

    def _members_after(self, decision: Decision) -> list[Member]:
        lost = {rank for rank, _ in decision.lost}
        survivors = [member for rank, member in enumerate(self.members) if rank not in lost]
        return survivors + [Member(*fields) for fields in decision.newcomers]

    def _announce_decision(self, store: dist.Store, decision: Decision) -> None:
        """Tell the launchers and the joiners. A store that is new to the job also gets what they need of the past."""
        members, lost = self._members_after(decision), [self.members[rank].name for rank, _ in decision.lost]
        for name in lost + self._dropped * bool(decision.store):
            store.set(keys.dropped(name), "")
        if decision.store:
            joined = [keys.invitation(member.name) for member in members if not member.name.isdigit()]
            for key in (keys.ELASTIC, *(f"run/{run + 1}" for run in range(self.runs)), *joined):
                store.set(key, "")
        invitation = Invitation(
            self.generation + 1, self.runs, decision.admitted, self._token, self._job, self.nccl, members
        )
        for member in members[len(members) - len(decision.newcomers) :]:
            store.set(keys.invitation(member.name), json.dumps(invitation))

    def _leave_if_lost(self, decision: Decision) -> None:
        if any(rank == self.rank for rank, _ in decision.lost):
            self._stores.settle(decision.store)
            exit_now("the others have gone on without it")

    def has_joiners(self) -> bool:
        """Whether any process waits that may be taken in. Those that may not are told why."""
        if self.rank == 0:
            self._joiners.show_folder(self._folder, self.runs, self._token)
        return self._joiners.last_accepted(self.watchdog.joiners, answers=self.rank == 0) >= self.admitted

    def await_invitation(self) -> bool:
        """On a joiner. False if the job has left this run for a later one."""
        while True:
            with suppress(dist.DistError), quietly():
                return self._accept(self._joiners.ask_to_join(self._folder, self.runs))
            if self._folder is None or not self._stores.await_move(self._stores.address):
                raise SystemExit(0)
            self._start_watchdog()

    def _accept(self, invitation: Invitation | None) -> bool:
        if invitation is None:
            return False
        self.nccl = invitation.nccl
        if invitation.run != self.runs:
            return False
        self.generation, self.admitted = invitation.generation, invitation.admitted
        self._token, self._job = invitation.token, invitation.job
        set_job_id(self._job)
        self.members = [Member(*fields) for fields in invitation.members]
        return True

    def move_to_files(self, folder: AnyPath) -> None:
        """Form quorums in a shared folder. Only for an emergency checkpoint, as each side of a partition may do so."""
        name = f".rendezvous-{self._token}-{self.generation}"
        if isinstance(folder, ObjectPath):
            self._stores.use_own(BucketStore(folder / name, self._stores.timeout), self._token)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            self._stores.use_own(dist.FileStore(str(folder / name), -1), self._token)
        self._stores.home = None
        self._start_watchdog()


def _root_of(store: dist.Store) -> dist.Store:
    return _root_of(store.underlying_store) if isinstance(store, dist.PrefixStore) else store


_current: tuple[Any, Membership] | None = None


def membership(timeout: float) -> Membership:
    """That of the default group, which may be one that it formed itself."""
    global _current
    if _current is None or _current[0] is not dist.group.WORLD:
        _current = dist.group.WORLD, Membership(timeout)
    return _current[1]
