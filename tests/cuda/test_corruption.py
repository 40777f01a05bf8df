"""The searches for a NaN and for flipped bits, on emulated GPUs."""

import pytest
import torch

import shardwise as sw
from tests import emulator
from tests.engine import test_checksums, test_not_finite
from tests.support.parity import Net, batch, seeded


@pytest.mark.parametrize(("where", "options"), [("forward", {}), ("backward", {"offload": True})])
def test_a_nan_is_traced(gpus, where, options):
    (message,), _ = gpus.run(2, test_not_finite.train, where, options)
    assert "arose on rank 1" in message and message.endswith("blocks.1.")


def _steps_with_overflows():
    device = sw.init()
    model, inputs = sw.shard(seeded(Net), precision=sw.Precision(compute=torch.float16)), batch(0).to(device)
    optimizer, scaler = sw.AdamW(model.parameters()), torch.amp.GradScaler(init_scale=2.0**40)
    for step in range(4):
        with emulator.trace() as events, test_not_finite.logged() as messages:
            scaler.scale(model(inputs).float().square().mean()).backward()
            norm = sw.clip_grad_norm_(model, 1.0)
            optimizer.zero_grad()
        assert not norm.isfinite() and not messages
        assert not step or not (events.of(emulator.HostWait) or events.of(emulator.Pinning))


def test_the_host_never_waits_for_the_samples_even_if_a_scaler_overflows(gpus):
    gpus.run(2, _steps_with_overflows)


@pytest.mark.parametrize(
    "name", ["full", *(pytest.param(name, marks=pytest.mark.slow) for name in ("offload", "residual"))]
)
def test_flips_are_found(gpus, tmp_path, name):
    gpus.run(2, test_checksums.flips_at_rest, name, tmp_path)
    gpus.run(2, test_checksums.flips_in_copies, name)


@pytest.mark.parametrize("name", ["grads", pytest.param("offload", marks=pytest.mark.slow)])
def test_no_edit_is_a_false_alarm(gpus, tmp_path, name):
    gpus.run(2, test_checksums.edits, name, tmp_path)
