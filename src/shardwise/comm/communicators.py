"""Collectives on flat device buffers. Each is an `AsyncOp`, which a comm stream overlaps or `finish` runs at once."""

import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions

from shardwise.comm.abort import track
from shardwise.comm.buffers import BufferPool
from shardwise.comm.host_group import HostGroup, open_gloo
from shardwise.comm.streams import AsyncOp, drain, finish, stream_api


class Communicator:
    """A back end's own collectives among some ranks. Ranks must start its ops in one order."""

    widens = False
    """Whether `reduce_scatter` can send a narrow `whole`, and add in the dtype of a wider `out`."""
    _on_device = False
    """Whether the host waits for ops on device tensors."""

    def __init__(self, backend: Any, host_group: HostGroup, rank: int, size: int, *, on_stream: bool) -> None:
        self.rank, self.size = rank, size
        self._backend, self._host_group, self._on_stream = backend, host_group, on_stream

    def all_gather(self, whole: torch.Tensor, what: str) -> AsyncOp:
        """Fill `whole` in place from each rank's own piece of it."""
        whole = whole.view(torch.uint8)
        own, options = whole.view(self.size, -1)[self.rank], self._options(AllgatherOptions)
        return self._run(what, lambda: [self._backend._allgather_base(whole, own, options)])

    def reduce_scatter(self, out: torch.Tensor, whole: torch.Tensor, what: str) -> AsyncOp:
        """Write the sum of all ranks' copies of this rank's piece of `whole` to `out`. `whole` may be overwritten."""
        options = self._options(dist.ReduceScatterOptions)
        return self._run(what, lambda: [self._backend._reduce_scatter_base(_real(out), _real(whole), options)])

    def all_to_all(self, inbox: torch.Tensor, whole: torch.Tensor, what: str) -> AsyncOp:
        """Fill `inbox` with each rank's copy of this rank's piece of `whole`."""
        inbox, whole, options = inbox.view(torch.uint8), whole.view(torch.uint8), self._options(dist.AllToAllOptions)
        return self._run(what, lambda: [self._backend.alltoall_base(inbox, whole, [], [], options)])

    def exchange(
        self, inbox: torch.Tensor, inbox_sizes: list[int], outbox: torch.Tensor, sizes: list[int], what: str
    ) -> AsyncOp:
        """An all-to-all of bytes, with a size for each rank's piece."""
        options = self._options(dist.AllToAllOptions)
        return self._run(what, lambda: [self._backend.alltoall_base(inbox, outbox, inbox_sizes, sizes, options)])

    def connect_pairs(self) -> None:
        """Collective, before the first `all_to_all` or `exchange`. Gloo has connected every two ranks already."""

    def all_reduce(self, tensor: torch.Tensor, what: str, *, maximum: bool = False) -> AsyncOp:
        options = self._options(dist.AllreduceOptions)
        options.reduceOp = dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM
        return self._run(what, lambda: [self._backend.allreduce([_real(tensor)], options)])

    def sum_into(self, out: torch.Tensor, own: torch.Tensor, what: str) -> AsyncOp:
        """Write the sum of all ranks' `own` to `out`, which may be the same tensor."""
        if out is not own:
            out.copy_(own)
        yield from self.all_reduce(out, what)

    def broadcast(self, tensor: torch.Tensor, what: str) -> AsyncOp:
        """Give every rank the first rank's 1-D `tensor`."""
        options = self._options(dist.BroadcastOptions)
        return self._run(what, lambda: [self._backend.broadcast([tensor.view(torch.uint8)], options)])

    def _options(self, kind: Any) -> Any:
        options = kind()
        # NCCL then runs on the current stream and holds no tensors, so our waits are the only ones.
        options.asyncOp = not self._on_stream
        return options

    def _run(self, what: str, start: Callable[[], list[Any]]) -> AsyncOp:
        try:
            works = start()
        except RuntimeError as error:
            if self._on_stream:
                raise
            raise self._host_group.lost(error, what) from error
        yield
        if not self._on_stream:
            self._host_group.wait(works, what, on_device=self._on_device)


class NcclCommunicator(Communicator):
    """Its ops only launch kernels, so the host may be many collectives ahead of the device."""

    def __init__(self, backend: Any, host_group: HostGroup, rank: int, size: int, device: torch.device) -> None:
        super().__init__(backend, host_group, rank, size, on_stream=True)
        self.close = weakref.finalize(self, _close_nccl, backend, device)
        """Called at exit, or when the communicator is dropped."""
        # NCCL connects in its first collective. That blocks the host and allocates, so it must not fall in a pass.
        # It may still open more channels later, when it first picks another algorithm.
        finish(self.all_gather(torch.zeros(size, dtype=torch.uint8, device=device), "to connect"))
        self._device, self._has_pairs = device, False

    def connect_pairs(self) -> None:
        # NCCL connects two ranks when one first sends to the other, which blocks the host too.
        if not self._has_pairs:
            inbox, whole = torch.zeros(2, self.size, dtype=torch.uint8, device=self._device)
            finish(self.all_to_all(inbox, whole, "to connect"))
            self._has_pairs = True


def _close_nccl(backend: Any, device: torch.device) -> None:
    # A rank that never reads a gather's result can reach its exit while the others still need its piece.
    if not hasattr(sys, "last_value"):  # An uncaught exception must end the process at once.
        drain(device)
    backend.abort()  # Unlike a shutdown, an abort does not wait for a rank that has gone.


class StagedCommunicator(Communicator):
    """For gloo on a GPU, as when ranks share one. Gloo takes every collective through host memory."""

    _on_device = True

    def reduce_scatter(self, out: torch.Tensor, whole: torch.Tensor, what: str) -> AsyncOp:
        # Gloo's own is this on a clone of `whole`, behind a wait that ignores its timeout.
        yield from self.all_reduce(whole, what)
        out.copy_(whole.view(self.size, -1)[self.rank])


class P2PCommunicator(Communicator):
    """For gloo on the CPU, whose gather and reduce-scatter copy so much that sends into place are 4 times faster."""

    widens = True

    def __init__(self, backend: Any, host_group: HostGroup, rank: int, size: int) -> None:
        super().__init__(backend, host_group, rank, size, on_stream=False)
        self._peers = [(rank + step) % size for step in range(1, size)]
        self._scratch = BufferPool(torch.device("cpu"))

    def all_gather(self, whole: torch.Tensor, what: str) -> AsyncOp:
        pieces = whole.view(torch.uint8).chunk(self.size)
        return self._send_recv([pieces[self.rank]] * len(self._peers), [pieces[peer] for peer in self._peers], what)

    def reduce_scatter(self, out: torch.Tensor, whole: torch.Tensor, what: str) -> AsyncOp:
        pieces = whole.chunk(self.size)
        if not self._peers:
            out.copy_(whole)
            return
        inboxes = [out] if out.dtype == whole.dtype else []
        if lacking := len(self._peers) - len(inboxes):
            inboxes += self._scratch.take(out.numel() * lacking, whole.dtype).split(out.numel())
        yield from self._send_recv([pieces[peer] for peer in self._peers], inboxes, what)
        if inboxes[0] is not out:
            out.copy_(inboxes[0])
        for addend in (pieces[self.rank], *inboxes[1:]):
            out.add_(addend)

    def sum_into(self, out: torch.Tensor, own: torch.Tensor, what: str) -> AsyncOp:
        if self.size != 2:
            yield from super().sum_into(out, own, what)
            return
        theirs = self._scratch.take(out.numel(), out.dtype) if out is own else out
        yield from self._send_recv([own], [theirs], what)  # As many bytes as a ring sends, in one round.
        torch.add(theirs, own, out=out)

    def _send_recv(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], what: str) -> AsyncOp:
        def start() -> list[Any]:
            works = [self._backend.recv([t], peer, 0) for t, peer in zip(receives, self._peers, strict=True)]
            return works + [self._backend.send([t], peer, 0) for t, peer in zip(sends, self._peers, strict=True)]

        return self._run(what, start)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


def open_communicator(
    host_group: HostGroup, ranks: Sequence[int], purpose: str, device: torch.device, *, nccl: bool
) -> Communicator:
    """The one for `purpose` among `ranks`, which are some of `host_group`'s. Collective over them the first time."""
    key = (tuple(ranks), purpose, device.type, nccl)
    if key in host_group.shared:
        return host_group.shared[key]
    assert host_group.store is not None
    store = dist.PrefixStore(f"{host_group.name}/{hash(key[0]):x}/{key[1:]}", host_group.store)
    rank, size = ranks.index(dist.get_rank()), len(ranks)
    opened: Communicator
    if nccl:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=host_group.timeout)
        backend = track(dist.ProcessGroupNCCL(store, rank, size, options))
        opened = NcclCommunicator(backend, host_group, rank, size, device)
    elif stream_api(device) is None:
        opened = P2PCommunicator(open_gloo(store, rank, size), host_group, rank, size)
    else:
        opened = StagedCommunicator(open_gloo(store, rank, size), host_group, rank, size, on_stream=False)
    return host_group.shared.setdefault(key, opened)
