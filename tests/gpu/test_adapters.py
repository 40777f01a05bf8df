"""Accelerate, transformers' Trainer and Lightning, each against a run without Shardwise.

Accelerate's barrier and Lightning need a GPU for each rank.
"""

import pytest

from tests.gpu.layouts import NEEDS_GPU, on_the_cpu

pytest.importorskip("tests.train.support")  # It needs the `train` extra.

from tests.cuda.test_features import check_the_trainer_of_transformers, fit_with_lightning
from tests.hf.accelerated import distil

pytestmark = NEEDS_GPU


def test_an_accelerate_script_gets_ddps_numbers_and_resumes(gpus, ranks, tmp_path):
    expected, _ = ranks.run(2, on_the_cpu, distil, tmp_path / "ddp", None)[0]
    history, _ = gpus.run(gpus.nccl_size, distil, tmp_path / "ours", {})[0]
    assert history == pytest.approx(expected, rel=1e-5)
    resumed, _ = gpus.run(gpus.nccl_size, distil, tmp_path / "resumed", {}, resume=tmp_path / "ours/state")[0]
    assert resumed == pytest.approx(expected[6:], rel=1e-5)


@pytest.mark.parametrize("size", [1, 2])
def test_the_trainer_of_transformers_trains_evaluates_and_saves(gpus, size, tmp_path):
    check_the_trainer_of_transformers(gpus.run, size, tmp_path)


def test_lightning_trains_and_resumes(gpus, tmp_path):
    pytest.importorskip("lightning")
    gpus.run(gpus.nccl_size, fit_with_lightning, tmp_path)
