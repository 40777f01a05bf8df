"""Running transfers beside the computation. This is the only module that touches device streams.

Two waits make it safe. A comm stream waits for the current stream when an op is submitted, so the op sees every
earlier write and cannot overwrite a buffer that is still being read. That stream waits for the comm stream in
`Pending.wait`, and until then the `Pending` keeps the op's tensors alive, so the allocator cannot hand them out again.
Ops themselves allocate nothing on a device.

The allocator orders the reuse of memory only on the stream that allocated it. A model may have streams of its own, so
gathered weights are recorded on each stream that reads them (`Shared`), and gradients stay on one (`ComputeStream`).
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from itertools import pairwise
from typing import Any, Protocol

import torch

from shardwise.comm.activity import Work, activity

_MOST_MARKS = 20_000

AsyncOp = Iterator[None]
"""A generator that starts a transfer, yields while it is in flight, and finishes it when resumed."""


def finish(op: AsyncOp) -> None:
    """Run `op` to its end on the current stream."""
    for _ in op:
        pass


@cache  # `device.type` builds a string each time.
def stream_api(device: torch.device) -> Any:
    """The module that has `device`'s streams and events, or None if it has none."""
    return torch.cuda if device.type == "cuda" else None


def current_stream(device: torch.device) -> Any:
    """None on a device without streams."""
    api = stream_api(device)
    return api.current_stream(device) if api else None


class Pending(Protocol):
    def wait(self) -> None:
        """Order all later computation after the op."""

    def synchronize(self) -> None:
        """Block the calling thread until the op is done."""


class CommStream:
    """Ops submitted to one comm stream run in order, and overlap the computation."""

    def __init__(self, device: torch.device) -> None:
        self._api = stream_api(device)
        self._device = device
        self._stream = self._api.Stream(device, priority=-1) if self._api else None
        if self._stream is not None:
            self._stream.is_comm_stream = True

    def submit(self, op: AsyncOp, *, keep: Sequence[torch.Tensor | None], after: Any = None) -> Pending:
        """`keep` lists the tensors that the op touches and that nothing else is sure to keep alive.

        On a device with streams, `after` may be another comm stream's pending op, which must finish first.
        """
        if self._stream is None:
            return _HostPending(op)
        self._stream.wait_stream(self._api.current_stream(self._device))
        if after is not None:
            self._stream.wait_event(after.done)
        try:
            with self._stream:
                finish(op)
        except BaseException:  # As on an aborted communicator. What the op has launched may outlive its tensors.
            self._api.current_stream(self._device).wait_stream(self._stream)
            raise
        activity.last_transfer = self._device, (done := self._stream.record_event())
        return _StreamPending(self._api, self._device, done, keep)

    def synchronize(self) -> None:
        """Block the calling thread until the ops that have been waited for are really done."""
        if self._stream is not None:
            self._stream.record_event().synchronize()


class _HostPending:
    """On the CPU, the back end's own threads carry a started transfer."""

    def __init__(self, op: AsyncOp) -> None:
        self._op = op
        next(op, None)

    def wait(self) -> None:
        if timeline := activity.timeline:
            before = timeline.switch(Work.COMMUNICATION)
        finish(self._op)
        if timeline:
            timeline.switch(before)

    synchronize = wait


class _StreamPending:
    def __init__(self, api: Any, device: torch.device, done: Any, keep: Sequence[torch.Tensor | None]) -> None:
        self._api, self._device, self.done, self._keep = api, device, done, keep

    def wait(self) -> None:
        if timeline := activity.timeline:
            before = timeline.switch(Work.WAITING)
        self._api.current_stream(self._device).wait_event(self.done)
        if timeline:
            timeline.switch(before)
        self._keep = ()

    def synchronize(self) -> None:
        self.done.synchronize()
        self._keep = ()


class Shared:
    """What a pending op writes, for any number of streams to read."""

    def __init__(self, pending: Pending, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        self._pending, self._tensors, self._device = pending, tensors, device
        self._owner = current_stream(device)
        self._readers: list[Any] = []

    def is_readable(self) -> bool:
        """Whether the current stream has waited."""
        return current_stream(self._device) in self._readers

    def wait(self) -> None:
        """Order the current stream after the op, and keep the memory from reuse while that stream may read it."""
        stream = current_stream(self._device)
        if stream not in self._readers:
            self._readers.append(stream)
            self._pending.wait()
            for tensor in self._tensors if stream != self._owner else ():
                tensor.record_stream(stream)


class ComputeStream:
    """The stream of a model's training loop. Its weights are updated there, and its gradients allocated and summed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, current_stream(device)

    def follow(self) -> None:
        """Make it the current stream. Call this only while no gradient is on its way."""
        self._stream = current_stream(self._device)

    def is_current(self) -> bool:
        return self._stream is None or self._stream == current_stream(self._device)

    def catch_up(self) -> None:
        """Order the current stream after all that this one has been given."""
        if not self.is_current():
            current_stream(self._device).wait_stream(self._stream)

    def entered(self) -> AbstractContextManager[None]:
        """Work in this context allocates on this stream, and is ordered as if it ran on the current one."""
        return nullcontext() if self.is_current() else self._visit(current_stream(self._device))

    @contextmanager
    def _visit(self, visitor: Any) -> Iterator[None]:
        self._stream.wait_stream(visitor)
        try:
            with stream_api(self._device).stream(self._stream):
                yield
        finally:
            visitor.wait_stream(self._stream)


def written_event(device: torch.device) -> Any:
    """An event after all that the current stream has been given so far, for a `ReaderStream`. None on the CPU."""
    return None if (stream := current_stream(device)) is None else (device, stream.record_event())


class ReaderStream:
    """For a thread that reads what the training loop has written, and waits for nothing that the loop gave it later."""

    def __init__(self) -> None:
        self._stream: Any = None

    def after(self, written: Any) -> AbstractContextManager[Any]:
        """The host waits too, as what was written may be host memory that the device copies to."""
        if written is None:
            return nullcontext()
        device, event = written
        if self._stream is None:
            self._stream = stream_api(device).Stream(device, priority=-1)
            self._stream.is_comm_stream = True
        event.synchronize()
        return self._stream


class Stopwatch:
    """Times the work that a device is given from now until `stop`, however far ahead of the device the host is."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, stream_api(device)
        self._start = self._end = self._now()

    def stop(self) -> None:
        self._end = self._now()

    def seconds(self) -> float:
        """Blocks until that work is done."""
        if self._api is None:
            return self._end - self._start
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000

    def _now(self) -> Any:
        if self._api is None:
            return time.perf_counter()
        return current_stream(self._device).record_event(self._api.Event(enable_timing=True))


class Timeline:
    """Shares out the time of the current stream, or of the host, among kinds of work. The host never waits for it.

    A wait of the host's counts only for as long as it leaves the stream idle.
    """

    def __init__(self, device: torch.device) -> None:
        self._api, self._stream = stream_api(device), current_stream(device)
        self._marks: list[tuple[Work, Any]] = []
        self._work = Work.DATA
        self.switch(Work.DATA)

    def switch(self, work: Work) -> Work:
        before, self._work = self._work, work
        if len(self._marks) < _MOST_MARKS:
            now = self._stream.record_event(self._api.Event(enable_timing=True)) if self._api else time.perf_counter()
            self._marks.append((work, now))
        return before

    def is_done(self) -> bool:
        return self._api is None or self._marks[-1][1].query()

    def seconds(self) -> list[float] | None:
        """For each `Work`, up to the last switch, once that is done. None if there were too many switches to keep."""
        if len(self._marks) >= _MOST_MARKS:
            return None
        totals = [0.0] * len(Work)
        for (work, start), (_, end) in pairwise(self._marks):
            totals[work] += start.elapsed_time(end) / 1000 if self._api else end - start
        return totals


def is_transferring() -> bool:
    """Whether the newest op on a comm stream has yet to finish. From any thread."""
    if (last := activity.last_transfer) is None:
        return False
    device, done = last
    with stream_api(device).device(device):  # Or a new thread would make a context on device 0.
        return not done.query()


def on_switching_stream(callback: Callable[[], None]) -> None:
    """From now on, call `callback` whenever Python code has made a stream current, other than a comm stream's."""

    def watching(switch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @wraps(switch)
        def switched(stream: Any) -> Any:
            result = switch(stream)
            if not hasattr(stream, "is_comm_stream"):
                callback()
            return result

        return switched

    # `torch.cuda.stream` calls the first. `torch.Stream` itself is a C type, whose `with` cannot be watched.
    for owner, name in (
        (torch.cuda, "set_stream"),
        (torch.accelerator, "set_stream"),
        (torch.cuda.Stream, "__enter__"),
    ):
        setattr(owner, name, watching(getattr(owner, name)))


def drain(device: torch.device) -> None:
    """Block the calling thread until every stream of `device` is idle."""
    if api := stream_api(device):
        api.synchronize(device)


def download(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Pending:
    """Copy each `(host, source)` pair's source to the host.

    Call `wait` before a source changes, and `synchronize` before the host reads a copy.
    """

    def op() -> AsyncOp:
        with torch.no_grad():
            for host, source in pairs:
                host.copy_(source, non_blocking=True)
        yield

    device = next((source.device for _, source in pairs if source.device.type != "cpu"), torch.device("cpu"))
    return CommStream(device).submit(op(), keep=[source for _, source in pairs])
