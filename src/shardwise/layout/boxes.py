"""Between ranges of a flattened tensor and boxes, the rectangular blocks in which other libraries cut tensors."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from math import prod
from typing import NamedTuple


class Box(NamedTuple):
    """The elements from `offsets[axis]` up to `offsets[axis] + sizes[axis]` on each axis."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index that picks this box out of a tensor that holds `outer`."""
        axes = zip(self.offsets, self.sizes, outer.offsets, strict=True)
        return tuple(slice(offset - origin, offset - origin + size) for offset, size, origin in axes)

    def intersect(self, other: "Box") -> "Box | None":
        offsets = tuple(map(max, self.offsets, other.offsets))
        axes = zip(offsets, self.offsets, self.sizes, other.offsets, other.sizes, strict=True)
        sizes = tuple(min(ours + our_size, theirs + their_size) - at for at, ours, our_size, theirs, their_size in axes)
        return Box(offsets, sizes) if all(size > 0 for size in sizes) else None

    def span(self, shape: Sequence[int]) -> tuple[int, int]:
        """The shortest range of the flattened tensor that contains this box, which must not be empty."""
        first = last = 0
        for offset, size, length in zip(self.offsets, self.sizes, shape, strict=True):
            first = first * length + offset
            last = last * length + offset + size - 1
        return first, last + 1


def boxes_of(shape: Sequence[int], start: int, stop: int) -> list[Box]:
    """Cut the range `[start, stop)` of a flattened tensor into at most `2 * ndim - 1` boxes (one, for a scalar).

    Each box is itself a range, and they come in order, so the data of a range splits into its boxes with no copy.
    """
    if not 0 <= start <= stop <= prod(shape):
        raise ValueError(f"[{start}, {stop}) is not a range of a tensor of shape {tuple(shape)}")
    if start == stop:
        return []
    if not shape:
        return [Box((), ())]
    inner = tuple(shape[1:])
    row = prod(inner)

    def part_of_row(begin: int, end: int) -> list[Box]:
        index = begin // row
        parts = boxes_of(inner, begin - index * row, end - index * row)
        return [Box((index, *part.offsets), (1, *part.sizes)) for part in parts]

    first_whole, stop_whole = -(-start // row), stop // row
    if first_whole > stop_whole:
        return part_of_row(start, stop)
    whole_rows = Box((first_whole, *[0] * len(inner)), (stop_whole - first_whole, *inner))
    middle = [whole_rows] if whole_rows.numel else []
    return part_of_row(start, first_whole * row) + middle + part_of_row(stop_whole * row, stop)


def tiles(shape: Sequence[int], boxes: Iterable[Box]) -> bool:
    """Whether every element of a tensor lies in exactly one of `boxes`, and none of them sticks out.

    The number of boxes over an element is a prefix sum of signed marks at their corners. It is 1 everywhere if and
    only if all marks cancel but the origin's. That takes time linear in the number of boxes, whatever their volume.
    """
    marks: Counter[tuple[int, ...]] = Counter()
    for box in boxes:
        if not len(box.offsets) == len(box.sizes) == len(shape):
            return False
        if box.numel == 0:  # Ranks with no share of a tensor leave such boxes, at any offset.
            continue
        edges = []
        for offset, size, length in zip(box.offsets, box.sizes, shape, strict=True):
            if not 0 <= offset < offset + size <= length:
                return False
            edges.append([(offset, 1)] if offset + size == length else [(offset, 1), (offset + size, -1)])
        for corner in product(*edges):
            marks[tuple(at for at, _ in corner)] += prod(sign for _, sign in corner)
    left = {corner: count for corner, count in marks.items() if count}
    return left == ({(0,) * len(shape): 1} if prod(shape) else {})
