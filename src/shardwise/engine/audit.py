"""What ranks compare whenever they meet, to catch the mistakes that would give a wrong number without an error."""

from collections.abc import Sequence

from shardwise.comm import Phase
from shardwise.engine.flat import Slot
from shardwise.errors import ShardwiseError


class Audit:
    def __init__(self) -> None:
        self.edited = False
        """Since the last meeting, the user's code has changed a weight or a gradient in place."""
        self.slots: Sequence[Slot] = ()
        """The parameters whose gradients are about to be used."""
        self._history = 0

    def record(self, event: int) -> None:
        self._history = hash((self._history, event)) >> 2

    def marks(self) -> list[int]:
        torn = any(slot.torn for slot in self.slots)
        return [self._history, self.edited, torn, sum(slot.tally for slot in self.slots)]

    def check(self, phase: Phase, lowest: Sequence[int], highest: Sequence[int]) -> None:
        """Takes the range of each mark over the ranks, so all raise alike."""
        paths_differ, edits_differ, _, tallies_differ = (low != high for low, high in zip(lowest, highest, strict=True))
        self.edited = False
        if paths_differ:
            raise ShardwiseError(
                "The ranks took different paths through the model, although lockstep=True promised that they would "
                "not. Their gradients are wrong. Leave lockstep out."
            )
        if edits_differ:
            raise ShardwiseError(
                "Some ranks changed a sharded weight or gradient in place and others had not, so only a part of it "
                "changed. Make the change on every rank, after shardwise.join(model) if they run different numbers of "
                "batches, or inside shardwise.gathered(model, writeback=True)."
            )
        if phase == Phase.CALL and tallies_differ:
            raise ShardwiseError(
                "The ranks cleared their gradients at different moments. Each holds a part of all ranks' sum, so one "
                "cannot start again alone. Call zero_grad() on every rank, and redo the whole step on every rank."
            )
        if phase == Phase.CALL and highest[2]:
            raise ShardwiseError(
                "The gradients hold a part of a backward pass that failed. Call zero_grad() on every rank, and redo "
                "the whole step on every rank."
            )
