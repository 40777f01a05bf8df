"""What every rank does once the ranks have agreed, whichever of them asked: run an operation, or pass a sync point."""

from collections.abc import Mapping, Sequence

import torch

from shardwise.comm import Channel, HostGroup, Phase, Work, activity
from shardwise.engine.runtime.consistency import ConsistencyCheck, Digests
from shardwise.engine.runtime.evaluation import Evaluations
from shardwise.engine.runtime.finite import FiniteWatch
from shardwise.engine.runtime.reducer import GradReducer
from shardwise.engine.runtime.schedules import Target
from shardwise.engine.runtime.unit import Unit, UnshardCache
from shardwise.engine.storage.context import Collective, outside_inference_mode
from shardwise.engine.storage.flat import FlatParam
from shardwise.engine.storage.journal import Journal
from shardwise.errors import ShardwiseError


class Executor:
    """The channel's `Handler`. It may be working for other ranks, so it never looks at which pass this rank is in."""

    def __init__(self, host_group: HostGroup, targets: Mapping[int, Target]) -> None:
        """Collective. `targets` are by operation."""
        self._targets = targets
        self.channel = Channel(host_group, self)
        self.reducer = GradReducer(host_group)
        self.journal = Journal(host_group)
        self.consistency = ConsistencyCheck(host_group, self.journal)
        self.finite = FiniteWatch(host_group)
        self.cache, self.evaluations = UnshardCache(), Evaluations(self.channel)

    def run(self, operation: int) -> None:
        if (target := self._targets.get(operation)) is None:
            raise ShardwiseError(
                "Another rank uses a model that this rank has deleted. Delete it on all ranks at once."
            )
        if timeline := activity.timeline:
            before = timeline.switch(Work.COMMUNICATION)
        with outside_inference_mode():
            torch._C._set_grad_enabled(False)
            if isinstance(target, Unit):
                self.cache.start_gather(target)
            elif isinstance(target, FlatParam):
                self.reducer.start_reduce(target, operation)
                self.finite.has_reduced = True
            else:
                target.run()
        if timeline:
            timeline.switch(before)
        activity.moves += 1
        self.consistency.record(operation)

    def describe(self, operation: int) -> str:
        if isinstance(target := self._targets[operation], Collective):
            return target.description
        return f"the weights of {target.name}" if isinstance(target, Unit) else f"the gradients of {target.unit_name}"

    def digests(self) -> Digests:
        return self.consistency.digests(usage=self.reducer.usage, has_findings=bool(self.finite.findings))

    def edits_digest(self) -> int:
        return self.consistency.edits_digest()

    def on_common_forward(self, lowest: Sequence[int], highest: Sequence[int]) -> None:
        """What is kept for working alone goes before the activations come."""
        self.evaluations.host_copies.clear()
        low, high = Digests(*lowest), Digests(*highest)
        if (low.weights, low.others) == (high.weights, high.others):
            self.journal.meet(same_weights=True, same_others=True, is_call=False)

    def on_sync_point(self, phase: Phase, lowest: Sequence[int], highest: Sequence[int]) -> None:
        self.evaluations.on_sync_point(phase)
        low, high = Digests(*lowest), Digests(*highest)
        with torch.inference_mode(False), torch.no_grad():
            # While a forward ends, another rank may be in the middle of a backward, and keeps what it has.
            if phase > Phase.FORWARD_END:
                self.cache.decline_all()
                self.cache.reshard_all()
                if self.channel.lockstep:
                    self.consistency.record(self.reducer.usage)
                # Ranks that broke a promise of lockstep would disagree on these collectives. The check stops them.
                if low.path == high.path:
                    if phase > Phase.BACKWARD_END:
                        self.reducer.average_replicas()
                    self.reducer.publish(same_usage=low.usage == high.usage)
        if phase == Phase.CALL or not self.channel.lockstep:
            same_weights, same_others = low.weights == high.weights, low.others == high.others
            if self.journal.meet(same_weights=same_weights, same_others=same_others, is_call=phase == Phase.CALL):
                high = high._replace(weights=low.weights)
        self.consistency.check(phase, low, high)
        if phase == Phase.CALL:
            self.finite.on_call(has_findings=bool(high.has_findings))
