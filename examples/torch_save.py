"""Save a sharded model with `torch.save` on rank 0 alone, as a script for DDP does.

shardwise run --nproc 2 examples/torch_save.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw

device = sw.init()
rank = dist.get_rank()
torch.manual_seed(rank)

model = sw.shard(nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1)))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.randn(32, 8, device=device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

if rank == 0:  # The other ranks make no call for this.
    file = Path("runs/torch-save/last.pt")
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)

    print(f"After 3 steps, {file} holds:")
    for name, tensor in torch.load(file)["model"].items():
        print(f"  {name}: {type(tensor).__name__} of shape {tuple(tensor.shape)}")
