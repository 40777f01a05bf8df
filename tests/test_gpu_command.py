"""`python -m tests.gpu`, as far as it can be tried without a GPU."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.__main__ import parse
from benchmarks.catalogue import BENCHMARKS, lacking
from benchmarks.settings import Settings, model_config
from tests.cli.commands import Command, run
from tests.gpu import budget
from tests.gpu.__main__ import ROOT, all_parts
from tests.gpu.budget import Part

GPU = [sys.executable, "-m", "tests.gpu"]
# It ignores the interrupt, and so does the child whose id it prints.
STUBBORN = ["sh", "-c", "trap '' INT; echo $TMPDIR; sleep 600 & echo $!; wait"]


def test_the_budgets_fit_in_ten_minutes(tmp_path):
    parts = list(all_parts(1, tmp_path))
    assert [part.name for part in parts] == ["tests", "habits", "features", *BENCHMARKS]
    assert budget.longest(parts) <= 590  # The rest is for starting.


@pytest.mark.parametrize("gpus", [1, 8])
def test_benchmarks_get_every_gpu_and_a_model_that_is_in_the_checkout(gpus, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    parts = [part for part in all_parts(gpus, tmp_path) if part.name in BENCHMARKS]
    for part in parts:
        args = parse(part.command[3:])
        assert (args.benchmark, args.device, args.ranks, args.random_weights) == (part.name, "cuda", gpus, True)
    assert model_config(Settings(model=str(ROOT / args.model))).num_hidden_layers == 30


def test_a_part_that_hangs_is_ended_with_its_children_and_the_others_still_run(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "GRACE", 0.2)
    parts = [
        Part("absent", ["false"], 100, skip=lacking(["json", "no_such_peer"])),
        Part("hangs", STUBBORN, 1, alone=False),
        Part("fails", ["false"], 100),
        Part("passes", ["echo", "done"], 100),
    ]
    hangs, absent, fails, passes = budget.run(parts, tmp_path, os.environ)
    assert [each.outcome for each in (hangs, absent, fails, passes)] == ["OUT OF TIME", "skipped", "FAILED", "passed"]
    assert absent.part.skip == "needs no_such_peer. Run: pip install no_such_peer"
    assert passes.allowed > passes.part.seconds
    assert (tmp_path / "passes.log").read_text() == "done\n"
    scratch, child = (tmp_path / "hangs.log").read_text().split()
    assert not Path(scratch).exists()
    assert not any(
        each.pid == int(child) and each.info["status"] != "zombie" for each in psutil.process_iter(["status"])
    )


def test_running_out_of_time_is_a_failure(tmp_path):
    (tmp_path / "step.json").write_text("an earlier run's")
    done = run(*GPU, "step", "--dry-run", "--stretch", 0.001, "--out", tmp_path, cwd=ROOT)
    assert done.code == 1
    assert "| step | OUT OF TIME |" in done.stdout
    assert not (tmp_path / "step.json").exists()


def test_ctrl_c_leaves_no_part_running(tmp_path):
    with Command(*GPU, "--dry-run", "--out", tmp_path, cwd=ROOT) as command:
        command.wait_until(lambda: len(command.processes()) > 4)
        command.press_ctrl_c()
        assert command.finish().code == 130


def test_a_signal_just_as_a_part_starts_leaves_it_not_running(tmp_path, monkeypatch):
    started, start = [], subprocess.Popen

    def start_and_interrupt(*args, **options):
        started.append(start(*args, **options))
        signal.raise_signal(signal.SIGINT)
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start_and_interrupt)
    with pytest.raises(SystemExit, match="130"):
        list(budget.run([Part("sleeps", ["sleep", "60"], 100)], tmp_path, os.environ))
    assert [process.returncode for process in started] == [-signal.SIGKILL]


@pytest.mark.parametrize(
    ("argv", "message"), [([], "pass --dry-run"), (["stpe"], "no part 'stpe'"), (["--stretch", "nan"], "above 0")]
)
def test_refusals(argv, message):
    done = run(*GPU, *argv, cwd=ROOT)
    assert done.code == 2
    assert message in done.stderr


@pytest.mark.parametrize("parts", [["kernel"], pytest.param([], marks=pytest.mark.slow, id="all")])
def test_a_dry_run(parts, tmp_path):
    with Command(*GPU, *parts, "--dry-run", "--stretch", 10, "--out", tmp_path, cwd=ROOT) as done:
        assert done.finish(1800).code == 0, done.stdout
    for name in parts or ["tests", *BENCHMARKS]:
        assert f"| {name} | passed |" in (tmp_path / "summary.md").read_text()
    assert "### One AdamW step" in done.stdout
    assert json.loads((tmp_path / "kernel.json").read_text())["tables"]
