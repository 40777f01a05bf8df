import json
import sys
from importlib import import_module
from pathlib import Path

import pytest

from benchmarks.catalogue import BENCHMARKS, BY_NAME_ONLY
from benchmarks.step import check_losses, median_interval
from benchmarks.table import Table
from tests.cli.commands import Command


def on_a_tiny_model(benchmark, contenders, folder):
    """Gives what was printed, and the tables."""
    options = f"{benchmark} --model tiny --device cpu --tokens 8 --steps 1 --pairs 2 --depths 1"
    report = folder / "report.json"
    command = [sys.executable, "-m", "benchmarks", *options.split(), "--contenders", *contenders, "--json", report]
    with Command(*command, cwd=Path(__file__).parents[1]) as done:
        assert done.finish(3600).code == 0, done.stderr
    return done.stdout, json.loads(report.read_text())["tables"]


def test_a_step_is_timed_beside_fsdp2(tmp_path):
    printed, (step,) = on_a_tiny_model("step", ["shardwise", "fsdp2"], tmp_path)
    assert list(step["samples"]) == ["shardwise", "fsdp2"]
    assert "Losses agree" in printed


@pytest.mark.parametrize("name", BENCHMARKS | BY_NAME_ONLY)
def test_a_benchmark_finds_the_names_that_it_imports(name):
    assert callable(import_module(f"benchmarks.{name}").run)


def test_a_step_sends_fewer_bytes_than_fsdp2s(tmp_path):
    _, (single, several) = on_a_tiny_model("traffic", ["shardwise", "fsdp2"], tmp_path)
    ours, wide, fsdp2 = (by_rank[0]["sent"] for by_rank in single["samples"].values())
    assert ours <= 0.76 * fsdp2 and wide <= fsdp2
    ours, keeping, fsdp2, its_best = (by_rank[0]["sent"] for by_rank in several["samples"].values())
    assert ours <= 0.76 * fsdp2 and keeping <= min(0.25 * fsdp2, 1.01 * its_best)  # In so small a model, padding shows.


@pytest.mark.slow
def test_every_benchmark_runs(tmp_path):
    contenders = ["shardwise", "lockstep", "fsdp2", "no-communication"]
    printed, (*tables, traffic, _, _, _, _) = on_a_tiny_model("all", contenders, tmp_path)
    step, lockstep, host, strategies, _, _, checkpoint, recovery, copies, *tables = tables
    sync, memory, state, *offload, train, kernel, muon, moments, growth = tables
    assert traffic["rows"][0][:4] == ["tiny", "8", "12", "13"]
    assert list(step["samples"]) == contenders
    assert list(host["samples"]) == ["Shardwise", "FSDP2", "Unsharded"]
    assert list(strategies["samples"]) == ["grads", "optimizer", "none", "ddp"]
    assert "Losses agree" in printed
    assert len(lockstep["samples"]["lockstep"]) == 2
    assert all("-" not in row for row in checkpoint["rows"])
    assert (len(recovery["rows"]), len(copies["rows"])) == (3, 2)
    assert [row[-1] for row in muon["rows"][1:]] == ["0.00%"] * 2 and len(moments["rows"]) == 2
    assert len(growth["rows"]) == 4
    assert len(sync["rows"]) == 3
    assert "`checkpoint verify`" in memory["samples"]
    assert all(result["agrees"] for result in kernel["samples"].values())
    assert state["samples"]["bf16, both"][0] == pytest.approx([14, 0], abs=0.1)
    assert [len(table["rows"]) for table in offload] == [4, 3]
    assert len(train["rows"]) == 4 and "Losses agree" in train["notes"][-1]


def test_losses_that_differ_are_a_failure():
    table = Table("Step", [])
    check_losses(table, [("no-communication", [3.0, 2.9]), ("shardwise", [3.0, 2.5]), ("fsdp2", [3.0, 2.5])])
    assert not table.failures
    for wrong in (2.51, float("nan")):
        table = Table("Step", [])
        check_losses(table, [("shardwise", [3.0, 2.5]), ("fsdp2", [3.0, wrong])])
        assert "fsdp2" in table.failures[0]


def test_the_interval_is_the_sign_tests():
    assert median_interval(list(range(20, 0, -1))) == (6, 15)
    assert median_interval([1, 2, 3, 4, 5, 6]) == (1, 6)
    assert median_interval([1, 2, 3, 4, 5]) == (-float("inf"), float("inf"))
