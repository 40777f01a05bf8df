"""Validate on rank 0 alone, as a script for DDP does, although that rank holds only its part of the weights.

shardwise run --nproc 2 examples/one_rank.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw

device = sw.init()
torch.manual_seed(dist.get_rank())
model = sw.shard(nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1)))
optimizer = sw.AdamW(model.parameters(), lr=1e-2)
held_out = torch.randn(256, 8, device=device)


def loss_on(inputs):
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


for step in range(1, 31):
    loss_on(torch.randn(16, 8, device=device)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 and dist.get_rank() == 0:  # The other ranks make no call for this.
        with torch.no_grad():
            print(f"step {step}: validation loss {loss_on(held_out).item():.4f}")
