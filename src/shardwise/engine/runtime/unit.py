"""Parameters that are gathered together, and the life of their gathered copy."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from shardwise.comm import AsyncOp, ParallelGroup, Pending, Shared
from shardwise.engine.autograd.unsharded import UnshardedWeights
from shardwise.engine.storage.context import ModelContext, profiled
from shardwise.engine.storage.flat import FlatParam, Versions
from shardwise.engine.storage.parts import PartFlat
from shardwise.engine.tensor.views import refuse_edit

MOST_PREFETCHED = 2
"""One for the unit that is about to run, and one for the unit after it."""


@dataclass
class Gather:
    """A gathered copy of a unit, which may still be on its way."""

    buffers: dict[FlatParam, Tensor]
    versions: list[Versions]
    pending: Shared
    is_resident: bool
    is_lone: bool = False
    """This rank read it alone. It serves only lone evaluations, so that all ranks still expect the same gathers."""


class Unit:
    """It only gathers and lets go. The coordinator says when, and an `Installer` gives its weights to modules."""

    operation: int
    has_checksums = True
    """A checksum is of a whole parameter, so a part has none to be compared with."""

    def __init__(self, context: ModelContext, name: str) -> None:
        self.context, self.name = context, name
        self.flats: list[FlatParam] = []
        self.enclosing_units: set[Unit] = set()
        """The units of the same and of enclosing modules, which are likely to be needed again after this one."""
        self.is_resident = False
        """Its gathered copy is kept until the weights change."""
        self.divided_by: ParallelGroup | None = None
        """While this group is together, a `PartUnit` is used in its place."""
        self.gathered: Gather | None = None
        self.active_forwards = 0
        """How many forwards that have its weights are running."""
        self._weights: UnshardedWeights | None = None
        self._last_gathered: list[Versions] | None = None
        self._reference = weakref.ref(self, _unsharded.discard)
        hash(self._reference)  # A dead reference can be hashed only if it has been before.

    def versions(self) -> list[Versions]:
        return [flat.versions() for flat in self.flats]

    @property
    def nbytes(self) -> int:
        """Of a gathered copy."""
        return sum(flat.layout.numel * flat.compute_dtype.itemsize for flat in self.flats)

    @property
    def is_expected(self) -> bool:
        """Whether the running forward is likely to use it, if it reaches its modules."""
        return self.divided_by is None or not self.divided_by.is_together

    def is_current(self, *, alone: bool = False) -> bool:
        gathered = self.gathered
        return gathered is not None and (alone or not gathered.is_lone) and gathered.versions == self.versions()

    def start_gather(self) -> Gather:
        context = self.context
        if (versions := self.versions()) != self._last_gathered:
            # This may run for another rank, from a side stream that the model has not ordered after the last update.
            context.compute_stream.catch_up()
            self._last_gathered = versions
        # A current resident copy may be in use, so a gather that only another rank wants goes to scratch buffers.
        is_resident = self.is_resident and not self.is_current()
        if is_resident:
            self.discard()  # So that the new copy can have the old one's memory.
        with profiled("gather", self.name):
            buffers = self._new_buffers(is_resident)
            pending = self._fill(buffers)
        return Gather(buffers, versions, Shared(pending, list(buffers.values()), context.device), is_resident)

    def _fill(self, buffers: dict[FlatParam, Tensor]) -> Pending:
        shards, uploaded = {}, None
        if (stream := self.context.upload_stream) is not None:
            shards = {flat: buffer[flat.own] for flat, buffer in buffers.items()}
            uploaded = stream.submit(_upload_all(shards), keep=())  # The `Gather` keeps the buffers alive.
        gathers = [flat.gather(buffer, shards[flat] if shards else flat.shard) for flat, buffer in buffers.items()]
        return self.context.gather_stream.submit(_at_once(gathers), keep=(), after=uploaded)

    def gather_alone(self, fulls: dict[FlatParam, Tensor]) -> None:
        """Make the gathered copy with no collective, from whole flats in host memory."""
        self.context.compute_stream.catch_up()
        self.discard()
        buffers = self._new_buffers(self.is_resident)
        pending = self.context.gather_stream.submit(_upload_whole(buffers, fulls), keep=())
        shared = Shared(pending, list(buffers.values()), self.context.device)
        self.accept(Gather(buffers, self.versions(), shared, self.is_resident, is_lone=True))

    def _new_buffers(self, is_resident: bool) -> dict[FlatParam, Tensor]:
        is_in_place, pool = is_resident and self.context.options.resident, self.context.pool
        return {f: f.resident() if is_in_place else pool.take(f.layout.numel, f.compute_dtype) for f in self.flats}

    def wait(self) -> None:
        """Let the current stream read the gathered copy. It may be another than the one that accepted it."""
        if self.gathered is not None:
            self.gathered.pending.wait()

    def accept(self, gather: Gather) -> None:
        with profiled("wait for gather", self.name):
            gather.pending.wait()
        self.gathered, self._weights = gather, None
        _unsharded.add(self._reference)
        for (flat, buffer), versions in zip(gather.buffers.items(), gather.versions, strict=True):
            flat.label(buffer, versions)
        if self.context.checksums is not None and self.has_checksums and not gather.is_lone:
            self.context.checksums.note_arrival(gather.buffers, gather.versions)

    def decline(self, gather: Gather) -> None:
        if gather.is_resident:
            self.accept(gather)
        else:
            gather.pending.wait()
            if self.context.checksums is not None and self.has_checksums:  # Other ranks use what this one has sent.
                self.context.checksums.note_arrival(gather.buffers, gather.versions)

    def reshard(self) -> None:
        """Let go of the gathered copy, unless it is resident. Its memory is reused once no tensor views it."""
        self.check_unedited()
        self._weights = None
        if self.gathered is not None and not self.gathered.is_resident:
            if self.context.checksums is not None:
                self.note_use()
            self.discard()

    def note_use(self) -> None:
        """Have the gathered copy checked as it is now."""
        if self.context.checksums is not None and self.gathered is not None and not self.gathered.is_lone:
            self.context.checksums.note_use(self.gathered.buffers, self.gathered.versions)

    def discard(self) -> None:
        self.gathered = self._weights = None
        _unsharded.discard(self._reference)

    def weights(self) -> UnshardedWeights:
        """The gathered copy as parameters. They are kept, so that all uses lead to one reduce."""
        self.check_unedited()
        assert self.gathered is not None
        if self._weights is None or not self._weights.is_valid():
            self._weights = UnshardedWeights(self.gathered.buffers, no_subclass=self.context.is_compiled)
        return self._weights

    def check_unedited(self) -> None:
        if self._weights is not None and (edited := self._weights.find_edited()):
            self.discard()
            refuse_edit(edited.name)


class PartUnit(Unit):
    """This rank's parts of the weights of `whole`. Passes use it while its group is together, and never alone."""

    has_checksums = False

    def __init__(self, whole: Unit, *, is_of_experts: bool) -> None:
        super().__init__(whole.context, whole.name)
        self.whole, self.flats = whole, [PartFlat(flat, is_of_experts=is_of_experts) for flat in whole.flats]

    @property
    def is_expected(self) -> bool:
        return not self.whole.is_expected

    def _new_buffers(self, is_resident: bool) -> dict[FlatParam, Tensor]:
        return {flat: cast(PartFlat, flat).new_buffer() for flat in self.flats}

    def _fill(self, buffers: dict[FlatParam, Tensor]) -> Pending:
        prepared = [cast(PartFlat, flat).prepare_gather(buffer) for flat, buffer in buffers.items()]
        scratch = [tensor for _, tensors in prepared for tensor in tensors]
        return self.context.gather_stream.submit(_at_once([gather for gather, _ in prepared]), keep=scratch)


class UnshardCache:
    """Which units this rank has unsharded, and which are on their way."""

    def __init__(self) -> None:
        self.prefetched: dict[Unit, Gather] = {}
        """Gathers that have started and that no forward or backward has claimed, oldest first."""
        self.held: dict[Unit, None] = {}
        self._pinned: set[Unit] | None = None

    def start_gather(self, unit: Unit) -> None:
        if unit in self.prefetched:
            self._decline(unit)
        while len(self.prefetched) >= MOST_PREFETCHED:
            self._decline(next(iter(self.prefetched)))
        self.prefetched[unit] = unit.start_gather()

    def is_coming(self, unit: Unit) -> bool:
        return unit in self.prefetched and self.prefetched[unit].versions == unit.versions()

    def claim(self, unit: Unit) -> None:
        """Take `unit`'s gather. Older ones are for units that this rank has skipped."""
        while (oldest := next(iter(self.prefetched))) is not unit:
            self._decline(oldest)
        unit.accept(self.prefetched.pop(unit))

    def decline_all(self) -> None:
        for unit in list(self.prefetched):
            self._decline(unit)

    def _decline(self, unit: Unit) -> None:
        unit.decline(self.prefetched.pop(unit))

    def make_room_for(self, unit: Unit) -> None:
        """A unit is resharded only when the next is wanted, so the last of a forward is still there for backward."""
        for other in list(self.held):
            if other.context is unit.context and other not in unit.enclosing_units:
                self.reshard(other)

    def reshard(self, unit: Unit) -> None:
        if not unit.active_forwards and unit not in (self._pinned or ()):
            unit.reshard()
            self.held.pop(unit, None)

    def reshard_all(self) -> None:
        self._pinned = None
        for unit in list(self.held):
            self.reshard(unit)

    def pin(self) -> None:
        """After `unpin`, the same units will be held as now."""
        if self._pinned is None:
            self._pinned = set(self.held)

    def unpin(self) -> None:
        if self._pinned is not None:
            for unit in list(self.held):
                self.reshard(unit)
            self._pinned = None


_unsharded: set[weakref.ref[Unit]] = set()


def wait_for_units_in_use() -> None:
    """Call when a pass turns to a stream of the model's own, where it reads weights with no hook of ours."""
    in_backward = torch._C._current_graph_task_id() != -1
    for reference in _unsharded.copy():  # A copy, as a data loader's thread may be the caller.
        if (unit := reference()) is not None and (unit.active_forwards or in_backward):
            unit.wait()


def _upload_all(shards: dict[FlatParam, Tensor]) -> AsyncOp:
    for flat, shard in shards.items():
        shard.copy_(flat.shard, non_blocking=True)
    yield


def _upload_whole(buffers: dict[FlatParam, Tensor], fulls: dict[FlatParam, Tensor]) -> AsyncOp:
    for flat, buffer in buffers.items():
        is_shard_within = buffer[flat.own].data_ptr() == flat.shard.data_ptr()  # Other ranks may be reading it.
        for part in (slice(flat.own.start), slice(flat.own.stop, None)) if is_shard_within else [slice(None)]:
            buffer[part].copy_(fulls[flat][part])
    yield


def _at_once(gathers: Iterable[AsyncOp]) -> AsyncOp:
    for gather in gathers:
        next(gather, None)
    yield
    for gather in gathers:
        yield from gather
