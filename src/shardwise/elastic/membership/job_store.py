"""This rank's way to the job's store, which moves to another launcher when its own is lost.

Every launcher of a job on several hosts keeps a *standby*: an empty store. A rank that loses the store goes to the
first standby that answers, in the order of the ranks. Nothing has to be carried over, as the ranks form a quorum there
at once. Ranks that end up in different stores are two sides of a partition, which `fence` settles.
"""

import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch.distributed as dist

from shardwise.comm import abort, joining
from shardwise.errors import ShardwiseError
from shardwise.launch import keys, rendezvous
from shardwise.launch.store_client import StoreClient, bound_waits, quietly

_FIRST_PATIENCE = 10.0
_MOVE_TIMEOUTS = 6
"""How many timeouts a move of the store may take: to notice, to wait for the others, and to let a larger side win."""


class StoreLostError(ShardwiseError):
    pass


class JobStore:
    """The main thread and the watchdog's both use it. Whichever first finds the store lost moves on for both."""

    def __init__(self, timeout: float, *, fallback: dist.Store | None, prefix: str) -> None:
        """`fallback` is the store of a job that no launcher of ours has started."""
        self.timeout, self.moves = timeout, 0
        self.can_move = False
        """Only then is a store given up for being frozen. Otherwise to wait is better than to end the job."""
        self._lock, self._prefix = threading.RLock(), prefix
        self._client: StoreClient | None = None
        self._given_up: set[str] = set()
        if fallback is None:
            address = self.launchers_word() or os.environ[rendezvous.ADDRESS_VARIABLE]
            try:
                self._use(StoreClient(address, max(timeout, _FIRST_PATIENCE)))
            except RuntimeError as error:
                if not (joining() and self.await_move(address)):
                    raise _lost(error) from error
        else:
            self.use_own(fallback, prefix)
        self.home = self.address
        """Where the store was at the last quorum."""

    @property
    def address(self) -> str | None:
        return self._client.address if self._client else None

    def snapshot(self) -> tuple[dist.Store, str | None]:
        """The main thread's client and its address, which the watchdog may change at any moment."""
        with self._lock:
            return self.main, self.address

    def connect(self) -> dist.Store:
        """Another client, for another thread."""
        with self._lock:
            root = self._root
            if isinstance(root, dist.TCPStore):
                root = self._client.clone() if self._client else root.clone()  # type: ignore[attr-defined]
                bound_waits(root, self.timeout)
            return rendezvous.with_prefix(dist.PrefixStore(self._prefix, root) if self._prefix else root)

    def timed(self) -> AbstractContextManager[None]:
        if self._client is None or not self.can_move:
            return quietly()
        self._client.patience = self.timeout
        return self._client.timed()

    def move_on(self, moves: int, standbys: Iterable[str]) -> bool:
        """Leave the store that was in use after that many `moves`. False if none of `standbys` answers."""
        with self._lock:
            if moves != self.moves:
                return True
            self._given_up.add(self.address or "")
            return any(self.go_to(address) for address in standbys if address not in self._given_up)

    def go_to(self, address: str) -> bool:
        with self._lock:
            if address == self.address:
                return True
            earlier = self._client
            try:
                self._use(StoreClient(address, self.timeout))
            except RuntimeError:
                self._given_up.add(address)
                return False
            self.moves += 1
            if earlier is not None and not _has_same_port(earlier.address, address):
                earlier.hang_up()  # Another thread may still be waiting there.
            elif earlier is not None:
                earlier.close()
            return True

    def await_move(self, left: str | None) -> bool:
        """For a joiner. The members decide where the store goes from `left`, and this rank's launcher learns of it."""
        deadline = time.monotonic() + _MOVE_TIMEOUTS * self.timeout
        while os.environ.get(rendezvous.STANDBY_VARIABLE):
            if (address := self.launchers_word()) and address != left and self.go_to(address):
                self.home = address
                return True
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
        return False

    def settle(self, address: str | None) -> None:
        """The job's store is at `address` now. The launcher is told, as it has to follow."""
        self._given_up.clear()
        if address and address != self.home:
            self.home = address
            with self._own_standby() as standby:
                if standby is not None:
                    standby.set(keys.CURRENT, address)

    def launchers_word(self) -> str | None:
        """Where this rank's launcher has last learnt the store to be, if it has ever moved."""
        with self._own_standby() as standby:
            return None if standby is None else rendezvous.moved_to(standby)
        return None

    def use_own(self, root: dist.Store, prefix: str) -> None:
        """Use a store that is no launcher's."""
        with self._lock:
            if self._client is not None:
                self._client.close()
            self._client, self._root, self._prefix = None, root, prefix
            self.main = self.connect()
            self.moves += 1

    def _use(self, client: StoreClient) -> None:
        self._client, self._root = client, client.root
        self.main = rendezvous.with_prefix(client.root)
        """The main thread's client."""
        bound_waits(client.root, self.timeout)

    @contextmanager
    def _own_standby(self) -> Iterator[dist.Store | None]:
        """Failures are let pass: a launcher that has gone takes its ranks with it."""
        client = None
        with suppress(RuntimeError):
            if address := os.environ.get(rendezvous.STANDBY_VARIABLE):
                client = StoreClient(address, max(self.timeout, _FIRST_PATIENCE))
        with suppress(RuntimeError), client.timed() if client else nullcontext():
            yield rendezvous.with_prefix(client.root) if client else None
        if client is not None:
            client.close()


def _has_same_port(first: str, second: str) -> bool:
    return first.rpartition(":")[2] == second.rpartition(":")[2]


@contextmanager
def reaching_store() -> Iterator[None]:
    try:
        with quietly():
            yield
    except ShardwiseError:
        raise
    except RuntimeError as error:
        abort.abort_all()
        raise _lost(error) from error


def _lost(error: Exception) -> StoreLostError:
    return StoreLostError(f"The job's store cannot be reached ({str(error).splitlines()[0]})")
