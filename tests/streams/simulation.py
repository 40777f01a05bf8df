"""Makes Shardwise take its CUDA paths on a CPU rank, with the models in place of the device and its communicators."""

import gc
import sys
from concurrent.futures import Future
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import shardwise.checkpoint  # noqa: F401 (Every module that is to be patched must be loaded.)
from shardwise.comm import links, mesh, streams
from tests.streams.clocks import Device
from tests.streams.communicators import Gloo, Nccl


@contextmanager
def simulated_gpu(backend="nccl"):
    """Yields the `Device`. Shard with `device="cpu"` inside, on ranks that have not sharded before."""
    device = Device()
    # A collection at some odd moment would make frees, and so the verdict, differ from run to run.
    gc.disable()
    try:
        with pytest.MonkeyPatch.context() as patch, device:
            _replace_streams(patch, device)
            opened = _replace_communicators(patch, device, backend)
            _watch_host(patch, device)
            yield device
            gc.collect(0)
            for link in opened if backend == "nccl" else ():
                link.close()
    finally:
        gc.enable()


def _replace_streams(patch, device):
    real = streams.stream_api
    for name, module in list(sys.modules.items()):
        if name.startswith("shardwise.") and vars(module).get("stream_api") is real:
            patch.setattr(module, "stream_api", lambda _: device)

    def is_cpu(tensor):
        if not sys._getframe(1).f_globals["__name__"].startswith("shardwise."):
            return True
        with torch._C.DisableTorchFunction():
            return device.is_pinned(tensor)

    patch.setattr(torch.Tensor, "is_cpu", property(is_cpu), raising=False)


def _replace_communicators(patch, device, backend):
    opened = []

    def open_link(team, ranks, purpose, on, *, nccl):
        def connect(*_):
            return (Nccl if backend == "nccl" else Gloo)(device, ranks, f"the {purpose} link of {list(ranks)}")

        connect.Options = Nccl.Options
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(dist, "ProcessGroupNCCL", connect, raising=False)
            inner.setattr(links, "open_gloo", connect)
            opened.append(links.open_link(team, ranks, purpose, on, nccl=backend == "nccl"))
        return opened[-1]

    patch.setattr(mesh, "open_link", open_link)
    return opened


def _watch_host(patch, device):
    """What the dispatcher does not see: the host reading memory in place, and waiting for a background thread."""

    def reading(export):
        def read(tensor, *args, **kwargs):
            if device.is_pinned(tensor):
                device.launch("a read", [tensor], stream=device.host)
            return export(tensor, *args, **kwargs)

        return read

    for name in ("numpy", "__dlpack__"):
        patch.setattr(torch.Tensor, name, reading(getattr(torch.Tensor, name)))
    for name in ("result", "exception"):
        patch.setattr(Future, name, device.main_thread_blocked()(getattr(Future, name)))
