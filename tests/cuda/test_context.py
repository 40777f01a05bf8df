"""Context parallelism, tiles and offloaded inputs on emulated GPUs, where a race fails the test."""

import pytest
import torch

import shardwise as sw
from tests.context import test_diffusers
from tests.context.support import batch, on, tiny
from tests.context.test_features import check_dropout
from tests.emulator.gpus import on_device
from tests.gpu.test_context import LEAN, kernels, split_training


def test_the_kernels_give_the_textbook_result(gpus):
    assert gpus.run(1, on_device, kernels) == [True]


def train(family, dtype, options):
    split_training(sw.init(), family, dtype, **options)


@pytest.mark.parametrize(
    ("size", "family", "dtype", "options"),
    [
        (2, "mistral", torch.float16, LEAN),
        (2, "gemma2", torch.float32, {"offload": True}),
        (3, "llama", torch.float16, {"strategy": "grads"}),
        pytest.param(4, "deepseek_v3", torch.float32, {"context": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_split_model_gets_the_gradient_of_one_process(gpus, size, family, dtype, options):
    gpus.run(size, train, family, dtype, options)


@pytest.mark.parametrize("name", ["wan", pytest.param("qwen-image", marks=pytest.mark.slow)])
def test_diffusion_transformers(gpus, name):
    gpus.run(2, test_diffusers.check_model, name, 2)


def test_dropout(gpus):
    gpus.run(2, check_dropout)


def held_after_forward(layers, offload_inputs):
    model = sw.shard(tiny("phi3", num_hidden_layers=layers), recompute=True, offload_inputs=offload_inputs)
    inputs = on(sw.init(), batch("plain", length=128)) | {"use_cache": False}
    model(**inputs).loss.backward()
    before = torch.cuda.memory_allocated()
    loss = model(**inputs).loss
    held = torch.cuda.memory_allocated() - before
    loss.backward()
    return held


def test_offloaded_inputs_take_no_device_memory(gpus):
    growth = {
        offloads: gpus.run(1, held_after_forward, 5, offloads)[0] - gpus.run(1, held_after_forward, 2, offloads)[0]
        for offloads in (False, True)
    }
    one_input = 2 * 128 * 24 * 4
    assert growth[False] - growth[True] == 3 * one_input and growth[True] < one_input / 10
