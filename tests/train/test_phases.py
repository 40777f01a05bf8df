"""`--copies 2` in each phase of the command: a kill costs nothing, and a SIGTERM nothing that a rerun cannot make."""

import os
import pkgutil
import signal
import socket
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from shardwise.launch import keys
from shardwise.launch.rendezvous import ADDRESS_VARIABLE, open_store, with_prefix
from shardwise.train.job import Job
from shardwise.train.start import train
from tests.cli.commands import DEADLINE, SHARDWISE, Command, run
from tests.support import processes
from tests.train.support import arguments, assert_matches_oracle, rows, train_on
from tests.train.test_resume import _signal_last_rank_in_third_step

ROOT = Path(__file__).parents[2]
PHASES = {
    "start": "shardwise.train.start:run_restarting",
    "meeting": "shardwise.elastic.membership.quorum:Membership.exchange_members",
    "reading the data": "shardwise.train.job:prepare",
    "taking the folder": "shardwise.train.start:review",
    "reading the model": "shardwise.engine.init.materializer:Materializer.pieces",
    "before the loop": "shardwise.train.elastic_loop:ElasticLoop._run",
    "first copies": "shardwise.elastic.state.recovery_point:transfer",
    "first record": "shardwise.train.folder:RunFolder.write_record",
    "first step": "shardwise.train.train_state:TrainState._sum_losses",
    "last checkpoint": "shardwise.checkpoint.formats.native.writer:_write_ranges",
    "last check": "shardwise.train.train_state:TrainState.symptom",
    "export": "shardwise.checkpoint.exporting.huggingface:_chunks",
    "export's commit": "shardwise.checkpoint.storage.folder_staging:_move_up",
    "plot": "shardwise.train.history:_plot",
    "exit": "shardwise.train.loop:Loop._conclude",
}
OTHER_PHASES = {
    "first evaluation": "shardwise.train.history:History.add_evaluation",
    "tokenizing": "shardwise.train.data.store:_write",
}


def strike_at(phase, number, fired):
    """Send this process that signal on coming to `phase`, unless the file `fired` shows that it has been sent."""
    module, _, path = (PHASES | OTHER_PHASES)[phase].partition(":")
    owner, _, name = path.rpartition(".")
    holder = pkgutil.resolve_name(f"{module}:{owner}")
    original = getattr(holder, name)

    def struck(*args, **options):
        is_early = phase == "export's commit" and args[2] != "model.safetensors"
        if not is_early and not os.path.exists(fired):
            Path(fired).touch()
            os.kill(os.getpid(), number)
        return original(*args, **options)

    setattr(holder, name, struck)


def _rank(settings, kind, sabotage):
    if sabotage:
        sabotage()
    sys.exit(train(settings, kind=kind))


def run_struck(settings, size, victim, phase, number, fired=None, variables=None):
    fired = fired or f"{settings.out}.fired"
    codes = run_sabotaged(settings, size, victim, partial(strike_at, phase, number, fired), variables)
    assert os.path.exists(fired)
    return codes


def run_sabotaged(settings, size, victim, sabotage, variables=None, kind=Job):
    """The ranks' exit codes. This does a launcher's part. The victim calls `sabotage` first."""
    store = open_store()
    job = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "HF_DATASETS_CACHE": os.environ["HF_DATASETS_CACHE"]}
    job |= {ADDRESS_VARIABLE: f"127.0.0.1:{store.port}", **(variables or {})}
    ranks = [
        processes.start(_rank, settings, kind, sabotage if rank == victim else None, variables=job | {"RANK": rank})
        for rank in range(size)
    ]
    deadline = time.monotonic() + DEADLINE
    try:
        while any(rank.poll() is None for rank in ranks):
            assert time.monotonic() < deadline
            if ranks[victim].poll() is not None:
                with_prefix(store).set(keys.exited(str(victim)), "")
            time.sleep(0.02)
    finally:
        processes.kill(ranks)
    return [rank.returncode for rank in ranks]


@pytest.fixture
def settings(settings):
    return replace(settings, steps=3, copies=2)


@pytest.mark.parametrize("phase", PHASES)
def test_rank_0_is_killed(ranks, settings, phase):
    assert run_struck(settings, 2, 0, phase, signal.SIGKILL) == [-signal.SIGKILL, 0]
    assert_matches_oracle(settings)
    assert "already finished" in train_on(ranks, 1, settings).said


def test_host_0s_launcher_is_killed(settings):
    settings = replace(settings, steps=40)
    with socket.create_server(("127.0.0.1", 0)) as free:
        launcher = [*SHARDWISE, "run", "--nnodes=2", "--nproc=1", f"--master-port={free.getsockname()[1]}"]
    program = ["-m", "shardwise", *arguments(settings), "--copies=2"]
    with (
        Command(*launcher, "--node-rank=0", *program) as first,
        Command(*launcher, "--node-rank=1", *program) as second,
    ):
        metrics = Path(settings.out, "metrics.jsonl")
        first.wait_until(lambda: metrics.exists() and metrics.stat().st_size)
        first.process.kill()
        assert second.finish().code == 0, second.stderr
    assert {row["world_size"] for row in rows(settings)} == {1, 2}
    assert_matches_oracle(settings)


@pytest.mark.parametrize("phase", ["first copies", "last check"])
def test_one_of_three_is_killed_with_lora_and_no_checkpoints(settings, phase):
    settings = replace(settings, lora_rank=2, keep=0)
    assert run_struck(settings, 3, 1, phase, signal.SIGKILL) == [0, -signal.SIGKILL, 0]
    assert_matches_oracle(settings)
    assert {row["world_size"] for row in rows(settings)} == {3 if phase == "last check" else 2}


@pytest.mark.parametrize(("phase", "code"), [("first copies", 143), ("first step", 143), ("export", 0)])
def test_a_sigterm_stops_the_run_or_waits_for_its_export(ranks, settings, phase, code):
    assert run_struck(settings, 2, 0, phase, signal.SIGTERM) == [code] * 2
    assert train_on(ranks, 1, settings).code == 0
    assert_matches_oracle(settings)


@pytest.mark.parametrize("phase", ["first step", "first evaluation"])
def test_no_evaluation_is_lost_with_rank_0(settings, phase):
    settings = replace(settings, eval_fraction=0.2, eval_every=1, keep_best=True)
    assert run_struck(settings, 2, 0, phase, signal.SIGKILL) == [-signal.SIGKILL, 0]
    assert [row["step"] for row in rows(settings, "eval.jsonl")] == [0, 1, 2, 3]


def test_a_sigterm_in_the_last_step_does_not_cost_a_run_with_no_checkpoints_its_model(ranks, settings):
    settings = replace(settings, copies=1, keep=0)
    assert train_on(ranks, 2, settings, _signal_last_rank_in_third_step).code == 0
    assert_matches_oracle(settings)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_command_is_ended_while_it_fills_the_token_cache(ranks, settings, tmp_path, monkeypatch, number):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    assert run_struck(settings, 1, 0, "tokenizing", number) == [-number]
    assert train_on(ranks, 1, settings).code == 0
    assert_matches_oracle(settings)


def strike_as_told():
    """Runs in each process of a real command, as it starts."""
    if os.environ.get("RANK") == "0":
        phase, number, fired = os.environ["STRIKE"].split("|")
        if number == "launcher":  # A scheduler signals the command, which passes that on.
            signal.signal(signal.SIGUSR1, lambda *_: (os.kill(os.getppid(), signal.SIGTERM), time.sleep(0.5)))
        strike_at(phase, signal.SIGUSR1 if number == "launcher" else signal.SIGKILL, fired)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["rank", "launcher"])
@pytest.mark.parametrize("phase", PHASES)
def test_the_real_command(settings, tmp_path, phase, target):
    (tmp_path / "sitecustomize.py").write_text(f"import {__name__}; {__name__}.strike_as_told()")
    command, fired = [*SHARDWISE, *arguments(settings), "--nproc=2"], tmp_path / "fired"
    done = run(*command, preload=None, PYTHONPATH=f"{tmp_path}:{ROOT}", STRIKE=f"{phase}|{target}|{fired}")
    assert fired.exists() and done.code in ((0,) if target == "rank" else (0, 143)), done.stderr
    assert "Traceback" not in done.stderr
    if done.code:
        assert run(*command).code == 0
    assert_matches_oracle(settings)


@pytest.mark.slow
def test_a_rank_that_is_killed_as_python_starts_is_replaced(settings):
    settings = replace(settings, steps=400, lr=1e-5, respawn=True)
    with Command(*SHARDWISE, *arguments(settings), "--nproc=2", preload=None) as command:
        command.wait_until(lambda: sum("RANK" in each.environ() for each in command.processes()) == 2)
        command.rank(0).kill()
        assert command.finish().code == 0, command.stderr
    assert "before training began" in command.stderr and rows(settings)[-1]["world_size"] == 2
    assert_matches_oracle(settings)
