"""A model of a CUDA device's streams, which finds races by vector clocks while the work really runs on the CPU.

Work on one stream is ordered. Work on two is ordered only by an event, or by the host having waited for one. Two
accesses to the same bytes that are not ordered, and not both reads, are a race, even if a GPU would seldom lose it.

The model grants no order that the program did not ask for: `item()` and blocking copies, which stall a real host, order
nothing here, so a schedule cannot pass by depending on them.
"""

import sys
import threading
import weakref
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_HERE = {str(Path(__file__).with_name(name)) for name in ("clocks.py", "communicators.py", "simulation.py")}
_TORCH = str(Path(torch.__file__).parent)
# These take a tensor for its shape or dtype alone.
_READ_NOTHING = {"_unsafe_view", "empty_like", "full_like", "ones_like", "zeros_like"}


class Stream:
    def __init__(self, device, name):
        self._device, self.name = device, name
        self.clock = {self: 0}
        """For each stream, how many of its operations are sure to end before this one's next starts."""

    def follow(self, clock):
        for stream, ticks in clock.items():
            self.clock[stream] = max(self.clock.get(stream, 0), ticks)

    def record_event(self):
        return Event(self._device, dict(self.clock))

    def wait_event(self, event):
        self.follow(event.clock)

    def wait_stream(self, other):
        self.follow(other.clock)


class Event:
    def __init__(self, device, clock):
        self._device, self.clock = device, clock

    def synchronize(self):
        self._device.host_waits_for(self)


class _Block:
    """One allocation, and the latest access of each stream to each range of it."""

    def __init__(self, owner, nbytes):
        self.owner, self.nbytes = owner, nbytes
        self.accesses = {}
        self.lent_to = set()


class Device(TorchDispatchMode):
    """Stands for `torch.cuda`. While it is entered, all memory is device memory except that which is pinned."""

    def __init__(self):
        super().__init__()
        self.races = []
        self.host, self.compute = Stream(self, "the host"), Stream(self, "the compute stream")
        self.side_streams = []
        self._current = self.compute
        self._blocks = {}
        self._thread = threading.get_ident()
        self._lock = threading.RLock()
        self._idle = threading.Event()

    def Stream(self, device=None, priority=0):
        self.side_streams.append(Stream(self, f"side stream {len(self.side_streams)}"))
        return self.side_streams[-1]

    def current_stream(self, device=None):
        return self._current

    def synchronize(self, device=None):
        for stream in (self.compute, *self.side_streams):
            stream.record_event().synchronize()

    @contextmanager
    def stream(self, stream):
        previous, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = previous

    # All threads share one host clock. That is sound because the device is as slow as it can be: another thread's wait
    # for it ends only when the main thread has nothing left to launch.

    def host_waits_for(self, event):
        if threading.get_ident() != self._thread:
            self._idle.wait()
        with self._lock:
            self.host.follow(event.clock)

    @contextmanager
    def main_thread_blocked(self):
        self._idle.set()
        try:
            yield
        finally:
            self._idle.clear()

    def __exit__(self, *error):
        self._idle.set()
        self._blocks.clear()
        return super().__exit__(*error)

    def launch(self, what, reads=(), writes=(), stream=None, *, blocking=False):
        """Record one operation. If it is `blocking`, it is the host that touches any pinned memory."""
        stream = stream or self._current
        with self._lock, torch._C.DisableTorchFunction():
            label = _label(what)
            stream.follow(self.host.clock)
            stream.clock[stream] += 1
            for tensors, is_write in ((reads, False), (writes, True)):
                for tensor in filter(torch.numel, tensors):
                    block, actor = self._block_of(tensor), stream
                    if blocking and block.owner is self.host:
                        actor = self.host
                        actor.clock[actor] += 1
                    access = (*_byte_range(tensor), is_write)
                    self._check(block, access, actor, actor.clock, label)
                    block.accesses.setdefault(actor, {})[access] = actor.clock[actor], label

    def record_stream(self, tensor, stream):
        """As `Tensor.record_stream`: once the memory is freed, the allocator itself waits for `stream`."""
        self._block_of(tensor).lent_to.add(stream)

    def is_pinned(self, tensor):
        block = self._blocks.get(tensor.untyped_storage()._cdata)
        return block is not None and block.owner is self.host

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        with torch._C.DisableTorchFunction():
            # Gloo's threads inherit the mode, and work on host memory.
            if func.is_view or threading.get_ident() != self._thread:
                return func(*args, **kwargs)
            owner = self.host if kwargs.pop("pin_memory", False) else self._current
            reads, writes = _operands(func, args, kwargs)
            for tensor in (*reads, *writes):
                self._block_of(tensor)
            result = func(*args, **kwargs)
            # A new block may be one that its stream is still using, so even `empty` counts as a write.
            for tensor in _tensors(result):
                if tensor.untyped_storage()._cdata not in self._blocks:
                    self._block_of(tensor, owner)
                    writes.append(tensor)
            name = func._opname
            is_async = name == "copy_" and (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
            reads = () if name in _READ_NOTHING or name.startswith("new_") else reads
            self.launch(name, reads, writes, blocking=not is_async)
        return result

    def _block_of(self, tensor, owner=None):
        storage = tensor.untyped_storage()
        if storage._cdata not in self._blocks:
            self._blocks[storage._cdata] = _Block(owner or self.compute, storage.nbytes())
            weakref.finalize(storage, self._free, storage._cdata)
        return self._blocks[storage._cdata]

    def _free(self, key):
        """The caching allocator may hand the block out again at once, to the next operation on its own stream."""
        with self._lock:
            block = self._blocks.pop(key, None)
            # The allocator of pinned memory waits for copies by itself.
            if block is not None and block.owner is not self.host and block.accesses.keys() - {block.owner}:
                reuse = Stream(self, "")
                for stream in (block.owner, self.host, *block.lent_to):
                    reuse.follow(stream.clock)
                self._check(block, (0, block.nbytes, True), block.owner, reuse.clock, _label("a free"))

    def _check(self, block, access, actor, clock, label):
        start, stop, is_write = access
        for other, earlier in block.accesses.items():
            if other is actor:
                continue
            for (their_start, their_stop, wrote), (tick, their_label) in earlier.items():
                low, high = max(start, their_start), min(stop, their_stop)
                if (is_write or wrote) and low < high and tick > clock.get(other, 0):
                    self.races.append(
                        f"{label} on {actor.name} may {'write' if is_write else 'read'} bytes [{low}, {high}) before "
                        f"{their_label} on {other.name} has {'written' if wrote else 'read'} them"
                    )


def _operands(func, args, kwargs):
    reads, writes = [], []
    for index, argument in enumerate(func._schema.arguments):
        if tensors := _tensors(args[index] if index < len(args) else kwargs.get(argument.name)):
            (writes if argument.alias_info and argument.alias_info.is_write else reads).extend(tensors)
    return reads, writes


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) and not value.is_meta and torch._C._has_storage(value) else []


def _byte_range(tensor):
    """From the first byte to the last, with any gaps."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.storage_offset() * tensor.itemsize, (tensor.storage_offset() + span) * tensor.itemsize


def _label(what):
    frame = sys._getframe(1)
    while frame.f_back and (frame.f_code.co_filename in _HERE or frame.f_code.co_filename.startswith(_TORCH)):
        frame = frame.f_back
    return f"{what} ({frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno})"
