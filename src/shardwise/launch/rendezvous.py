"""The job's rendezvous store. A launcher serves it, so it outlives any rank."""

import json
import math
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from shardwise.comm.loopback import (
    LOOPBACK,
    interface_address,
    is_loopback,
    loopback_interface,
    serve_store,
)
from shardwise.errors import ShardwiseError
from shardwise.launch import keys
from shardwise.launch.console import say
from shardwise.launch.store_client import StoreClient, endpoint_of, probe

ADDRESS_VARIABLE = "SHARDWISE_STORE"
STANDBY_VARIABLE = "SHARDWISE_STANDBY"
HOSTS_VARIABLE = "SHARDWISE_HOSTS"
MEMBER_VARIABLE = "SHARDWISE_MEMBER"

BUSY, IDLE, LEFT = "busy", "idle", "left"
"""A launcher's states: it has ranks in the job, it has none, or it is about to exit."""

_START_SECONDS = 600.0
_SILENCE_SECONDS = 15.0
_QUIET_SECONDS = 20.0
_ASK_SECONDS = 1.0
_MOST_ASKED = 8  # Behind a partition each costs a wait.
_IF_RUNNING = "To return to a job that is still running, use --join, with one of its hosts as --master-addr."

T = TypeVar("T")


@dataclass(frozen=True)
class NodeSpec:
    """torchrun's flags. With `join`, this launcher only adds ranks to the job at that address."""

    nnodes: int = 1
    node_rank: int = 0
    address: str = LOOPBACK
    port: int = 0
    join: bool = False

    @property
    def holds_store(self) -> bool:
        """At the start."""
        return self.node_rank == 0 and not self.join


def open_store(address: str = LOOPBACK, port: int = 0) -> dist.TCPStore:
    """The job's store, listening on that address only."""
    try:
        return serve_store(address, port)
    except OSError as error:
        raise ShardwiseError(
            f"Cannot listen on {address}:{port} ({error.strerror}). --master-addr must be an address of the host with "
            "--node-rank 0, and --master-port must be free there."
        ) from error


def with_prefix(store: dist.Store) -> dist.Store:
    return dist.PrefixStore("shardwise/rendezvous", store)


def append_line(store: Any, key: str, line: str) -> None:
    """Atomic, so all readers find the lines in one order."""
    store.append(key, f"{line}\n")


def moved_to(store: dist.Store) -> str | None:
    return store.get(keys.CURRENT).decode() if store.check([keys.CURRENT]) else None


def first_standbys() -> list[str]:
    """In a rank. By rank, the standby of each that the job started with, if a launcher of ours has told them."""
    return [standby for standby, count in json.loads(os.environ.get(HOSTS_VARIABLE, "[]")) for _ in range(count)]


def is_routable(host: str) -> bool:
    """Whether it means the same on another host."""
    return not is_loopback(host) and host not in ("0.0.0.0", "::")


class RendezvousStore:
    """A launcher's client of the job's store. While that cannot be reached, it reads as empty and ignores writes.

    Each launcher serves a store of its own, its *standby*. The first host's is the job's, until the ranks lose it and
    choose another. They write the new address to their launchers' standbys, where joiners and other launchers also find
    it.
    """

    def __init__(self, node: NodeSpec, nproc: int) -> None:
        self.node, self.nproc = node, nproc
        self._name = uuid.uuid4().hex
        self._last_beats: dict[str, tuple[int, float]] = {}
        self._peers: list[str] = []
        self._peers_seen = "", 0
        self._tried_at = -math.inf
        self._signpost: dist.Store | None = None
        self._client: StoreClient | None = None
        if not node.holds_store:
            _await_listener(node)
        self._own_address = _own_address(node)  # Only once, as the name of a host that is lost may stop resolving.
        host = node.address if node.holds_store else self._own_address or node.address
        self._own_root = open_store(host, node.port if node.holds_store else 0)
        self._own, self.standby = with_prefix(self._own_root), f"{host}:{self._own_root.port}"
        self.port = self._own_root.port if node.holds_store else node.port
        self.address = f"{node.address}:{self.port}"
        self._store: dist.Store | None = self._own if node.holds_store else self._connect_first()
        self.run_id = self._store.compare_set("run id", "", self._name).decode()
        self._own.set("run id", self.run_id)
        self._first_port = int(self._store.compare_set("port", "", str(self.port)))
        self._own.set("port", str(self._first_port))
        self._register(self._store)
        if moved_to(self._own):
            self._post_address()
        self.hosts = [] if node.join else self._await_nodes(self._store)
        """For each host that the job starts with, its standby and how many ranks it has."""

    @property
    def holds_store(self) -> bool:
        return self.address == self.standby

    def _connect_first(self) -> dist.Store:
        """The address that a joiner is given may be that of any launcher which knows where the store is."""
        try:
            if address := moved_to(store := self._connect(self.address)):
                if not self.node.join:
                    raise ShardwiseError(f"The job at {self.address} has begun. To add ranks to it, use --join.")
                self._own.set(keys.CURRENT, address)
                self.address, store = address, self._connect(address)
        except ShardwiseError:
            raise
        except RuntimeError as error:
            raise _no_job(self.node, error) from error
        return store

    def _connect(self, address: str, patience: float = _SILENCE_SECONDS) -> dist.Store:
        if self._client is not None:
            self._client.close()
            self._client = None
        if address == self.standby:
            return self._own
        told = moved_to(self._own)
        self._client = StoreClient(address, patience, is_obsolete=lambda: moved_to(self._own) != told)
        self._client.patience = _SILENCE_SECONDS
        return with_prefix(self._client.root)

    def _register(self, store: dist.Store) -> None:
        append_line(store, "launchers", self._name)
        append_line(store, "standbys", self.standby)
        store.add("standbys/count", 1)

    def follow(self) -> None:
        """Go where this host's ranks have said that the store is. If it is lost and they have not, ask around."""
        told, now = moved_to(self._own), time.monotonic()
        if told not in (None, self.address):
            self._arrive_at(told)
        elif now > self._tried_at + _ASK_SECONDS:
            self._tried_at = now
            if self._store is not None:
                self._try(self._learn_peers, None)
                if self.holds_store:  # So that at the end it need not wait for a launcher that went long before.
                    self.other_states()
            elif not self._arrive_at(self.address) and self._peers:
                self._ask_next_peer()

    def _learn_peers(self, store: dist.Store) -> None:
        if (seen := (self.address, store.add("standbys/count", 0))) != self._peers_seen:
            found = store.get("standbys").decode().split()
            self._peers = [peer for peer in dict.fromkeys([*found, *self._peers]) if peer != self.standby]
            self._peers_seen = seen

    def is_another_busy(self) -> bool:
        """Whether any other launcher has ranks in the job. The store cannot tell if it is lost, new or left behind."""
        return BUSY in self.other_states() or any(self._ask_next_peer() for _ in self._peers[:_MOST_ASKED])

    def _ask_next_peer(self) -> bool:
        """Whether that launcher is busy. If so, it knows where the store is, and is asked first the next time."""
        told = moved_to(self._own) or ""
        with suppress(RuntimeError), closing(StoreClient(self._peers[0], _ASK_SECONDS)) as client, client.timed():
            peer = with_prefix(client.root)
            if self._is_our_jobs(peer) and peer.check(["state"]) and peer.get("state").decode() == BUSY:
                if address := moved_to(peer):
                    self._own.compare_set(keys.CURRENT, told, address)  # A word from this host's ranks is newer.
                return True
        self._peers.append(self._peers.pop(0))
        return False

    def _is_our_jobs(self, store: dist.Store) -> bool:
        """Another job may have come to listen at the same address."""
        return store.check(["run id"]) and store.get("run id").decode() == self.run_id

    def _arrive_at(self, address: str) -> bool:
        has_moved, self.address, self._store, self._last_beats = address != self.address, address, None, {}
        with suppress(RuntimeError):
            store = self._connect(address, _ASK_SECONDS if not has_moved else _SILENCE_SECONDS)
            with self._timed():
                if self._is_our_jobs(store):
                    self._register(store)
                    self._store = store
        if has_moved:
            self._post_address()
        return self._store is not None

    def _post_address(self) -> None:
        """Answer at the job's own port too, so that `--join` can be given any host that is left."""
        with suppress(ShardwiseError):
            if self._signpost is None and not self.node.holds_store:
                self._signpost = with_prefix(open_store(endpoint_of(self.standby)[0], self._first_port))
        if self._signpost is not None:
            self._signpost.set(keys.CURRENT, self.address)
        if self.holds_store:
            say(f"shardwise: the job's store has moved to this host. To join it, use --rdzv-endpoint {self.address}.")

    def _timed(self) -> AbstractContextManager[None]:
        return self._client.timed() if self._client else nullcontext()

    def _await_nodes(self, store: dist.Store) -> list[tuple[str, int]]:
        node = self.node
        if int(store.compare_set("nnodes", "", str(node.nnodes))) != node.nnodes:
            raise ShardwiseError(f"Another host was given --nnodes {int(store.get('nnodes'))}. Give all the same.")
        if store.add(f"node/{node.node_rank}/claims", 1) > 1:
            raise ShardwiseError(f"The job already has --node-rank {node.node_rank}. To add ranks to it, use --join.")
        store.set(f"node/{node.node_rank}", json.dumps([self.standby, self.nproc]))
        nodes = [f"node/{index}" for index in range(node.nnodes)]

        def absent() -> str:
            return ", ".join(str(index) for index, key in enumerate(nodes) if not store.check([key]))

        for _ in _attempts(_START_SECONDS, 0.05, lambda: f"--node-rank {absent()}"):
            if store.check(nodes):
                return [tuple(json.loads(store.get(key))) for key in nodes]
        raise ShardwiseError(f"No host with --node-rank {absent()} came in {_START_SECONDS:g} s.")

    def _try(self, call: Callable[[dist.Store], T], otherwise: T) -> T:
        if self._store is not None:
            try:
                with self._timed():
                    return call(self._store)
            except RuntimeError:
                self._store = None
        return otherwise

    def has(self, key: str) -> bool:
        return self._try(lambda store: store.check([key]), False)

    def get(self, key: str) -> str | None:
        return self._try(lambda store: store.get(key).decode(errors="replace") if store.check([key]) else None, None)

    def put(self, key: str, value: str = "") -> None:
        """The first value stays."""
        self._try(lambda store: store.compare_set(key, "", value) if value else store.set(key, ""), None)

    def heartbeat(self, state: str) -> None:
        """Publish this launcher's `state`. Call this often: a launcher that stays silent is taken to have gone."""
        self._own.set("state", state)
        self._try(lambda store: store.set(f"state/{self._name}", state), None)
        self._try(lambda store: store.add(f"beats/{self._name}", 1), 0)

    def other_states(self) -> set[str]:
        """The states of the other launchers."""

        def states(store: dist.Store) -> set[str]:
            found, now = set(), time.monotonic()
            for name in set(store.get("launchers").decode().split()) - {self._name}:
                if (beats := store.add(f"beats/{name}", 0)) != self._last_beats.get(name, (None,))[0]:
                    self._last_beats[name] = beats, now
                if beats and now - self._last_beats[name][1] < _SILENCE_SECONDS:
                    found.add(store.get(f"state/{name}").decode())
            return found

        return self._try(states, set())

    def interface(self) -> str | None:
        """The network interface that leads to the store's host, if that can be told."""
        if is_loopback(self.node.address):
            return loopback_interface()
        own = self._own_address
        return next((name for _, name in socket.if_nameindex() if own and interface_address(name) == own), None)


def _own_address(node: NodeSpec) -> str | None:
    """The one from which the first host is reached. None if that is this host, by a name that means loopback."""
    if is_loopback(node.address):
        return node.address
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((node.address, 1))  # It only looks up the route.
        return None if is_loopback(own := route.getsockname()[0]) else own
    return None


def _await_listener(node: NodeSpec) -> None:
    address = f"{node.address}:{node.port}"
    for _ in _attempts(_SILENCE_SECONDS if node.join else _START_SECONDS, 0.2, lambda: f"the first host, at {address}"):
        try:
            return probe(address, 5)
        except OSError as error:
            failure = error
    raise _no_job(node, failure) from failure


def _attempts(seconds: float, pause: float, awaited: Callable[[], str]) -> Iterator[None]:
    """Yields at once, and after each pause until `seconds` have passed. A long wait says once what it is for."""
    began, has_said = time.monotonic(), False
    yield
    while (waited := time.monotonic() - began) <= seconds:
        if waited > _QUIET_SECONDS and not has_said:
            has_said = True
            say(f"shardwise: waiting for {awaited()}. {_IF_RUNNING}")
        time.sleep(pause)
        yield


def _no_job(node: NodeSpec, error: Exception) -> ShardwiseError:
    return ShardwiseError(
        f"No job answers at {node.address}:{node.port} ({str(error).splitlines()[0]}). Check that its first host runs, "
        "with the same --master-addr and --master-port. To join a job that has lost that host, name any of its others."
    )
