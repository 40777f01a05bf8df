"""Sets of ranks in messages. `shardwise status` has them too, so this imports no torch."""

from collections.abc import Sequence


def name_ranks(ranks: Sequence[int]) -> str:
    """As in "ranks 0-6, 8-4095", and never long."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:6])
    more = sum(last - first + 1 for first, last in runs[6:])
    return f"rank{'s' * (len(ranks) > 1)} {listed}" + (f" and {more} more" if more else "")
