"""A benchmark's result, and its Markdown as docs/benchmarks.md and docs/scale.md show it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

TIMES = "\N{MULTIPLICATION SIGN}"

Cost = tuple[float, float | None]
"""A contender's seconds, and its MiB where they can be read."""


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    samples: dict[str, Any] = field(default_factory=dict)
    misses: list[str] = field(default_factory=list)
    headlines: list[list[str]] = field(default_factory=list)

    def limit(self, what: str, value: float | None, reference: float | None, limit: float) -> None:
        """Note it if `value` is more than `limit` times `reference`."""
        if value is not None and reference and value > limit * reference:
            self.misses.append(f"**{what} is {ratio(value, reference)}, and misses its limit of {limit:.3g}{TIMES}.**")

    def headline(self, what: str, section: str, peer: str, value: float | None, reference: float | None) -> None:
        """Add a row to "At a glance". `section` is an anchor in docs/benchmarks.md."""
        self.headlines.append([f"[{what}](#{section})", peer, ratio(value, reference)])

    def markdown(self) -> str:
        lines = ["|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (self.columns, *self.rows)]
        lines.insert(1, "|" + "---|" * len(self.columns))
        return "\n\n".join([f"### {self.title}", "\n".join(lines), *dict.fromkeys(self.notes), *self.misses]) + "\n"


def seconds(value: float | None) -> str:
    """To three digits."""
    if value is None:
        return ""
    number, unit = (1000 * value, "ms") if abs(value) < 0.9995 else (value, "s")
    return f"{number:.{2 if abs(number) < 10 else 1 if abs(number) < 100 else 0}f} {unit}"


def mebibytes(value: float | None) -> str:
    return "" if value is None else f"{round(value):,} MiB"


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count else ""


def gigabytes(count: float) -> str:
    """Without the unit, for tables that have many."""
    return f"{count / 1e9:,.{0 if count >= 1e11 or not count else 1}f}"


def ratio(value: float | None, reference: float | None) -> str:
    return "" if value is None or not reference else f"{value / reference:.2f}{TIMES}"


def beside(own: Cost, peer: Sequence[float | None] | None) -> list[str]:
    """The cells of time and of memory, each followed by its ratio to the peer's."""
    peer_time, peer_peak = peer or (None, None)
    return [seconds(own[0]), ratio(own[0], peer_time), mebibytes(own[1]), ratio(own[1], peer_peak)]
