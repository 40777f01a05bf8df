"""Gloo on device tensors, as when ranks share a GPU. It copies them through the host, on a stream of its own."""

import torch
import torch.distributed as dist

from tests.emulator.collectives import Collectives
from tests.emulator.groups import on_own_stream

_allgather = dist.ProcessGroupGloo.allgather


class _Staged(Collectives):
    def __init__(self, gloo):
        self._gloo, self.rank, self.size = gloo, gloo.rank, gloo.size

    def _run(self, call, options):
        failure = None
        try:
            call.finish(self._exchange(call.message()))
        except RuntimeError as error:
            failure = error
        with on_own_stream(torch.cuda.Stream(priority=-1), call.tensors, failure) as work:
            call.launch("gloo", self.size())
        return work

    def _exchange(self, message):
        lengths = [int.from_bytes(length) for length in self._gather(len(message).to_bytes(8))]
        return self._gather(message.ljust(max(lengths), b"\0"))  # Unpickling stops before the padding.

    def _gather(self, message):
        own = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        every = [torch.empty_like(own) for _ in range(self.size())]
        _allgather(self._gloo, [every], [own]).wait()
        return [each.numpy().tobytes() for each in every]


def _is_on_device(value):
    return any(map(_is_on_device, value)) if isinstance(value, list) else getattr(value, "is_cuda", False)


def _stage(name):
    on_host = getattr(dist.ProcessGroupGloo, name)

    def collective(gloo, *args, **kwargs):
        if _is_on_device(list(args)):
            return getattr(_Staged(gloo), name)(*args, **kwargs)
        return on_host(gloo, *args, **kwargs)

    setattr(dist.ProcessGroupGloo, name, collective)


def install():
    for name in vars(Collectives):
        if not name.startswith("__") and hasattr(dist.ProcessGroupGloo, name):
            _stage(name)
