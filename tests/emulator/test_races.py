"""The race detector, on small programs whose verdict is known."""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from tests import emulator

ACCESSES = {"read": torch.sum, "write": lambda tensor: tensor.fill_(1)}
HOST_READS = {"sum": torch.sum, "clone": torch.clone, "numpy": lambda host: host.numpy(), "dlpack": np.from_dlpack}


def _find_races(program, args, strict):
    with emulator.strict() if strict else nullcontext():
        program(*args)
        torch.cuda.synchronize()
    return emulator.take_races()


@pytest.fixture
def races_of(gpus):
    return lambda program, *args, strict=False: gpus.run(1, _find_races, program, args, strict)[0]


def zeros(size=4):
    return torch.zeros(size, device="cuda")


def follower():
    """A new stream that has waited for everything so far."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def two_accesses(first, second, waits):
    tensor, side = zeros(), follower()
    with torch.cuda.stream(side):
        ACCESSES[first](tensor)
    if waits:
        torch.cuda.current_stream().wait_event(side.record_event())
    ACCESSES[second](tensor)
    torch.cuda.synchronize()


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("second", ACCESSES)
@pytest.mark.parametrize("first", ACCESSES)
def test_unordered_accesses_race_unless_both_read(races_of, first, second, waits):
    assert len(races_of(two_accesses, first, second, waits)) == (not waits and "write" in (first, second))


def test_a_race_that_the_job_does_not_take_fails_the_test(gpus):
    with pytest.raises(AssertionError, match=r"rank 0: aten::sum .* may read"):
        gpus.run(1, two_accesses, "write", "read", waits=False)


def two_views(start):
    tensor = zeros()
    with torch.cuda.stream(follower()):
        tensor.view(2, 2)[0].fill_(1)
    tensor.view(torch.uint8)[start:].clone()
    torch.cuda.synchronize()


@pytest.mark.parametrize(("start", "overlap"), [(8, []), (7, ["[7, 8)"])])
def test_ranges_are_in_bytes_whatever_the_view(races_of, start, overlap):
    assert [race[race.index("[") :][:6] for race in races_of(two_views, start)] == overlap


def two_writes():
    tensor = zeros()
    with torch.cuda.stream(follower()):
        torch._foreach_mul_([tensor], 2)
    torch.neg(zeros(), out=tensor)
    torch.cuda.synchronize()


def test_a_race_names_both_operations(races_of):
    (race,) = races_of(two_writes)
    assert race.startswith("aten::neg (test_races.py:") and "before aten::_foreach_mul_ (test_races.py:" in race


def read_around_an_event(index):
    tensors, side = [zeros(), zeros()], follower()
    with torch.cuda.stream(side):
        tensors[0].fill_(1)
        event = side.record_event()
        tensors[1].fill_(1)
    event.wait()
    tensors[index].sum()
    torch.cuda.synchronize()


def test_an_event_covers_only_what_came_before_it(races_of):
    assert not races_of(read_around_an_event, 0)
    assert races_of(read_around_an_event, 1)


def through_a_third_stream():
    tensor, first, second = zeros(), follower(), torch.cuda.Stream()
    with torch.cuda.stream(first):
        tensor.fill_(1)
    second.wait_stream(first)
    torch.cuda.current_stream().wait_stream(second)
    tensor.sum()


def test_order_carries_through_a_third_stream(races_of):
    assert not races_of(through_a_third_stream, strict=True)


def ordered_by_a_stall(stall):
    tensor = zeros()
    with torch.cuda.stream(follower()):
        stall(tensor.fill_(1).sum())
    tensor.sum()
    torch.cuda.synchronize()


@pytest.mark.parametrize("stall", [float, torch.Tensor.cpu, torch.nonzero])
def test_a_stall_of_the_host_orders_streams_unless_strict(races_of, stall):
    assert not races_of(ordered_by_a_stall, stall)
    assert races_of(ordered_by_a_stall, stall, strict=True)


def write_to_a_new_block():
    side = follower()
    zeros()
    tensor = torch.empty(4, device="cuda")
    with torch.cuda.stream(side):
        tensor.fill_(1)
    torch.cuda.synchronize()


def test_a_new_block_may_still_be_in_use_on_its_stream(races_of):
    (race,) = races_of(write_to_a_new_block)
    assert "the memory's last user" in race


def free_during_a_read(cure):
    tensor = zeros()
    view, side = tensor[:1], follower()
    with torch.cuda.stream(side):
        tensor.sum()
    del tensor
    if cure == "wait":
        torch.cuda.current_stream().wait_stream(side)
    elif cure == "synchronize":
        side.record_event().synchronize()
    elif cure == "record_stream":
        view.record_stream(side)
    del view
    if cure == "wait before reuse":
        torch.cuda.current_stream().wait_stream(side)
    zeros()


@pytest.mark.parametrize("cure", [None, "wait", "synchronize", "record_stream", "wait before reuse"])
def test_freed_memory_may_not_be_reused_while_another_stream_reads_it(races_of, cure):
    assert ["may reuse memory" in race for race in races_of(free_during_a_read, cure)] == [True] * (cure is None)
    is_early = cure in (None, "wait before reuse")
    assert ["was freed while" in race for race in races_of(free_during_a_read, cure, strict=True)] == [True] * is_early


def free_to_a_side_stream(reuses_there):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        tensor = zeros()
    torch.cuda.current_stream().wait_stream(side)
    tensor.sum()
    del tensor
    with torch.cuda.stream(side if reuses_there else None):
        zeros()


def test_a_block_goes_back_to_the_stream_that_allocated_it(races_of):
    assert races_of(free_to_a_side_stream, True)
    assert not races_of(free_to_a_side_stream, False)


def free_by_resizing():
    tensor = zeros()
    with torch.cuda.stream(follower()):
        tensor.sum()
    tensor.untyped_storage().resize_(0)
    zeros()


def test_resizing_a_storage_frees_it(races_of):
    assert races_of(free_by_resizing)


def write_before_backward():
    weight = zeros().requires_grad_()
    loss = weight.square().sum()
    with torch.cuda.stream(follower()):
        weight.data.fill_(2)
    assert not emulator.take_races()
    loss.backward()
    torch.cuda.synchronize()


def test_backward_is_seen(races_of):
    assert races_of(write_before_backward)


def train_with_a_branch_on_a_side_stream():
    first, second = (torch.nn.Linear(4, 4).cuda() for _ in range(2))
    optimizer = torch.optim.AdamW([*first.parameters(), *second.parameters()])
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    for _ in range(3):
        hidden = zeros()
        for _ in range(2):
            side.wait_stream(main)
            with torch.cuda.stream(side):
                branch = first(hidden)
                hidden.record_stream(side)
            trunk = second(hidden)
            main.wait_stream(side)
            branch.record_stream(main)
            hidden = (branch + trunk).tanh()
        hidden.sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_model_that_forks_and_joins_correctly_has_no_race(races_of):
    assert not races_of(train_with_a_branch_on_a_side_stream)


def download(host=None):
    host = torch.empty(4, pin_memory=True) if host is None else host
    host.copy_(zeros(), non_blocking=True)
    return host, torch.cuda.current_stream().record_event()


def read_a_download(read, call):
    host, done = download()
    getattr(done, call)()
    HOST_READS[read](host[1:])


@pytest.mark.parametrize("read", HOST_READS)
@pytest.mark.parametrize("call", ["wait", "query", "synchronize"])
def test_the_host_may_read_a_download_only_after_synchronize(races_of, read, call):
    assert bool(races_of(read_a_download, read, call)) == (call != "synchronize")


def read_through_a_pointer():
    host = torch.ones(4).pin_memory()
    raw = host.numpy()
    _, done = download(host)
    assert np.isnan(raw).all()
    while not done.query():
        pass
    assert not raw.any()


def test_a_download_is_nan_until_the_host_waits_or_polls(races_of):
    assert not races_of(read_through_a_pointer)


def write_during_an_upload(how):
    host = torch.ones(4).pin_memory()
    raw = host.numpy()
    host.to("cuda", non_blocking=True)
    {"operator": host.zero_, "pointer": lambda: raw.fill(0), "read": host.sum}[how]()


@pytest.mark.parametrize("how", ["operator", "pointer", "read"])
def test_the_host_may_not_change_what_is_being_uploaded(races_of, how):
    assert bool(races_of(write_during_an_upload, how)) == (how != "read")


def upload_a_download(waits):
    side = follower()
    host, done = download()
    with torch.cuda.stream(side):
        if waits:
            done.wait()
        uploaded = host.to("cuda", non_blocking=True)
        assert uploaded.tolist() == [0] * 4


def test_copies_of_the_same_host_memory_need_an_order(races_of):
    assert not races_of(upload_a_download, True)
    assert races_of(upload_a_download, False)


def release_registered_memory(how, waits):
    memory = mmap.mmap(-1, 4096)
    host = torch.frombuffer(memory, dtype=torch.float32)[:4] if how == "unmap" else torch.empty(4)
    runtime, address = torch.cuda.cudart(), host.data_ptr()
    torch.cuda.check_error(runtime.cudaHostRegister(address, host.nbytes, 0))
    assert host.is_pinned()
    done = download(host)[1]
    if waits:
        done.synchronize()
    if how != "unregister":
        del host, memory
        done.synchronize()
    torch.cuda.check_error(runtime.cudaHostUnregister(address))


@pytest.mark.parametrize("how", ["unregister", "free", "unmap"])
def test_registered_memory_must_outlast_its_copies(races_of, how):
    assert not races_of(release_registered_memory, how, True)
    assert races_of(release_registered_memory, how, False)


def write_after_another_thread_waited(takes_result):
    source, waited = zeros(), threading.Event()
    with torch.cuda.stream(follower()), ThreadPoolExecutor(1) as executor:
        source.sum()
        done = torch.cuda.current_stream().record_event()
        future = executor.submit(lambda: (done.synchronize(), waited.set()))
        assert waited.wait(60)
        if takes_result:
            future.result()
        with torch.cuda.stream(torch.cuda.default_stream()):
            source.zero_()


def test_another_threads_wait_orders_nothing_until_its_result_is_taken(races_of):
    assert races_of(write_after_another_thread_waited, False)
    assert not races_of(write_after_another_thread_waited, True)
