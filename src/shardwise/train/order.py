"""Which samples a step trains on. It is a pure function of the step, so it is the same at any number of ranks and after
any restart, with nothing to save and nothing to communicate."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate

import numpy as np

from shardwise.train.data import Samples


@dataclass(frozen=True)
class SampleOrder:
    """Steps of `batch_size` samples.

    Without `weights`, each epoch is a fresh shuffle of all the samples, and its last batch may be short. With them, the
    samples are those of sources of `sizes`, one after another. Each source is gone through in shuffles of its own, and
    gives every stretch of steps its share of the samples.
    """

    samples: int
    batch_size: int
    seed: int
    sizes: Sequence[int] = ()
    weights: Sequence[float] | None = None

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / self.batch_size)

    def batch(self, step: int) -> np.ndarray:
        """The samples of a step, counted from 1."""
        if self.weights is None:
            epoch, place = divmod(step - 1, self.steps_per_epoch)
            return self._streams[0].shuffle(epoch)[place * self.batch_size : (place + 1) * self.batch_size]
        return np.concatenate(
            [
                stream.shuffle(epoch)[start:stop]
                for stream, taken in zip(self._streams, _stretches(self.weights, self.batch_size, step), strict=True)
                for epoch, start, stop in _by_epoch(taken, stream.size)
            ]
        )

    def take(self, step: int, samples: Samples) -> Samples:
        return samples.select(self.batch(step))

    def tokens(self, batch: Samples) -> int:
        return int(batch.lengths.sum())

    @cached_property
    def _streams(self) -> list["_Stream"]:
        return _streams(self.sizes if self.weights else [self.samples], self.seed)


@dataclass(frozen=True, eq=False)
class TokenOrder:
    """Steps that predict exactly `batch_tokens` tokens. `weights` are shares of those.

    A sample that a step's end cuts goes on in the next step, from the last token that was predicted.
    """

    lengths: np.ndarray
    batch_tokens: int
    seed: int
    sizes: Sequence[int] = ()
    weights: Sequence[float] | None = None

    @property
    def steps_per_epoch(self) -> float:
        return sum(self._totals) / self.batch_tokens

    def take(self, step: int, samples: Samples) -> Samples:
        pieces = []
        stretches = _stretches(self.weights or [1], self.batch_tokens, step)
        for stream, total, taken in zip(self._streams, self._totals, stretches, strict=True):
            for epoch, start, stop in _by_epoch(taken, total):
                order, ends = stream.shuffle(epoch), stream.ends(epoch, self.lengths)
                rows = slice(np.searchsorted(ends, start, "right"), np.searchsorted(ends, stop) + 1)
                begins = ends[rows] - (self.lengths[order[rows]] - 1)
                first, last = np.maximum(begins, start), np.minimum(ends[rows], stop)
                pieces.append((order[rows], first - begins, last - first + 1))
        return samples.cut(*map(np.concatenate, zip(*pieces, strict=True)))

    def tokens(self, batch: Samples) -> int:
        return int(batch.lengths.sum()) - len(batch)

    @cached_property
    def _streams(self) -> list["_Stream"]:
        return _streams(self.sizes if self.weights else [len(self.lengths)], self.seed)

    @cached_property
    def _totals(self) -> list[int]:
        return [int(self.lengths[each.first : each.first + each.size].sum()) - each.size for each in self._streams]


class _Stream:
    """One source's samples, epoch after epoch. It remembers the latest epoch."""

    def __init__(self, first: int, size: int, seed: list[int]) -> None:
        self.first, self.size, self._seed = first, size, seed
        self._epoch, self._order = -1, np.zeros(0, np.int64)
        self._ends: np.ndarray | None = None

    def shuffle(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            # NumPy promises that RandomState's stream never changes, so a run can be resumed after an upgrade.
            generator = np.random.RandomState([self._seed[0], epoch, *self._seed[1:]])
            self._epoch, self._order, self._ends = epoch, self.first + generator.permutation(self.size), None
        return self._order

    def ends(self, epoch: int, lengths: np.ndarray) -> np.ndarray:
        """How many tokens the epoch has predicted by the end of each sample."""
        order = self.shuffle(epoch)
        if self._ends is None:
            self._ends = np.cumsum(lengths[order] - 1)
        return self._ends


def _streams(sizes: Sequence[int], seed: int) -> list[_Stream]:
    places = enumerate(zip(accumulate(sizes, initial=0), sizes, strict=False))
    return [_Stream(first, size, [seed, number] if number else [seed]) for number, (first, size) in places]


def _stretches(weights: Sequence[float], per_step: int, step: int) -> Iterator[range]:
    """What a step takes of each source's endless stream."""
    return map(range, apportion(weights, (step - 1) * per_step), apportion(weights, step * per_step))


def apportion(weights: Sequence[float], total: int) -> list[int]:
    """By Webster's method, under which no count falls as the total grows."""
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    counts = [math.floor(max(total - len(shares), 0) * share + Fraction(1, 2)) for share in shares]
    turns = [((counts[source] + Fraction(1, 2)) / share, source) for source, share in enumerate(shares)]
    heapq.heapify(turns)
    for _ in range(total - sum(counts)):
        turn, source = heapq.heappop(turns)
        counts[source] += 1
        heapq.heappush(turns, (turn + 1 / shares[source], source))
    return counts


def _by_epoch(taken: range, size: int) -> Iterator[tuple[int, int, int]]:
    """Each epoch that a stretch touches, with the start and stop within it."""
    for epoch in range(taken.start // size, -(-taken.stop // size)) if taken else ():
        yield epoch, max(taken.start - epoch * size, 0), min(taken.stop - epoch * size, size)
