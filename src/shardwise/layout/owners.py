"""Work that needs a whole tensor: which rank does it, and in which round. Every rank computes the same answer."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardwise.layout.flat import Placement


class Task(NamedTuple):
    """Elements `[start, stop)` of a sharded tensor, which one rank must have all of."""

    placement: Placement
    start: int
    stop: int
    cost: int

    @property
    def numel(self) -> int:
        return self.stop - self.start

    def range_on(self, rank: int) -> tuple[int, int]:
        """Those of its elements that `rank` holds, counted from the tensor's start. They may be none."""
        start, stop = (min(max(at, self.start), self.stop) for at in self.placement.range_on(rank))
        return start, stop

    def holders(self) -> Iterator[tuple[int, int]]:
        """Each rank that holds any of its elements, in order, with how many."""
        for rank in self.placement.ranks_holding(self.start, self.stop):
            yield rank, len(range(*self.range_on(rank)))


def choose_owners(tasks: Sequence[Task], loads: list[int]) -> list[int]:
    """An owner for each task. `loads` has the cost that each rank owns already, and is brought up to date.

    The costliest task is placed first. It stays with the rank that holds most of it, unless that would exceed an even
    share, and otherwise goes to the rank with the least load.
    """
    share = (sum(loads) + sum(task.cost for task in tasks)) / len(loads)
    lightest = sorted((load, rank) for rank, load in enumerate(loads))
    owners = [0] * len(tasks)
    for index in _costliest_first(tasks):
        task = tasks[index]
        owner, _ = max(task.holders(), key=lambda holder: holder[1], default=(0, 0))
        if loads[owner] + task.cost > share:
            while lightest[0][0] != loads[lightest[0][1]]:  # That entry is from before the rank's last task.
                heapq.heappop(lightest)
            owner = lightest[0][1]
        owners[index] = owner
        loads[owner] += task.cost
        heapq.heappush(lightest, (loads[owner], owner))
    return owners


def plan_rounds(tasks: Sequence[Task], owners: Sequence[int], budget: int) -> list[list[int]]:
    """The indices of the tasks in each round.

    A rank takes no more tasks in a round once it owns `budget` elements, and gives no more once it sends twice as many.
    Within that, every rank's cost is spread evenly over the rounds, so that ranks seldom wait for each other.
    """
    sizes, costs, placed = Counter[int](), Counter[int](), Counter[int]()
    for task, owner in zip(tasks, owners, strict=True):
        sizes[owner] += task.numel
        costs[owner] += task.cost
    count, most = -(-max(sizes.values(), default=0) // budget), max(costs.values(), default=0)
    rounds: dict[int, _Round] = defaultdict(lambda: _Round([], Counter(), Counter()))
    for index in _costliest_first(tasks):
        task, owner = tasks[index], owners[index]
        sent = {rank: numel for rank, numel in task.holders() if rank != owner}
        number = placed[owner] * count // (most or 1)
        while rounds[number].owned[owner] >= budget or any(rounds[number].sent[rank] >= 2 * budget for rank in sent):
            number += 1
        rounds[number].tasks.append(index)
        rounds[number].owned[owner] += task.numel
        rounds[number].sent.update(sent)
        placed[owner] += task.cost
    return [sorted(rounds[number].tasks) for number in sorted(rounds)]


class _Round(NamedTuple):
    tasks: list[int]
    owned: Counter[int]
    """By rank, in elements, as is `sent`."""
    sent: Counter[int]


def _costliest_first(tasks: Sequence[Task]) -> list[int]:
    return sorted(range(len(tasks)), key=lambda index: -tasks[index].cost)
