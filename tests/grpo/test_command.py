"""The real command, on both engines. `make test-vllm SLOW=1` runs those that need vLLM."""

import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers

from tests.cli.commands import SHARDWISE, run
from tests.train.support import arguments, rows


def assert_the_reward_rises(settings, nproc):
    settings = replace(settings, steps=14, batch_size=7, generations=8)
    command = run(*SHARDWISE, *arguments(settings, "grpo"), "--nproc", nproc)
    assert command.code == 0, command.stderr
    rewards = [row["reward"] for row in rows(settings)]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.15
    assert "step 14/14: reward" in command.stderr
    assert Path(settings.out, "reward.png").read_bytes().startswith(b"\x89PNG")


def test_on_the_embedded_engine(settings):
    assert_the_reward_rises(replace(settings, lr=2e-2), nproc=2)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: run `make test-vllm SLOW=1`")
@pytest.mark.parametrize("tp", [1, 2])
def test_on_vllm(settings, tmp_path, tp):
    wider = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 64, "initializer_range": 0.05}  # For its kernels.
    folder = shutil.copytree(settings.model, tmp_path / "wider")
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder, **wider)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    assert_the_reward_rises(replace(settings, model=str(folder), lr=5e-3, engine="vllm", tp=tp), nproc=tp)
