"""With one side of every overlap held back, training on a GPU still gives what one process does."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch

from tests.gpu.layouts import NCCL_ALONE, NEEDS_GPU, delaying, every_layout
from tests.streams.scenarios import SCENARIOS
from tests.streams.waits import all_waits, without


def compare(device, name, slow, folder):
    torch.testing.assert_close(*SCENARIOS[name].run(device, folder, partial(delaying, slow, device)))


@every_layout
@pytest.mark.parametrize("slow", ["compute", "lanes"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_parity_under_delays(ranks, layout, name, slow, tmp_path):
    if layout.size == 1 and "mesh" in SCENARIOS[name].options:
        pytest.skip("a 2-D mesh needs several ranks")
    layout.run(ranks, SCENARIOS[name].ranks, compare, name, slow, tmp_path)


def compare_without(device, wait, slow, folder):
    @contextmanager
    def around():
        with without(wait) as reached, delaying(slow, device):
            yield
        assert wait in reached

    # Loading a kernel for the first time stalls the device, which would hide the race.
    compare(device, "steps-full", slow, folder)
    results = SCENARIOS["steps-full"].run(device, folder, around)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("call", "slow"),
    [pytest.param("wait_stream", "compute", marks=NEEDS_GPU), pytest.param("wait_event", "lanes", marks=NEEDS_GPU)],
)
def test_the_delays_bring_out_a_missing_wait(ranks, call, slow, tmp_path):
    (wait,) = [wait for wait in all_waits() if wait.startswith("comm.streams.") and f".{call}(" in wait]
    NCCL_ALONE.run(ranks, 1, compare_without, wait, slow, tmp_path)
