"""The kernel's own high-water mark of resident memory, which counts mapped pages too, and its count of bytes read."""

import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.comm.buffers import return_memory
from tests.start.support import CAUSAL, config_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

RANKS, LAYERS = 4, 12
CONFIG = config_of("mixtral", hidden_size=256, intermediate_size=1024, num_hidden_layers=LAYERS, num_local_experts=4)


def counter(file, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[1])


def build(config, device):
    with torch.device(device):
        return CAUSAL.from_config(config)


def cost_of_starting(folder, way):
    sw.shard(build(config_of("mixtral"), "meta"))  # Imports and communicators.
    model = build(CONFIG, "cpu" if way == "cpu" and dist.get_rank() < 2 else "meta")
    whole, unit = (sum(param.nbytes for param in part.parameters()) for part in (model, model.model.layers[0]))
    return_memory(torch.device("cpu"))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the mark.
    before, read = counter("status", "VmRSS"), counter("io", "rchar")
    sw.shard(model, weights=folder if way == "weights" else None)
    peak, read = (counter("status", "VmHWM") - before) * 1024, counter("io", "rchar") - read
    return {"peak": peak, "read": read, "shard": whole / dist.get_world_size(), "unit": unit}


def test_each_rank_reads_and_holds_little_more_than_its_shard(ranks, tmp_path):
    build(CONFIG, "cpu").save_pretrained(tmp_path, max_shard_size="60MB")
    for cost in ranks.run(RANKS, cost_of_starting, tmp_path, "weights"):
        print(cost)
        assert 0.9 * cost["shard"] < cost["peak"] < 1.25 * cost["shard"] + cost["unit"]
        assert cost["shard"] <= cost["read"] < 1.1 * cost["shard"]


def test_initialising_holds_one_unit_at_a_time(ranks):
    for cost in ranks.run(RANKS, cost_of_starting, None, "init"):
        print(cost)
        assert 0.9 * cost["shard"] < cost["peak"] < 1.25 * cost["shard"] + cost["unit"]


def test_a_cpu_model_is_let_go_as_its_shard_grows_and_meta_ranks_get_only_theirs(ranks):
    costs = ranks.run(RANKS, cost_of_starting, None, "cpu")
    print(*costs, sep="\n")
    for cost in costs[:2]:
        assert cost["peak"] < 2 * cost["unit"] < cost["shard"]
    for cost in costs[2:]:
        assert 0.9 * cost["shard"] < cost["peak"] < 1.25 * cost["shard"] + cost["unit"]
