"""The copies between a weight's shards and its parts, against plain indexing."""

import random

import pytest
import torch

from shardwise.layout.dimensions import Sizes, fitted_sizes
from shardwise.layout.flat import lay_out
from shardwise.layout.parts import Groups, Partition, plan_transfer


def random_case(seed):
    draw = random.Random(seed)
    size, sharers, packs, dim = draw.randint(1, 4), draw.randint(1, 3), draw.randint(1, 2), draw.randrange(3)
    shape, width = [draw.choice([1, 3, 8, 40]) for _ in range(3)], draw.randint(1, 9)
    shape[dim] = packs * width
    starts = [draw.randrange(width) for _ in range(size)]
    spans = tuple(range(start, draw.randint(start + 1, width)) for start in starts)
    return Partition(tuple(shape), dim, spans, packs), Groups(size * sharers, size, draw.choice([1, sharers]))


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_each_rank_receives_its_piece_of_its_part(first):
    for seed in range(first, first + 100):
        partition, groups = random_case(seed)
        whole, ranks = torch.arange(torch.Size(partition.shape).numel()), range(groups.shards)
        transfers, at_rest = (
            [plan_transfer(partition, groups, rank) for rank in ranks],
            lay_out([len(whole)], len(ranks)),
        )
        messages = []
        for rank, transfer in enumerate(transfers):
            shard = whole[slice(*at_rest.placements[0].range_on(rank))].clone()
            runs = [shard.as_strided((rows, length), (stride, 1), at) for at, rows, length, stride in transfer.leaving]
            messages.append(torch.cat([whole[:0], *(run.flatten() for run in runs)]).split(transfer.sizes))
        for rank, transfer in enumerate(transfers):
            span, dim = partition.spans[groups.part_of(rank)], partition.dim
            part = (
                whole.view(partition.shape).unflatten(dim, (partition.packs, -1)).narrow(dim + 1, span.start, len(span))
            )
            piece = lay_out([part.numel()], len(ranks) // groups.size).placements[0].range_on(groups.place_of(rank))
            inbox = [own[rank] for own in messages]
            assert list(map(len, inbox)) == transfer.inbox_sizes
            assert torch.equal(torch.cat(inbox), part.flatten()[slice(*piece)])
            assert groups.sharers(groups.part_of(rank))[groups.place_of(rank)] == rank
        moved = any(sum(each.sizes) != each.sizes[rank] for rank, each in enumerate(transfers))
        assert {each.is_local for each in transfers} == {not moved}


@pytest.mark.parametrize(("shards", "size"), [(8, 8), (512, 64), (4096, 256)])
def test_a_ranks_shard_of_the_experts_is_its_piece_of_its_own(shards, size):
    spans = tuple(range(first, first + 256 // size) for first in range(0, 256, 256 // size))
    assert plan_transfer(Partition((256, 4096, 7168), 0, spans), Groups(shards, size, shards // size), 5).is_identity


def test_after_a_loss_a_context_group_grows_and_the_others_shrink():
    assert fitted_sizes(Sizes(2, 2, 4), 8, 4) == (2, 2, 4)
    assert fitted_sizes(Sizes(2, 2, 4), 6, 6) == (3, 2, 3)
    assert fitted_sizes(Sizes(2, 2, 4), 7, 7) == (7, 1, 1)
