"""Draw the README's chart from the first table of docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def headlines(page: str) -> list[tuple[str, str, float]]:
    """What was measured, the peer, and Shardwise's share of the peer's figure."""
    section = page.split("## At a glance")[1].split("\n## ")[0]
    rows = re.findall(r"^\| \[(.+?)\]\(.+?\) \| (.+?) \| (-?[\d.]+)\u00d7 \|$", section, re.MULTILINE)
    return [(what, peer, float(share)) for what, peer, share in rows]


def main() -> None:
    rows = headlines((DOCS / "benchmarks.md").read_text())[::-1]
    figure = Figure(figsize=(8, 0.4 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    labels = [what for what, _, _ in rows]
    axes.barh(labels, [1.0] * len(rows), 0.7, color="#e3e3e3")
    axes.barh(labels, [share for _, _, share in rows], 0.7, color="#1f6fb2")
    for place, (_, peer, share) in enumerate(rows):
        at, side, color = (share - 0.015, "right", "white") if share > 0.85 else (share + 0.015, "left", "black")
        axes.text(at, place, f"{share:.2f}\N{MULTIPLICATION SIGN}", va="center", ha=side, color=color, weight="bold")
        axes.text(1.02, place, peer, va="center", color="#555555")
    axes.set(xlim=(0, 1.5), xticks=[], title="Shardwise as a share of its peer, on CPU ranks (less is better)")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    figure.savefig(DOCS / "images" / "headline.png", dpi=110)


if __name__ == "__main__":
    main()
