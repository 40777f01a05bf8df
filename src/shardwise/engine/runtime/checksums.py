"""Finding a flipped bit in one model's shards, optimizer state or gathered weights, for `shard(checksums=True)`.

A checksum is the sum of a tensor's bits, read as integers of its own width. It wraps around, so it is exact in any
order, any one flip changes it, and that of a whole parameter is the sum of those of its ranges.

A *seal* is the checksum of memory that is at rest. It holds while the version counter stays as it was, so an edit voids
it, and is never taken for damage. The seals are verified before the edit, which would otherwise hide what was there.
"""

import weakref
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.engine.storage.context import ModelContext, outside_transforms
from shardwise.engine.storage.flat import FlatParam, ShardedParam, Versions
from shardwise.engine.tensor.sharded import ShardedTensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_Label = TypeVar("_Label")


class _Seal(NamedTuple):
    memory: "weakref.ref[Tensor]"
    version: Hashable
    sums: Tensor


@dataclass
class _Gathers:
    """The gathered copies of one version of a flat."""

    version: Hashable
    own: Tensor
    """For each parameter, the checksum of the range that this rank has sent."""
    extremes: tuple[Tensor, Tensor] | None = None
    """Of the checksums of whole parameters, in the copies that this rank has used since the last comparison."""


class Checksums:
    def __init__(self, context: ModelContext, flats: list[FlatParam]) -> None:
        self._context, self._flats = context, flats
        self._weights: dict[FlatParam, _Seal] = {}
        self._state: weakref.WeakKeyDictionary[Optimizer, dict[tuple[ShardedParam, str], _Seal]]
        self._state = weakref.WeakKeyDictionary()
        self._gathers: dict[FlatParam, _Gathers] = {}
        self._lent: set[FlatParam] = set()
        """Those that were gathered before or while `local` handed out their memory, since the last comparison."""
        self._is_editing = self._state_lacks_seals = False
        self._damaged_weights: dict[Tensor, str] = {}
        self._damaged_state: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()

    @property
    def damaged(self) -> str | None:
        """What has changed at rest on this rank. It stays so until a load replaces it."""
        return next(iter([*self._damaged_weights.values(), *self._damaged_state.values()]), None)

    def inherit(self, old: "Checksums") -> None:
        """From a model whose values this one has taken over."""
        own = {param.parameter for flat in self._flats for param in flat.params}
        self._damaged_weights |= {each: name for each, name in old._damaged_weights.items() if each in own}
        self._damaged_state |= old._damaged_state

    # Shards at rest.

    def seal(self, flats: Iterable[FlatParam] | None = None) -> None:
        """Those that have no seal that holds."""
        self._is_editing, held = False, self._held()
        with self._context.compute_stream.entered():
            for flat in self._flats if flats is None else flats:
                if flat not in held and not self._is_sealed(flat) and not flat.shard.is_meta:
                    self._weights[flat] = _Seal(weakref.ref(flat.shard), flat.versions(), _at_rest(flat))
            if flats is None and self._state_lacks_seals:
                self._state_lacks_seals = bool(held)
                for optimizer in self._state:
                    self._seal_state(optimizer, held)

    def _seal_state(self, optimizer: Optimizer, held: Container[FlatParam]) -> None:
        old, seals = self._state[optimizer], {}
        for param in [param for flat in self._flats if flat not in held for param in flat.params]:
            state = optimizer.state.get(param.parameter)
            for name, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, ShardedTensor) and not (own := value._local).is_inference():
                    seal = old.get((param, name))
                    holds = seal is not None and seal.memory() is own and seal.version == own._version
                    seals[param, name] = seal if seal and holds else _Seal(weakref.ref(own), own._version, _sums([own]))
        self._state[optimizer] = seals

    def before_step(self, optimizer: Optimizer, params: Sequence[ShardedParam]) -> None:
        """The seals have just been verified. Its kernels count no version."""
        self._is_editing = True
        for flat in {param.flat for param in params if param.grad is not None or param.flat in self._aliased}:
            self._weights.pop(flat, None)
            self._gathers.pop(flat, None)
        self._state.pop(optimizer, None)

    def after_step(self, optimizer: Optimizer, params: Sequence[ShardedParam]) -> None:
        self.before_step(optimizer, params)  # A closure's forward may have sealed them in between.
        self._state[optimizer], self._state_lacks_seals = {}, True
        self.seal()

    def before_edit(self) -> None:
        """Once for a run of edits, or a loop over the parameters would read the whole model for each."""
        if not self._is_editing:
            self.verify()
        self._is_editing = self._state_lacks_seals = True

    def before_lending(self, flat: FlatParam) -> None:
        self.before_edit()
        self._weights.pop(flat, None)
        if self._gathers.pop(flat, None):
            self._lent.add(flat)
        for optimizer, seals in self._state.items():
            self._state[optimizer] = {key: seal for key, seal in seals.items() if key[0].flat is not flat}

    def before_load(self, replaced: Sequence[Tensor], optimizers: Iterable[Optimizer]) -> None:
        """What a load leaves out, such as the frozen weights beside an adapter, stays as damaged as it was."""
        damaged = self._damaged_weights
        for param in [param for flat in self._flats for param in flat.params if param.parameter in damaged]:
            if any(
                each.shape == param.values.shape and each.data_ptr() == param.values.data_ptr() for each in replaced
            ):
                del damaged[param.parameter]
        for optimizer in optimizers:
            self._state[optimizer] = {}
            self._damaged_state.pop(optimizer, None)

    def verify(self) -> None:
        """Local. The host waits for the device."""
        checks: list[tuple[list[tuple[ShardedParam, Optimizer | None, str]], Tensor]] = []
        with outside_transforms(), self._context.compute_stream.entered():
            for flat in filter(self._is_sealed, self._flats):
                params = flat.params * (1 if flat.residual is None else 2)
                checks.append(([(param, None, "") for param in params], _differs(self._weights[flat], _at_rest(flat))))
            for optimizer, seals in self._state.items():
                for (param, name), seal in seals.items():
                    if (own := seal.memory()) is not None and own._version == seal.version:
                        checks.append(([(param, optimizer, name)], _differs(seal, _sums([own]))))
            for param, owner, name in _flagged(checks):
                if owner is None:
                    self._damaged_weights[param.parameter] = param.name
                else:
                    self._damaged_state.setdefault(owner, f"the optimizer's {name} for {param.name}")

    def _is_sealed(self, flat: FlatParam) -> bool:
        seal = self._weights.get(flat)
        return seal is not None and seal.memory() is flat.shard and seal.version == flat.versions()

    def _held(self) -> set[FlatParam]:
        """Those that the user can write to at any time, with no version counted."""
        return {flat for flat, _ in self._context.lent}

    @property
    def _aliased(self) -> Iterable[FlatParam]:
        return self._context.raw_aliases

    # Gathered copies.

    def note_arrival(self, buffers: dict[FlatParam, Tensor], versions: list[Versions]) -> None:
        self.seal(buffers)
        held = self._held()
        with self._context.compute_stream.entered():
            for (flat, buffer), version in zip(buffers.items(), versions, strict=True):
                if flat in held:
                    self._lent.add(flat)
                elif self._gathers_of(flat, version) is None:
                    own = _sums([buffer[flat.own][param.region] for param in flat.params])
                    self._gathers[flat] = _Gathers((version, flat.compute_dtype), own)

    def note_use(self, buffers: dict[FlatParam, Tensor], versions: list[Versions]) -> None:
        """Call after the copy has been used, so that a flip at any time before shows."""
        with outside_transforms(), self._context.compute_stream.entered():
            for (flat, buffer), version in zip(buffers.items(), versions, strict=True):
                if gathers := self._gathers_of(flat, version):
                    sums = _sums([param.view_in(buffer).view(-1) for param in flat.params])
                    lowest, highest = gathers.extremes or (sums, sums)
                    gathers.extremes = torch.minimum(lowest, sums), torch.maximum(highest, sums)

    def compare_gathered(self) -> str | None:
        """Collective. The parameter of which this rank has used a copy that was not what the owners had sent."""
        mesh, lent, self._lent = self._context.mesh, self._lent, set()
        known = [None if flat in lent else self._gathers_of(flat, flat.versions()) for flat in self._flats]
        lengths = [len(flat.params) + 1 for flat in self._flats]
        with self._context.compute_stream.entered():
            rows = (totals := torch.zeros(sum(lengths), dtype=torch.int64, device=mesh.device)).split(lengths)
            for row, gathers in zip(rows, known, strict=True):  # The last element counts the ranks that cannot tell.
                row[:-1].copy_(gathers.own) if gathers else row[-1:].fill_(1)
            mesh.combine(totals, "to compare the checksums of gathered weights")
            checks = []
            for flat, row, gathers in zip(self._flats, rows, known, strict=True):
                if gathers and gathers.extremes:
                    (lowest, highest), expected = gathers.extremes, row[:-1].to(gathers.own.dtype)
                    differs = ((lowest != expected) | (highest != expected)) & (row[-1] == 0)
                    checks.append(([param.name for param in flat.params], differs))
            for gathers in self._gathers.values():
                gathers.extremes = None
            return next(iter(_flagged(checks)), None)

    def _gathers_of(self, flat: FlatParam, version: Versions) -> _Gathers | None:
        found = self._gathers.get(flat)
        return found if found and found.version == (version, flat.compute_dtype) else None


def _at_rest(flat: FlatParam) -> Tensor:
    halves = [flat.shard] if flat.residual is None else [flat.shard, flat.residual]
    return _sums([half[param.region] for half in halves for param in flat.params])


def _sums(tensors: list[Tensor]) -> Tensor:
    """Of 1-D tensors of one width."""
    dtype = _INTEGERS.get(tensors[0].itemsize, torch.int64)
    # An empty tensor may have any stride, and `view` wants 1.
    return torch.stack([each.detach().as_strided((len(each),), (1,)).view(dtype).sum(dtype=dtype) for each in tensors])


def _differs(seal: _Seal, sums: Tensor) -> Tensor:
    return sums != seal.sums.to(sums.device)


def _flagged(checks: list[tuple[list[_Label], Tensor]]) -> list[_Label]:
    """The labels whose flags are true. Each device is waited for once."""
    by_device: dict[torch.device, list[tuple[list[_Label], Tensor]]] = defaultdict(list)
    for labels, flags in checks:
        by_device[flags.device].append((labels, flags))
    found: list[_Label] = []
    for own in by_device.values():
        if True in (are_true := torch.cat([flags for _, flags in own]).tolist()):
            found += compress([label for labels, _ in own for label in labels], are_true)
    return found
