"""Saves that run while training goes on: the copy that keeps later steps out, the thread, and its failures."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch
from torch import nn

from shardwise.checkpoint.live.collect import LiveRange
from shardwise.checkpoint.schema.contents import Key, Part
from shardwise.comm import download, host_empty
from shardwise.engine import kept_for, register_reader
from shardwise.errors import CheckpointError
from shardwise.object_store import AnyPath

_ALIGNMENT = 64
_logger = logging.getLogger("shardwise")


class Snapshot:
    """A copy of the sources in host memory, as they are now, although most of it is made later.

    What may change at any time is copied at once. Sharded weights and optimizer state are copied beside the next
    forward and backward, on a side stream or by `complete`, and the next update waits for that.
    """

    def __init__(self, owner: nn.Module, sources: list[LiveRange]) -> None:
        room = iter(_host_copies(owner, [live for source in sources for live in source.tensors]))
        self.parts: list[Part] = []
        self._on_host: list[tuple[torch.Tensor, torch.Tensor, int, Key]] = []
        on_device = []
        for source in sources:
            copies = tuple(next(room) for _ in source.tensors)
            self.parts.append(source._replace(tensors=copies, guard=None).part())
            for host, live in zip(copies, source.tensors, strict=True):
                if source.guard is None:
                    host.copy_(live)
                elif live.is_cpu:
                    self._on_host.append((host, live, live._version, source.key))
                else:
                    on_device.append((host, live))
        self._download = pending = download(on_device) if on_device else None
        self._copied = copied = threading.Event()

        def hold_update() -> None:
            # Refers to neither the snapshot nor its sources: the model keeps this until its next update.
            if pending is not None:
                pending.wait()
            copied.wait()

        for guard in {source.guard for source in sources if source.guard is not None}:
            register_reader(guard, hold_update)

    def complete(self) -> None:
        """Called by the thread that saves."""
        try:
            for host, live, version, key in self._on_host:
                host.copy_(live)
                if live._version != version:
                    raise CheckpointError(
                        f"{key} was changed in place while it was being copied for a background save. Wait for "
                        "the save's result first, or make the change in an optimizer or gathered(writeback=True)."
                    )
        finally:
            self.abandon()
        if self._download is not None:
            self._download.synchronize()

    def abandon(self) -> None:
        self._on_host = []
        self._copied.set()


def _host_copies(owner: nn.Module, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    # Fresh host memory costs more to fault in, or to pin, than to fill. So a model keeps its buffer for as long as it
    # lives. One is enough, as a save waits for the one before it.
    kept = kept_for(owner)
    if "staging" not in kept or kept["staging"].numel() < sum(sizes):
        kept.pop("staging", None)
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
        with torch.inference_mode(False):
            kept["staging"] = host_empty(sum(sizes), torch.uint8, device)
    regions = kept["staging"][: sum(sizes)].split(sizes)
    return [region[: tensor.nbytes].view(tensor.dtype) for region, tensor in zip(regions, tensors, strict=True)]


class SaveFuture(Future[None]):
    """A future that knows whether its failure has been seen. It cannot be cancelled, as other ranks depend on it."""

    def __init__(self, folder: AnyPath, work: Callable[[], None]) -> None:
        super().__init__()
        self._folder = folder
        self._seen = False
        self.logs_failure = True
        self.set_running_or_notify_cancel()
        # Not a daemon: a process that ends first finishes its save.
        threading.Thread(target=self._run, args=(work,), name="shardwise-save", daemon=False).start()
        _unfinished.append(self)

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._seen = True
        return error

    def unseen_failure(self) -> str | None:
        """Wait for the save to end."""
        error = super().exception()
        return None if error is None or self._seen else f"The background save to {self._folder} failed: {error}"

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            if self.logs_failure:
                _logger.error("The background save to %s failed: %s", self._folder, error)
            self.set_exception(error)
        else:
            self.set_result(None)


_unfinished: list[SaveFuture] = []


def finish_earlier_saves() -> None:
    """Wait for this process's background save, and raise its failure unless its future has already given it."""
    while _unfinished:
        failure = _unfinished[0].unseen_failure()
        del _unfinished[0]
        if failure:
            raise CheckpointError(f"{failure} (This call only reports that, and did nothing else.)")


@atexit.register
def _fail_at_exit() -> None:
    for future in _unfinished:
        if failure := future.unseen_failure():
            print(f"shardwise: {failure}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            logging.shutdown()
            os._exit(1)  # An exception or sys.exit in an exit handler would leave the status at 0.


os.register_at_fork(after_in_child=_unfinished.clear)
