"""Context parallelism on devices: FlashAttention under every kind of mask, and the exchanges around it."""

from functools import partial

import pytest
import torch

from tests.gpu.layouts import NEEDS_GPU, every_layout

pytest.importorskip("transformers")

import shardwise as sw
from tests.context.support import batch, check_pass, split, tiny
from tests.context.test_attention import check_random_mask
from tests.context.test_features import check_dropout
from tests.gpu.operators import Operators


def kernels(device):
    with Operators() as operators:
        for seed in range(40):
            check_random_mask(seed, device, *((torch.float16, 0.02) if seed % 7 else (torch.float32, 2e-5)))
    return "aten::_flash_attention_backward" in operators.names


def split_training(device, family, dtype=torch.float32, **options):
    build = partial(tiny, family, initializer_range=0.1)
    plain, model = build(), split(build(), device=device, precision=sw.Precision(compute=dtype), **options)
    for kind in ("padded", "packed"):
        check_pass(model, plain, partial(batch, kind), tolerance=2e-5 if dtype == torch.float32 else 0.01)


LEAN = {"recompute": True, "offload_inputs": True, "tile_tokens": 8}


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
def test_the_kernels_give_the_textbook_result(ranks, device):
    assert ranks.run(1, kernels, device) == [torch.cuda.get_device_capability() >= (8, 0)]


@every_layout
def test_a_split_model_gets_the_gradient_of_one_process(ranks, layout):
    layout.run(ranks, 2, partial(split_training, family="mistral", dtype=torch.float16, **LEAN))
    layout.run(ranks, 2, partial(split_training, family="gemma2"))


@pytest.mark.parametrize("size", [pytest.param(2, marks=NEEDS_GPU)])
def test_dropout(gpus, size):
    gpus.run(size, check_dropout)
