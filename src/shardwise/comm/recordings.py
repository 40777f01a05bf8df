"""Finding out, in backward, what held for the forward that recorded the running node."""

from collections import deque
from typing import Generic, TypeVar

import torch

_T = TypeVar("_T")
_MOST = 256


class Recordings(Generic[_T]):
    """Autograd numbers its nodes as they are made, so a node belongs to the last forward that began before it."""

    def __init__(self, default: _T) -> None:
        self._starts = deque[tuple[int, _T]](maxlen=_MOST)
        self._last = default

    def begin(self, value: _T) -> None:
        """Call as a forward that records a graph starts."""
        self._starts.append((torch.autograd._get_sequence_nr(), value))
        self._last = value

    def current(self) -> _T:
        """Outside any node, and for one that is older than all that are kept, it is the last forward's."""
        node = torch._C._current_autograd_node()
        number = -1 if node is None else node._sequence_nr()
        return next((value for start, value in reversed(self._starts) if start <= number), self._last)
