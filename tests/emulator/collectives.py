"""What each collective reads, writes and computes, whichever back end carries it.

Every rank sends its whole input to all others, and works out its own output. Sums are taken in the order of ranks.
"""

import pickle
from collections.abc import Callable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

import torch
import torch.distributed as dist

from tests.emulator.kernels import launch, on_host
from tests.emulator.tracing import Collective, record

_Op = dist.ReduceOp
_MERGES = {
    _Op.SUM: torch.add,
    _Op.AVG: torch.add,
    _Op.PRODUCT: torch.mul,
    _Op.MIN: torch.minimum,
    _Op.MAX: torch.maximum,
}


class Mismatch(BaseException):
    """Not an `Exception`, so that the code under test cannot take it for an error to share with the other ranks."""


@contextmanager
def _unobserved():
    """A kernel's work is hidden from the program's modes and tensor subclasses."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def bytes_of(tensor):
    """A writable view of a dense device tensor's memory."""
    with _unobserved():
        return memoryview(on_host(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy())


@dataclass
class Call:
    """One collective, as one rank sees it."""

    kind: str
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]
    compute: Callable | None = None
    """From each rank's inputs, flattened and joined, to the same of this rank's outputs."""
    signature: str = ""
    """What all ranks must agree on."""
    writes: Sequence[torch.Tensor] | None = None
    """The parts of the outputs that change, if not all do."""
    sizes: list[int] | None = None
    """What an uneven all-to-all sends to each rank. Its `compute` is given every rank's too."""

    @property
    def tensors(self):
        return [*self.inputs, *self.outputs]

    def message(self):
        return pickle.dumps((f"{self.kind} of {self.signature}", b"".join(map(bytes_of, self.inputs)), self.sizes))

    def finish(self, messages):
        """Write the outputs, given every rank's message."""
        names, inputs, all_sizes = zip(*map(pickle.loads, messages), strict=True)
        if len(set(names)) > 1:
            raise Mismatch(f"The ranks are in different collectives: {dict(enumerate(names))}")
        if not any(tensor.numel() for tensor in self.outputs):
            return
        with _unobserved():
            dtype = self.outputs[0].dtype
            nothing = torch.empty(0, dtype=dtype, device="cpu")
            every = [torch.frombuffer(bytearray(own), dtype=dtype) if own else nothing for own in inputs]
            result = self.compute(every) if self.sizes is None else self.compute(every, all_sizes)
            for output, part in zip(self.outputs, result.split([each.numel() for each in self.outputs]), strict=True):
                bytes_of(output)[:] = part.view(torch.uint8).numpy()

    def spoil(self):
        """What a kernel that is cut short leaves behind."""
        for memory in map(bytes_of, self.outputs if self.writes is None else self.writes):
            memory[:] = b"\xff" * len(memory)

    def launch(self, backend, group_size):
        """Put it on the current stream."""
        with _unobserved():
            launch(f"{backend} {self.kind}", self.inputs, self.outputs if self.writes is None else self.writes)
            size = max(sum(tensor.nbytes for tensor in side) for side in (self.inputs, self.outputs))
            record(Collective, self.kind, size, self.tensors[0].dtype, group_size)


def _merge(parts, options):
    op = options.reduceOp.op
    merged = reduce(_MERGES[op], parts)
    return merged / len(parts) if op == _Op.AVG else merged


def _shape(*tensors):
    return f"{sum(tensor.numel() for tensor in tensors)} {tensors[0].dtype}"


class Collectives:
    """The methods of a back end of `torch.distributed`. A subclass has `rank()`, `size()` and `_run(call, options)`."""

    def _own(self, whole):
        return whole.view(self.size(), -1)[self.rank()]

    def _require_pieces(self, whole, piece):
        if whole.dtype != piece.dtype or whole.numel() != piece.numel() * self.size():
            raise ValueError(f"{_shape(whole)} is not {self.size()} times {_shape(piece)}")

    def allreduce(self, tensors, options):
        call = Call("all_reduce", tensors, tensors, lambda every: _merge(every, options), _shape(*tensors))
        return self._run(call, options)

    def reduce(self, tensors, options):
        outputs = tensors if self.rank() == options.rootRank else []
        return self._run(
            Call("reduce", tensors, outputs, lambda every: _merge(every, options), _shape(*tensors)), options
        )

    def broadcast(self, tensors, options):
        root = options.rootRank
        sides = (tensors, []) if self.rank() == root else ([], tensors)
        return self._run(
            Call("broadcast", *sides, lambda every: every[root], f"{_shape(*tensors)} from {root}"), options
        )

    def allgather(self, outputs, inputs, options):
        return self._run(Call("all_gather", inputs, outputs[0], torch.cat, _shape(*outputs[0])), options)

    def _allgather_base(self, whole, own, options):
        self._require_pieces(whole, own)
        with _unobserved():  # In place, a rank's own piece keeps its bytes.
            writes = [piece for piece in whole.view(-1).chunk(self.size()) if piece.data_ptr() != own.data_ptr()]
        return self._run(Call("all_gather", [own], [whole], torch.cat, _shape(whole), writes), options)

    def reduce_scatter(self, outputs, inputs, options):
        call = Call(
            "reduce_scatter", inputs[0], outputs, lambda every: self._own(_merge(every, options)), _shape(*outputs)
        )
        return self._run(call, options)

    def _reduce_scatter_base(self, own, whole, options):
        self._require_pieces(whole, own)
        return Collectives.reduce_scatter(self, [own], [[whole]], options)

    def alltoall_base(self, inbox, whole, inbox_sizes, sizes, options):
        if inbox_sizes or sizes:
            return self._uneven_all_to_all(inbox, whole, inbox_sizes, sizes, options)
        if _shape(inbox) != _shape(whole) or len(whole) % self.size():
            raise ValueError(f"{_shape(whole)} and {_shape(inbox)} are not both {self.size()} equal pieces")
        with _unobserved():  # A piece may arrive before the one in its place has been sent.
            if abs(inbox.data_ptr() - whole.data_ptr()) < whole.nbytes:
                raise ValueError("An all_to_all cannot work in place")
        call = Call("all_to_all", [whole], [inbox], lambda every: torch.cat([*map(self._own, every)]), _shape(whole))
        return self._run(call, options)

    def _uneven_all_to_all(self, inbox, whole, inbox_sizes, sizes, options):
        if (sum(inbox_sizes), sum(sizes)) != (inbox.numel(), whole.numel()):
            raise ValueError(f"{inbox_sizes} and {sizes} are not the pieces of {_shape(inbox)} and {_shape(whole)}")

        def own_pieces(every, all_sizes):
            pieces = [each.split(theirs)[self.rank()] for each, theirs in zip(every, all_sizes, strict=True)]
            if [len(piece) for piece in pieces] != list(inbox_sizes):
                raise Mismatch(f"Rank {self.rank()} expects {inbox_sizes}, and the ranks send {all_sizes}")
            return torch.cat(pieces)

        call = Call("all_to_all", [whole], [inbox], own_pieces, f"uneven {whole.dtype}", sizes=list(sizes))
        return self._run(call, options)

    def gather(self, outputs, inputs, options):
        return self._run(Call("gather", inputs, outputs[0] if outputs else [], torch.cat, _shape(*inputs)), options)

    def scatter(self, outputs, inputs, options):
        root = options.rootRank
        call = Call(
            "scatter", inputs[0] if inputs else [], outputs, lambda every: self._own(every[root]), _shape(*outputs)
        )
        return self._run(call, options)
