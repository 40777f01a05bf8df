"""Updating a real vLLM server in bf16 after each step of AdamW at GRPO's default rate: the bytes sent, and the pause.

The peer is vLLM's own way on the same server: pause, reload the model's files, which lie in the page cache, and resume.

A published model's weights are bf16 values exactly, so the first steps would change hardly any. After long training the
fp32 masters lie anywhere between two such values, and they are put there at the start.
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch

import shardwise as sw
from benchmarks.meters import Stopwatch
from benchmarks.processes import run_ranks
from benchmarks.settings import Settings, batch, build_model
from benchmarks.table import Table, mebibytes, ratio, seconds
from shardwise.grpo.settings import GrpoSettings
from tests.rollout.servers import KEY, VllmServer

_BYTES_LIMIT = 0.1


def run(settings: Settings) -> Iterator[Table]:
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
        build_model(settings).bfloat16().save_pretrained(files := Path(folder, "model"))
        whole = sum(path.stat().st_size for path in files.glob("*.safetensors")) / 2**20
        with VllmServer(files, Path(folder, "log"), "--dtype", "bfloat16", "--load-format", "auto") as server:
            samples = run_ranks("remote sync", _follow, settings, server.wait().url, f"{folder}/via")[0]
            samples["reload"] = [_reload(server) for _ in range(settings.warmup + settings.steps)]
    table = Table("Weight sync to a server", ["", "Bytes", "Of the model's", "Server's pause", "Against a reload"])
    table.samples.update(samples)
    pause, reload, sync = (median(samples[key][settings.warmup :]) for key in ("pause", "reload", "sync"))
    sent = max(samples["MiB"])
    for label, size, took in (("`Rollout(model, url, via=...)`", sent, pause), ("vLLM's full reload", whole, reload)):
        table.rows.append([label, mebibytes(size), ratio(size, whole), seconds(took), ratio(took, reload)])
    table.limit("The size of a sync", sent, whole, _BYTES_LIMIT)
    table.notes.append(f"The bytes are the largest sync's. The trainer waits {seconds(sync)} for a whole sync.")
    yield table


def _follow(settings: Settings, device: torch.device, url: str, via: str) -> dict[str, list[float]]:
    model = build_model(settings)
    with torch.no_grad():
        for param in model.parameters():
            param.view(torch.int32).add_(
                torch.randint(-(2**15) + 1, 2**15, param.shape, dtype=torch.int32) * (param != 0)
            )
    sw.shard(model, device=device)
    optimizer = sw.AdamW(model.parameters(), lr=GrpoSettings(model="", data="", reward=(), out="").peak_lr)
    rollout, watch = sw.Rollout(model, url, via=via, api_key=KEY), Stopwatch(device)
    rollout.sync()
    sizes, pauses = [], []
    for step in range(settings.warmup + settings.steps):
        tokens = batch(settings.tokens[0], step, torch.distributed.get_rank(), device)
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with watch.time("sync"):
            rollout.sync()
        sizes.append(sum(path.stat().st_size for path in Path(via).glob(f"*-{rollout.version}.*")) / 2**20)
        pauses.append(rollout.engine.fleet.servers[0].paused_seconds)
    torch.distributed.barrier()
    rollout.close()
    return {"MiB": sizes, "pause": pauses, "sync": watch.seconds["sync"]}


def _reload(server: VllmServer) -> float:
    began = time.perf_counter()
    for route, body in (
        ("/pause?mode=wait", None),
        ("/collective_rpc", {"method": "reload_weights"}),
        ("/resume", None),
    ):
        server.post(route, body).raise_for_status()
    return time.perf_counter() - began
