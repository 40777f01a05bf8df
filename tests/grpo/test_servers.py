"""`shardwise grpo --engine URL` on real vLLM servers. `make test-vllm` installs vLLM and runs these."""

import os
import re
import signal
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import pytest

from shardwise.grpo.job import GrpoJob
from shardwise.rollout import Rollout
from shardwise.train.train_state import TrainState
from tests.cli.commands import SHARDWISE, Command, run
from tests.examples.manual import lines_to_run, run_lines
from tests.grpo.test_interruptions import SAMPLES, _kill_at, assert_same_run
from tests.grpo.test_run import grpo_on
from tests.rollout.servers import KEY, VllmServer
from tests.train.support import arguments, rows, save_tiny_model
from tests.train.test_phases import run_sabotaged

pytestmark = [pytest.mark.skipif(find_spec("vllm") is None, reason="run by `make test-vllm`"), pytest.mark.timeout(900)]


def serve(model, log):
    return VllmServer(model, log, "--dtype", "float32", "--max-model-len", "48")


@pytest.fixture(scope="module")
def served(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    save_tiny_model(folder / "model", width=64)  # vLLM has no kernel for narrower heads.
    with serve(folder / "model", folder / "log") as server:
        yield replace(base, model=str(folder / "model"), engine=server.wait().url, lr=5e-3)


@pytest.fixture
def settings(served, tmp_path):
    return replace(served, out=str(tmp_path / "out"), via=str(tmp_path / "via"))


def _with_key(patch):
    patch.setenv("VLLM_API_KEY", KEY)


def _note_the_order(path, patch):
    def noting(owner, name):
        original = getattr(owner, name)

        def noted(*args, **options):
            with open(path, "a") as file:
                print(name, file=file)
            return original(*args, **options)

        patch.setattr(owner, name, noted)

    _with_key(patch)
    noting(Rollout, "submit")
    noting(TrainState, "update")


def test_the_servers_draw_ahead_and_the_reward_rises(ranks, settings, tmp_path):
    settings = replace(settings, steps=8, batch_size=7, generations=8, max_staleness=1, eval_data=settings.data)
    command = run(*SHARDWISE, *arguments(settings, "grpo"), "--nproc=2", VLLM_API_KEY=KEY)
    assert command.code == 0, command.stderr
    rewards, staleness = ([row[name] for row in rows(settings)] for name in ("reward", "staleness"))
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.15 and (staleness[0], max(staleness)) == (0, 1)
    assert not [path for path in Path(settings.via).rglob("*") if path.is_file()]

    # The last evaluation was of the last weights, though training would have made do with those before.
    again = replace(settings, model=f"{settings.out}/model", out=str(tmp_path / "again"), steps=3, lr=0.0)
    again = replace(again, reward=(*again.reward, again.reward[0].replace("share", "varied")))
    outcome = grpo_on(ranks, 1, again, partial(_note_the_order, tmp_path / "order"))
    assert outcome.code == 0, outcome.error
    assert rows(again, "eval.jsonl")[0]["rewards/share"] == rows(settings, "eval.jsonl")[-1]["reward"]
    # An evaluation, two batches before the first update, none past the last, and an evaluation.
    order = " ".join((tmp_path / "order").read_text().split())
    assert order == "submit submit submit update submit update update submit"

    assert "--max-model-len is 48" in grpo_on(ranks, 2, replace(again, max_new_tokens=40, steps=4), _with_key).error


@pytest.mark.slow
def test_a_resume_and_a_lost_rank_change_nothing(ranks, settings, tmp_path):
    unbroken = replace(settings, steps=6, updates=2, eval_data=settings.data, eval_every=3, log_samples=12, lr=1e-3)
    resumed, struck = (replace(unbroken, out=str(tmp_path / name)) for name in ("resumed", "struck"))
    for size, each in ((2, unbroken), (2, replace(resumed, steps=3)), (1, resumed)):
        assert grpo_on(ranks, size, each, _with_key).code == 0
    assert_same_run(resumed, unbroken)
    kill = partial(_kill_at, "grpo.reward:Rewards.score", 5)
    codes = run_sabotaged(replace(struck, copies=2), 2, 0, kill, {"VLLM_API_KEY": KEY}, GrpoJob)
    assert codes == [-signal.SIGKILL, 0]
    assert_same_run(struck, unbroken)


@pytest.mark.slow
def test_a_run_that_draws_ahead_outlives_a_server_and_rank_0(settings, tmp_path):
    with serve(settings.model, tmp_path / "log") as second:
        settings = replace(settings, steps=80, lr=1e-4, max_staleness=2, copies=2, respawn=True, log_samples=12)
        argv = [*arguments(settings, "grpo"), "--engine", second.wait().url, "--nproc=2"]
        with Command(*SHARDWISE, *argv, VLLM_API_KEY=KEY) as command:
            command.wait_until(lambda: len(rows(settings)) >= 3)
            assert "/inference/v1/generate" in second.log.read_text()
            second.kill()
            command.wait_until(lambda: len(rows(settings)) >= 6)
            os.kill(command.rank(0).pid, signal.SIGKILL)
            assert command.finish().code == 0, command.stderr
    assert f"{second.url} does not answer" in command.stderr and "1 rank joined" in command.stderr
    assert [row["step"] for row in rows(settings)] == list(range(1, 81))
    assert max(row["staleness"] for row in rows(settings)) == 2
    job = GrpoJob.prepare(settings)
    asked = [str(job.prompts.items[index].origin) for step in range(1, 81) for index in job.order.batch(step).repeat(4)]
    assert [row["origin"] for row in rows(settings, SAMPLES)] == asked


def test_the_commands_that_open_the_manuals_page_run(served, tmp_path):
    """The fixture has started the server as the first line does, with options for a small machine."""
    start, *rest = lines_to_run("rollout-servers.md")
    assert re.fullmatch(r"python -m shardwise\.rollout\.server \S+ --port 8000", start)
    reward = served.reward[0].replace(":share", ":varied")  # The tiny model never says the page's answers.
    replacements = {"http://127.0.0.1:8000": served.engine, "examples/grpo_reward.py:closeness": reward}
    run_lines(rest, tmp_path, served.model, replacements, {"VLLM_API_KEY": KEY})
