"""What tests/cuda runs on emulated GPUs with NCCL: every precision, `train`, Lightning and transformers' Trainer."""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.cuda.test_training import PRECISIONS, train_in
from tests.gpu.layouts import NEEDS_GPU
from tests.support.parity import STRATEGIES

pytest.importorskip("transformers")
pytest.importorskip("psutil")

from shardwise.train.float8 import has_float8
from tests.cli import commands
from tests.cuda.test_command import check_saving_resuming_and_exporting
from tests.cuda.test_features import check_the_trainer_of_transformers, fit_with_lightning
from tests.train.conftest import base, settings  # noqa: F401
from tests.train.support import arguments, oracle, rows

pytestmark = NEEDS_GPU


@pytest.fixture
def size():
    return min(2, torch.cuda.device_count())


@pytest.fixture
def run(ranks):
    return partial(ranks.run, backend="cpu:gloo,cuda:nccl")


def train_in_every_precision(strategy):
    for name in PRECISIONS:
        train_in(name, strategy=strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_precision(run, size, strategy):
    run(size, train_in_every_precision, strategy)


def test_train_saves_resumes_and_exports(size, settings):  # noqa: F811
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(size))))
    check_saving_resuming_and_exporting(
        partial(commands.run, preload=None, CUDA_VISIBLE_DEVICES=visible), size, settings
    )


def test_train_in_float8(size, settings):  # noqa: F811
    """The oracle emulates it, and the GPU's products round in their own way."""
    pytest.importorskip("torchao")
    visible, run = (
        os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(size)))),
        replace(settings, float8=True),
    )
    done = commands.run(
        *commands.SHARDWISE, *arguments(run), "--nproc", size, preload=None, CUDA_VISIBLE_DEVICES=visible
    )
    if not has_float8(torch.device("cuda", 0)):
        assert done.code == 1 and "--float8 needs a GPU with float8" in done.stderr
        return
    assert done.code == 0 and "8 linear layers compute in float8.\n" in done.stderr, done.stderr
    losses = [loss for loss, _, _ in oracle(run)[1]]
    assert [row["loss"] for row in rows(run)] == pytest.approx(losses, rel=2e-2)


def test_lightning_trains_and_resumes(run, size, tmp_path):
    pytest.importorskip("lightning")
    run(size, fit_with_lightning, tmp_path)


def test_the_trainer_of_transformers_trains_evaluates_and_saves(run, size, tmp_path):
    pytest.importorskip("accelerate")
    check_the_trainer_of_transformers(run, size, tmp_path)
