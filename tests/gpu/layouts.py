"""Where the ranks of a GPU test run, and the delays that bring out a missing wait."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise.comm import CommStream, world
from shardwise.comm.communicators import Communicator

# About 5 ms: long enough for the host to launch a whole unit's work meanwhile.
_DELAY_CYCLES = 10_000_000


@dataclass(frozen=True)
class Layout:
    device_type: str
    backend: str
    size: int | None = None
    """None gives each test the number of ranks that it asks for."""

    def run(self, pool, wanted, function, *args):
        """Call `function(device, *args)` on each rank."""
        size = self.size or wanted
        if self.backend == "nccl" and size > torch.cuda.device_count():
            pytest.skip(f"NCCL needs a GPU for each of {size} ranks")
        return pool.run(size, _on_rank, self, function, args, backend=self.backend, deadline=240)


def _on_rank(layout, function, args):
    device = torch.device("cpu")
    if layout.device_type == "cuda":
        device = torch.device("cuda", dist.get_rank() if layout.backend == "nccl" else 0)
        torch.cuda.set_device(device)
    result = function(device, *args)
    communicators = [each for each in world().shared.values() if isinstance(each, Communicator)]
    assert {type(communicator._backend).__name__.lower() for communicator in communicators} == {
        f"processgroup{layout.backend}"
    }
    return result


def on_the_cpu(function, *args, **kwargs):
    """For `ranks.run`: a reference run, which takes this machine for one without GPUs."""
    with mock.patch("torch.cuda.is_available", return_value=False):
        return function(*args, **kwargs)


NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
NCCL_ALONE = Layout("cuda", "nccl", size=1)

_ON_NCCL = [
    pytest.param(NCCL_ALONE, id="nccl_alone", marks=NEEDS_GPU),
    pytest.param(Layout("cuda", "nccl"), id="nccl", marks=NEEDS_GPU),
]
_ON_GPUS = [pytest.param(Layout("cuda", "gloo"), id="ranks_share_a_gpu", marks=NEEDS_GPU), *_ON_NCCL]
# These keep the tests themselves working where there is no GPU.
_ON_CPUS = [
    pytest.param(Layout("cpu", "gloo"), id="cpu", marks=pytest.mark.slow),
    pytest.param(Layout("cpu", "gloo", size=1), id="cpu_alone", marks=pytest.mark.slow),
]
every_nccl_layout = pytest.mark.parametrize("layout", _ON_NCCL)
every_gpu_layout = pytest.mark.parametrize("layout", _ON_GPUS)
every_layout = pytest.mark.parametrize("layout", _ON_GPUS + _ON_CPUS)


@contextmanager
def delaying(slow, device):
    """Make the "compute" stream lag behind the comm streams, or the "comm streams" behind it."""
    delays = []

    def delay(*_):
        delays.append(slow)
        if device.type == "cuda":
            torch.cuda._sleep(_DELAY_CYCLES)

    def delay_both_passes(module, args, output):
        if isinstance(module, torch.nn.LayerNorm):  # Once in each block, before most of its weights are read.
            delay()
        elif isinstance(module, torch.nn.Linear) and output.requires_grad:
            output.register_hook(delay)

    def late(job):
        delay()
        yield from job

    submit = CommStream.submit
    with ExitStack() as stack:
        if slow == "comm streams":
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(
                CommStream, "submit", lambda comm_stream, job, **options: submit(comm_stream, late(job), **options)
            )
        else:
            stack.enter_context(register_module_forward_hook(delay_both_passes))
            stack.enter_context(register_optimizer_step_pre_hook(delay))
        yield
    assert delays
