"""Which rank is steadily behind its peers, by the time that each has worked in the same steps."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from shardwise.diagnosis.report import Report, capitalized

WINDOW = 6
"""How many timed steps are compared. A slow rank is behind in all but one of them."""
_LEAST_SHARE = 0.2
_LEAST_SECONDS = 0.01
_KINDS = ("data", "compute", "communication")
_CAUSES = {
    "data": "Look at its data loader, its disk, and whatever else only it does between passes.",
    "compute": "Look at its device's clocks and temperature, and for other processes on its device or cores.",
    "communication": "Look at its network interface, and at its host's memory and cores.",
}


class Sample(NamedTuple):
    """One step of one rank. Its waits for other ranks are in none of the times."""

    step: float
    data: float
    compute: float
    communication: float
    forwards: float
    elements: float
    """Of the forwards' inputs."""
    pairs: float
    """Their elements, each times the length of its sequence. Attention's work grows so."""

    @property
    def seconds(self) -> float:
        return self.data + self.compute + self.communication


class Lag(NamedTuple):
    """A rank against the median rank, in the median step. It is allowed more time for more work."""

    report: Report
    seconds: float
    share: float
    kind: str
    is_steady: bool

    def __str__(self) -> str:
        return (
            f"{capitalized(self.report.label)} is slow in {self.kind}: it works {self.seconds * 1000:,.0f} ms "
            f"({self.share:.0%}) longer than its peers in each step, and they wait for it. {_CAUSES[self.kind]}"
        )


def lags(reports: Sequence[Report]) -> list[Lag]:
    """For each rank that has timed steps in common with the others."""
    timed = [(report, {each[0]: Sample(*each) for each in report.samples}) for report in reports if report.samples]
    if len(timed) < 2 or not (steps := sorted(set.intersection(*(set(own) for _, own in timed)))[-WINDOW:]):
        return []
    middle = (len(timed) - 1) // 2
    peers = [sorted((own[step] for _, own in timed), key=lambda each: each.seconds)[middle] for step in steps]
    return [_lag(report, [own[step] for step in steps], peers) for report, own in timed]


def slow_ranks(reports: Sequence[Report]) -> list[Lag]:
    """The slowest comes first."""
    return sorted((lag for lag in lags(reports) if lag.is_steady), key=lambda lag: -lag.seconds)


def _lag(report: Report, samples: list[Sample], peers: list[Sample]) -> Lag:
    excesses, shares, behind = [], [], 0
    for own, peer in zip(samples, peers, strict=True):
        # Less work earns no less time, as a step has fixed costs.
        allowance = max(1.0, *(ours / max(theirs, 1e-9) for ours, theirs in zip(own[4:], peer[4:], strict=True)))
        excess = [getattr(own, kind) - allowance * getattr(peer, kind) for kind in _KINDS]
        if sum(excess) < 0:  # Within its allowance, it is level with the peer and not ahead.
            excess = [min(own.seconds - peer.seconds, 0.0) / len(_KINDS)] * len(_KINDS)
        excesses.append(excess)
        shares.append(sum(excess) / max(allowance * peer.seconds, 1e-9))
        behind += shares[-1] >= _LEAST_SHARE and sum(excess) >= _LEAST_SECONDS
    _, kind = max(zip(map(median, zip(*excesses, strict=True)), _KINDS, strict=True))
    is_steady = len(samples) == WINDOW and behind >= WINDOW - 1
    return Lag(report, median(map(sum, excesses)), median(shares), kind, is_steady)
