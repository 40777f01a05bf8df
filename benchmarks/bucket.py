"""Time to save and load a model with its AdamW state in a bucket: Shardwise against FSDP2 with DCP through s3fs.

The server is SeaweedFS on loopback, whose `weed` must be on the PATH. It shares the machine's cores with the ranks.
Each contender runs in fresh processes, takes a step, and then repeats: save to a new prefix, take a step, load. A
figure is the median, over the cycles after the warm-up, of the slowest rank's time. DCP runs with cached plans, in
two settings, and the faster counts: one writing thread and a cache of blocks, or four and a cache that fetches ahead.
With s3fs's default cache a load is far slower, as each seek back fetches 50 MiB again.
"""

import os
from collections.abc import Iterator
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from benchmarks.checkpoint import Dcp, Native, fingerprint, take_turns
from benchmarks.meters import Stopwatch
from benchmarks.processes import BenchmarkError, run_ranks
from benchmarks.settings import Settings, batch, build_model
from benchmarks.table import Table, ratio, seconds
from shardwise.object_store import locate
from tests.support import s3_servers

_LIMIT = 0.7


class DcpThroughS3fs(Dcp):
    threads, cache = 1, "blockcache"

    def save(self, path: Any) -> None:
        writer = FsspecWriter(path, sync_files=False, thread_count=self.threads)
        dcp.save(self.state(), storage_writer=writer, planner=dcp.DefaultSavePlanner(enable_plan_caching=True))

    def reader(self, path: Any) -> dcp.StorageReader:
        return FsspecReader(path, default_cache_type=self.cache, default_block_size=16 << 20)


class ThreadedDcp(DcpThroughS3fs):
    threads, cache = 4, "background"


SAVERS: dict[str, type[Native | Dcp]] = {"shardwise": Native, "dcp": DcpThroughS3fs, "dcp, 4 threads": ThreadedDcp}


def run(settings: Settings) -> Iterator[Table]:
    def cycle(name: str) -> list[dict[str, list[float]]]:
        with s3_servers.seaweedfs(settings.folder) as port:
            return run_ranks(f"{name} in a bucket", _cycle, settings, name, s3_servers.variables(port))

    times = take_turns(settings, list(SAVERS), cycle)
    table = Table("Checkpoints in a bucket", ["", "FSDP2 + DCP + s3fs", "Shardwise", "Ratio"], samples=times)
    for job, what in (("save", "Saving to a bucket"), ("load", "Loading from a bucket")):
        ours, *peers = (median(times[name][job]) for name in SAVERS)
        theirs = min(peers)
        table.rows.append([job.capitalize(), seconds(theirs), seconds(ours), ratio(ours, theirs)])
        table.limit(what, ours, theirs, _LIMIT)
        table.headline(what, "checkpoints-in-a-bucket", table.columns[1], ours, theirs)
    table.notes.append("Every load gave back the saved weights and optimizer state, bit for bit.")
    yield table


def _cycle(settings: Settings, device: torch.device, name: str, variables: dict[str, str]) -> dict[str, list[float]]:
    os.environ.update(variables)
    saver: Any = SAVERS[name](build_model(settings), device)
    watch, inputs = Stopwatch(device), batch(settings.tokens[0], 0, dist.get_rank(), device)
    saver.step(inputs)
    saved = fingerprint(saver)
    for cycle in range(settings.warmup + settings.steps):
        url = f"s3://first/{cycle}"
        with watch.time("save"):
            saver.save(url)
        saver.step(inputs)
        if fingerprint(saver) == saved:
            raise BenchmarkError("The step changed nothing, so the load cannot be checked.")
        with watch.time("load"):
            saver.load(url)
        if fingerprint(saver) != saved:
            raise BenchmarkError(f"{url} did not load as it was saved.")
        dist.barrier()
        if dist.get_rank() == 0:
            folder: Any = locate(url)
            folder.delete(folder.files())
    return watch.seconds
