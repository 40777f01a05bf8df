"""Tensors laid end to end in one buffer, which is cut into equal pieces."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

# Kernels and collectives are fastest on addresses that are multiples of this many elements.
_ALIGNMENT = 64

BLOCK = 64
"""No cut divides a block of this many elements of a large tensor, so an optimizer may keep one value for each block."""
LARGE = 4096
"""The fewest elements that a large tensor has."""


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

    def per_block(self) -> "Placement":
        """That of a tensor with one element for each block of this one, which must be large."""
        return Placement(self.offset // BLOCK, blocks_in(self.numel), self.piece // BLOCK)


@dataclass(frozen=True)
class FlatLayout:
    """One flat buffer. `used` is where its last tensor ends."""

    placements: tuple[Placement, ...]
    ranks: int
    piece: int
    used: int
    padding: tuple[slice, ...] = field(compare=False)
    block: int
    """Every piece is a multiple of this many elements."""

    @property
    def numel(self) -> int:
        return self.piece * self.ranks

    def piece_of(self, rank: int) -> slice:
        return slice(rank * self.piece, (rank + 1) * self.piece)


def blocks_in(numel: int) -> int:
    return -(-numel // BLOCK)


def piece_size(used: int, ranks: int, block: int = 1) -> int:
    piece = max(1, -(-used // ranks))
    return piece + -piece % (math.lcm(block, _ALIGNMENT) if piece >= _ALIGNMENT**2 else block)


def lay_out(sizes: Sequence[int], ranks: int) -> FlatLayout:
    """Place tensors of `sizes` elements. Odd sizes go last, so that the others stay aligned with no padding.

    No cut divides a block of a large tensor. The tensors' offsets do not depend on `ranks`.
    """
    blocks = [BLOCK if size >= LARGE else 1 for size in sizes]
    offsets, padding, used = {}, [], 0
    for index in sorted(range(len(sizes)), key=lambda i: -min(sizes[i] & -sizes[i], _ALIGNMENT)):
        offsets[index] = used + -used % blocks[index]
        padding += [slice(used, offsets[index])] if used < offsets[index] else []
        used = offsets[index] + sizes[index]
    piece = piece_size(used, ranks, block := max(blocks, default=1))
    placements = tuple(Placement(offsets[index], size, piece) for index, size in enumerate(sizes))
    return FlatLayout(placements, ranks, piece, used, (*padding, slice(used, piece * ranks)), block)
