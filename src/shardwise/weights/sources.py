"""Tensors that are still in files, of which any range can be read.

They answer to `torch.cat`, `torch.stack` and `torch.transpose`, so a library's own conversion code can be run on them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import CheckpointError
from shardwise.layout.planner import Planner, Span
from shardwise.weights.files import CHUNK, Entry, read_range


class TensorSource(ABC):
    shape: torch.Size

    @abstractmethod
    def read(self, start: int, out: Tensor) -> None:
        """Fill the 1-D `out` with the elements from `start` on."""

    def part(self, start: int, numel: int, dtype: torch.dtype) -> Tensor:
        out = torch.empty(numel, dtype=dtype, device="cpu")
        self.read(start, out)
        return out

    def full(self, dtype: torch.dtype) -> Tensor:
        return self.part(0, self.shape.numel(), dtype).view(self.shape)

    def contiguous(self) -> "TensorSource":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = {torch.cat: _cat, torch.stack: _stack, torch.transpose: Transposed}.get(function)
        return NotImplemented if made is None else made(*args, **kwargs or {})  # type: ignore[operator]


class FileTensor(TensorSource):
    def __init__(self, entry: Entry) -> None:
        self.shape, self._entry = entry.shape, entry

    def read(self, start: int, out: Tensor) -> None:
        read_range(self._entry, start, out)


class InMemory(TensorSource):
    def __init__(self, tensor: Tensor) -> None:
        self.shape, self._values = tensor.shape, tensor.reshape(-1)

    def read(self, start: int, out: Tensor) -> None:
        out.copy_(self._values[start : start + out.numel()])


class Joined(TensorSource):
    """A tensor of `shape`. For each index into the axes before `dim`, it has a run of each part in turn."""

    def __init__(self, parts: Sequence[TensorSource], dim: int, shape: torch.Size) -> None:
        dim %= len(shape)
        self.shape, self._row = shape, shape[dim:].numel()
        edges = accumulate((part.shape[dim:].numel() for part in parts), initial=0)
        self._runs = Planner(Span("row", *run, part) for run, part in zip(pairwise(edges), parts, strict=True))

    def read(self, start: int, out: Tensor) -> None:
        for row, first, segment in _by_row(start, out, self._row):
            for copy in self._runs.copies(Span("row", first, first + segment.numel())):
                run = copy.source
                run.holder.read(row * (run.stop - run.start) + copy.in_source.start, segment[copy.in_target])


class Transposed(TensorSource):
    """Read one block at a time, such as one expert's matrix: the axes before the swapped ones keep their order."""

    def __init__(self, inner: TensorSource, dim0: int, dim1: int) -> None:
        self.shape = _outline(inner).transpose(dim0, dim1).shape
        low, high = sorted(dim % len(self.shape) for dim in (dim0, dim1))
        self._inner, self._block, self._axis = inner, inner.shape[low:], high - low

    def read(self, start: int, out: Tensor) -> None:
        size = self._block.numel()
        for row, first, segment in _by_row(start, out, size):
            block = self._inner.part(row * size, size, out.dtype).view(self._block)
            segment.copy_(block.transpose(0, self._axis).reshape(-1)[first : first + segment.numel()])


class Computed(TensorSource):
    """The result of a conversion that needs its inputs in full."""

    def __init__(self, shape: torch.Size, compute: Callable[[torch.dtype], Tensor]) -> None:
        self.shape, self._compute = shape, compute

    def read(self, start: int, out: Tensor) -> None:
        if out.numel():
            out.copy_(self._compute(out.dtype).reshape(-1)[start : start + out.numel()])


class Tied(TensorSource):
    """One tensor that the files hold under several names. They must agree on whatever is read."""

    def __init__(self, sources: dict[str, TensorSource]) -> None:
        (self._name, self._first), *self._others = sources.items()
        self.shape = self._first.shape

    def read(self, start: int, out: Tensor) -> None:
        self._first.read(start, out)
        for name, other in self._others:
            for index, part in enumerate(out.split(CHUNK)):
                theirs = other.part(start + index * CHUNK, part.numel(), out.dtype)
                if not torch.equal(part.cpu().view(torch.uint8), theirs.view(torch.uint8)):
                    raise CheckpointError(
                        f"{self._name} and {name} are one tensor in the model, but differ in the files. Build the "
                        "model with them apart, for example with tie_word_embeddings=False."
                    )


def _cat(parts: Sequence[TensorSource], dim: int = 0) -> TensorSource:
    return Joined(parts, dim, torch.cat([_outline(part) for part in parts], dim).shape)


def _stack(parts: Sequence[TensorSource], dim: int = 0) -> TensorSource:
    return Joined(parts, dim, torch.stack([_outline(part) for part in parts], dim).shape)


def _outline(source: TensorSource) -> Tensor:
    return torch.empty(source.shape, device="meta")


def _by_row(start: int, out: Tensor, length: int) -> Iterator[tuple[int, int, Tensor]]:
    """Cut `out` where rows of `length` elements end. Yields the row, the place within it, and that part of `out`."""
    done = 0
    while done < out.numel():
        row, first = divmod(start + done, length)
        segment = out[done : done + length - first]
        yield row, first, segment
        done += segment.numel()
