"""Models of NCCL, and of gloo on a GPU. Data really travels between the ranks; the device is told what was touched.

A NCCL kernel spins until its peers have launched theirs, and may keep a rank's later kernels from starting, whichever
stream and communicator they are on. So here a rank stays in each collective until every member has come to that same
one. A program that gets through this cannot deadlock, however the kernels are scheduled.
"""

import json
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

_HEADER_BYTES = 256
_TAG = 7


class Deadlock(BaseException):
    """Not an `Exception`, so that the code under test cannot take it for an error to share with the other ranks."""


class Nccl:
    """`ranks` are the members' job ranks. `name` tells their communicators apart."""

    def __init__(self, device, ranks, name, patience=60):
        self._device, self._ranks, self._name = device, list(ranks), name
        self._patience = timedelta(seconds=patience)
        self._index = self._ranks.index(dist.get_rank())
        self._launched = {}

    @staticmethod
    def Options():
        return SimpleNamespace()

    def _allgather_base(self, whole, own, options):
        pieces = whole.chunk(len(self._ranks))
        # In place, a rank's own piece keeps its bytes.
        writes = [piece for piece in pieces if piece.data_ptr() != own.data_ptr()]
        return self._collect("all-gather", own, whole, torch.cat, options, writes)

    def _reduce_scatter_base(self, out, whole, options):
        size = len(self._ranks)
        return self._collect("reduce-scatter", whole, out, lambda all: sum(all).chunk(size)[self._index], options)

    def allreduce(self, tensors, options):
        merge = torch.amax if options.reduceOp == dist.ReduceOp.MAX else torch.sum
        return self._collect("all-reduce", tensors[0], tensors[0], lambda all: merge(torch.stack(all), 0), options)

    def broadcast(self, tensors, options):
        return self._collect("broadcast", tensors[0], tensors[0], lambda all: all[options.rootRank], options)

    def abort(self):
        if any(ticks > self._device.host.clock.get(stream, 0) for stream, ticks in self._launched.items()):
            self._device.races.append(f"{self._name} may be aborted before its peers have their data")

    def _collect(self, kind, source, target, merge, options, writes=None):
        assert source.is_contiguous() and target.is_contiguous(), f"{kind} needs contiguous tensors"
        with _disable_current_modes():
            self._meet(f"{kind} of {source.numel()} {source.dtype} on {self._name}")
            # A kernel's write does not count a version.
            target.data.copy_(merge(self._trade(source)))
        return self._enqueue(kind, [source], [target] if writes is None else writes, options)

    def _enqueue(self, kind, reads, writes, options):
        assert not options.asyncOp, "only collectives on the current stream are modelled"
        self._device.launch(kind, reads, writes)
        stream = self._device.current_stream()
        self._launched[stream] = stream.clock[stream]

    def _meet(self, call):
        header = torch.frombuffer(bytearray(json.dumps(call).ljust(_HEADER_BYTES).encode()), dtype=torch.uint8)
        try:
            calls = [json.loads(bytes(theirs.tolist())) for theirs in self._trade(header)]
        except RuntimeError as error:
            raise Deadlock(f"Rank {dist.get_rank()} is stuck in the {call}, which a peer never started.") from error
        if len(set(calls)) > 1:
            raise Deadlock(
                f"The ranks are stuck in different collectives: {dict(zip(self._ranks, calls, strict=True))}"
            )

    def _trade(self, own):
        """Every member's `own`. All communicators share one ordered channel between each two ranks."""
        every = [own if rank == dist.get_rank() else torch.empty_like(own) for rank in self._ranks]
        peers = [(rank, theirs) for rank, theirs in zip(self._ranks, every, strict=True) if theirs is not own]
        works = [dist.group.WORLD.recv([theirs], rank, _TAG) for rank, theirs in peers]
        works += [dist.group.WORLD.send([own], rank, _TAG) for rank, _ in peers]
        for work in works:
            work.wait(self._patience)
        return every


class Gloo(Nccl):
    """It copies on a stream of its own, which follows the current one. Waiting makes the current one follow that."""

    def _enqueue(self, kind, reads, writes, options):
        device, stream = self._device, self._device.Stream()
        stream.wait_stream(device.current_stream())
        device.launch(kind, reads, writes, stream)
        for tensor in (*reads, *writes):
            device.record_stream(tensor, stream)
        return SimpleNamespace(wait=lambda timeout: device.current_stream().wait_stream(stream))
