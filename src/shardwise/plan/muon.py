"""What Muon's step costs a rank besides its state. Each matrix goes to one rank and back, in bf16."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

_BF16_BYTES = 2
_BUFFERS = 6  # Three rounds are under way at once, and each sends and receives.
_OVERSHOOTS = 2  # A round may be one matrix too large. Rounds are evened out, so not all three are.
_PRODUCTS = 15  # Three in each of Newton-Schulz's five iterations.


class MuonStep(NamedTuple):
    working: int = 0
    """Bytes on the device, while there are no activations or gathered units."""
    network: int = 0
    """As if no matrix lay with its owner already. On a few ranks many do."""
    host_link: int = 0
    """With offload."""
    operations: float = 0


class Matrices:
    """Those that Muon orthogonalizes, in `units` units."""

    def __init__(self, matrices: Iterable[Tensor], units: int) -> None:
        sizes = [(each.numel(), each.shape[-2:].numel(), min(each.shape[-2:])) for each in matrices]
        self._units = max(units, 1)
        self._elements = sum(numel for numel, _, _ in sizes)
        self._operations = sum(2 * _PRODUCTS * numel * side for numel, _, side in sizes)
        self._largest = max((matrix for _, matrix, _ in sizes), default=0)
        self._temporaries = max((2 * matrix + 2 * side**2 for _, matrix, side in sizes), default=0)

    def step(self, shards: int) -> MuonStep:
        held = self._elements // shards
        in_round = max(held // self._units, self._largest)  # A rank's part of a unit, but at least one matrix.
        buffers = _BUFFERS * in_round + _OVERSHOOTS * self._largest
        return MuonStep(
            working=_BF16_BYTES * (buffers + self._temporaries),
            network=_BF16_BYTES * (held + max(held, self._largest)) * (shards > 1),
            host_link=2 * _BF16_BYTES * held,
            operations=self._operations / shards,
        )
