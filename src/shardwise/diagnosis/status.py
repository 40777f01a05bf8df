"""Finding the jobs on this host, and their tables for `shardwise status`."""

import asyncio
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress

from shardwise.diagnosis import stacks
from shardwise.diagnosis.local_socket import Listener, ask_job, ask_reports, listeners
from shardwise.diagnosis.process import examine, state_and_parent
from shardwise.diagnosis.report import SILENT, Report
from shardwise.diagnosis.slow import Lag, lags
from shardwise.errors import ShardwiseError

_GREETING_SECONDS = 4.0
_SURVEY_SECONDS = 120.0
_FRAMES = 40
_WHERE = (
    "Run this on one of the job's hosts, in its container and as its user, once it has called shardwise.shard. It "
    "needs Linux, and a job without SHARDWISE_DIAGNOSIS=0."
)


def find_listeners(pid: int | None) -> list[Listener]:
    found = [each for each in listeners() if pid is None or pid in _lineage(each.pid)]
    if not found:
        opening = f"Process {pid} is no rank of yours, and has started none." if pid else "No job of yours runs here."
        raise ShardwiseError(f"{opening} {_WHERE}")
    return found


def _lineage(pid: int) -> Iterator[int]:
    while pid:
        yield pid
        _, pid = state_and_parent(pid)


def read_jobs(found: Sequence[Listener], *, with_stacks: bool) -> list[list[Report]]:
    if not (jobs := asyncio.run(_read_jobs(found, with_stacks))):
        raise ShardwiseError(f"No job of yours answered. {_WHERE}")
    return jobs


async def _read_jobs(found: Sequence[Listener], with_stacks: bool) -> list[list[Report]]:
    greetings = (asyncio.wait_for(ask_job(each), _GREETING_SECONDS) for each in found)
    names = await asyncio.gather(*greetings, return_exceptions=True)
    jobs: dict[str, list[Report]] = {}
    for listener, name in zip(found, names, strict=True):
        if isinstance(name, str) and name not in jobs:
            with suppress(OSError):
                jobs[name] = await asyncio.wait_for(ask_reports(listener, with_stacks=with_stacks), _SURVEY_SECONDS)
    # A frozen rank may have no peer on this host to speak for it.
    host = socket.gethostname()
    shown = {each.pid for job in jobs.values() for each in job if each.host == host}
    frozen = [each.pid for each, name in zip(found, names, strict=True) if isinstance(name, TimeoutError)]
    examined = await asyncio.gather(*(examine(Report(-1, host, pid, SILENT)) for pid in frozen if pid not in shown))
    return [*jobs.values(), *([list(examined)] if examined else [])]


def describe(reports: Sequence[Report], *, with_stacks: bool) -> str:
    by_rank = {lag.report.rank: lag for lag in lags(reports)}
    rows = [["Rank", "Host", "PID", "Step", "Phase", "Memory", "GPU peak", "Lag", "Still", ""]]
    rows += [_row(report, by_rank.get(report.rank)) for report in reports]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if with_stacks:
        lines += ["", "Stacks, with the innermost call last:", *stacks.grouped(reports, frames=_FRAMES, groups=None)]
    return "\n".join(lines)


def _row(report: Report, lag: Lag | None) -> list[str]:
    remark = report.fault or (f"waits {report.waiting}" if report.waiting else "")
    if lag and lag.is_steady and not report.fault:
        remark = f"is slow in {lag.kind}"
    cells = [
        "?" if report.rank < 0 else str(report.rank),
        report.host,
        str(report.pid),
        str(report.step) if report.phase else "-",
        report.phase or "-",
        _gibibytes(report.host_bytes),
        _gibibytes(report.device_bytes),
        f"{round(lag.seconds * 1000):+,} ms" if lag else "-",
        f"{report.still:.0f} s" if report.phase else "-",
        remark,
    ]
    return [" ".join(cell.split()) for cell in cells]


def _gibibytes(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count else "-"
