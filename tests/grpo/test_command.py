"""The real command, on both engines. `make test-vllm` runs those that need vLLM."""

import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import pytest

from tests.cli.commands import SHARDWISE, run
from tests.rollout.towers import save_with_a_tower
from tests.train.support import arguments, rows


def assert_the_reward_rises(settings, nproc, steps):
    settings = replace(settings, steps=steps, batch_size=7, generations=8)
    command = run(*SHARDWISE, *arguments(settings, "grpo"), "--nproc", nproc)
    assert command.code == 0, command.stderr
    rewards = [row["reward"] for row in rows(settings)]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.15
    assert f"step {steps}/{steps}: reward" in command.stderr
    assert Path(settings.out, "reward.png").read_bytes().startswith(b"\x89PNG")


def test_on_the_embedded_engine(settings):
    assert_the_reward_rises(replace(settings, lr=2e-2), nproc=2, steps=14)


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: run `make test-vllm`")
@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_on_vllm(settings, tmp_path, tp):
    """The folder has no image processor, so vLLM starts only if it leaves the vision tower out."""
    folder = shutil.copytree(settings.model, tmp_path / "gemma3")
    save_with_a_tower(folder, "gemma3")
    assert_the_reward_rises(replace(settings, model=str(folder), lr=5e-3, engine="vllm", tp=tp), nproc=tp, steps=7)
