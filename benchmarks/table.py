"""A benchmark's result, and its Markdown."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    samples: dict[str, Any] = field(default_factory=dict)

    def markdown(self) -> str:
        lines = [f"| {' | '.join(row)} |" for row in (self.columns, ["---"] * len(self.columns), *self.rows)]
        return "\n\n".join([f"### {self.title}", "\n".join(lines), *self.notes]) + "\n"


def seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g} s"


def mebibytes(value: float | None) -> str:
    return "-" if value is None else f"{round(value):,} MiB"


def ratio(value: float | None, reference: float | None, limit: float | None = None) -> str:
    if value is None or not reference:
        return "-"
    text = f"{value / reference:.2f}x"
    return (
        text if limit is None else f"{text} (limit {limit:.2f}x: {'met' if value / reference <= limit else 'MISSED'})"
    )
