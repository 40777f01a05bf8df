"""Runs that differ only in how their state is kept, and what they leave behind."""

import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.optim import MOMENTS, segments_of
from tests.support.parity import Net, batch, seeded

BF16 = torch.bfloat16


def wide_net():
    """Wide enough that a rank's slice of a matrix has whole vectors, and a rest."""
    return Net(depth=2, width=13)


def start(*, residual=False, grad=None, share=0.0, adamw=None, build=wide_net, **options):
    model = sw.shard(seeded(build), precision=sw.Precision(compute=BF16, residual=residual, grad=grad), **options)
    return model, sw.AdamW(model.parameters(), offload_state=share, **{"lr": 1e-2} | (adamw or {}))


def backward(model, step, scale=lambda loss: loss):
    loss = model(batch(dist.get_rank(), step).to(next(model.parameters()).device)).float().square().mean()
    scale(loss).backward()
    return loss


def train(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad()


def give_gradients(model, step, dtype=torch.float32):
    """Whole gradients that bf16 holds exactly, so that every way of keeping them has the same ones."""
    generator = torch.Generator().manual_seed(step)
    for param, whole in zip(model.parameters(), seeded(wide_net).parameters(), strict=True):
        param.grad = torch.randn(whole.shape, generator=generator).to(BF16).to(sw.local(param).device, dtype)


def train_on_given(model, optimizer, steps):
    for step in steps:
        give_gradients(model, step)
        optimizer.step()


def outcome(model, optimizer):
    """The whole masters, and this rank's state."""
    found = dict(sw.full_state_dict(model))
    for name, param in model.named_parameters():
        for key, value in optimizer.state.get(param, {}).items():
            parts = segments_of(value) if key in MOMENTS else [value.view(1)]
            found[f"{name}/{key}"] = torch.cat([part.cpu() for part in parts])
    return found


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
