"""Keeping the inputs of recomputed units in host memory, from their forward until backward comes back to them."""

import weakref

import torch
from torch import Tensor

from shardwise.comm import AsyncOp, CommStream, Pending, host_scratch


class InputOffloader:
    """One for each model. A download overlaps its own unit's forward, and an upload the backward of the unit after.

    Both go on one stream, so an upload comes after its download. At most one of each is in flight.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = CommStream(device)
        self._in_flight: Pending | None = None
        self._newest: weakref.ref[OffloadedInput] | None = None

    def offload(self, tensor: Tensor) -> "OffloadedInput":
        saved = OffloadedInput(self, tensor, self._newest)
        self._newest = weakref.ref(saved)
        return saved

    def copy(self, target: Tensor, source: Tensor) -> None:
        def operation() -> AsyncOp:
            target.copy_(source, non_blocking=True)
            yield

        self.wait()
        self._in_flight = self._stream.submit(operation(), keep=[target, source])

    def wait(self) -> None:
        if self._in_flight is not None:
            self._in_flight.wait()
            self._in_flight = None


class OffloadedInput:
    def __init__(
        self, offloader: InputOffloader, tensor: Tensor, earlier: "weakref.ref[OffloadedInput] | None"
    ) -> None:
        self._offloader, self._earlier, self._requires_grad = offloader, earlier, tensor.requires_grad
        # With the same strides, recomputation picks the same kernels.
        strides = torch.empty_like(tensor, device="meta").stride()
        self._host = host_scratch(tensor.numel(), tensor.dtype, tensor.device).as_strided(tensor.shape, strides)
        self._uploaded: Tensor | None = None
        offloader.copy(self._host, tensor.detach())

    def load(self) -> Tensor:
        tensor = self._upload()
        self._offloader.wait()
        self._uploaded = None
        if earlier := self._earlier and self._earlier():
            earlier._upload()
        return tensor.requires_grad_(self._requires_grad)

    def _upload(self) -> Tensor:
        if self._uploaded is None:
            self._uploaded = torch.empty_like(self._host, device=self._offloader.device)
            self._offloader.copy(self._uploaded, self._host)
        return self._uploaded
