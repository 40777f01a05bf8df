"""Train a sharded model, then freeze it and give it a new head for another task.

shardwise run --nproc 2 examples/new_head.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw

device = sw.init()
rank = dist.get_rank()
torch.manual_seed(rank)


def train(model: nn.Module, outputs: int) -> None:
    """Teach the model to return the first `outputs` of its inputs."""
    optimizer = sw.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-2)
    for step in range(1, 41):
        inputs = torch.randn(32, 8, device=device)
        loss = (model(inputs) - inputs[:, :outputs]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step in (1, 40):
            print(f"{outputs} outputs, step {step}: loss {loss.item():.4f}")


blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(2))
model = sw.shard(nn.Sequential(nn.Linear(8, 64), *blocks, nn.Linear(64, 8)))
train(model, outputs=8)

model.requires_grad_(False)
model[-1] = nn.Linear(64, 2, device=device)  # The next training forward shards it, with rank 0's values.
train(model, outputs=2)

if rank == 0:
    print(sw.describe(model))
