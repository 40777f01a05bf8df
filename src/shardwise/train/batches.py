"""How a step's samples are cut into microbatches for the ranks. Pure functions.

Every rank computes the same answers from the same inputs, so none of this needs communication.
"""

import bisect
import heapq
import math
from dataclasses import dataclass

import numpy as np

Microbatch = list[int]  # Indices of samples, longest first. It is empty where a rank has nothing to do.


@dataclass(frozen=True, kw_only=True)
class Splitter:
    """Cuts a batch into passes, each with one microbatch per rank.

    Ranks gather weights together, so a pass lasts as long as its largest microbatch, padding included, plus a fixed
    cost. Samples of like length go together, and the number of passes is the one that makes the whole step shortest.
    Packed microbatches have no padding, so there the passes are as few as fit, and all get about as many tokens.
    """

    ranks: int
    max_tokens: int  # Per microbatch, with padding. A sample that is longer goes alone.
    max_rows: int | None
    pass_cost: int  # The fixed cost of a pass, as the number of tokens that would take as long.
    packed: bool = False

    def split(self, batch: np.ndarray, lengths: np.ndarray) -> list[list[Microbatch]]:
        """The result is indexed by pass, then by rank. `lengths` is indexed by sample."""
        ordered = batch[np.argsort(-lengths[batch].astype(np.int64), kind="stable")].tolist()
        sizes = lengths[ordered].tolist()
        microbatches = self._packed(ordered, sizes) if self.packed else self._padded(ordered, sizes)
        microbatches += [[] for _ in range(-len(microbatches) % self.ranks)]
        return [microbatches[start : start + self.ranks] for start in range(0, len(microbatches), self.ranks)]

    def _packed(self, ordered: list[int], sizes: list[int]) -> list[Microbatch]:
        tokens = sum(min(size, self.max_tokens) for size in sizes)
        fewest = max(tokens / self.max_tokens, len(sizes) / (self.max_rows or len(sizes)))
        packs = self._deal(sizes, math.ceil(fewest / self.ranks))
        if (passes := len(packs) // self.ranks) > math.ceil(fewest / self.ranks):
            packs = min(self._deal(sizes, passes), packs, key=len)  # Passes that were added late are left light.
        return [[ordered[row] for row in rows] for rows in packs if rows]

    def _deal(self, sizes: list[int], passes: int) -> list[list[int]]:
        """Give each of `sizes` (descending) to the lightest pack, adding passes if need be. Heaviest pack first."""
        packs: list[list[int]] = [[] for _ in range(passes * self.ranks)]
        with_room = [(0, number) for number in range(len(packs))]
        for row, size in enumerate(sizes):
            if not with_room or (with_room[0][0] and with_room[0][0] + size > self.max_tokens):
                for _ in range(self.ranks):
                    heapq.heappush(with_room, (0, len(packs)))
                    packs.append([])
            tokens, number = heapq.heappop(with_room)
            packs[number].append(row)
            if len(packs[number]) != self.max_rows:
                heapq.heappush(with_room, (tokens + size, number))
        return sorted(packs, key=lambda rows: -sum(sizes[row] for row in rows))

    def _padded(self, ordered: list[int], sizes: list[int]) -> list[Microbatch]:
        passes = math.ceil(len(self._cut(sizes, self.max_tokens)) / self.ranks)
        best = self._even_cut(sizes, passes)
        while self._cost(more := self._even_cut(sizes, passes + 1)) < self._cost(best):
            best, passes = more, passes + 1
        return [ordered[rows] for _, rows in best]

    def _cut(self, sizes: list[int], budget: int) -> list[tuple[int, slice]]:
        """The fewest runs of `sizes` (descending) that each fit `budget`, as (tokens with padding, rows)."""
        runs, start = [], 0
        while start < len(sizes):
            rows = max(1, min(budget // sizes[start], self.max_rows or len(sizes), len(sizes) - start))
            runs.append((rows * sizes[start], slice(start, start + rows)))
            start += rows
        return runs

    def _even_cut(self, sizes: list[int], passes: int) -> list[tuple[int, slice]]:
        """The cut with the smallest budget that needs no more than `passes`, largest run first."""
        budgets = range(min(self.max_tokens, sizes[0] * len(sizes)) + 1)
        budget = bisect.bisect_left(budgets, True, key=lambda b: len(self._cut(sizes, b)) <= passes * self.ranks)
        return sorted(self._cut(sizes, budget), key=lambda run: -run[0])

    def _cost(self, runs: list[tuple[int, slice]]) -> int:
        return sum(self.pass_cost + tokens for tokens, _ in runs[:: self.ranks])
