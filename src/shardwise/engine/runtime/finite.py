"""Naming the rank and the unit in which a loss or a gradient first was not finite.

A rank that has found something in its `Samples` says so in the exchange of a sync point that it makes anyway. Only then
do the ranks wait for their devices, and compare what they have.
"""

import logging
import socket
from collections import defaultdict
from weakref import WeakSet

from shardwise.comm import HostGroup
from shardwise.engine.storage.samples import Finding, Samples, Seen
from shardwise.layout.ranks import name_ranks

_logger = logging.getLogger("shardwise")
_PLACES = {
    Seen.UNIT_OUTPUT: "in the output of {}",
    Seen.MODEL_OUTPUT: "in the output of {}, after its last block",
    Seen.LOSS: "in the loss that {} returned",
    Seen.GRADIENT: "in backward, in the gradients of {}",
}


class FiniteWatch:
    """One for each set of ranks."""

    def __init__(self, host_group: HostGroup) -> None:
        self._host_group = host_group
        self._models: WeakSet[Samples] = WeakSet()
        self.step, self.has_reduced = 0, False
        """It counts the calls that have followed a reduce, and so is the same on all ranks."""
        self.findings: list[Finding] = []
        self.origin = ""
        """A sentence on where the last run of bad steps began."""
        self._last_bad = -2
        self._said: set[str] = set()

    def add(self, samples: Samples) -> None:
        self._models.add(samples)
        self.origin, self._last_bad, self._said = "", -2, set()

    def remove(self, samples: Samples) -> None:
        self._models.discard(samples)

    def collect(self, *, wait: bool = False) -> None:
        for samples in self._models:
            self.findings += samples.collect(self.step, wait=wait)

    def on_call(self, *, has_findings: bool) -> None:
        """Called on all ranks when they have come to one call. `has_findings` is true if any of them has."""
        if has_findings:
            self.compare()
        self.step, self.has_reduced = self.step + self.has_reduced, False

    def compare(self) -> None:
        """Collective. The steps that directly follow a bad one say nothing, as all ranks have its NaN by then."""
        self.collect(wait=True)
        own, self.findings = self.findings, []
        everyone = self._host_group.exchange([socket.gethostname(), own])
        by_step: dict[int, dict[int, Finding]] = defaultdict(dict)
        for rank, (_, rows) in enumerate(everyone):
            for step, seen, name, position in sorted(rows, key=lambda row: row[1] == Seen.REDUCED):
                by_step[step].setdefault(rank, Finding(step, Seen(seen), name, position))
        for step, found in sorted(by_step.items()):
            if step > self._last_bad + 1:
                self.origin = self._describe(found, [host for host, _ in everyone])
                if self.origin not in self._said and self._host_group.rank == 0:
                    _logger.warning("A loss or a gradient is not finite. %s", self.origin)
                self._said.add(self.origin)
            self._last_bad = max(self._last_bad, step)

    def _describe(self, found: dict[int, Finding], hosts: list[str]) -> str:
        ranks = self._host_group.ranks
        if not (own := {rank: each for rank, each in found.items() if each.seen is not Seen.REDUCED}):
            for samples in self._models:
                samples.is_thorough = True
            return (
                f"It is in the reduced gradient of {next(iter(found.values())).name}, and in too few elements to tell "
                "from which rank. From now on all elements are checked."
            )
        # A collective within the model, such as SyncBatchNorm's, takes a NaN to the other ranks' later units.
        first, *others = sorted(own, key=lambda rank: (own[rank].seen, own[rank].position, rank))
        place = _PLACES[own[first].seen].format(own[first].name)
        if others and len(own) == len(ranks) and len({(each.seen, each.name) for each in own.values()}) == 1:
            return f"It arose on every rank, {place}. So suspect what they share: the weights, the rate or the loss."
        also = f" It also arose on {name_ranks([ranks[rank] for rank in others])}." if others else ""
        return f"It arose on rank {ranks[first]} (host {hosts[first]}), {place}.{also}"
