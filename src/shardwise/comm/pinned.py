"""Pinned host memory, which a device can copy to and from while the host goes on.

torch's allocator rounds each size up to a power of two, and so can pin twice what is asked for. Here large blocks are
mapped at their own size and registered with the driver. That is slow, so a freed block is kept for the next request of
its size. A request that finds none unpins all idle blocks first, so they never add to the peak.
"""

import mmap
import weakref
from typing import NamedTuple

import torch

from shardwise.comm.streams import drain, stream_api
from shardwise.errors import ShardwiseError

_SMALLEST_BLOCK = 16 * mmap.PAGESIZE
"""From this size on, rounding up to whole pages wastes at most a sixteenth."""

_PORTABLE = 1
"""`cudaHostRegisterPortable`: the memory counts as pinned for every device."""


class _Block(NamedTuple):
    memory: mmap.mmap
    address: int
    device: torch.device


_idle: list[_Block] = []
"""Blocks that no tensor views. The garbage collector appends to it, on any thread."""


def host_empty(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory for long-lived state that `device` copies to or from. Getting it may wait for the device."""
    nbytes = numel * dtype.itemsize
    if stream_api(device) is None or nbytes < _SMALLEST_BLOCK or torch.cuda.cudart() is None:
        return host_scratch(numel, dtype, device)
    size = nbytes + -nbytes % mmap.PAGESIZE
    block = _reuse(size, device) or _pin(size, device)
    view = memoryview(block.memory)  # The tensor's storage keeps this alive, and nothing else does.
    weakref.finalize(view, _idle.append, block)
    return torch.frombuffer(view, dtype=dtype, count=numel)


def host_scratch(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The same from torch's allocator, which never waits for the device. It is for small buffers of one step."""
    return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=stream_api(device) is not None)


def unpin_idle() -> None:
    while _idle:
        block = _idle.pop()
        drain(block.device)  # Its last user's copies may still be running.
        torch.cuda.cudart().cudaHostUnregister(block.address)


def _reuse(size: int, device: torch.device) -> _Block | None:
    for block in _idle:
        if len(block.memory) == size:
            _idle.remove(block)
            drain(block.device)  # Its last user's copies may still be running.
            return block._replace(device=device)
    return None


def _pin(size: int, device: torch.device) -> _Block:
    unpin_idle()
    memory = mmap.mmap(-1, size)  # Shared, so that forking a data loader's workers does not copy it.
    address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
    if error := int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)):
        raise ShardwiseError(
            f"Could not pin {size / 2**20:,.0f} MiB of host memory (CUDA error {error}), for offloaded state or a "
            "background save. Give the job more host memory, or use more hosts."
        )
    return _Block(memory, address, device)
