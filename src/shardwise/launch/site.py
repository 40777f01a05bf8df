"""Where this launcher stands in the job, and its dealings with the launchers of other hosts."""

import fcntl
import socket
import struct
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist

from shardwise.comm.loopback import LOOPBACK, is_loopback, loopback_interface, serve_store
from shardwise.errors import ShardwiseError
from shardwise.launch import board

_START_SECONDS = 600.0
_SILENCE_SECONDS = 15.0
_GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR.

T = TypeVar("T")


@dataclass(frozen=True)
class Hosts:
    """torchrun's flags. With `join`, this launcher only adds ranks to the job at that address."""

    nnodes: int = 1
    node_rank: int = 0
    address: str = LOOPBACK
    port: int = 0
    join: bool = False

    @property
    def holds_store(self) -> bool:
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


class Site:
    """Once the store cannot be reached, every question about it has the answer no."""

    def __init__(self, hosts: Hosts, nproc: int) -> None:
        self.hosts, self.nproc = hosts, nproc
        self._root = open_store(hosts.address, hosts.port) if hosts.holds_store else _reach(hosts)
        self.port = self._root.port
        self._store: dist.Store | None = board.board_in(self._root)
        self._name = uuid.uuid4().hex
        self._heard: dict[str, tuple[int, float]] = {}
        board.append_line(self._store, "launchers", self._name)
        self.run_id = self._store.compare_set("run id", "", self._name).decode()
        self.sizes = [] if hosts.join else self._meet(self._store)
        """How many ranks each host starts with."""

    def _meet(self, store: dist.Store) -> list[int]:
        hosts = self.hosts
        if int(store.compare_set("nnodes", "", str(hosts.nnodes))) != hosts.nnodes:
            raise ShardwiseError(f"Another host was given --nnodes {int(store.get('nnodes'))}. Give all the same.")
        if store.add(f"node/{hosts.node_rank}/claims", 1) > 1:
            raise ShardwiseError(f"The job already has --node-rank {hosts.node_rank}. To add ranks to it, use --join.")
        store.set(f"node/{hosts.node_rank}", str(self.nproc))
        keys, deadline = [f"node/{node}" for node in range(hosts.nnodes)], time.monotonic() + _START_SECONDS
        while not store.check(keys):
            if time.monotonic() > deadline:
                absent = [str(node) for node, key in enumerate(keys) if not store.check([key])]
                raise ShardwiseError(f"No host with --node-rank {', '.join(absent)} came in {_START_SECONDS:g} s.")
            time.sleep(0.05)
        return [int(store.get(key)) for key in keys]

    def _ask(self, question: Callable[[dist.Store], T], otherwise: T) -> T:
        if self._store is not None:
            try:
                return question(self._store)
            except RuntimeError:
                self._store = None
        return otherwise

    def has(self, key: str) -> bool:
        return self._ask(lambda store: store.check([key]), False)

    def get(self, key: str) -> str | None:
        return self._ask(lambda store: store.get(key).decode(errors="replace") if store.check([key]) else None, None)

    def post(self, key: str, value: str = "") -> None:
        """The first value stays."""
        self._ask(lambda store: store.compare_set(key, "", value) if value else store.set(key, ""), None)

    def report(self, state: str) -> None:
        """Call this often: a launcher that stays silent is taken to have gone."""
        self._ask(lambda store: store.set(f"state/{self._name}", state), None)
        self._ask(lambda store: store.add(f"pulse/{self._name}", 1), 0)

    def others(self) -> set[str]:
        """The states of the other launchers."""

        def states(store: dist.Store) -> set[str]:
            found, now = set(), time.monotonic()
            for name in set(store.get("launchers").decode().split()) - {self._name}:
                if (pulse := store.add(f"pulse/{name}", 0)) != self._heard.get(name, (None,))[0]:
                    self._heard[name] = pulse, now
                if pulse and now - self._heard[name][1] < _SILENCE_SECONDS:
                    found.add(store.get(f"state/{name}").decode())
            return found

        return self._ask(states, set())

    def interface(self) -> str | None:
        """The network interface that leads to the store's host, if that can be told."""
        if is_loopback(self.hosts.address):
            return loopback_interface()
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((self.hosts.address, self.port))  # It only looks up the route.
            own = socket.inet_aton(probe.getsockname()[0])
            for _, name in socket.if_nameindex():
                with suppress(OSError):
                    found = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", name.encode()))[20:24]
                    if found == own and (name != "lo" or self.hosts.address == probe.getsockname()[0]):
                        return name
        return None


def _reach(hosts: Hosts) -> dist.TCPStore:
    """TCPStore would retry too, but with a page of warnings each time."""
    deadline = time.monotonic() + (_SILENCE_SECONDS if hosts.join else _START_SECONDS)
    while True:
        try:
            socket.create_connection((hosts.address, hosts.port), timeout=5).close()
            return board.connect(f"{hosts.address}:{hosts.port}", _SILENCE_SECONDS)
        except (OSError, RuntimeError) as error:
            if time.monotonic() > deadline:
                raise ShardwiseError(
                    f"No job answers at {hosts.address}:{hosts.port} ({error}). Check that its first host runs, with "
                    "the same --master-addr and --master-port."
                ) from error
            time.sleep(0.2)
