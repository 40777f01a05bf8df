"""Small jobs whose ranks misbehave until the diagnosis has spoken. Nothing here asserts how long that took."""

import logging
import os
import time
from contextlib import contextmanager

import torch
from torch import nn

import shardwise as sw

DEADLINE = 100


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
        self.between = lambda: None

    def forward(self, x):
        x = self.blocks[0](x)
        self.between()
        return self.blocks[1](x)


class Training:
    def __init__(self, **options):
        self.device = sw.init()
        torch.manual_seed(0)
        self.model = sw.shard(Net(), **options)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def step(self, rows=2):
        loss = self.model(torch.ones(rows, 4, device=self.device)).sum()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


@contextmanager
def diagnosing(folder, seconds):
    """All ranks' messages go to one file."""
    handler = logging.FileHandler(folder / "said")
    logging.getLogger("shardwise").addHandler(handler)
    os.environ["SHARDWISE_DIAGNOSIS_SECONDS"] = str(seconds)
    try:
        yield
    finally:
        del os.environ["SHARDWISE_DIAGNOSIS_SECONDS"]
        logging.getLogger("shardwise").removeHandler(handler)
        handler.close()


def said(folder):
    return (folder / "said").read_text() if (folder / "said").exists() else ""


def until(holds):
    deadline = time.monotonic() + DEADLINE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def hang_until_said(folder, words):
    deadline = time.monotonic() + DEADLINE
    while words not in said(folder):
        assert time.monotonic() < deadline, said(folder)
        time.sleep(0.5)
