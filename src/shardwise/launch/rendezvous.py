"""The job's rendezvous store. A launcher serves it, so it outlives any rank."""

import math
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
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
MEMBER_VARIABLE = "SHARDWISE_MEMBER"

_START_SECONDS = 600.0
_SILENCE_SECONDS = 15.0
_ASK_SECONDS = 1.0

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
        self._tried_at = -math.inf
        self._signpost: dist.Store | None = None
        self._client: StoreClient | None = None
        if not node.holds_store:
            _await_listener(node)
        host = node.address if node.holds_store else self._own_address() or node.address
        self._own_root = open_store(host, node.port if node.holds_store else 0)
        self._own, self.standby = with_prefix(self._own_root), f"{host}:{self._own_root.port}"
        self.port = self._own_root.port if node.holds_store else node.port
        self.address = f"{node.address}:{self.port}"
        self._store: dist.Store | None = self._own if node.holds_store else self._connect_first()
        self.run_id = self._store.compare_set("run id", "", self._name).decode()
        self._own.set("run id", self.run_id)
        self._register(self._store)
        self.sizes = [] if node.join else self._await_nodes(self._store)
        """How many ranks each host starts with."""

    @property
    def holds_store(self) -> bool:
        return self.address == self.standby

    def _connect_first(self) -> dist.Store:
        """The address that a joiner is given may be that of any launcher which knows where the store is."""
        try:
            if address := moved_to(store := self._connect(self.address)):
                self.address, store = address, self._connect(address)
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

    def follow(self) -> None:
        """Go where this host's ranks have said that the store is. If it is lost and they have not, ask around."""
        told, now = moved_to(self._own), time.monotonic()
        if told not in (None, self.address):
            self._arrive_at(told)
        elif now > self._tried_at + _ASK_SECONDS:
            self._tried_at = now
            if self._store is not None and not self._peers:
                self._peers = (self.get("standbys") or "").split()
            elif self._store is None and not self._arrive_at(self.address) and self._peers:
                self._peers.append(peer := self._peers.pop(0))
                with suppress(RuntimeError):
                    if address := self._ask(self._connect(peer, _ASK_SECONDS)):
                        self._own.set(keys.CURRENT, address)

    def _ask(self, store: dist.Store) -> str | None:
        with self._timed():
            return moved_to(store) if self._is_our_jobs(store) else None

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
                self._signpost = with_prefix(open_store(endpoint_of(self.standby)[0], self.port))
        if self._signpost is not None:
            self._signpost.set(keys.CURRENT, self.address)
        if self.holds_store:
            say(f"shardwise: the job's store has moved to this host. To join it, use --rdzv-endpoint {self.address}.")

    def _timed(self) -> AbstractContextManager[None]:
        return self._client.timed() if self._client else nullcontext()

    def _await_nodes(self, store: dist.Store) -> list[int]:
        node = self.node
        if int(store.compare_set("nnodes", "", str(node.nnodes))) != node.nnodes:
            raise ShardwiseError(f"Another host was given --nnodes {int(store.get('nnodes'))}. Give all the same.")
        if store.add(f"node/{node.node_rank}/claims", 1) > 1:
            raise ShardwiseError(f"The job already has --node-rank {node.node_rank}. To add ranks to it, use --join.")
        store.set(f"node/{node.node_rank}", str(self.nproc))
        nodes, deadline = [f"node/{index}" for index in range(node.nnodes)], time.monotonic() + _START_SECONDS
        while not store.check(nodes):
            if time.monotonic() > deadline:
                absent = [str(index) for index, key in enumerate(nodes) if not store.check([key])]
                raise ShardwiseError(f"No host with --node-rank {', '.join(absent)} came in {_START_SECONDS:g} s.")
            time.sleep(0.05)
        return [int(store.get(key)) for key in nodes]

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
        own = self._own_address()
        return next((name for _, name in socket.if_nameindex() if own and interface_address(name) == own), None)

    def _own_address(self) -> str | None:
        """The one from which the first host is reached. None if that is this host, by a name that means loopback."""
        if is_loopback(self.node.address):
            return self.node.address
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect((self.node.address, 1))  # It only looks up the route.
            return None if is_loopback(own := route.getsockname()[0]) else own
        return None


def _await_listener(node: NodeSpec) -> None:
    deadline = time.monotonic() + (_SILENCE_SECONDS if node.join else _START_SECONDS)
    while True:
        try:
            return probe(f"{node.address}:{node.port}", 5)
        except OSError as error:
            if time.monotonic() > deadline:
                raise _no_job(node, error) from error
            time.sleep(0.2)


def _no_job(node: NodeSpec, error: Exception) -> ShardwiseError:
    return ShardwiseError(
        f"No job answers at {node.address}:{node.port} ({str(error).splitlines()[0]}). Check that its first host runs, "
        "with the same --master-addr and --master-port. To join a job that has lost that host, name any of its others."
    )
