"""Who is in the job. The store alone decides, so only the ranks that reach it can go on.

To form a quorum, every member appends its report to a log, and also a death notice for any member that it finds
gone. The first line about each member counts. So all read the same quorum, and no leader has to survive.
"""

import atexit
import json
import os
import secrets
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, cast

import torch.distributed as dist

from shardwise import comm
from shardwise.comm import abort
from shardwise.comm.identity import job_id, set_job_id
from shardwise.comm.monitoring import job_store
from shardwise.comm.regrouping import regroup, uses_nccl
from shardwise.comm.startup import prepare_process
from shardwise.elastic.membership.admission import Admission
from shardwise.elastic.membership.bucket_store import BucketStore
from shardwise.elastic.membership.watchdog import HeartbeatMonitor, Member, Watchdog, alarm_key, exit_now
from shardwise.errors import RemoteRankError, ShardwiseError
from shardwise.launch import keys, rendezvous
from shardwise.launch.rendezvous import ADDRESS_VARIABLE
from shardwise.object_store import AnyPath, ObjectPath

RESTARTING = "restarting"
"""The report of a rank that has no state; see `restarting`."""


class StoreLostError(ShardwiseError):
    pass


@dataclass(frozen=True)
class Quorum:
    """The members of a new generation. Survivors keep their order, and joiners follow them."""

    reports: list[Any]
    """The survivors', by new rank."""
    lost: list[str]
    joined: int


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
        self._checked, self._last_accepted, self._token = 0, -1, ""
        if comm.joining():
            if not address:
                raise ShardwiseError(f"A joiner needs {ADDRESS_VARIABLE}. Start it with `shardwise run --join`.")
            self.me = Member.this(os.environ.get(rendezvous.MEMBER_VARIABLE) or uuid.uuid4().hex)
            self.members = [self.me]
        elif launched:  # Until they meet, the others are known only by name.
            self.me = Member.this(os.environ["RANK"])
            names = map(str, range(launched))
            self.members = [self.me if name == self.me.name else Member(name, "", "", "", 0) for name in names]
        else:
            host_group = comm.world()
            self.me = Member.this(str(host_group.rank))
            self.exchange_members(host_group)
            self._token = host_group.broadcast_bytes(secrets.token_hex(8).encode()).decode()
        root = rendezvous.connect(address, max(timeout, 10)) if address else _root_of(job_store())
        # Another launcher's store may have served an earlier job.
        self._prefix = "" if address else self._token
        self._use(root)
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

    def _use(self, root: dist.Store) -> None:
        self._root = root
        self._store = self._client()

    def _client(self) -> dist.Store:
        """A client serves one call at a time, so each thread has its own."""
        root = cast(Any, self._root).clone() if isinstance(self._root, dist.TCPStore) else self._root
        return rendezvous.with_prefix(dist.PrefixStore(self._prefix, root) if self._prefix else root)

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
        self._timeout = timeout
        with ExitStack() as self._watching:
            self._start_watchdog()
            if not comm.joining():
                self._store.set(keys.ELASTIC, "")
            yield

    @contextmanager
    def in_run(self, timeout: float) -> Iterator[None]:
        """In one call of `Elastic.run`."""
        self.runs += 1
        with self.watching(timeout):
            if not comm.joining():
                self._store.set(f"run/{self.runs}", "")
                self.watchdog.watch(self.generation, self.members, self.rank)
            yield

    def _start_watchdog(self) -> None:
        self._watching.close()
        self.watchdog = self._watching.enter_context(Watchdog(self._client(), self.me.name, self._timeout))
        rendezvous.bound_waits(self._root, self._timeout)

    def form_group(self, timeout: float) -> comm.HostGroup:
        """Collective, after `destroy_groups`: make this generation's members the default process group."""
        global _current
        self.watchdog.watch(self.generation, self.members, self.rank)
        with _reaching_store():
            store = dist.PrefixStore(f"group/{self.generation}", self._client())
        rendezvous.bound_waits(self._root, self._timeout)
        host_group = regroup(store, self.rank, len(self.members), nccl=self.nccl, timeout=timeout)
        _current = dist.group.WORLD, self
        return host_group

    def fail(self, message: str) -> None:
        """End the job on every rank, with this message."""
        with suppress(RuntimeError):
            comm.publish_failure(self._store, message)
        self.announce(alarm_key(self.generation))

    def announce(self, key: str, value: str = "") -> None:
        with suppress(RuntimeError):
            self._store.set(key, value)

    def await_quorum(self, report: Any, *, alarm: bool, admit: bool, max_wait: float) -> Quorum:
        """Move to the next generation. A member that lives but does not come within `max_wait` seconds is dropped."""
        log = f"log/{self.generation}"
        with _reaching_store():
            if alarm:
                self._store.set(alarm_key(self.generation), "")
            joiners = self.watchdog.joiners if admit else 0
            rendezvous.append_line(self._store, log, _line(self.me.name, {"report": report, "joiners": joiners}))
            entries = self._await_entries(log, max_wait)
            if "gone" in entries[self.me.name]:
                exit_now("the others have gone on without it")
            present = [member for member in self.members if "gone" not in entries[member.name]]
            lost = []
            for rank, member in enumerate(self.members):
                if how := entries[member.name].get("gone"):
                    self._store.set(keys.dropped(member.name), "")
                    lost.append(f"rank {rank} ({how})")
            # Nobody is taken in during a recovery, which may be in the middle of a step.
            asked = 0 if lost else min(entries[member.name]["joiners"] for member in present)
            verdicts = map(self.admission.check, self._join_requests()[self.admitted : asked] if asked else ())
            newcomers = [member for member, refusal in verdicts if member and not refusal]
            self.members, self.generation = present + newcomers, self.generation + 1
            self.admitted = max(self.admitted, asked)
            for member in newcomers:
                invitation = [self.generation, self.runs, self.admitted, self._token, self._job, self.nccl]
                self._store.set(keys.invitation(member.name), json.dumps([*invitation, self.members]))
        return Quorum([entries[member.name]["report"] for member in present], lost, len(newcomers))

    def _await_entries(self, log: str, max_wait: float) -> dict[str, Any]:
        heartbeats, deadline = HeartbeatMonitor(self._store, self._timeout), time.monotonic() + max_wait
        for _ in _polls():
            if self._store.check([keys.FAILED]):
                raise RemoteRankError(self._store.get(keys.FAILED).decode(errors="replace"))
            entries = dict(map(json.loads, reversed(self._store.get(log).splitlines())))
            missing = [member for member in self.members if member.name not in entries]
            if not missing:
                break
            for member in missing:
                is_late = time.monotonic() > deadline
                if how := heartbeats.why_lost(member) or (is_late and f"stuck for {max_wait:g} s"):
                    rendezvous.append_line(self._store, log, _line(member.name, {"gone": how}))
        return entries

    def has_joiners(self) -> bool:
        """Whether any process waits that may be taken in. Those that may not are told why."""
        if self.watchdog.joiners > self._checked:
            with _reaching_store():
                for join_request in self._join_requests()[self._checked : self.watchdog.joiners]:
                    member, refusal = self.admission.check(join_request)
                    if not refusal:
                        self._last_accepted = self._checked
                    elif member and self.rank == 0:
                        self._store.set(keys.refusal(member.name), refusal)
                    self._checked += 1
        return self._last_accepted >= self.admitted

    def _join_requests(self) -> list[bytes]:
        return self._store.get(keys.JOINERS).splitlines() if self._store.check([keys.JOINERS]) else []

    def await_invitation(self) -> bool:
        """On a joiner. False if the job has left this run for a later one."""
        invitation, store, refusal = keys.invitation(self.me.name), self._store, ""
        with suppress(RuntimeError):
            if store.add(f"asked/{self.me.name}", 1) == 1:
                rendezvous.append_line(store, keys.JOINERS, self.admission.join_request(self.me))
                store.add(f"{keys.JOINERS}/count", 1)
            for _ in _polls():
                is_over = store.check([f"run/{self.runs + 1}"])
                if store.check([invitation]):
                    generation, run, admitted, token, job, self.nccl, members = json.loads(store.get(invitation))
                    if run == self.runs:
                        self.generation, self.admitted, self._token, self._job = generation, admitted, token, job
                        set_job_id(job)
                        self.members = [Member(*fields) for fields in members]
                    return run == self.runs
                if store.check([keys.refusal(self.me.name)]):
                    refusal = store.get(keys.refusal(self.me.name)).decode(errors="replace")
                    break
                if is_over:
                    return False
                if store.check([keys.ENDED]) or store.check([keys.FAILED]):
                    break
        if refusal:
            raise ShardwiseError(f"The job refuses this joiner, as {refusal}.")
        raise SystemExit(0)  # The rest of the script must not take this rank's first weights for the result.

    def move_to_files(self, folder: AnyPath) -> None:
        """Form quorums in a shared folder. Only for an emergency checkpoint, as each side of a partition may do so."""
        self._prefix, name = self._token, f".rendezvous-{self._token}-{self.generation}"
        if isinstance(folder, ObjectPath):
            self._use(BucketStore(folder / name, self._timeout))
        else:
            folder.mkdir(parents=True, exist_ok=True)
            self._use(dist.FileStore(str(folder / name), -1))
        self._start_watchdog()


def _root_of(store: dist.Store) -> dist.Store:
    return _root_of(store.underlying_store) if isinstance(store, dist.PrefixStore) else store


def _line(name: str, entry: dict[str, Any]) -> str:
    return json.dumps([name, entry])


def _polls() -> Iterator[None]:
    pause = 0.002
    while True:
        yield
        time.sleep(pause)
        pause = min(1.3 * pause, 0.1)


@contextmanager
def _reaching_store() -> Iterator[None]:
    try:
        yield
    except ShardwiseError:
        raise
    except RuntimeError as error:
        abort.abort_all()
        raise StoreLostError(f"The job's store cannot be reached ({str(error).splitlines()[0]})") from error


_current: tuple[Any, Membership] | None = None


def membership(timeout: float) -> Membership:
    """That of the default group, which may be one that it formed itself."""
    global _current
    if _current is None or _current[0] is not dist.group.WORLD:
        _current = dist.group.WORLD, Membership(timeout)
    return _current[1]
