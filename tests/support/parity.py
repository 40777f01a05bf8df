"""The oracle: the same model in one plain process, which runs every rank's share of the work in turn."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw

STRATEGIES = ("full", "grads", "optimizer", "none")


class Block(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width + 1)
        self.down = nn.Linear(2 * width + 1, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    """Runs the blocks that `path` lists; by default, each in turn."""

    def __init__(self, depth=3, width=6, block=Block):
        super().__init__()
        self.first = nn.Linear(5, width)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.head = nn.Linear(width, 3)

    def forward(self, x, path=None):
        x = self.first(x)
        for index in range(len(self.blocks)) if path is None else path:
            x = self.blocks[index](x)
        return self.head(x)


def batch(*seed, rows=4, width=5):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(hash(seed) % 2**31))


def one_pass(model, rank, step):
    model(batch(rank, step)).square().mean().backward()


def seeded(build):
    torch.manual_seed(0)
    return build()


def twins(build=Net, **options):
    """A plain model and a sharded one, with equal weights."""
    return seeded(build), sw.shard(seeded(build), **options)


def average_gradients(plain, ranks):
    for param in plain.parameters():
        if param.grad is not None:
            param.grad /= ranks


def assert_same_weights(model, plain, **tolerance):
    whole = sw.full_state_dict(model)
    assert list(whole) == [name.replace("_orig_mod.", "") for name in plain.state_dict()]
    for name, param in plain.named_parameters(remove_duplicate=False):
        name = name.replace("_orig_mod.", "")
        torch.testing.assert_close(
            whole[name].cpu(), param.detach().cpu(), msg=lambda text, name=name: f"{name}: {text}", **tolerance
        )


def sgd(params):
    # Unlike Adam, it shows a gradient's scale. Its decay shows a zero gradient in place of none.
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.1)


def check_training(build=Net, work=one_pass, *, steps=3, optimizer=sgd, members=None, tolerance=None, **options):
    """Train both ways and compare. `work(model, rank, step)` does one rank's passes. Its result is compared too."""
    members = members or range(dist.get_world_size())
    tolerance = tolerance or {}
    plain, model = twins(build, **options)
    plain_optimizer, sharded_optimizer = optimizer(plain.parameters()), optimizer(model.parameters())
    for step in range(steps):
        expected = {rank: work(plain, rank, step) for rank in members}
        average_gradients(plain, len(members))
        torch.testing.assert_close(work(model, dist.get_rank(), step), expected[dist.get_rank()], **tolerance)

        norm = sw.clip_grad_norm_(model, 2.0)
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 2.0), **tolerance)
        for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None), name
        for each in (plain_optimizer, sharded_optimizer):
            each.step()
            each.zero_grad()
    assert_same_weights(model, plain, **tolerance)
    return model


def check_every_strategy(build=Net, work=one_pass, *, strategies=STRATEGIES, **options):
    for strategy in strategies:
        check_training(build, work, strategy=strategy, **options)


def with_strategies(cases):
    """Each case with a list of strategies. "full" and one other, which rotates, are quick. The other two are slow."""
    for index, case in enumerate(cases):
        quick = [STRATEGIES[0], STRATEGIES[1 + index % 3]]
        name = getattr(case, "__name__", str(case))
        yield pytest.param(case, quick, id=name)
        yield pytest.param(case, [s for s in STRATEGIES if s not in quick], id=f"{name}-rest", marks=pytest.mark.slow)
