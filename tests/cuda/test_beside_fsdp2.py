"""A steady step beside FSDP2's, each at its best: no more host waits, collectives or bytes, and no less overlap."""

from collections import Counter
from itertools import combinations

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

import shardwise as sw
from tests import emulator
from tests.emulator import Collective, Connection, Copy, HostWait, Kernel, Pinning
from tests.support.parity import Block, Net, batch, seeded

WIDTH = 32
WARM_UP = 3
SMALL = 32
"""In bytes. A transfer of no more than this carries a norm or the NaN check's sums, and no weights or gradients."""


class Even(Block):
    """Its sizes need no padding in either library."""

    def __init__(self, width):
        super().__init__(width)
        self.up, self.down = torch.nn.Linear(width, 2 * width), torch.nn.Linear(2 * width, width)


def build():
    model = Net(depth=4, width=WIDTH, block=Even)
    model.first, model.head = torch.nn.Linear(31, WIDTH), torch.nn.Linear(WIDTH, 2 * WIDTH, bias=False)
    return model


def ours(mesh, offload):
    model = sw.shard(seeded(build), mesh=mesh, offload=offload, precision=sw.Precision(compute=torch.bfloat16))
    return model, lambda is_last: None, lambda: sw.clip_grad_norm_(model, 1.0)


def fsdp2(mesh, offload):
    model = seeded(build)
    policies = {
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "offload_policy": CPUOffloadPolicy() if offload else OffloadPolicy(),
    }
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **policies)
    return model, model.set_requires_all_reduce, lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def traced_step(library, mesh, microbatches, offload):
    model, announce, clip = library(mesh, offload)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    inputs = batch(dist.get_rank(), width=31).cuda()

    def step():
        for index in range(microbatches):
            announce(index == microbatches - 1)
            model(inputs).float().square().mean().backward()
        norm = clip()
        optimizer.step()
        optimizer.zero_grad()
        return norm

    for _ in range(WARM_UP):
        step()
    with emulator.trace() as events:
        norm = step()
    return events, float(getattr(norm, "full_tensor", lambda: norm)())


def kind_of(transfer):
    """An all-to-all does a reduce-scatter's job, and sends as large a share of its buffer."""
    kind = transfer.kind if isinstance(transfer, Collective) else transfer.direction
    return "reduce_scatter" if kind == "all_to_all" else kind


def figures(events):
    """Two counters: of what should be low, and of what should be high."""
    costs, overlaps = Counter(), Counter()
    costs.update(type(event).__name__ for event in events.of(HostWait, Collective, Connection, Pinning))
    products = [kernel for kernel in events.of(Kernel) if kernel.name.endswith("mm")]
    transfers = [transfer for transfer in events.of(Collective, Copy) if transfer.bytes > SMALL]
    for transfer in transfers:
        kind = kind_of(transfer)
        costs[f"{kind} bytes"] += transfer.bytes
        if not any(map(transfer.overlaps, products)):
            costs[f"{kind} bytes with no product beside them"] += transfer.bytes
    for pair in combinations(transfers, 2):
        overlaps[" beside ".join(sorted(map(kind_of, pair)))] |= pair[0].overlaps(pair[1])
    return costs, overlaps


def compare(replicas, microbatches, offload):
    if replicas > 1:
        mesh = init_device_mesh("cuda", (replicas, 2), mesh_dim_names=("replicate", "shard"))
    else:
        mesh = init_device_mesh("cuda", (2,))
    events, norm = traced_step(ours, mesh, microbatches, offload)
    their_events, their_norm = traced_step(fsdp2, mesh, microbatches, offload)
    assert norm == pytest.approx(their_norm, rel=0.01)  # They train the same model, in bf16.
    return figures(events), figures(their_events)


@pytest.mark.parametrize(
    ("replicas", "microbatches", "offload"),
    [(1, 1, False), (1, 3, False), (2, 1, False), (2, 3, False), (1, 1, True)],
    ids=["plain", "accumulating", "replicated", "replicated and accumulating", "offloaded"],
)
def test_a_step_costs_no_more_and_overlaps_no_less(gpus, replicas, microbatches, offload):
    by_rank = gpus.run(2 * replicas, compare, replicas, microbatches, offload)
    for (costs, overlaps), (their_costs, their_overlaps) in by_rank:
        assert costs["all_gather bytes"] and their_overlaps["all_gather beside reduce_scatter"]
        assert not costs - their_costs
        assert 2 * costs["reduce_scatter bytes"] == their_costs["reduce_scatter bytes"]
        assert not their_overlaps - overlaps
