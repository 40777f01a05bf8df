"""A weight as tensor or expert parallelism divides it, and the copies between that and the ranges in which it rests.

A rank's *part* of a weight is what it computes with. Its *shard* is a range of the flattened whole, as for any other
weight. The ranks that compute with one part each fetch a *piece* of it from the shards, and then gather those.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

from shardwise.layout.flat import lay_out


class Strided(NamedTuple):
    """`rows` runs of `length` elements, which start `stride` apart from `offset` on."""

    offset: int
    rows: int
    length: int
    stride: int


@dataclass(frozen=True)
class Partition:
    """Part `i` of a tensor has `spans[i]` along `dim`. Parts may overlap, as when two ranks need one key head."""

    shape: tuple[int, ...]
    dim: int
    spans: tuple[range, ...]
    packs: int = 1
    """`dim` holds this many fused tensors end to end, and a part has its span of each."""

    def shape_of(self, part: int) -> tuple[int, ...]:
        return *self.shape[: self.dim], self.packs * len(self.spans[part]), *self.shape[self.dim + 1 :]

    def count_before(self, part: int, position: int) -> int:
        """How many of the part's elements lie before `position` in the flattened whole."""
        width, start, length = self._as_matrix(part)
        row, column = divmod(min(position, prod(self.shape)), width)
        return row * length + min(max(column - start, 0), length)

    def locate(self, part: int, start: int, stop: int) -> Iterator[Strided]:
        """Where the elements `[start, stop)` of the flattened part lie in the flattened whole, in order."""
        width, first, length = self._as_matrix(part)
        while start < stop:
            row, column = divmod(start, length)
            rows = 0 if column else (stop - start) // length
            run = length if rows else min(length - column, stop - start)
            yield Strided(row * width + first + column, max(rows, 1), run, width)
            start += max(rows, 1) * run

    def _as_matrix(self, part: int) -> tuple[int, int, int]:
        """The width of a matrix in which the part is a band of columns, that band's first column, and its width."""
        inner, span = prod(self.shape[self.dim + 1 :]), self.spans[part]
        return self.shape[self.dim] // self.packs * inner, span.start * inner, len(span) * inner


@dataclass(frozen=True)
class Groups:
    """The shards of one replica, in groups of `size`. A group's members are `stride` apart, and have a part each."""

    shards: int
    size: int
    stride: int

    def part_of(self, shard: int) -> int:
        return shard // self.stride % self.size

    def place_of(self, shard: int) -> int:
        """Among the shards that have the same part."""
        return shard // (self.stride * self.size) * self.stride + shard % self.stride

    def members(self, shard: int) -> range:
        first = shard - self.part_of(shard) * self.stride
        return range(first, first + self.size * self.stride, self.stride)

    def sharers(self, part: int) -> list[int]:
        return [shard for shard in range(self.shards) if self.part_of(shard) == part]


class Transfer(NamedTuple):
    """One rank's side of the all-to-all from shards to pieces. Sizes are in elements, one for each rank."""

    leaving: list[Strided]
    """Within its shard, in the order in which they are sent."""
    sizes: list[int]
    inbox_sizes: list[int]
    """What arrives is the rank's piece as it stands."""
    is_local: bool
    """No rank needs anything from another."""
    is_identity: bool
    """Every rank's piece is its shard."""


@lru_cache(maxsize=256)
def plan_transfer(partition: Partition, groups: Groups, shard: int) -> Transfer:
    """For a tensor that rests in a flat of its own. It takes time linear in the number of shards."""
    ranks, sharers = range(groups.shards), groups.shards // groups.size
    at_rest = lay_out([prod(partition.shape)], groups.shards).placements[0]
    parts = [lay_out([prod(partition.shape_of(part))], sharers).placements[0] for part in range(groups.size)]

    def between(source: int, target: int) -> range:
        part = groups.part_of(target)
        start, stop = parts[part].range_on(groups.place_of(target))
        first, last = (partition.count_before(part, end) for end in at_rest.range_on(source))
        return range(max(start, first), min(stop, last))

    def has_own_piece(rank: int) -> bool:
        return len(between(rank, rank)) == len(range(*parts[groups.part_of(rank)].range_on(groups.place_of(rank))))

    sent, origin = [between(shard, target) for target in ranks], at_rest.range_on(shard)[0]
    leaving = [
        run._replace(offset=run.offset - origin)
        for target, elements in enumerate(sent)
        for run in partition.locate(groups.part_of(target), elements.start, elements.stop)
    ]
    is_local = all(map(has_own_piece, ranks))
    is_identity = is_local and all(
        len(between(rank, rank)) == at_rest.piece == parts[groups.part_of(rank)].piece for rank in ranks
    )
    inbox_sizes = [len(between(source, shard)) for source in ranks]
    return Transfer(leaving, list(map(len, sent)), inbox_sizes, is_local, is_identity)
