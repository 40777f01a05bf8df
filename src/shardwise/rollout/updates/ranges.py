"""One rank's file of a version: its ranges of the weights, compared with those that it published last."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from shardwise.rollout.updates import changes
from shardwise.rollout.updates.manifest import Range

# The most elements in a range. It bounds the memory that comparing takes.
_LONGEST = 1 << 24


class RangeWriter:
    """Its first version is whole. It keeps a copy on the host of the ranges that are trained, in the dtype sent."""

    def __init__(self) -> None:
        self._published: dict[tuple[str, int], tuple[int, np.ndarray | None, Hashable]] = {}
        self._file: Any = None
        self.ranges: list[Range] = []

    def begin(self, file: Any) -> None:
        self._file, self.ranges = file, []

    def write(
        self, name: str, start: int, stop: int, read: Callable[[slice], Tensor], *, stamp: Hashable = None
    ) -> None:
        """Add the elements `[start, stop)` of a tensor, of which `read` gives a part, counted from `start`.

        A frozen tensor has a `stamp`, which changes when it does. It needs neither a copy nor a second look.
        """
        for first in range(start, stop, _LONGEST):
            last, size = min(first + _LONGEST, stop), 0
            checksum, old, old_stamp = self._published.get((name, first), (None, None, None))
            if checksum is None or stamp is None or stamp != old_stamp:
                new = changes.bits_of(read(slice(first - start, last - start)).cpu())
                encoded = None if old is None else changes.encode(old, new)
                if encoded != b"":
                    size, checksum = len(encoded) if encoded else new.nbytes, xxhash.xxh3_64_intdigest(new.data)
                    self._file.write(encoded or new.data)
                assert checksum is not None
                self._published[name, first] = checksum, None if stamp else _copy(new, old), stamp
            self.ranges.append(Range(name, first, last, size, checksum))


def _copy(new: np.ndarray, old: np.ndarray | None) -> np.ndarray:
    """Into memory that is there already, as fresh pages cost more than the copy."""
    if old is None:
        return new.copy()
    np.copyto(old, new)
    return old
