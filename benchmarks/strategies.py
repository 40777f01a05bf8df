"""A training step under the strategies that keep whole weights, each beside the peer that shards as much.

The step is that of `step`, and time, memory and losses are taken as there. At few tokens, communication weighs most.
"""

from collections.abc import Iterator

from benchmarks.contenders import CONTENDERS
from benchmarks.settings import Settings
from benchmarks.step import measure
from benchmarks.table import Table, beside

PEERS = {"grads": "deepspeed-2", "optimizer": "deepspeed-1", "none": "ddp"}


def run(settings: Settings) -> Iterator[Table]:
    tokens = settings.tokens[0]
    table = Table(
        "A step by strategy",
        [f"{tokens} tokens per rank", "Time", "Against its peer", "Peak memory", "Against its peer"],
    )
    costs = measure(table, settings, [name for pair in PEERS.items() for name in pair], tokens)
    for name, cost in costs.items():
        peer = costs.get(PEERS.get(name, ""))
        table.rows.append([CONTENDERS[name].label, *beside(cost, peer)])
        table.limit(f"The time of {CONTENDERS[name].label}", cost[0], peer and peer[0], 1.0)
    yield table
