"""Which ranks wait, and for which, from a report of each."""

from collections.abc import Sequence
from typing import NamedTuple

from shardwise.diagnosis import stacks
from shardwise.diagnosis.report import ENDED, EXITED, SILENT, Report, capitalized
from shardwise.layout.ranks import name_ranks

_MOST_WAITS = 3
_FRAMES = 20
_FRAMES_IN_GROUPS = 5


class Standstill(NamedTuple):
    reports: Sequence[Report]
    waits: dict[str, list[int]]
    """The ranks that wait, by what for."""
    seconds: float
    """The longest of those waits."""
    awaited: list[Report]
    """Empty if every rank waits."""

    @property
    def is_expected(self) -> bool:
        """Whether the awaited ranks are at work that may well take this long."""
        return bool(self.awaited) and all(stacks.long_task(each.stack) for each in self.awaited)

    def warning(self) -> str:
        waited = f"{self.seconds:.0f} s"
        if not self.awaited:
            opening = f"No rank has got on for {waited}, and each is waiting. {self._who_waits()}"
            return "\n".join([opening, *stacks.grouped(self.reports, frames=_FRAMES_IN_GROUPS)])
        stuck = [each for each in self.awaited if not stacks.long_task(each.stack)]
        first, others = stuck[0], [each.rank for each in stuck[1:]]
        where = f" after {first.step} step{'s' * (first.step != 1)}, in {first.phase}" if first.phase else ""
        state = f"It {first.fault}. " if first.fault else ""
        too = f"{capitalized(name_ranks(others))} {'are' if others[1:] else 'is'} stuck too. " if others else ""
        opening = (
            f"{capitalized(first.label)} is stuck{where}. {state}{too}{self._who_waits()} It has been {waited}, and "
            "the job goes on waiting."
        )
        stack = [f"  The stack of rank {first.rank}:", *stacks.lines_of(first.stack, _FRAMES)] if first.stack else []
        return "\n".join([opening, *stack])

    def last_warning(self, timeout: float) -> str:
        opening = f"Ranks have waited {self.seconds:.0f} s, and the timeout is {timeout:g} s. All ranks, by stack:"
        return "\n".join([opening, *stacks.grouped(self.reports, frames=_FRAMES_IN_GROUPS)])

    def _who_waits(self) -> str:
        commonest = sorted(self.waits.items(), key=lambda each: -len(each[1]))[:_MOST_WAITS]
        return " ".join(
            f"{capitalized(name_ranks(ranks))} wait{'s' * (len(ranks) == 1)} {what}." for what, ranks in commonest
        )


def find_standstill(reports: Sequence[Report], seconds: float) -> Standstill | None:
    """None unless a rank has waited that long, for ranks that have not got on for half as long."""
    running = [each for each in reports if each.phase != EXITED]
    known = [each for each in running if each.fault not in (SILENT, ENDED)]
    answering = [each for each in running if not each.fault]
    if not answering:
        return None
    least = min(each.operations for each in known), min(each.collectives for each in known)
    waits = {each.rank: what for each in answering if (what := _wait_of(each, *least))}
    if not waits:  # Every host has given its GPU the same work.
        waits = {each.rank: "for a collective on the GPU" for each in answering if each.awaits_device}
    longest = max((each.still for each in answering if each.rank in waits), default=0.0)
    if longest < seconds:
        return None
    # A rank that answers may be waiting in a way that nothing shows, so one that does not is the better suspect.
    suspects = [each for each in running if each.fault] or [each for each in running if each.rank not in waits]
    awaited = [each for each in suspects if each.still >= seconds / 2 or each.fault in (SILENT, ENDED)]
    if not awaited and (suspects or any(each.still < seconds / 2 for each in answering)):
        return None
    by_wait: dict[str, list[int]] = {}
    for rank, what in waits.items():
        by_wait.setdefault(what, []).append(rank)
    return Standstill(reports, by_wait, longest, awaited)


def _wait_of(report: Report, operations: int, collectives: int) -> str:
    """On a GPU the host waits in whatever next needs a result. It shows only in having started more than a peer."""
    if report.waiting:
        return report.waiting
    if name := stacks.collective(report.stack):
        return f"in torch.distributed.{name}"
    if stacks.long_task(report.stack):
        return ""
    place = f", at {report.stack[-1]}" if report.stack else ""
    if report.operations > operations:
        return f"for weights or gradients{place}"
    return f"for a collective of the program's own{place}" if report.collectives > collectives else ""
