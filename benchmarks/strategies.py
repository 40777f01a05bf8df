"""A training step under the strategies that keep whole weights, each beside the peer that shards as much.

Time, memory and losses are taken as in `step`, at the fewest tokens, where communication weighs the most.
"""

from collections.abc import Iterator

from benchmarks.contenders import CONTENDERS
from benchmarks.settings import Settings
from benchmarks.step import measure
from benchmarks.table import Table, mebibytes, ratio, seconds

PEERS = {"grads": "deepspeed-2", "optimizer": "deepspeed-1", "none": "ddp"}


def run(settings: Settings) -> Iterator[Table]:
    tokens = min(settings.tokens)
    table = Table(
        f"Step by strategy, {tokens} tokens per rank",
        ["", "Time", "Against its peer", "Peak memory", "Against its peer"],
    )
    has_deepspeed = "deepspeed" in settings.contenders
    names = [name for pair in PEERS.items() for name in pair if has_deepspeed or CONTENDERS[name].needs != "deepspeed"]
    figures = measure(table, settings, names, tokens)
    for name, (time, peak) in figures.items():
        peer_time, peer_peak = figures.get(PEERS.get(name, name), (None, None))
        time_ratio = ratio(time, peer_time, 1.0 if name in PEERS and settings.has_limits else None)
        table.rows.append([CONTENDERS[name].label, seconds(time), time_ratio, mebibytes(peak), ratio(peak, peer_peak)])
    yield table
