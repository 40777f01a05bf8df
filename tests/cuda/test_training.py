"""Every strategy and precision, offload, residual masters and checkpoints, each against one plain process."""

import copy
from importlib import import_module

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from tests.emulator.gpus import on_device
from tests.gpu.test_optim import narrow_and_offloaded
from tests.gpu.test_training import resume, scaled_fp16
from tests.support.parity import STRATEGIES, Net, assert_same_weights, batch, seeded, sgd

BF16 = torch.bfloat16
# The dtype that the model comes in, and the options of `Precision`.
PRECISIONS = {
    "fp32": (torch.float32, {}),
    "bf16-weights": (BF16, {}),
    "bf16": (torch.float32, {"compute": BF16}),
    "bf16-reduce": (torch.float32, {"compute": BF16, "reduce": BF16}),
    "bf16-grad": (torch.float32, {"compute": BF16, "grad": BF16}),
    "residual": (torch.float32, {"compute": BF16, "residual": True}),
    "fp16": (torch.float32, {"compute": torch.float16}),
}


def _average(grads, precision):
    """In the dtypes that the engine adds and keeps them in."""
    total = sum(grad.to(precision.reduce) for grad in grads)
    return (total.float() / len(grads)).to(precision.grad or torch.float32).float()


def train_in(name, **options):
    """The oracle keeps fp32 masters by hand, and casts them for each rank's pass."""
    device, (given, kept) = sw.init(), PRECISIONS[name]
    precision = sw.Precision(**kept)
    compute = precision.compute or given
    masters = seeded(lambda: Net(depth=2)).to(device, given).float()
    model = sw.shard(seeded(lambda: Net(depth=2)).to(given), precision=precision, **options)
    # A large eps keeps the size of a gradient in the update, and the comparison from hanging on those near zero.
    adam = {"lr": 0.05, "eps": 0.1}
    optimizers = torch.optim.AdamW(masters.parameters(), fused=True, **adam), sw.AdamW(model.parameters(), **adam)

    def backward(module, rank, step, dtype):
        module(batch(rank, step).to(device, dtype)).float().square().mean().backward()
        return [param.grad for param in module.parameters()]

    for step in range(2):
        ranks = range(dist.get_world_size())
        every = [backward(copy.deepcopy(masters).to(compute), rank, step, compute) for rank in ranks]
        for master, *grads in zip(masters.parameters(), *every, strict=True):
            master.grad = _average(grads, precision)
        backward(model, dist.get_rank(), step, given)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, masters)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_and_precision(gpus, strategy, precision):
    gpus.run(2, train_in, precision, strategy=strategy)


@pytest.mark.parametrize(
    ("strategy", "precision"), [*zip(STRATEGIES, ("residual", "fp16", "fp32", "bf16-grad"), strict=True)]
)
def test_offload(gpus, strategy, precision):
    gpus.run(2, train_in, precision, strategy=strategy, offload=True)


def train_with_the_triton_kernel():
    from shardwise.optim import cuda_kernel
    from tests.emulator.triton import Interpreted

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_kernel, "adamw_kernel", kernel := Interpreted(cuda_kernel.adamw_kernel))
        # It would be refused, since torch's AdamW has the CPU's rounding here.
        patch.setattr(import_module("shardwise.optim.update"), "kernel_for", lambda device: cuda_kernel.update)
        train_in("residual")
    assert kernel.launches


def test_residual_masters_with_the_triton_kernel(gpus):
    pytest.importorskip("triton")
    gpus.run(2, train_with_the_triton_kernel)


@pytest.mark.parametrize("strategy", ["full", "none"])
def test_narrow_and_offloaded_state_with_a_background_save(gpus, strategy, tmp_path):
    gpus.run(2, on_device, narrow_and_offloaded, strategy, tmp_path)


@pytest.mark.parametrize("make_optimizer", [sgd, sw.AdamW])
def test_fp16_with_a_scaler_skips_the_step_that_overflows(gpus, make_optimizer):
    gpus.run(2, on_device, scaled_fp16, make_optimizer)


@pytest.mark.parametrize("wait", [True, False])
def test_a_run_resumes_from_a_checkpoint(gpus, wait, tmp_path):
    gpus.run(2, on_device, resume, tmp_path, wait)
