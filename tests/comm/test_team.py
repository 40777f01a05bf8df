import weakref

import pytest
import torch

from shardwise import CheckpointError
from shardwise.comm import BufferPool, Mesh, Team, finish, grid_of, world
from shardwise.comm.buffers import LARGEST_HEAP_BLOCK


def _talk():
    team = world()
    with pytest.raises(CheckpointError, match="OSError: disk full") as caught, team.together(CheckpointError):
        if team.rank == team.size - 1:
            raise OSError("disk full")
    team.barrier()
    return {
        "exchange": team.fork("other").exchange({"rank": team.rank}),
        "gather": team.gather_bytes(b"x" * team.rank),
        "broadcast": team.broadcast_bytes(b"hello" if team.rank == 0 else None),
        "sum": team.sum([team.rank, 0.5]),
        "failure": str(caught.value),
    }


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_team_exchanges_plain_data_and_fails_together(ranks, size):
    results = ranks.run(size, _talk)
    for rank, result in enumerate(results):
        assert result["exchange"] == [{"rank": r} for r in range(size)]
        assert result["gather"] == ([b"x" * r for r in range(size)] if rank == 0 else None)
        assert result["broadcast"] == b"hello"
        assert result["sum"] == [sum(range(size)), size / 2]
        assert result["failure"] == results[0]["failure"]


def test_a_team_of_one_needs_no_process_group():
    assert Team.alone().exchange(3) == [3]


def _collectives(native):
    team = world()
    mesh = Mesh(grid_of(None), team, torch.device("cpu"))
    link = mesh._gather
    # The collectives that a GPU uses, run here on gloo.
    kind = type(link).__mro__[1] if native else type(link)
    whole = torch.full((team.size, 5), -1.0)
    whole[team.rank] = team.rank
    finish(kind.all_gather(link, whole.view(-1), "in a test"))
    assert whole[:, 0].tolist() == list(range(team.size))
    out = torch.empty(5)
    finish(kind.reduce_scatter(link, out, whole.view(-1) + 1, "in a test"))
    assert out.tolist() == [(team.rank + 1) * team.size] * 5


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_gathers_and_reduces_land_in_place(ranks, size, native):
    ranks.run(size, _collectives, native)


@pytest.mark.parametrize("size", [LARGEST_HEAP_BLOCK, LARGEST_HEAP_BLOCK + 1])
def test_without_keep_large_a_pool_lends_what_is_idle_and_keeps_only_heap_blocks(size):
    pool = BufferPool(torch.device("cpu"))
    address = pool.take(size, torch.uint8).data_ptr()
    lent = pool.take(size, torch.uint8, keep_large=False)
    assert lent.data_ptr() == address
    extra = weakref.ref(pool.take(size, torch.uint8, keep_large=False).untyped_storage())
    assert (extra() is None) == (size > LARGEST_HEAP_BLOCK)


def test_a_buffer_is_reused_only_when_nothing_views_it():
    pool = BufferPool(torch.device("cpu"))
    view = pool.take(1000, torch.float32)[10:20]
    address = view.untyped_storage().data_ptr()
    other = pool.take(1000, torch.float32)
    assert other.data_ptr() != address
    del view
    assert pool.take(2000, torch.bfloat16).data_ptr() == address
