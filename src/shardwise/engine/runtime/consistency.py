"""What ranks compare at each sync point, to catch the mistakes that would give a wrong number without an error."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from shardwise.comm import HostGroup, Phase
from shardwise.engine.storage.flat import FlatParam, ShardedParam, Versions
from shardwise.engine.storage.journal import Journal
from shardwise.errors import ShardwiseError


class Digests(NamedTuple):
    """What a rank sends in each exchange. Every rank gets back the lowest and the highest of each."""

    usage: int
    """Which parameters have had a gradient."""
    has_findings: int
    """Whether a loss or a gradient was not finite."""
    path: int
    """The operations that have run."""
    weights: int
    others: int
    """The journal's two: of edits to weights, and of the other sharded tensors that were made or dropped."""
    edits: int
    """Which gradients the user's code has changed in place."""
    stale: int
    """Which lasting gathered copies are older than their shards."""
    scales: int
    """The numbers that gradients were scaled by, where those may differ by rank."""
    reduces: int
    """How many reduces the gradients hold."""
    plain: int
    """The gradients of unsharded parameters."""
    partial: int
    """Whether a gradient holds a part of a backward pass that failed."""


class ConsistencyCheck:
    def __init__(self, host_group: HostGroup, journal: Journal) -> None:
        self._host_group, self._journal = host_group, journal
        self.params: Sequence[ShardedParam] = ()
        """The parameters whose gradients are about to be used."""
        self.plain: Sequence[Tensor] = ()
        """The unsharded parameters that are used with them."""
        self.resident: WeakKeyDictionary[FlatParam, Versions] = WeakKeyDictionary()
        """Flats whose gathered copies last. An edit through `local` on one rank would leave the others' stale."""
        self._path = self._edits = self._scales = 0

    def record(self, event: int) -> None:
        self._path = hash((self._path, event)) >> 2

    def note_edit(self, params: Sequence[ShardedParam], scalars: Sequence[Tensor]) -> None:
        """The user's code is changing these parameters' gradients in place."""
        self._edits += sum(param.key >> 32 for param in params)
        if scalars and params[0].context.has_ignored:  # A norm that includes their gradients may differ by rank.
            self._scales = zlib.crc32(repr([scalar.item() for scalar in scalars]).encode(), self._scales)

    def note_weights_written(self, params: Sequence[ShardedParam]) -> None:
        """The journal knows of these writes, and so its digest speaks for them."""
        for param in params:
            if seen := self.resident.get(param.flat):
                self.resident[param.flat] = (*seen[: param.index], param.values._version, *seen[param.index + 1 :])

    def forget_edits(self) -> None:
        self._edits = self._scales = 0
        for flat in self.resident:
            self.resident[flat] = flat.versions()

    def edits_digest(self) -> int:
        return hash((self._journal.weights_digest(), self._edits))

    def digests(self, *, usage: int, has_findings: bool) -> Digests:
        stale = sum(hash((operation,)) >> 32 for operation, is_stale in self._staleness() if is_stale)
        plain = zlib.crc32(repr([each.grad.sum().item() for each in self.plain if each.grad is not None]).encode())
        reduces = sum(param.reduces_in_grad for param in self.params)
        partial = any(param.grad_is_partial for param in self.params)
        weights, others = self._journal.weights_digest(), self._journal.others_digest()
        return Digests(
            usage, has_findings, self._path, weights, others, self._edits, stale, self._scales, reduces, plain, partial
        )

    def _staleness(self) -> list[tuple[int, bool]]:
        return [(flat.operation, flat.versions() != seen) for flat, seen in self.resident.items()]

    def _is_stale_on_some_ranks(self) -> bool:
        """Collective. The digests also differ if one rank's garbage collector has freed a model before another's."""
        found = {tuple(pair) for theirs in self._host_group.exchange(self._staleness()) for pair in theirs}
        return any((operation, not is_stale) in found for operation, is_stale in found)

    def check(self, phase: Phase, lowest: Digests, highest: Digests) -> None:
        """Takes the range of each digest over the ranks, so all raise alike."""
        is_partly_stale = lowest.stale != highest.stale and self._is_stale_on_some_ranks()
        self.forget_edits()
        if lowest.path != highest.path:
            raise ShardwiseError(
                "The ranks took different paths through the model, although lockstep=True promised that they would "
                "not. Their gradients are wrong. Leave lockstep out."
            )
        if lowest.weights != highest.weights or lowest.edits != highest.edits or is_partly_stale:
            raise ShardwiseError(
                "Some ranks changed a sharded weight or gradient in place and others had not, so only a part of it "
                "changed. Make the change on every rank, after shardwise.join(model) if they run different numbers of "
                "batches, or inside shardwise.gathered(model, writeback=True). If the model is done with, delete it "
                "before you go on to another."
            )
        if lowest.scales != highest.scales:
            raise ShardwiseError(
                "The ranks scaled sharded gradients by different numbers, as torch's clip_grad_norm_ does if it is "
                "given parameters from shard(ignore=...). Use shardwise.clip_grad_norm_."
            )
        if phase == Phase.CALL and lowest.reduces != highest.reduces:
            raise ShardwiseError(
                "The ranks cleared their gradients at different moments. Each holds a part of all ranks' sum, so one "
                "cannot start again alone. Call zero_grad() on every rank, and redo the whole step on every rank."
            )
        if phase == Phase.CALL and lowest.plain != highest.plain:
            raise ShardwiseError(
                "Some of these parameters are not sharded, and their gradients differ between ranks, so each rank "
                "would train a copy of its own. Call shardwise.shard on the whole model, or on every part of it. If "
                "that is meant, list them in shard(ignore=...)."
            )
        if phase == Phase.CALL and highest.partial:
            raise ShardwiseError(
                "The gradients hold a part of a backward pass that failed. Call zero_grad() on every rank, and redo "
                "the whole step on every rank."
            )
