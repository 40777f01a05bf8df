"""Quantized weights on the device, against one plain process there."""

import pytest
import torch

import shardwise as sw
from tests.quantization.support import assert_trains_alike, qlora, save_base, slow


@torch.compiler.set_stance("force_eager")
def train_quantized(base, kind):
    device = sw.init()
    for options in ({}, {"offload": True, "recompute": True}):
        model = qlora(base, None if kind == "option" else kind)
        sw.shard(model, quantize="nf4" if kind == "option" else None, **options)
        assert_trains_alike(model, qlora(base, "nf4" if kind == "option" else kind).to(device))


@pytest.mark.parametrize("kind", ["option", *slow("double", "Int8WeightOnlyConfig", "NF4Tensor")])
def test_qlora_trains_as_in_one_process(gpus, tmp_path, kind):
    gpus.run(2, train_quantized, save_base(tmp_path), kind)
