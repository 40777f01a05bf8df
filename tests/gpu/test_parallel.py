"""Tensor and expert parallelism on devices: the exchanges of weights' parts, of activations and of tokens."""

from functools import partial

import pytest
import torch

from tests.gpu.layouts import every_layout

pytest.importorskip("transformers")

import shardwise as sw
from tests.context.support import batch, check_pass
from tests.parallel.support import build, divide


def divided_training(device, family, dtype=torch.float32, **options):
    """A mixture is best kept in fp32, where rounding does not move a token to another expert."""
    make = partial(build, family, initializer_range=0.1, output_router_logits=False)
    plain, model = make(), divide(make(), device=device, precision=sw.Precision(compute=dtype), **options)
    for kind in ("padded", "packed"):
        check_pass(model, plain, partial(batch, kind), tolerance=2e-5 if dtype == torch.float32 else 0.01)


@every_layout
def test_a_divided_model_gets_the_gradient_of_one_process(ranks, layout):
    layout.run(ranks, 2, partial(divided_training, family="llama", dtype=torch.float16, tensor=2, recompute=True))
    layout.run(ranks, 2, partial(divided_training, family="qwen3_moe", expert=2))
