"""The device has CUDA's rules for tensors, random numbers and memory, and its trace says what it was asked."""

import sys

import pytest
import torch
import torch.nn.functional as F

from tests import emulator
from tests.cli.commands import SHARDWISE, run
from tests.emulator import Attention, Copy, HostWait, Kernel, Pinning
from tests.emulator.build import ROOT


def mix_devices():
    ones = torch.ones(2, device="cuda")
    assert (ones * torch.tensor(2.0)).tolist() == [2, 2]
    assert ones[torch.tensor([0])].is_cuda
    for mistake in (
        lambda: ones + torch.ones(2),
        lambda: ones + ones.to("cuda:1"),
        lambda: torch.cat([ones, torch.ones(2)]),
        lambda: torch._foreach_add_([ones], [torch.ones(2)]),
        lambda: ones.normal_(generator=torch.Generator()),
    ):
        with pytest.raises(RuntimeError, match=r"same device|device type"):
            mistake()
    with pytest.raises(TypeError, match="can't convert cuda"):
        ones.numpy()


def test_devices_do_not_mix(gpus):
    gpus.run(1, mix_devices)


def draw():
    torch.manual_seed(0)
    on_host, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = F.dropout(torch.ones(64, device="cuda"))
    assert torch.equal(torch.get_rng_state(), on_host) and not torch.equal(F.dropout(torch.ones_like(first)), first)
    torch.cuda.set_rng_state(on_device)
    torch.rand(3, device="cuda", generator=torch.Generator("cuda"))
    assert torch.equal(F.dropout(torch.ones_like(first)), first)


def test_the_device_has_its_own_generator(gpus):
    gpus.run(1, draw)


def pin():
    torch._C._host_emptyCache()
    emulator.reset_peak_pinned_bytes()
    before = emulator.pinned_bytes()
    with emulator.trace() as events:
        torch.empty(600, dtype=torch.uint8, pin_memory=True)
        torch.empty(1000, dtype=torch.uint8, pin_memory=True).to("cuda", non_blocking=True)  # From the cache.
        torch.empty(1000, dtype=torch.uint8, pin_memory=True)  # The first block is still being read.
        host, runtime = torch.empty(100, dtype=torch.uint8), torch.cuda.cudart()
        codes = [runtime.cudaHostRegister(host.data_ptr(), 100, 0) for _ in range(2)]
        codes += [runtime.cudaHostUnregister(host.data_ptr()) for _ in range(2)]
    assert codes == [0, 712, 0, 713] and not host.is_pinned()
    assert [event.bytes for event in events.of(Pinning)] == [1024, 1024, 100]
    assert (emulator.pinned_bytes() - before, emulator.peak_pinned_bytes() - before) == (2048, 2148)


def test_pinned_memory_is_rounded_up_cached_and_counted(gpus):
    gpus.run(1, pin)


def trace_a_program():
    ones, host = torch.ones(1, 1, 2, 2, device="cuda"), torch.empty(4, pin_memory=True)
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    with emulator.trace() as events:
        ones.neg_()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            host.copy_(ones.view(4), non_blocking=True)
        ones.abs()
        done = side.record_event()
        assert not done.query()
        done.synchronize()
        assert done.query() and not main.query()
        F.scaled_dot_product_attention(ones, ones, ones, is_causal=True).sum().item()

    before, beside, *_, after = events.of(Kernel)
    (copy,) = events.of(Copy)
    assert (before.name, before.stream, before.place.split(":")[0]) == ("aten::neg_", 0, "test_device.py")
    assert (copy.direction, copy.bytes, copy.pinned, copy.stream) == ("download", 16, True, side.stream_id)
    assert before.precedes(copy) and copy.precedes(after) and not copy.overlaps(before)
    assert copy.overlaps(beside) and beside.overlaps(copy)
    assert [wait.why for wait in events.of(HostWait)] == ["Event.synchronize", "aten::_local_scalar_dense"]
    assert [(call.query_shape, call.is_causal) for call in events.of(Attention)] == [((1, 1, 2, 2), True)]


def test_the_trace_has_kernels_copies_and_waits_with_their_order(gpus):
    gpus.run(1, trace_a_program)


RACY_PROGRAM = """
import os, signal, torch
if os.environ.get("RANK") != "0":
    tensor = torch.zeros(1, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor.neg()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_race_in_a_commands_rank_fails_the_test_even_if_the_rank_is_killed(gpus, tmp_path):
    (tmp_path / "racy.py").write_text(RACY_PROGRAM)
    with pytest.raises(AssertionError, match=r"aten::neg \(racy.py:6\)"):
        gpus.run_command(*SHARDWISE, "run", "--nproc", 2, tmp_path / "racy.py")


def test_any_command_runs_on_the_emulator(gpus):
    program = RACY_PROGRAM.replace("os.kill(os.getpid(), signal.SIGKILL)", "")
    command = run(sys.executable, "-m", "tests.emulator", sys.executable, "-c", program, cwd=ROOT, preload=None)
    assert command.code == 1 and command.stderr.startswith("race: aten::neg")
