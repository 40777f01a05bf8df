import json
import sys
from importlib import import_module
from pathlib import Path

import pytest

from benchmarks.__main__ import parse, settings_for
from benchmarks.catalogue import BENCHMARKS
from benchmarks.chart import headlines
from benchmarks.lockstep import median_interval
from benchmarks.step import check_losses
from benchmarks.table import Table
from tests.cli.commands import Command
from tests.gpu.parts import TOY_SIZE


def on_a_tiny_model(names, folder, *options):
    """Gives what was printed, and each benchmark's tables."""
    report = folder / "report.json"
    command = [sys.executable, "-m", "benchmarks", *names, *TOY_SIZE.split(), *options, "--json", report]
    with Command(*command, cwd=Path(__file__).parents[1]) as done:
        assert done.finish(3600).code == 0, done.stderr
    return done.stdout, json.loads(report.read_text())["tables"]


def test_a_step_beside_fsdp2s_has_its_losses_and_sends_fewer_bytes(tmp_path):
    printed, tables = on_a_tiny_model(["step", "traffic"], tmp_path, "--contenders", "shardwise", "fsdp2")
    assert list(tables["step"][0]["samples"]["8"]) == ["shardwise", "fsdp2"]
    assert "Losses agree" in printed and "misses its limit" not in printed
    assert [row[:2] for row in headlines(printed)] == [
        ("Step time, 8 tokens", "FSDP2"),
        ("Peak memory, 8 tokens", "FSDP2"),
    ]

    single, several = tables["traffic"][0]["samples"].values()
    ours, wide, fsdp2 = (by_rank[0]["sent"] for by_rank in single.values())
    assert ours <= 0.76 * fsdp2 and wide <= fsdp2
    ours, keeping, fsdp2, its_best = (by_rank[0]["sent"] for by_rank in several.values())
    assert ours <= 0.76 * fsdp2 and keeping <= min(0.25 * fsdp2, 1.01 * its_best)  # In so small a model, padding shows.


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_finds_the_names_that_it_imports(name):
    assert callable(import_module(f"benchmarks.{name}").run)


def test_an_option_replaces_only_its_own_default():
    settings = settings_for("context", parse(["context", "--layers", "1"]))
    assert (settings.layers, settings.tokens, settings.warmup) == (1, (8192,), 2)


@pytest.mark.slow
def test_every_benchmark_runs(tmp_path):
    """But for one that lasts minutes at any size, and two that need servers."""
    names = [name for name in BENCHMARKS if name not in ("goodput", "bucket", "servers")]
    printed, tables = on_a_tiny_model(names, tmp_path)
    assert all(tables[name] and all(table["rows"] for table in tables[name]) for name in names)
    rows = [len(table["rows"]) for name in ("strategies", "recovery", "rollout", "offload") for table in tables[name]]
    assert rows == [4, 3, 2, 3, 4, 3]
    assert all(len(row) == len(table["columns"]) for own in tables.values() for table in own for row in table["rows"])
    first = {name: own[0] for name, own in tables.items()}
    assert first["scale"]["rows"][0][:4] == ["tiny", "8", "12", "13"]
    assert all(all(row) for row in first["checkpoint"]["rows"])
    assert [row[-1] for row in first["optimizers"]["rows"][1:]] == ["0.00%"] * 2
    assert all(result["agrees"] for result in first["kernel"]["samples"].values())
    assert first["state"]["samples"]["bf16, both"][0] == pytest.approx([14, 0], abs=0.1)
    assert "Losses agree" in first["train"]["notes"][-1]
    assert len(headlines(printed)) == 9


def test_a_limit_that_is_missed_is_noted_under_the_table():
    table = Table("Step", ["", "Time"], [["Ours", "1 s"]])
    for value in (0.5, 0.7, None):
        table.limit("The time", value, 1.0, 0.5)
    assert table.markdown().splitlines()[2:6] == ["| | Time |", "|---|---|", "| Ours | 1 s |", ""]
    (miss,) = table.misses
    assert "0.70" in miss and miss in table.markdown() and not table.failures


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
