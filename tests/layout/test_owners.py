"""Owners are balanced, and rounds bounded, for a large model's shapes and for random ones."""

import random
from collections import Counter

import pytest

from shardwise.layout.flat import BLOCK, LARGE, lay_out
from shardwise.layout.owners import Task, choose_owners, plan_rounds

LLAMA_70B = [(8192, 8192), (1024, 8192), (1024, 8192), (8192, 8192), (28672, 8192), (28672, 8192), (8192, 28672)]


def tasks_of(units, ranks):
    tasks = []
    for shapes in units:
        layout = lay_out([rows * columns for rows, columns in shapes], ranks)
        for shape, placement in zip(shapes, layout.placements, strict=True):
            tasks.append(Task(placement, 0, placement.numel, placement.numel * min(shape)))
    return tasks


def random_units(seed):
    draw = random.Random(seed)
    return [[(draw.randint(1, 200), draw.randint(1, 200)) for _ in range(draw.randint(1, 6))] for _ in range(12)]


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 64, 512])
@pytest.mark.parametrize("units", [[LLAMA_70B] * 80, random_units(0), random_units(1)], ids=["llama", "0", "1"])
def test_loads_are_even_and_rounds_bounded(units, ranks):
    tasks, loads = tasks_of(units, ranks), [0] * ranks
    owners = choose_owners(tasks, loads)
    assert sum(loads) == sum(task.cost for task in tasks)
    assert max(loads) <= sum(loads) / ranks + max(task.cost for task in tasks)

    largest = max(task.numel for task in tasks)
    budget = max(sum(task.numel for task in tasks) // len(units) // ranks, 1)
    rounds = plan_rounds(tasks, owners, budget)
    assert sorted(index for members in rounds for index in members) == list(range(len(tasks)))
    assert len(rounds) <= 2 * len(units)
    for members in rounds:
        owned, sent = Counter(), Counter()
        for index in members:
            owned[owners[index]] += tasks[index].numel
            sent.update({rank: numel for rank, numel in tasks[index].holders() if rank != owners[index]})
        assert max(owned.values()) < budget + largest
        assert max(sent.values(), default=0) < 2 * budget + largest


def test_an_expert_stays_with_the_rank_that_holds_it():
    (stack,) = lay_out([8 * LARGE], 4).placements
    tasks = [Task(stack, start, start + LARGE, 1) for start in range(0, stack.numel, LARGE)]
    assert choose_owners(tasks, [0] * 4) == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("seed", range(20))
def test_no_cut_divides_a_block_of_a_large_tensor(seed):
    draw = random.Random(seed)
    sizes, ranks = [draw.randint(0, 3 * LARGE) for _ in range(5)], draw.randint(1, 40)
    for placement in (each for each in lay_out(sizes, ranks).placements if each.numel >= LARGE):
        for rank in range(ranks):
            start, stop = placement.range_on(rank)
            assert start % BLOCK == 0 or start == placement.numel
            assert placement.per_block().range_on(rank) == (-(-start // BLOCK), -(-stop // BLOCK))
