"""What launchers and the ranks of an elastic job tell each other, through a store that lives outside the ranks."""

import os
import socket
import stat
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

ADDRESS_VARIABLE = "SHARDWISE_STORE"
MEMBER_VARIABLE = "SHARDWISE_MEMBER"

ELASTIC = "elastic"
"""Set once the ranks can go on without one of them."""
FAILED = "failed"
"""The message of the exception that ended the job."""
ENDED = "ended"
"""Set when a member's program ends outside `Elastic.run`. No joiner will be taken in any more."""
COMPLETE = "complete"
"""Set by a program whose results are all on disk. A rank that dies after that is no failure."""
JOINERS = "joiners"
"""A line for each process that has asked to join."""


def exited(member: str) -> str:
    """Set by a launcher whose process has gone."""
    return f"exited/{member}"


def invitation(member: str) -> str:
    """Set for a joiner that the others have taken in."""
    return f"invitation/{member}"


def refusal(member: str) -> str:
    """Why a joiner will not be taken in."""
    return f"refusal/{member}"


def dropped(member: str) -> str:
    """Set by the others once they have decided to go on without it."""
    return f"dropped/{member}"


def board_in(store: dist.Store) -> dist.Store:
    return dist.PrefixStore("shardwise/board", store)


def append_line(store: Any, key: str, line: str) -> None:
    """Atomic, so all readers find the lines in one order."""
    store.append(key, f"{line}\n")


def connect(address: str, seconds: float) -> dist.TCPStore:
    host, _, port = address.rpartition(":")
    store = dist.TCPStore(host, int(port), timeout=timedelta(seconds=seconds), wait_for_workers=False)
    bound_waits(store, seconds)
    return store


def bound_waits(store: dist.Store, seconds: float) -> None:
    """Make all of this process's clients of `store` fail when its host has been silent for `seconds`.

    A TCPStore has no timeout for an answer, and the system's own is a quarter of an hour.
    """
    if not isinstance(store, dist.TCPStore) or not hasattr(socket, "TCP_USER_TIMEOUT"):
        return
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as each:
                    if each.family in (socket.AF_INET, socket.AF_INET6) and each.getpeername()[1] == store.port:
                        each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
                        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
                        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * seconds))
