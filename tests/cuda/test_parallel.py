"""Tensor and expert parallelism on emulated GPUs, where a race fails the test."""

import pytest
import torch

import shardwise as sw
from tests.gpu.test_parallel import divided_training
from tests.parallel.test_features import check_dropout


def train(family, dtype, options):
    divided_training(sw.init(), family, dtype, **options)


@pytest.mark.parametrize(
    ("size", "family", "dtype", "options"),
    [
        (2, "llama", torch.float16, {"tensor": 2, "recompute": True}),
        (2, "qwen3_moe", torch.float32, {"expert": 2, "strategy": "grads"}),
        (2, "mixtral", torch.float32, {"tensor": 2, "expert": 2, "offload": True}),
        pytest.param(4, "qwen2", torch.float16, {"tensor": 2, "offload": True}, marks=pytest.mark.slow),
        (4, "deepseek_v3", torch.float32, {"tensor": 2, "context": 2, "expert": 2}),
    ],
)
def test_a_divided_model_gets_the_gradient_of_one_process(gpus, size, family, dtype, options):
    gpus.run(size, train, family, dtype, options)


def test_dropout_agrees_wherever_activations_are_whole(gpus):
    first, second = gpus.run(2, check_dropout)
    assert first == second
