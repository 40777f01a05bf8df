"""What the engine says of the training loop: its phase and its step, and the working time of some steps."""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from itertools import islice
from threading import get_ident
from typing import Any

import torch

from shardwise.comm.activity import Work, activity
from shardwise.comm.streams import Timeline
from shardwise.diagnosis.slow import WINDOW, Sample

TIMED_EVERY = 7
"""Timing a step costs two events for each wait. The number is prime, so as not to beat with a script's own periods."""
_DEEPEST_INPUT = 3
_MOST_INPUTS = 256


class Recorder:
    """Only the training loop calls it. Other threads read its attributes."""

    def __init__(self) -> None:
        self.is_on = False
        self.step = 0
        """How many are done. A loop that has resumed may set it."""
        self.phase = "setup"
        self.device_bytes = 0
        self.thread = 0
        """The one whose step is being timed."""
        self.restart()

    def restart(self) -> None:
        """Where all ranks are at one point, so that they time the same steps from now on."""
        self.samples: tuple[Sample, ...] = ()
        self._count = 0
        self._timeline: Timeline | None = None
        self._unread: deque[tuple[int, Timeline, list[float]]] = deque(maxlen=2)
        self._inputs = [0.0, 0.0, 0.0]
        self._leader: int | None = None
        self._others: set[int] = set()
        activity.timeline = activity.last_transfer = None

    def enter(self, phase: str) -> None:
        self.phase = phase
        activity.moves += 1
        if activity.timeline is not None:
            activity.timeline.switch(Work.DATA if phase == "data" else Work.COMPUTE)

    def note_inputs(self, inputs: Any) -> None:
        """Those of an outermost forward in a timed step."""
        self._inputs[0] += 1
        with suppress(Exception):  # This runs the methods of the user's classes, and must never end a job.
            for tensor in _tensors_in(inputs, _DEEPEST_INPUT):
                length = tensor.size(1) if tensor.dim() > 1 and not tensor.is_nested else 1
                self._inputs[1] += tensor.numel()
                self._inputs[2] += tensor.numel() * length

    def end_update(self, optimizer: object, device: torch.device) -> None:
        """Of several optimizers that take turns, one ends the steps."""
        self.enter("data")
        if self._leader not in (None, id(optimizer)) and id(optimizer) not in self._others:
            self._others.add(id(optimizer))
            return
        self._leader, self._others = id(optimizer), set()
        self.step += 1
        if self.is_on:
            self._end_step(device)

    def _end_step(self, device: torch.device) -> None:
        if self._timeline is not None:
            self._timeline.switch(Work.DATA)
            self._unread.append((self._count, self._timeline, self._inputs))
        while self._unread and self._unread[0][1].is_done():
            number, timeline, inputs = self._unread.popleft()
            if seconds := timeline.seconds():
                self.samples = (*self.samples[-WINDOW - 1 :], Sample(number, *seconds[: Work.WAITING], *inputs))
        if self._count % TIMED_EVERY == 0 and device.type == "cuda":
            # Here, since another thread would wait for the allocator's lock, with the GIL, when the device hangs.
            self.device_bytes = torch.cuda.max_memory_allocated(device)
        self._count += 1
        if self._count % TIMED_EVERY == 0:
            self.thread = get_ident()
        self._inputs = [0.0, 0.0, 0.0]
        activity.timeline = self._timeline = Timeline(device) if self._count % TIMED_EVERY == 0 else None


def _tensors_in(value: Any, depth: int) -> Iterable[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if not isinstance(value, torch.nn.Parameter):
            yield value
    elif depth:
        for member in islice(_members_of(value), _MOST_INPUTS):
            yield from _tensors_in(member, depth - 1)


def _members_of(value: Any) -> Iterable[Any]:
    """By its type, as a batch's `__getattr__` may raise anything for a name that it lacks."""
    if issubclass(kind := type(value), Mapping):
        return value.values()
    if issubclass(kind, list | tuple):
        return value
    return [getattr(value, field.name, None) for field in fields(kind)] if is_dataclass(kind) else ()


recorder = Recorder()
