"""Running transfers beside the computation. This is the only module that touches device streams.

Two waits make it safe. A lane waits for the compute stream when a job is submitted, so the job sees every earlier
write and cannot overwrite a buffer that is still being read. The compute stream waits for the lane in `Pending.wait`,
and until then the `Pending` keeps the job's tensors alive, so the allocator (whose stream is the compute stream)
cannot hand them out again. Jobs themselves allocate nothing on a device.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch

Job = Iterator[None]
"""A generator that starts a transfer, yields while it is in flight, and finishes it when resumed."""


def finish(job: Job) -> None:
    """Run `job` to its end on the current stream."""
    for _ in job:
        pass


def stream_api(device: torch.device) -> Any:
    """The module that has `device`'s streams and events, or None if it has none."""
    return torch.cuda if device.type == "cuda" else None


def current_stream(device: torch.device) -> object:
    """For comparing. It is None on a device without streams."""
    api = stream_api(device)
    return api.current_stream(device) if api else None


class Pending(Protocol):
    def wait(self) -> None:
        """Order all later computation after the job."""

    def synchronize(self) -> None:
        """Block the calling thread until the job is done."""


class Lane:
    """Jobs submitted to one lane run in order, and overlap the computation."""

    def __init__(self, device: torch.device) -> None:
        self._api = stream_api(device)
        self._device = device
        self._stream = self._api.Stream(device, priority=-1) if self._api else None

    def submit(self, job: Job, *, keep: Sequence[torch.Tensor]) -> Pending:
        """`keep` lists the tensors that the job touches and that nothing else is sure to keep alive."""
        if self._stream is None:
            return _HostPending(job)
        self._stream.wait_stream(self._api.current_stream(self._device))
        with self._api.stream(self._stream):
            finish(job)
        return _StreamPending(self._api, self._device, self._stream.record_event(), keep)

    def synchronize(self) -> None:
        """Block the calling thread until the jobs that have been waited for are really done."""
        if self._stream is not None:
            self._stream.record_event().synchronize()


class _HostPending:
    """On the CPU, the back end's own threads carry a started transfer."""

    def __init__(self, job: Job) -> None:
        self._job = job
        next(job, None)

    def wait(self) -> None:
        finish(self._job)

    synchronize = wait


class _StreamPending:
    def __init__(self, api: Any, device: torch.device, done: Any, keep: Sequence[torch.Tensor]) -> None:
        self._api, self._device, self._done, self._keep = api, device, done, keep

    def wait(self) -> None:
        self._api.current_stream(self._device).wait_event(self._done)
        self._keep = ()

    def synchronize(self) -> None:
        self._done.synchronize()
        self._keep = ()


def drain(device: torch.device) -> None:
    """Block the calling thread until every stream of `device` is idle."""
    if api := stream_api(device):
        api.synchronize(device)


def host_empty(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory that `device` can copy to without blocking."""
    return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=stream_api(device) is not None)


def download(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Pending:
    """Copy each `(host, source)` pair's source to the host.

    Call `wait` before a source changes, and `synchronize` before the host reads a copy.
    """

    def job() -> Job:
        with torch.no_grad():
            for host, source in pairs:
                host.copy_(source, non_blocking=True)
        yield

    device = next((source.device for _, source in pairs if source.device.type != "cpu"), torch.device("cpu"))
    return Lane(device).submit(job(), keep=[source for _, source in pairs])
