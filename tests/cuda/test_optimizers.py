"""Optimizers that need whole tensors, on emulated GPUs."""

import pytest
import torch

import shardwise as sw
from tests import emulator
from tests.optim.per_tensor import assert_identical, expected, outcome, start, train


def resume_and_park(name, options, folder):
    device = sw.init()
    model, optimizer = start(name, device=device, **options)
    train(model, optimizer, range(2))
    sw.save(folder, model, optimizer, wait=False).result()
    model, optimizer = start(name, device=device, **options)
    sw.load(folder, model, optimizer)
    with sw.offloaded(model, optimizer):
        pass
    train(model, optimizer, [2])
    states = optimizer.state.values()
    homes = {sw.local(value).device.type for state in states for value in state.values() if value.ndim}
    assert homes == {"cpu" if options else "cuda"}
    assert_identical(outcome(model, optimizer), expected(name, 3, device))
    torch.cuda.synchronize()
    assert not emulator.take_races()


@pytest.mark.parametrize("options", [{}, {"offload": True}], ids=["device", "offload"])
@pytest.mark.parametrize("name", ["Muon", "sw.Muon", "torchao"])
def test_weights_and_state_are_one_processs(gpus, tmp_path, name, options):
    gpus.run(2, resume_and_park, name, options, tmp_path)
