"""`python -m tests.gpu`, as far as it can be tried without a GPU."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.__main__ import parse, settings_for
from benchmarks.catalogue import BENCHMARKS, lacking
from benchmarks.settings import model_config
from tests.cli.commands import Command, run
from tests.gpu import budget
from tests.gpu.__main__ import ROOT, jobs_of
from tests.gpu.budget import Job
from tests.gpu.parts import PARTS

GPU = [sys.executable, "-m", "tests.gpu"]
# It ignores the interrupt, and so does the child whose id it prints.
STUBBORN = ["sh", "-c", "trap '' INT; echo $TMPDIR; sleep 600 & echo $!; wait"]


@pytest.mark.parametrize("part", PARTS)
def test_a_parts_budgets_fit_in_nine_minutes(part, tmp_path):
    assert budget.longest(jobs_of(part, 1, tmp_path)) <= 540


def test_every_file_of_gpu_tests_is_in_a_part(tmp_path):
    named = {word for part in PARTS for job in jobs_of(part, 1, tmp_path) for word in job.command if word[-3:] == ".py"}
    assert named == {str(path.relative_to(ROOT)) for path in ROOT.glob("tests/gpu/test_*.py")}


@pytest.mark.parametrize("gpus", [1, 8])
def test_benchmarks_get_every_gpu_and_a_model_that_is_in_the_checkout(gpus, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.chdir(ROOT)
    jobs = [job for part in PARTS for job in jobs_of(part, gpus, tmp_path) if job.name in BENCHMARKS]
    for job in jobs:
        settings = settings_for(job.name, parse(job.command[3:]))
        assert (settings.device, settings.ranks, settings.random_weights) == ("cuda", gpus, True)
    assert model_config(settings).num_hidden_layers == 30
    assert [job.name for job in jobs if job.skip] == ["parallel", "recovery"] * (gpus == 1)


def test_a_job_that_hangs_is_ended_with_its_children_and_the_others_still_run(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "GRACE", 0.2)
    jobs = [
        Job("absent", ["false"], 100, skip=lacking(["json", "no_such_peer"])),
        Job("hangs", STUBBORN, 1, alone=False),
        Job("fails", ["false"], 100),
        Job("passes", ["echo", "done"], 100),
    ]
    hangs, absent, fails, passes = budget.run(jobs, tmp_path, os.environ)
    assert [each.outcome for each in (hangs, absent, fails, passes)] == ["OUT OF TIME", "skipped", "FAILED", "passed"]
    assert absent.job.skip == "needs no_such_peer. Run: pip install no_such_peer"
    assert passes.allowed > passes.job.seconds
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


def test_ctrl_c_leaves_no_job_running(tmp_path):
    with Command(*GPU, "--dry-run", "--out", tmp_path, cwd=ROOT) as command:
        command.wait_until(lambda: len(command.processes()) > 4)
        command.press_ctrl_c()
        assert command.finish().code == 130


def test_a_signal_just_as_a_job_starts_leaves_it_not_running(tmp_path, monkeypatch):
    started, start = [], subprocess.Popen

    def start_and_interrupt(*args, **options):
        started.append(start(*args, **options))
        signal.raise_signal(signal.SIGINT)
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start_and_interrupt)
    with pytest.raises(SystemExit, match="130"):
        list(budget.run([Job("sleeps", ["sleep", "60"], 100)], tmp_path, os.environ))
    assert [process.returncode for process in started] == [-signal.SIGKILL]


@pytest.mark.parametrize(
    ("argv", "message"),
    [([], "pass --dry-run"), (["--part", 2, "step"], "no job 'step'"), (["--stretch", "nan"], "above 0")],
)
def test_refusals(argv, message):
    done = run(*GPU, *argv, cwd=ROOT)
    assert done.code == 2
    assert message in done.stderr


@pytest.mark.parametrize("jobs", [["kernel"], pytest.param([], marks=pytest.mark.slow, id="all")])
def test_a_dry_run(jobs, tmp_path):
    with Command(*GPU, *jobs, "--dry-run", "--stretch", 10, "--out", tmp_path, cwd=ROOT) as done:
        assert done.finish(1800).code == 0, done.stdout
    summaries = "".join(path.read_text() for path in tmp_path.glob("part-*.md"))
    for name in jobs or [name for part in PARTS.values() for name in part]:
        assert f"| {name} | passed |" in summaries
    assert "### One AdamW step" in done.stdout
    assert json.loads((tmp_path / "kernel.json").read_text())["tables"]
