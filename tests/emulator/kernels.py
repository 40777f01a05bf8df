"""Kernels written in Python, to stand in for those that only CUDA has."""

import ctypes

from tests.emulator.native import lasting, lib
from tests.emulator.tracing import Kernel, record


def _extent(tensor):
    """The number of elements from the first to the last, with any gaps."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def on_host(tensor):
    """A CPU tensor on a device tensor's memory, which the caller must keep alive. No check sees what is done to it."""
    import torch

    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    memory = (ctypes.c_char * (_extent(tensor) * tensor.itemsize)).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


def launch(name, reads, writes):
    lib.launch(lasting(name))
    for tensors, is_written in ((reads, False), (writes, True)):
        for tensor in tensors:
            if tensor.numel():
                lib.touch(tensor.data_ptr(), _extent(tensor) * tensor.itemsize, is_written)


def kernel(name, *, reads=(), writes=()):
    """Put a kernel that touches these tensors on the current stream. The caller does its work, through `on_host`."""
    if not all(tensor.is_cuda for tensor in (*reads, *writes)):
        raise ValueError(f"{name} got a pointer that the device cannot access (a CPU tensor?)")
    launch(name, reads, writes)
    record(Kernel, name)
