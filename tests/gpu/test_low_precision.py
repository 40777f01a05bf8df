"""What has 8-bit, 4-bit or bf16 kernels of its own on a GPU: float8 layers, NF4, and optimizers such as Muon."""

from functools import partial

import pytest
import torch

import shardwise as sw
from tests.engine.test_float8 import RECIPES, check_gradients, float8_net
from tests.gpu.layouts import delaying, every_layout
from tests.optim import per_tensor
from tests.support.parity import seeded


def float8_gradients(device):
    for recipe in RECIPES:
        build = partial(float8_net, recipe, emulate=device.type == "cpu")
        with delaying("comm streams", device):
            check_gradients(seeded(build).to(device), sw.shard(seeded(build), device=device), device)


@every_layout
def test_float8_layers_give_one_processs_gradient(ranks, layout):
    pytest.importorskip("torchao")
    if layout.device_type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no float8 products")
    layout.run(ranks, 2, float8_gradients)


OPTIMIZERS = {
    "sw.Muon": (lambda model: sw.Muon(model, lr=0.02), "comm streams"),
    "8-bit-moments": (lambda model: sw.AdamW(model.parameters(), moment_bits=8), "compute"),
    "Muon": (per_tensor.OPTIMIZERS["Muon"], "compute"),
    "Adafactor": (per_tensor.OPTIMIZERS["Adafactor"], "comm streams"),
    "torchao": (per_tensor.OPTIMIZERS["torchao"], "compute"),
    "bitsandbytes": (per_tensor.OPTIMIZERS["bitsandbytes"], "comm streams"),
}
"""Each with the side that is held back."""


def same_bits(device, name):
    make, slow = OPTIMIZERS[name]

    def trained(model):
        optimizer = make(model)
        per_tensor.train(model, optimizer, range(3))
        return per_tensor.outcome(model, optimizer)

    with delaying(slow, device):
        ours = trained(sw.shard(seeded(per_tensor.build), device=device))
    per_tensor.assert_identical(ours, trained(seeded(per_tensor.build).to(device)))


@every_layout
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_has_the_bits_of_one_process(ranks, layout, name):
    if name in ("torchao", "bitsandbytes"):
        pytest.importorskip(name)
    layout.run(ranks, 2, same_bits, name)


def qlora_alike(device, folder):
    from tests.quantization.support import assert_trains_alike, qlora

    model = sw.shard(qlora(folder, None), device=device, quantize="nf4")
    assert_trains_alike(model, qlora(folder, "nf4").to(device))


@every_layout
def test_nf4_trains_as_bitsandbytes_does(ranks, layout, tmp_path):
    pytest.importorskip("tests.train.support")  # It needs the `train` extra.
    pytest.importorskip("bitsandbytes")
    from tests.quantization.support import save_base

    layout.run(ranks, 2, qlora_alike, save_base(tmp_path))
