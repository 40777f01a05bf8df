"""How many bytes a collective makes a rank send, by the algorithms that send the fewest."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def is_collective(func: Any) -> bool:
    """Takes an operator, as a `TorchDispatchMode` gets it."""
    return func.namespace == "c10d" or func.name().startswith("_c10d_functional::all_")


def bytes_sent(name: str, args: Sequence[Any], ranks: int, rank: int = 0) -> int:
    """In a ring or an all-to-all, a rank sends all pieces but one. An all-reduce does so twice."""
    tensors = [t for arg in args for t in (arg if isinstance(arg, list) else [arg]) if isinstance(t, Tensor)]
    whole = max(tensor.nbytes for tensor in tensors)
    if name.startswith("alltoall_base") and (sizes := sizes_of(args)):
        return sum(sizes) - sizes[rank]
    if name in ("send", "recv"):
        return whole * (name == "send")
    return whole * (ranks - 1) // ranks * (2 if name.replace("_", "").startswith("allreduce") else 1)


def sizes_of(args: Sequence[Any]) -> list[int]:
    """The bytes for each rank in `alltoall_base`, if they are not all equal."""
    outbox, sizes = args[1], [arg for arg in args if isinstance(arg, list)][1]
    return [size * outbox.nbytes // max(len(outbox), 1) for size in sizes]


def share_between_hosts(name: str, hosts: Sequence[int]) -> float:
    """How much of what its ranks send leaves their hosts. `hosts` has each rank's, and each has equally many ranks."""
    count, ranks = len(set(hosts)), len(hosts)
    if count == 1:
        return 0
    # A ring leaves each host once. In an all-to-all every rank sends to every other.
    return (ranks - ranks // count) / (ranks - 1) if name.startswith("alltoall") else count / ranks
