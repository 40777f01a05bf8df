"""GRPO's loss and gradients against the CPU's, and the whole command on the embedded engine."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.layouts import NEEDS_GPU, on_the_cpu

pytest.importorskip("tests.train.support")  # It needs the `train` extra.

from tests.cuda.test_policy import EVERYTHING
from tests.grpo import test_command as command
from tests.grpo.batches import flat, learn, make_batch
from tests.grpo.conftest import base, settings  # noqa: F401

pytestmark = NEEDS_GPU


def test_the_loss_and_its_gradients_are_the_cpus(gpus, ranks, settings):  # noqa: F811
    job = learn, replace(settings, **EVERYTHING), [make_batch(0, tools=True)]
    on_gpus, on_cpus = gpus.run(2, *job)[0], ranks.run(2, on_the_cpu, *job)[0]
    for (figures, gradients), (expected, wanted) in zip(on_gpus, on_cpus, strict=True):
        assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-7)
        torch.testing.assert_close(flat(gradients, wanted), flat(wanted, wanted))


def test_the_reward_rises(gpus, settings, monkeypatch):  # noqa: F811
    monkeypatch.setattr(command, "run", gpus.run_command)
    command.assert_the_reward_rises(replace(settings, lr=2e-2), gpus.nccl_size, steps=14)
