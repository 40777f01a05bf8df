"""Lightning's precision settings."""

import copy

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from tests.lightning.support import (
    Regression,
    assert_same,
    own,
    sharded_trainer,
    trained_plainly,
    whole,
)


class SameHalves(Regression):
    """Rounding depends on the rows of a batch, so the oracle runs each rank's in turn."""

    def training_step(self, batch, batch_idx):
        halves = [batch] if self.trainer.world_size == 2 else [[part[rank::2] for part in batch] for rank in (0, 1)]
        return sum(map(self.loss, halves)) / len(halves)


def with_precision(setting):
    def options():
        if setting == "16-mixed":  # Lightning would replace it on a CPU. The first steps overflow, and are skipped.
            return {"plugins": [MixedPrecision(setting, "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**19))]}
        return {"precision": setting}

    module, trainer = SameHalves(), sharded_trainer(gradient_clip_val=0.5, **options())
    trainer.fit(module, own())
    if setting == "16-mixed":
        assert 2.0**12 < trainer.scaler.get_scale() < 2.0**19
    return module, options


def in_mixed_or_double(setting):
    module, options = with_precision(setting)
    plain = SameHalves()
    if setting == "16-mixed":
        # Each half's loss is halved there, so this scale gives the same fp16 gradients.
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        trained_plainly(plain, gradient_clip_val=0.5, plugins=[MixedPrecision(setting, "cpu", scaler)])
    else:
        trained_plainly(plain, gradient_clip_val=0.5, **options())
    assert_same(module, plain)


@pytest.mark.parametrize("setting", ["64-true", "bf16-mixed", "16-mixed"])
def test_mixed_and_double_precision(ranks, setting):
    ranks.run(2, in_mixed_or_double, setting)


def in_half(setting, dtype):
    module, _ = with_precision(setting)
    assert module.dtype == dtype
    masters = Regression()
    chosen = masters.configure_optimizers()
    for batch in [*whole()] * 2:
        for rank in (0, 1):
            rounded = copy.deepcopy(masters).to(dtype)
            rounded.zero_grad()
            rounded.loss([part[rank::2].to(dtype) for part in batch]).backward()
            for master, param in zip(masters.parameters(), rounded.parameters(), strict=True):
                master.grad = param.grad.float() / 2 + (master.grad if rank else 0)
        nn.utils.clip_grad_norm_(masters.parameters(), 0.5)
        chosen["optimizer"].step()
        chosen["lr_scheduler"]["scheduler"].step()
    assert_same(module, masters)


@pytest.mark.parametrize(("setting", "dtype"), [("bf16-true", torch.bfloat16), ("16-true", torch.float16)])
def test_true_half_precision_trains_masters_that_were_never_rounded(ranks, setting, dtype):
    ranks.run(2, in_half, setting, dtype)
