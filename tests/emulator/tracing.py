"""A record of what the device is asked to do, in the order that the host asks."""

import threading
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_int64
from dataclasses import dataclass, field

from tests.emulator import native
from tests.emulator.native import lib


@dataclass(frozen=True, kw_only=True)
class Event:
    place: str = field(default_factory=native.place)
    """The file and line that asked for it."""
    thread: str = field(default_factory=lambda: threading.current_thread().name, repr=False)


@dataclass(frozen=True, kw_only=True)
class Operation(Event):
    """An event that runs on a stream."""

    stream: int = field(default_factory=lambda: lib.current_stream())
    """As `Stream.stream_id`. The default stream is 0."""
    clock: tuple = field(default_factory=lambda: native.clock(lib.current_stream()), repr=False)

    def precedes(self, other):
        """Whether this is sure to end before `other` starts."""
        return self is not other and self.clock[self.stream] <= other.clock[self.stream]

    def overlaps(self, other):
        """Whether the two may run side by side."""
        return self is not other and not self.precedes(other) and not other.precedes(self)


@dataclass(frozen=True)
class Kernel(Operation):
    name: str
    """Such as "aten::mm". A copy within the device is the kernel "aten::copy_"."""


@dataclass(frozen=True)
class Copy(Operation):
    direction: str
    """Either "upload" or "download"."""
    bytes: int
    pinned: bool


@dataclass(frozen=True)
class Collective(Operation):
    kind: str
    """As torch.distributed's function is named: "all_gather", "reduce_scatter", "all_reduce", "send" and so on."""
    bytes: int
    """Of the larger of this rank's input and output, so the whole buffer of a gather or a reduce-scatter."""
    dtype: object
    group_size: int


@dataclass(frozen=True)
class HostWait(Event):
    why: str
    """Such as "Event.synchronize", "download" (a blocking one) or "aten::_local_scalar_dense" (`item()`)."""


@dataclass(frozen=True)
class Connection(Event):
    """A NCCL communicator starts."""

    group_size: int
    blocking: bool


@dataclass(frozen=True)
class Pinning(Event):
    """Host memory is pinned. A block from the allocator's cache is not an event."""

    call: str
    """Either "cudaHostAlloc" or "cudaHostRegister"."""
    bytes: int


@dataclass(frozen=True)
class Attention(Event):
    """A call of `scaled_dot_product_attention`."""

    query_shape: tuple
    key_shape: tuple
    dtype: object
    has_mask: bool
    is_causal: bool
    may_use_cudnn: bool


class Trace(list):
    def of(self, *kinds):
        return [event for event in self if isinstance(event, kinds)]


_traces = []


@contextmanager
def trace():
    """Yields a `Trace` that grows with the events of all threads."""
    _traces.append(Trace())
    lib.set_observe(_observe)
    try:
        yield _traces[-1]
    finally:
        _traces.pop()
        if not _traces:
            lib.set_observe(None)


def record(kind, *fields):
    """Add `kind(*fields)` to any traces. For an `Operation`, call this right after its launch."""
    if _traces:
        event = kind(*fields)
        for events in _traces:
            events.append(event)


@CFUNCTYPE(None, c_int, c_char_p, c_int64, c_bool)
def _observe(observation, name, size, pinned):
    name = name.decode()
    # In the order of `Observation` in csrc/clocks.h.
    record(*((Kernel, name), (Copy, name, size, pinned), (HostWait, name), (Pinning, name, size))[observation])
