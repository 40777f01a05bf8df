"""The model itself, on small programs whose verdict is known."""

import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.comm import BufferPool, Lane, Mesh, download, finish, grid_of, host_empty, world
from shardwise.comm.links import Link, NcclLink
from tests.streams.clocks import Device
from tests.streams.communicators import Deadlock, Nccl
from tests.streams.simulation import simulated_gpu
from tests.support.parity import Net, one_pass

CPU = torch.device("cpu")
ACCESSES = {"read": torch.sum, "write": lambda tensor: tensor.fill_(1)}


@pytest.fixture
def device():
    with Device() as device:
        yield device


def follower(device):
    """A new stream that has waited for everything so far."""
    stream = device.Stream()
    stream.wait_stream(device.compute)
    return stream


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("second", ACCESSES)
@pytest.mark.parametrize("first", ACCESSES)
def test_unordered_accesses_race_unless_both_read(device, first, second, waits):
    tensor = torch.zeros(4)
    side = follower(device)
    with device.stream(side):
        ACCESSES[first](tensor)
    if waits:
        device.compute.wait_event(side.record_event())
    ACCESSES[second](tensor)
    assert len(device.races) == (not waits and "write" in (first, second))


@pytest.mark.parametrize(("start", "overlap"), [(8, []), (7, ["[7, 8)"])])
def test_ranges_are_in_bytes_whatever_the_view(device, start, overlap):
    tensor = torch.zeros(4)
    with device.stream(follower(device)):
        tensor.view(2, 2)[0].fill_(1)
    tensor.view(torch.uint8)[start:].sum()
    assert [race[race.index("[") :][:6] for race in device.races] == overlap


def test_a_race_names_both_operations(device):
    tensor = torch.zeros(4)
    with device.stream(follower(device)):
        torch._foreach_mul_([tensor], 2)
    torch.neg(torch.ones(4), out=tensor)
    (race,) = device.races
    assert race.startswith("neg (test_model.py:") and "before _foreach_mul_ (test_model.py:" in race


def test_an_event_covers_only_what_came_before_it(device):
    early, late = torch.zeros(1), torch.zeros(1)
    side = follower(device)
    with device.stream(side):
        early.fill_(1)
        event = side.record_event()
        late.fill_(1)
    device.compute.wait_event(event)
    early.sum()
    assert not device.races
    late.sum()
    assert device.races


def test_order_carries_through_a_third_stream(device):
    tensor = torch.zeros(1)
    first, second = follower(device), device.Stream()
    with device.stream(first):
        tensor.fill_(1)
    second.wait_stream(first)
    device.compute.wait_stream(second)
    tensor.sum()
    assert not device.races


def test_a_new_block_may_still_be_in_use_on_its_stream(device):
    side = follower(device)
    tensor = torch.empty(4)
    with device.stream(side):
        tensor.fill_(1)
    assert device.races


@pytest.mark.parametrize("cure", [None, "wait", "synchronize", "record_stream"])
def test_a_free_races_with_another_streams_read(device, cure):
    tensor = torch.zeros(4)
    view, side = tensor[:1], follower(device)
    with device.stream(side):
        tensor.sum()
    del tensor
    assert not device.races
    if cure == "wait":
        device.compute.wait_stream(side)
    elif cure == "synchronize":
        side.record_event().synchronize()
    elif cure == "record_stream":
        device.record_stream(view, side)
    del view
    assert [race.split(" (")[0] for race in device.races] == ([] if cure else ["a free"])


def test_a_block_goes_back_to_the_stream_that_allocated_it(device):
    side = device.Stream()
    with device.stream(side):
        tensor = torch.zeros(4)
    device.compute.wait_stream(side)
    tensor.sum()
    del tensor
    assert "on side stream 0 may write" in device.races[0]


def test_backward_is_seen(device):
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    with device.stream(follower(device)):
        weight.data.fill_(2)
    assert not device.races
    loss.backward()
    assert device.races


@pytest.mark.parametrize("read", [torch.sum, lambda host: host.numpy(), np.from_dlpack])
@pytest.mark.parametrize("call", ["wait", "synchronize"])
def test_the_host_may_read_a_download_only_after_synchronize(read, call):
    with simulated_gpu() as device:
        host = host_empty(4, torch.float32, CPU)
        getattr(download([(host, torch.ones(4))]), call)()
        read(host)
    assert bool(device.races) == (call == "wait")


def test_another_threads_synchronize_does_not_order_the_main_threads_work():
    with simulated_gpu() as device:
        source = torch.ones(4)
        thread = threading.Thread(target=download([(host_empty(4, torch.float32, CPU), source)]).synchronize)
        thread.start()
        thread.join(0.05)
        source.zero_()
    thread.join()
    assert device.races


def paths_taken():
    with simulated_gpu():
        model = sw.shard(Net(), device="cpu")
        one_pass(model, 0, 0)
        pool = BufferPool(CPU)
        pool.take(4, torch.float32)
        links = {type(each) for each in world().shared.values() if isinstance(each, Link)}
        return type(Lane(CPU).submit(iter(()), keep=())).__name__, links, pool._storages


def test_the_simulation_takes_no_host_shortcut(ranks):
    assert ranks.run(2, paths_taken) == [("_StreamPending", {NcclLink}, [])] * 2


def gather_and_reduce(swapped_on):
    with simulated_gpu():
        mesh = Mesh(grid_of(None), world(), CPU)
        out = torch.zeros(1)
        jobs = [mesh.gather(torch.zeros(2), ""), mesh.reduce(out, torch.ones(2), "")]
        try:
            for job in reversed(jobs) if dist.get_rank() in swapped_on else jobs:
                finish(job)
        except Deadlock as error:
            return str(error)
        return out.item()


@pytest.mark.parametrize("swapped_on", [(), (0, 1)])
def test_two_communicators_in_one_order_pass(ranks, swapped_on):
    assert ranks.run(2, gather_and_reduce, swapped_on) == [2, 2]


def test_two_communicators_in_different_orders_deadlock(ranks):
    for message in ranks.run(2, gather_and_reduce, (1,)):
        assert "stuck in different collectives" in message and "gather link" in message and "reduce link" in message


def wait_in_a_ring():
    """No two ranks share two communicators, so no two of them disagree on an order."""
    rank, options = dist.get_rank(), dist.AllreduceOptions()
    options.asyncOp = False
    dist.barrier()
    with Device() as device, pytest.raises(Deadlock, match="a peer never started"):
        for pair in (sorted([rank, (rank + 1) % 3]), sorted([rank, (rank - 1) % 3])):
            Nccl(device, pair, str(pair), patience=0.3).allreduce([torch.ones(1)], options)


def test_a_cycle_through_three_ranks_deadlocks(ranks):
    ranks.run(3, wait_in_a_ring)
