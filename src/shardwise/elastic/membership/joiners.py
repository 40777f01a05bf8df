"""How a new process asks to join a running job, and how the members notice it.

Rank 0 notes in the store which folder the job saves to. A joiner that has the same folder appends a signed request to a
list there. The members check that list between steps, and the chair of their next quorum writes the joiner an
invitation. `admission` decides whose requests count.
"""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from shardwise.comm.loopback import is_loopback
from shardwise.elastic.membership.admission import Admission
from shardwise.elastic.membership.decision import polls
from shardwise.elastic.membership.fence import Fence
from shardwise.elastic.membership.job_store import JobStore, reaching_store
from shardwise.elastic.membership.watchdog import Member
from shardwise.errors import ShardwiseError
from shardwise.launch import keys, rendezvous
from shardwise.launch.store_client import endpoint_of
from shardwise.object_store import AnyPath


class Invitation(NamedTuple):
    """What a joiner needs to know of the generation that it is to be a member of. It travels as JSON."""

    generation: int
    run: int
    admitted: int
    token: str
    job: str
    nccl: bool
    members: list[Any]


def join_requests(store: dist.Store) -> list[bytes]:
    return store.get(keys.JOINERS).splitlines() if store.check([keys.JOINERS]) else []


class Joiners:
    """One process's side of this. It is a joiner at first, or a member from the start."""

    def __init__(self, stores: JobStore, admission: Admission, me: Member) -> None:
        self._stores, self._admission, self._me = stores, admission, me
        self._shown_in: tuple[int, str] | None = None
        """The run and the store in which joiners were last shown the folder."""
        self.start_from(0)

    # On a member.

    def start_from(self, request: int) -> None:
        """Pass over the requests before that one. Each store numbers them anew."""
        self._checked, self._last_accepted = request, -1

    def show_folder(self, folder: AnyPath | None, run: int, token: str) -> None:
        """On rank 0. A job on loopback leaves no mark, as its joiners are on this machine and can compare the path."""
        if (address := self._stores.address) is None or self._shown_in == (run, address):
            return
        if folder and not is_loopback(endpoint_of(address)[0]):
            Fence(folder, token).mark()
        with reaching_store():
            self._stores.main.set(f"folder/{run}", json.dumps([token, self._me.machine, _name_of(folder)]))
        self._shown_in = run, address

    def last_accepted(self, requests: int, *, answers: bool) -> int:
        """The number of the last acceptable one of so many `requests`, or -1. With `answers`, refusals are sent."""
        if requests > self._checked:
            with reaching_store():
                for join_request in join_requests(self._stores.main)[self._checked : requests]:
                    member, refusal = self._admission.check(join_request)
                    if not refusal:
                        self._last_accepted = self._checked
                    elif member and answers:
                        self._stores.main.set(keys.refusal(member.name), refusal)
                    self._checked += 1
        return self._last_accepted

    # On a joiner.

    def ask_to_join(self, folder: AnyPath | None, run: int) -> Invitation | None:
        """Wait for the answer. None if the job has left this `run` for a later one. If it has ended, this exits."""
        me, store, began = self._me, self._stores.main, time.monotonic()
        self._stores.can_move = folder is not None and me.standby != self._stores.address
        has_asked = False
        for _ in polls():
            if not has_asked and (has_asked := store.check([f"folder/{run}"])):
                self._require_jobs_folder(folder, *json.loads(store.get(f"folder/{run}")))
                if store.add(f"asked/{me.name}", 1) == 1:
                    rendezvous.append_line(store, keys.JOINERS, self._admission.join_request(me))
                    store.add(f"{keys.JOINERS}/count", 1)
            is_over = store.check([f"run/{run + 1}"])
            if store.check([keys.invitation(me.name)]):
                return Invitation(*json.loads(store.get(keys.invitation(me.name))))
            if store.check([keys.refusal(me.name)]):
                refusal = store.get(keys.refusal(me.name)).decode(errors="replace")
                raise ShardwiseError(f"The job refuses this joiner, as {refusal}.")
            if is_over:
                return None
            if store.check([keys.ENDED]) or store.check([keys.FAILED]):
                break
            if time.monotonic() > began + 1:  # This store may be on the side of a partition that has lost.
                began = time.monotonic()
                if self._stores.launchers_word() not in (None, self._stores.address):
                    raise dist.DistStoreError("The job's store has moved.")
        raise SystemExit(0)  # The rest of the script must not take this rank's first weights for the result.

    def _require_jobs_folder(self, folder: AnyPath | None, token: str, machine: str, name: str) -> None:
        """With a folder of its own a joiner would spoil each save, and be first on its side of a partition."""
        own = _name_of(folder)
        is_same = own == name and (machine == self._me.machine or not name)
        if not (is_same or (folder and Fence(folder, token).finds_mark())):
            raise ShardwiseError(
                f"This joiner's folder for checkpoints ({own or 'none'}) is not the job's ({name or 'none'} on rank "
                "0's host). Start it in the job's working directory, on a host that shares that folder."
            )


def _name_of(folder: AnyPath | None) -> str:
    return str(folder.resolve() if isinstance(folder, Path) else folder or "")
