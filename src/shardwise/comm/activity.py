"""What the training loop is doing about other ranks, for a thread that watches it.

The loop sets attributes here and calls nothing, as that happens several times for each unit.
"""

from contextlib import suppress
from enum import IntEnum
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch.distributed as dist


class Work(IntEnum):
    """What a stretch of a step was spent on."""

    DATA = 0
    COMPUTE = 1
    COMMUNICATION = 2
    WAITING = 3


class Timed(Protocol):
    def switch(self, work: Work) -> Work:
        """From now on the time goes to `work`. Returns what it went to before."""


class Activity:
    def __init__(self) -> None:
        self.moves = 0
        """It grows whenever the loop gets on."""
        self.waiting = ""
        """What the host is waiting for in a host group, if anything."""
        self.timeline: Timed | None = None
        """Set during a step that is being timed."""
        self.last_transfer: Any = None
        """The device, and the event after the newest op on any of its comm streams."""
        self.pairwise: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        """For the default process group, how many of the operations that it has numbered were sends and receives."""


activity = Activity()


def collectives_begun() -> tuple[int, int]:
    """Of the program's own, by this rank: in the default process group, and in all groups. From any thread."""
    counts = {group: operations_in(group) for group in list(dist.distributed_c10d._world.pg_map)}
    world: Any = dist.group.WORLD
    return counts[world] - activity.pairwise.get(world, 0) if world in counts else 0, sum(counts.values())


def operations_in(group: Any) -> int:
    with suppress(RuntimeError, AttributeError):  # Not every back end counts.
        backends = {group._get_backend(device) for device in group._device_types}
        return sum(backend._get_sequence_number_for_group() for backend in backends)
    return 0
