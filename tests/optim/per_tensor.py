"""Optimizers that need whole tensors, a model for them, and steps from gradients that are equal in every layout."""

from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map

import shardwise as sw
from shardwise.engine.model.per_tensor import exchange
from tests.support.parity import Net, seeded


def build():
    """Its blocks' matrices are large enough for low-bit state, and ranks' cuts fall inside them."""
    model = Net(depth=3, width=64)
    model.blocks[0].up = nn.Linear(64, 128)
    model.blocks[0].down = nn.Linear(128, 64)
    model.gain = nn.Parameter(torch.tensor(1.0))
    return model


class Method(IntEnum):
    EIGEN = 1


class Sides:
    def __init__(self, p):
        self.method = Method.EIGEN
        self.factors = [torch.eye(size).to(p) for size in p.shape]


class Shampoo(torch.optim.Optimizer):
    """Unknown to Shardwise. Its state holds objects and is made early. It counts steps in its groups and itself."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})
        self.calls, self.rates, self.warmup = 0, {}, SimpleNamespace(progress=[0.0])
        for group in self.param_groups:
            for index, p in enumerate(group["params"]):
                self.rates[p] = 1 + index % 3
                self.state[p]["sum"] = torch.ones_like(p)

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        self.warmup.progress[0] += 0.25
        for group in (group for group in self.param_groups if group["params"]):
            group.setdefault("count", torch.zeros(())).add_(1)
            for p in (p for p in group["params"] if p.requires_grad):
                state, grad = self.state[p], torch.zeros_like(p) if p.grad is None else p.grad
                if p.ndim == 2:
                    sides = state.setdefault("sides", Sides(p)).factors
                    sides[0] += grad @ grad.T / 100
                    sides[1] += grad.T @ grad / 100
                    grad = sides[0] @ grad @ sides[1] / sides[0].trace()
                state["sum"] += grad.abs()
                rate = (
                    self.warmup.progress[0] * group["lr"] * self.rates.get(p, 1) / (float(group["count"]) + self.calls)
                )
                p.data = 0.99 * p.data - rate * grad / state["sum"]


def matrices(model):
    return [each for each in model.parameters() if each.ndim == 2]


def bitsandbytes(model, name="AdamW8bit"):
    import bitsandbytes as bnb

    manager = bnb.optim.GlobalOptimManager.get_instance()
    manager.initialize()
    manager.register_module_override(model.blocks[1].up, "weight", {"optim_bits": 32})  # As the Trainer does.
    return getattr(bnb.optim, name)(model.parameters(), lr=1e-2)


def torchao(model, name="AdamW8bit"):
    import torchao.optim

    return getattr(torchao.optim, name)(model.parameters(), lr=1e-2)


def transformers_adafactor(model):
    from transformers.optimization import Adafactor

    return Adafactor(model.parameters(), lr=0.01, relative_step=False)


OPTIMIZERS = {
    "Muon": lambda model: torch.optim.Muon(matrices(model), lr=0.02),
    "Adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
    "transformers": transformers_adafactor,
    "bitsandbytes": bitsandbytes,
    "torchao": torchao,
    "torchao-4bit": partial(torchao, name="AdamW4bit"),
    "torchao-fp8": partial(torchao, name="AdamWFp8"),
    "vouched": lambda model: sw.per_tensor(Shampoo(model.parameters())),
    "sw.Muon": lambda model: sw.Muon(model, lr=0.02, moment_bits=8),
}


def start(name, *, sharded=True, device="cpu", **options):
    model = sw.shard(seeded(build), device=device, **options) if sharded else seeded(build).to(device)
    return model, OPTIMIZERS[name](model)


def give_gradients(model, step, scale=1.0):
    """bf16 holds them exactly. One block has none in step 1."""
    generator = torch.Generator().manual_seed(step)
    for name, parameter in model.named_parameters():
        grad = torch.randn(parameter.shape, generator=generator).bfloat16().float().to(parameter.device)
        parameter.grad = None if step == 1 and name.startswith("blocks.2") else grad * scale


@contextmanager
def in_miniature():
    """Even this model takes several rounds, and torchao does not compile a kernel for each shape."""
    with mock.patch.object(exchange, "SMALLEST_ROUND", 1), torch.compiler.set_stance("force_eager"):
        yield


def train(model, optimizer, steps):
    with in_miniature():
        for step in steps:
            give_gradients(model, step)
            optimizer.step()


def outcome(model, optimizer):
    """All the weights and all the state, as one rank can read them."""

    def plain(value):
        if isinstance(value, Sides):
            assert value.method is Method.EIGEN
            return tree_map(plain, value.factors)
        if is_traceable_wrapper_subclass(value):
            return {name: getattr(value, name).cpu() for name in value.__tensor_flatten__()[0]}
        return torch.empty(value.shape, dtype=value.dtype).copy_(value) if isinstance(value, torch.Tensor) else value

    weights = {name: plain(parameter.detach()) for name, parameter in model.named_parameters()}
    return {"weights": weights, "state": tree_map(plain, optimizer.state_dict()["state"])}


def expected(name, steps, device="cpu"):
    model, optimizer = start(name, sharded=False, device=device)
    train(model, optimizer, range(steps))
    return outcome(model, optimizer)


def assert_identical(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)
