"""The state of one parameter under `moment_bits=8`, and the conversions to and from ordinary moments."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.engine import ShardedTensor, as_sharded, master_dtype, sharded_param_of
from shardwise.errors import ShardwiseError
from shardwise.layout.flat import BLOCK, LARGE, blocks_in
from shardwise.optim.codes import CODES, SCALE_DTYPE
from shardwise.optim.spans import chunk_size
from shardwise.optim.state import Split, elements_of

State = dict[str, Any]

CODED = tuple(f"{moment}_{part}" for moment in CODES for part in ("codes", "scales"))
"""The state that a large tensor has in place of its moments."""


def as_rows(parts: list[Tensor]) -> Tensor:
    """A copy of 1-D tensors, with a row for each block. Short blocks are filled up with zeros."""
    padded = []
    for part in parts:
        padded += [part, part.new_zeros(missing)] if (missing := -len(part) % BLOCK) else [part]
    return torch.cat(padded).view(-1, BLOCK)


class Share:
    """This rank's `numel` elements, from `start` on, of a parameter that is plain, sharded, or a shard replica."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter, self.param = parameter, sharded_param_of(parameter)
        self.is_sharded = isinstance(parameter, ShardedTensor)
        if self.param:
            self.weight, self.start, self.total = self.param.values.detach(), self.param.start, self.param.spec.numel
        elif isinstance(parameter, ShardedTensor):
            self.weight, self.start, self.total = parameter._local, parameter._spec.ranges[0][0], parameter._spec.numel
        else:
            self.weight, self.start, self.total = parameter.detach(), 0, parameter.numel()
        self.numel = self.weight.numel()
        self.is_large = self.total >= LARGE

    def zeros(self) -> State:
        return {name: self._empty(name, torch.zeros) for name in (CODED if self.is_large else CODES)}

    def values(self, state: State, name: str) -> Tensor:
        """This rank's part of `state[name]`, plain and 1-D. The entry is replaced if it is not in its proper form."""
        state[name] = self.put(name, state[name])
        return elements_of(state[name])

    def put(self, name: str, value: Tensor | Split) -> Tensor:
        """`value`, or a copy in the proper form."""
        values = self._own_part(name, value)
        is_alike = (values.dtype, values.device) == (self._dtype(name), self.weight.device)
        is_right_kind = isinstance(value, ShardedTensor) == self.is_sharded
        if isinstance(value, Tensor) and is_alike and is_right_kind and value.is_contiguous():
            return value
        placed = self._empty(name)
        elements_of(placed).copy_(values)
        return placed

    def _own_part(self, name: str, value: Tensor | Split) -> Tensor:
        """`value` may be whole: from before `shard`, or from a plain model's optimizer."""
        start, numel, total = self._extent(name)
        values = value.joined() if isinstance(value, Split) else elements_of(value)
        if isinstance(value, ShardedTensor):
            fits = self.is_sharded and (value._spec.numel, len(values)) == (total, numel)
            fits = fits and (not numel or value._spec.ranges[0][0] == start)
        elif fits := len(values) == total:
            values = values[start : start + numel]
        if not (fits or (isinstance(value, Split) and len(values) == numel)):
            raise ShardwiseError(
                f"The optimizer's {name!r} for {self.name} is of another shape, or was sharded differently. Make a new "
                "optimizer. To carry state from one layout to another, use shardwise.save and shardwise.load."
            )
        return values

    @property
    def name(self) -> str:
        return self.param.name if self.param else f"a parameter of shape {list(self.parameter.shape)}"

    def encode(self, state: State) -> None:
        """Replace the moments by codes and scales."""
        step = torch.as_tensor(state["step"]).to(self.weight.device).view(1)
        for moment, code in CODES.items():
            values = self._own_part(moment, state[moment])
            coded = {name: self._empty(name) for name in (f"{moment}_codes", f"{moment}_scales")}
            codes, scales = map(elements_of, coded.values())
            for elements, blocks in self.chunks():
                rows, scales[blocks] = code.encode(as_rows([values[elements]]).to(step.device, torch.float32), step)
                codes[elements] = rows.view(-1)[: elements.stop - elements.start]
            state.update(coded)
            del state[moment]

    def decode(self, state: State) -> None:
        """Replace codes and scales by the moments."""
        for moment, code in CODES.items():
            codes, scales = (self.values(state, f"{moment}_{part}") for part in ("codes", "scales"))
            state[moment] = self._empty(moment)
            for elements, blocks in self.chunks():
                rows = code.decode(as_rows([codes[elements]]), scales[blocks])
                elements_of(state[moment])[elements] = rows.view(-1)[: elements.stop - elements.start]
            del state[f"{moment}_codes"], state[f"{moment}_scales"]

    def chunks(self) -> Iterator[tuple[slice, slice]]:
        """This rank's elements and their blocks, in parts whose fp32 copies are small."""
        size = chunk_size(self.weight.device)
        for start in range(0, self.numel, size):
            stop = min(start + size, self.numel)
            yield slice(start, stop), slice(start // BLOCK, blocks_in(stop))

    def _extent(self, name: str) -> tuple[int, int, int]:
        """Where this rank's part of that state starts, its length, and that of the whole."""
        if name.endswith("_scales"):
            return self.start // BLOCK, blocks_in(self.numel), blocks_in(self.total)
        return self.start, self.numel, self.total

    def _dtype(self, name: str) -> torch.dtype:
        if name in CODES:
            return master_dtype(self.weight.dtype) if self.is_sharded else self.weight.dtype
        return SCALE_DTYPE if name.endswith("_scales") else CODES[name.removesuffix("_codes")].dtype

    def _empty(self, name: str, make: Any = torch.empty) -> Tensor:
        values = make(self._extent(name)[1], dtype=self._dtype(name), device=self.weight.device)
        return as_sharded(values, self.parameter, per_block=name.endswith("_scales"))


def convert(parameter: Tensor, state: State, bits: int) -> None:
    """Give `state` the form that `moment_bits=bits` keeps, whichever it has."""
    if bits == 32 and CODED[0] in state:
        Share(parameter).decode(state)
    elif bits == 8 and "exp_avg" in state and (share := Share(parameter)).is_large:
        share.encode(state)
