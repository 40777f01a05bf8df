"""What one rank does in a job of 8 to 4,096, for models of Llama's 70B and 405B shapes. See docs/scale.md."""

import gc
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import shardwise as sw
from benchmarks.processes import run_alone
from benchmarks.settings import TINY, Settings
from benchmarks.simulation import META, RANKS_PER_HOST, Device, Layer, Shape, llama, simulated
from benchmarks.table import Table, gigabytes, ratio, seconds
from shardwise.checkpoint.formats.native import manifest
from shardwise.checkpoint.schema.contents import MODEL, OPTIMIZER, Key, Metadata, Spec
from shardwise.layout.flat import Placement, lay_out
from shardwise.layout.planner import Copy
from shardwise.layout.replicas import choose_replica_holders
from shardwise.layout.transfers import Move, ShardLocation, moves_of
from shardwise.optim import MOMENTS

SHAPES = {"70B": Shape(8192, 28672, 80), "405B": Shape(16384, 53248, 126)}
SIZES = (8, 16, 512, 4096)
_TIMED_STEPS = 21


def _shardwise(model: nn.Module, **options: Any) -> Callable[[], Any]:
    sw.shard(model, units=[Layer], precision=sw.Precision(compute=torch.bfloat16), **options)
    return lambda: sw.clip_grad_norm_(model, 1.0)


def _fsdp2(model: nn.Module) -> Callable[[], Any]:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)


CONTENDERS = {"shardwise": _shardwise, "fsdp2": _fsdp2}


def measure_steps(
    contenders: Iterable[str], shape: Shape, ranks: int, steps: int = _TIMED_STEPS, **options: Any
) -> dict[str, dict[str, float]]:
    """For each, the counts of one step and the median of its seconds, after a first step that learns the schedule.

    The contenders take turns, so that a slow spell of the machine falls on all of them.
    """
    with simulated(ranks) as counts:
        device, jobs, setups = Device(counts), {}, {}
        for name in contenders:
            model, began = llama(shape), time.perf_counter()
            clip = CONTENDERS[name](model, **options)
            setups[name] = time.perf_counter() - began
            jobs[name] = model, clip, torch.optim.AdamW(model.parameters(), fused=True)
        samples, found = defaultdict(list), {}
        for name, (model, clip, optimizer) in [*jobs.items()] * (1 + steps):
            counts.clear()
            began = time.perf_counter()
            with device:
                model(torch.empty(1, shape.width, dtype=torch.bfloat16, device=META)).sum().backward()
                clip()
                optimizer.step()
                optimizer.zero_grad()
            samples[name].append(time.perf_counter() - began)
            found[name] = Counter(counts)
    return {
        name: {**own, "setup": setups[name], "seconds": statistics.median(samples[name][1:])}
        for name, own in found.items()
    }


def placements(shape: Shape, ranks: int) -> dict[Key, Placement]:
    """Where the engine puts each master and both of its moments."""
    found = {}
    for prefix, unit in llama(shape).named_children():
        params = dict(unit.named_parameters(prefix))
        for name, placement in zip(
            params, lay_out([p.numel() for p in params.values()], ranks).placements, strict=True
        ):
            found |= dict.fromkeys(
                [Key(MODEL, name), *(Key(OPTIMIZER, name, state_key) for state_key in MOMENTS)], placement
            )
    return found


def manifest_for(cuts: dict[Key, Placement], ranks: int) -> bytes:
    """As `save` renders it, with the sizes that the files would have."""
    sizes, bounds = np.zeros(ranks, np.int64), np.arange(ranks + 1)
    for cut in cuts.values():
        sizes += 4 * np.diff(np.clip(bounds * cut.piece - cut.offset, 0, cut.numel))
    digits, header = "0" * 16, 65536
    common = {"header_bytes": header, "header_checksum": digits, "ranges": []}
    files = [
        {"name": f"shardwise-{digits}-rank{rank}.safetensors", "size": header + size, **common}
        for rank, size in enumerate(sizes.tolist())
    ]
    metadata = Metadata({key: Spec(torch.Size([cut.numel]), torch.float32) for key, cut in cuts.items()})
    return manifest.render(
        metadata, cuts, files, {"name": f"shardwise-{digits}-plain.pt", "size": 1, "checksum": digits}
    )


def plan_load(document: bytes, new: dict[Key, Placement], rank: int) -> list[Copy]:
    parsed = manifest.parse(document, "The simulated manifest")
    return [copy for key, cut in new.items() for copy in parsed.copies(key, *cut.range_on(rank))]


def flat_sizes(shape: Shape) -> list[int]:
    return [sum(param.numel() for param in unit.parameters()) for unit in llama(shape).children()]


def plan_recovery(sizes: list[int], ranks: int, rank: int) -> list[Move]:
    """`Elastic`'s plan for `rank` after rank 0 is lost: holders, then moves for each size of flat."""
    hosts = [each // RANKS_PER_HOST for each in range(ranks)]
    held, wanted = _locations(hosts), _locations(hosts[1:])
    survivors = [location._replace(rank=location.rank - 1) for location in held if location.rank]
    return [move for size in set(sizes) for move in moves_of(rank, size, survivors, wanted)]


def _locations(hosts: list[int]) -> list[ShardLocation]:
    size = len(hosts)
    holders = choose_replica_holders(hosts, size, 2)
    return [
        ShardLocation(owner, index, size, shard)
        for shard in range(size)
        for index, owner in enumerate([shard, *holders[shard]])
    ]


def _timed(function: Callable[..., Any], *args: Any) -> float:
    gc.collect()
    began = time.perf_counter()
    function(*args)
    return time.perf_counter() - began


def _measure(shape: Shape, ranks: int) -> dict[str, Any]:
    results: dict[str, Any] = measure_steps(CONTENDERS, shape, ranks)
    results["lockstep"] = measure_steps(["shardwise"], shape, ranks, 1, lockstep=True)["shardwise"]
    old, new = placements(shape, ranks), placements(shape, ranks - 1)
    document = manifest_for(old, ranks)
    load = _timed(plan_load, document, new, ranks // 2)
    recovery = _timed(plan_recovery, flat_sizes(shape), ranks, ranks // 2)
    return results | {"tensors": len(old), "manifest": len(document), "load": load, "recovery": recovery}


def _traffic_cells(both: list[dict[str, int]]) -> list[str]:
    sent, between = ([each.get(key, 0) for each in both] for key in ("bytes", "bytes_between_hosts"))
    within = [total - leaving for total, leaving in zip(sent, between, strict=True)]
    collectives = [f"{each['collectives']:,}" for each in both]
    return [*collectives, *map(gigabytes, sent), ratio(*sent), *map(gigabytes, within + between)]


def run(settings: Settings) -> Iterator[Table]:
    shapes, sizes = ({TINY: replace(SHAPES["70B"], depth=2)}, (8,)) if settings.model == TINY else (SHAPES, SIZES)
    job, peer = ["Model", "Ranks"], "FSDP2's"
    traffic = Table(
        "Scale: what a rank sends in a step, in GB",
        [*job, "Collectives", peer, "Sent", peer, "Ratio", "Within its host", peer, "Between hosts", peer],
    )
    host = Table("Scale: a step on the host", [*job, "Host time", peer, "Ratio", "Operations", peer])
    once = Table(
        "Scale: what happens once", [*job, "`shard`", "`fully_shard`", "Manifest", "Plan a load", "Plan a recovery"]
    )
    agreement = Table("Scale: agreement", ["Ranks", "Rounds in a step", "With `lockstep=True`"])
    for name, shape in shapes.items():
        for ranks in sizes:
            label, row = f"{name} on {ranks}", [name, f"{ranks:,}"]
            found = host.samples[label] = run_alone(f"scale, {label}", _measure, shape, ranks)
            ours, both = found["shardwise"], [found[contender] for contender in CONTENDERS]
            traffic.rows.append([*row, *_traffic_cells(both)])
            steps, operations = [each["seconds"] for each in both], [f"{each['operations']:,}" for each in both]
            host.rows.append([*row, *map(seconds, steps), ratio(*steps), *operations])
            setups, plans = [each["setup"] for each in both], [found["load"], found["recovery"]]
            once.rows.append([*row, *map(seconds, setups), f"{found['manifest'] / 1e6:.2f} MB", *map(seconds, plans)])
            rounds = [f"{ranks:,}", str(ours["messages"]), str(found["lockstep"]["messages"])]
            if rounds not in agreement.rows:  # The depth makes no difference.
                agreement.rows.append(rounds)
        once.notes.append(f"The checkpoint of {name} has {found['tensors']:,} tensors.")
    agreement.notes.append(f"A round's message has {ours['message_bytes'] // ours['messages']} bytes.")
    yield from (traffic, host, once, agreement)
