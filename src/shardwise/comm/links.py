"""Collectives on flat device buffers. Each is a `Job`, which a lane overlaps or `finish` runs at once."""

import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions

from shardwise.comm.buffers import BufferPool
from shardwise.comm.severing import track
from shardwise.comm.streams import Job, drain, finish, stream_api
from shardwise.comm.team import Team, open_gloo


class Link:
    """One communicator, using the back end's own collectives. Ranks must start its jobs in one order."""

    def __init__(self, backend: Any, team: Team, rank: int, size: int, *, on_stream: bool) -> None:
        self.rank, self.size = rank, size
        self._backend, self._team, self._on_stream = backend, team, on_stream

    def all_gather(self, whole: torch.Tensor, what: str) -> Job:
        """Fill `whole` in place from each rank's own piece of it."""
        whole = whole.view(torch.uint8)
        own, options = whole.view(self.size, -1)[self.rank], self._options(AllgatherOptions)
        return self._run(what, lambda: [self._backend._allgather_base(whole, own, options)])

    def reduce_scatter(self, out: torch.Tensor, whole: torch.Tensor, what: str) -> Job:
        """Write the sum of all ranks' copies of this rank's piece of `whole` to `out`. `whole` may be overwritten."""
        options = self._options(dist.ReduceScatterOptions)
        return self._run(what, lambda: [self._backend._reduce_scatter_base(_real(out), _real(whole), options)])

    def all_reduce(self, tensor: torch.Tensor, what: str, *, maximum: bool = False) -> Job:
        options = self._options(dist.AllreduceOptions)
        options.reduceOp = dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM
        return self._run(what, lambda: [self._backend.allreduce([_real(tensor)], options)])

    def sum_into(self, out: torch.Tensor, own: torch.Tensor, what: str) -> Job:
        """Write the sum of all ranks' `own` to `out`, which may be the same tensor."""
        if out is not own:
            out.copy_(own)
        yield from self.all_reduce(out, what)

    def broadcast(self, tensor: torch.Tensor, what: str) -> Job:
        """Give every rank the first rank's 1-D `tensor`."""
        options = self._options(dist.BroadcastOptions)
        return self._run(what, lambda: [self._backend.broadcast([tensor.view(torch.uint8)], options)])

    def _options(self, kind: Any) -> Any:
        options = kind()
        # NCCL then runs on the current stream and holds no tensors, so our waits are the only ones.
        options.asyncOp = not self._on_stream
        return options

    def _run(self, what: str, start: Callable[[], list[Any]]) -> Job:
        try:
            works = start()
        except RuntimeError as error:
            if self._on_stream:
                raise
            raise self._team.lost(error, what) from error
        yield
        if not self._on_stream:
            self._team.wait(works, what)


class NcclLink(Link):
    """Its jobs only launch kernels, so the host may be many collectives ahead of the device."""

    def __init__(self, backend: Any, team: Team, rank: int, size: int, device: torch.device) -> None:
        super().__init__(backend, team, rank, size, on_stream=True)
        self.close = weakref.finalize(self, _close_nccl, backend, device)
        """Called at exit, or when the link is dropped."""
        # NCCL connects in its first collective. That blocks the host and allocates, so it must not fall in a pass.
        # It may still open more channels later, when it first picks another algorithm.
        finish(self.all_gather(torch.zeros(size, dtype=torch.uint8, device=device), "to connect"))


def _close_nccl(backend: Any, device: torch.device) -> None:
    # A rank that never reads a gather's result can reach its exit while the others still need its piece.
    if not hasattr(sys, "last_value"):  # An uncaught exception must end the process at once.
        drain(device)
    backend.abort()  # Unlike a shutdown, an abort does not wait for a rank that has gone.


class StagedLink(Link):
    """For gloo on a GPU, as when ranks share one. Gloo takes every collective through host memory."""

    def reduce_scatter(self, out: torch.Tensor, whole: torch.Tensor, what: str) -> Job:
        # Gloo's own is this on a clone of `whole`, behind a wait that ignores its timeout.
        yield from self.all_reduce(whole, what)
        out.copy_(whole.view(self.size, -1)[self.rank])


class PairedLink(Link):
    """For gloo on the CPU, whose gather and reduce-scatter copy so much that sends into place are 4 times faster."""

    def __init__(self, backend: Any, team: Team, rank: int, size: int) -> None:
        super().__init__(backend, team, rank, size, on_stream=False)
        self._peers = [(rank + step) % size for step in range(1, size)]
        self._scratch = BufferPool(torch.device("cpu"))

    def all_gather(self, whole: torch.Tensor, what: str) -> Job:
        pieces = whole.view(torch.uint8).chunk(self.size)
        return self._trade([pieces[self.rank]] * len(self._peers), [pieces[peer] for peer in self._peers], what)

    def reduce_scatter(self, out: torch.Tensor, whole: torch.Tensor, what: str) -> Job:
        pieces = whole.chunk(self.size)
        if not self._peers:
            out.copy_(whole)
            return
        others = (
            self._scratch.take(out.numel() * (self.size - 2), out.dtype).split(out.numel()) if self.size > 2 else ()
        )
        yield from self._trade([pieces[peer] for peer in self._peers], [out, *others], what)
        for addend in (pieces[self.rank], *others):
            out.add_(addend)

    def sum_into(self, out: torch.Tensor, own: torch.Tensor, what: str) -> Job:
        if self.size != 2:
            yield from super().sum_into(out, own, what)
            return
        theirs = self._scratch.take(out.numel(), out.dtype) if out is own else out
        yield from self._trade([own], [theirs], what)  # As many bytes as a ring sends, in one round.
        torch.add(theirs, own, out=out)

    def _trade(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], what: str) -> Job:
        def start() -> list[Any]:
            works = [self._backend.recv([t], peer, 0) for t, peer in zip(receives, self._peers, strict=True)]
            return works + [self._backend.send([t], peer, 0) for t, peer in zip(sends, self._peers, strict=True)]

        return self._run(what, start)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


def open_link(team: Team, ranks: Sequence[int], purpose: str, device: torch.device, *, nccl: bool) -> Link:
    """The link for `purpose` among `ranks`, which are some of `team`'s. Collective over them the first time."""
    key = (tuple(ranks), purpose, device.type, nccl)
    if key not in team.shared:
        assert team.store is not None
        store = dist.PrefixStore(f"{team.name}/{hash(key[0]):x}/{key[1:]}", team.store)
        rank, size = ranks.index(dist.get_rank()), len(ranks)
        if nccl:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timedelta(seconds=team.timeout)
            backend = track(dist.ProcessGroupNCCL(store, rank, size, options))
            team.shared[key] = NcclLink(backend, team, rank, size, device)
        elif stream_api(device) is None:
            team.shared[key] = PairedLink(open_gloo(store, rank, size), team, rank, size)
        else:
            team.shared[key] = StagedLink(open_gloo(store, rank, size), team, rank, size, on_stream=False)
    return team.shared[key]
