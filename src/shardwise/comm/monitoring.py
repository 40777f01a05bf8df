"""Finding out, through the job's store, which rank the others are waiting for."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any

import torch.distributed as dist

from shardwise.comm import abort
from shardwise.errors import ShardwiseError
from shardwise.layout.ranks import name_ranks

# How long ranks that gave up get to say so. One rank's timeout closes its sockets, so the others follow at once.
_GRACE_SECONDS = 2.0
RAISE_TIMEOUT = "raise the timeout: a command's --timeout, or in a script shard(timeout=...) or SHARDWISE_TIMEOUT"
_ADVICE = (
    "It may have crashed, left early, or be waiting in a collective of your own. Those are safe only after a forward, "
    "backward or step that every rank ran, or inside a forward where all ranks take one path: elsewhere, call "
    f"shardwise.join(model) first. If the rank is only slow, {RAISE_TIMEOUT}."
)


def job_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


class RankMonitor:
    """Records in the store which ranks of one host group have arrived or given up. It takes global ranks."""

    def __init__(self, store: dist.Store, name: str, ranks: Sequence[int], rank: int) -> None:
        self._store = store
        self._own: Any = dist.PrefixStore(name, store)  # torch's stubs lack `append`.
        self._ranks, self._rank = ranks, rank
        self._has_given_up = False

    def barrier(self, what: str, seconds: float) -> None:
        """Wait in the store for every rank. A communicator that lacks one would time out without saying which."""
        self._own.append("here", f"{self._rank} ")
        if self._own.add("count", 1) == len(self._ranks):
            self._own.set("complete", "")
        deadline = time.monotonic() + seconds
        pause = 0.001
        while not self._own.check(["complete"]):
            abort.raise_if_aborted(what)
            is_over = time.monotonic() > deadline or (pause > 0.1 and self._store.check(["failed"]))
            if is_over and (absent := self._absent_from("here")):
                raise ShardwiseError(self._describe(absent, what, seconds))
            time.sleep(pause)
            pause = min(pause * 1.5, 0.2)

    def explain(self, what: str, waited: float, cause: Exception) -> ShardwiseError:
        """The error for a wait that failed."""
        if abort.connect_seconds() is not None:
            abort.abort_all()
            return abort.CommAbortedError(f"Rank {self._rank} lost the others after {waited:.0f} s {what}. {_ADVICE}")
        with suppress(RuntimeError):  # The store may have gone with the rank that held it.
            self._own.append("gave up", f"{self._rank} ")
            count, self._has_given_up = self._own.add("gave up/count", int(not self._has_given_up)), True
            deadline = time.monotonic() + _GRACE_SECONDS
            while count < len(self._ranks) and time.monotonic() < deadline and not self._store.check(["failed"]):
                time.sleep(0.05)
                count = self._own.add("gave up/count", 0)
            if (absent := self._absent_from("gave up")) or self._store.check(["failed"]):
                return ShardwiseError(self._describe(absent, what, waited))
        others = [rank for rank in self._ranks if rank != self._rank]
        return ShardwiseError(
            f"Rank {self._rank} lost {'one of ' * (len(others) > 1)}{name_ranks(others)} after waiting "
            f"{waited:.0f} s {what}. {_ADVICE} ({cause})"
        )

    def _absent_from(self, key: str) -> list[int]:
        """It takes one request, as every rank may be asking."""
        listed = set(map(int, self._own.get(key).split()))
        return [rank for rank in self._ranks if rank not in listed]

    def _describe(self, absent: Sequence[int], what: str, waited: float) -> str:
        if self._store.check(["failed"]):
            return f"{self._store.get('failed').decode(errors='replace')}\n(Rank {self._rank} was waiting {what}.)"
        who = name_ranks(absent).capitalize()
        return f"{who} never arrived: rank {self._rank} waited {waited:.0f} s {what}. {_ADVICE}"


def publish_failure(store: dist.Store, message: str) -> None:
    """Leave the job's first failure in the store, so that the ranks it strands can quote it."""
    with suppress(RuntimeError):
        store.compare_set("failed", "", message[:4000])


def publish_crashes(store: dist.Store) -> None:
    """Publish any uncaught exception."""
    previous = getattr(sys.excepthook, "previous", sys.excepthook)
    rank = dist.get_rank()

    def publish(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        publish_failure(store, f"Rank {rank} failed: {kind.__name__}: {error}")
        previous(kind, error, traceback)

    publish.previous = previous  # type: ignore[attr-defined]
    sys.excepthook = publish
