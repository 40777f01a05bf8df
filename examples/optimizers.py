"""Train the same small sharded model with four optimizers. The rates are not tuned, so the losses rank nothing.

shardwise run --nproc 2 examples/optimizers.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw

STEPS = 20
OPTIMIZERS = {
    "AdamW": lambda model: sw.AdamW(model.parameters(), lr=3e-3),
    "8-bit AdamW": lambda model: sw.AdamW(model.parameters(), lr=3e-3, moment_bits=8),
    "Muon": lambda model: sw.Muon(model, lr=2e-2),
    "Adafactor": lambda model: torch.optim.Adafactor(model.parameters(), lr=3e-2),
}

device = sw.init()
rank, ranks = dist.get_rank(), dist.get_world_size()

for name, make_optimizer in OPTIMIZERS.items():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(2))
    model = sw.shard(nn.Sequential(nn.Linear(8, 64), *blocks, nn.Linear(64, 1)))
    optimizer = make_optimizer(model)
    inputs = torch.randn(ranks, 32, 8)[rank].to(device)  # Each rank has a batch of its own.

    losses = []
    for _ in range(STEPS):
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if rank == 0:
        print(f"{name}: rank 0's loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {STEPS} steps")
