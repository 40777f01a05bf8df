"""Optimizers that need whole tensors, on emulated GPUs."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.engine import PackedState
from tests import emulator
from tests.optim.per_tensor import assert_identical, expected, give_gradients, in_miniature, outcome, start, train


def resume_and_park(name, options, folder):
    device = sw.init()
    model, optimizer = start(name, device=device, **options)
    train(model, optimizer, range(2))
    sw.save(folder, model, optimizer, wait=False).result()
    model, optimizer = start(name, device=device, **options)
    sw.load(folder, model, optimizer)
    with sw.offloaded(model, optimizer):
        parked = [each for state in optimizer.state.values() for each in PackedState.of(state).tensors.values()]
        assert parked and all(sw.local(each).is_cpu for each in parked)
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


def lose_rank_0(name, on_host):
    device, is_doomed = sw.init(), dist.get_rank() == 0
    model, optimizer = start(name, device=device)

    def gradients(step):
        give_gradients(model, step.index)
        if is_doomed and step.index == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    with in_miniature():
        result = sw.Elastic(model, optimizer, copies_on_host=on_host).run(gradients, steps=4)
    assert result.world_size == 2
    assert_identical(outcome(model, optimizer), expected(name, 4, device))


@pytest.mark.parametrize(("name", "on_host"), [("Muon", True), ("sw.Muon", False)])
def test_a_recovery_on_nccl(gpus, name, on_host):
    gpus.run(3, lose_rank_0, name, on_host, dying=[0])
