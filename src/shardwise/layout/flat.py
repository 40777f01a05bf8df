"""Tensors laid end to end in one buffer, which is cut into equal pieces."""

from collections.abc import Sequence
from dataclasses import dataclass

# Kernels and collectives are fastest on addresses that are multiples of this many elements.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Placement:
    """Where one tensor lies in a flat buffer. Two tensors with equal placements are cut alike on every rank."""

    offset: int
    numel: int
    piece: int

    def range_on(self, rank: int) -> tuple[int, int]:
        """The `[start, stop)` of the flattened tensor that lies in `rank`'s piece. It may be empty."""
        start = rank * self.piece - self.offset
        return min(max(start, 0), self.numel), min(max(start + self.piece, 0), self.numel)

    def ranks_holding(self, start: int, stop: int) -> range:
        """The ranks whose pieces have any of the elements `[start, stop)`."""
        first = (self.offset + start) // self.piece
        return range(first, (self.offset + stop - 1) // self.piece + 1 if start < stop else first)

    def slice_on(self, rank: int) -> slice:
        """Where that range lies within `rank`'s piece."""
        start, stop = self.range_on(rank)
        first = min(max(self.offset - rank * self.piece, 0), self.piece)
        return slice(first, first + stop - start)


@dataclass(frozen=True)
class FlatLayout:
    """One flat buffer. All padding is at its end, in `[used, numel)`."""

    placements: tuple[Placement, ...]
    ranks: int
    piece: int
    used: int

    @property
    def numel(self) -> int:
        return self.piece * self.ranks

    def piece_of(self, rank: int) -> slice:
        return slice(rank * self.piece, (rank + 1) * self.piece)


def piece_size(used: int, ranks: int) -> int:
    piece = max(1, -(-used // ranks))
    return piece + (-piece % _ALIGNMENT if piece >= _ALIGNMENT**2 else 0)


def lay_out(sizes: Sequence[int], ranks: int) -> FlatLayout:
    """Place tensors of `sizes` elements. Odd sizes go last, so that the others stay aligned with no padding."""
    used = sum(sizes)
    piece = piece_size(used, ranks)
    offsets, end = {}, 0
    for index in sorted(range(len(sizes)), key=lambda i: -min(sizes[i] & -sizes[i], _ALIGNMENT)):
        offsets[index] = end
        end += sizes[index]
    return FlatLayout(tuple(Placement(offsets[i], size, piece) for i, size in enumerate(sizes)), ranks, piece, used)
