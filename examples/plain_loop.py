"""Train a small model in a loop of your own, and resume it at any world size.

shardwise run --nproc 2 examples/plain_loop.py
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=40, help="in all, counting those of earlier runs")
parser.add_argument("--out", type=Path, default=Path("runs/plain-loop"), help="the checkpoint's folder")
args = parser.parse_args()

device = sw.init()
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(4))
model = sw.shard(nn.Sequential(nn.Linear(8, 64), *blocks, nn.Linear(64, 1)))
optimizer = sw.AdamW(model.parameters(), lr=3e-3)
done = sw.load(args.out, model, optimizer).extra["steps"] if args.out.exists() else 0

for step in range(done, args.steps):
    batch = torch.randn(32, 8, generator=torch.Generator().manual_seed(step))
    inputs = batch[rank::ranks].to(device)  # This rank's share. Shares need not be equal.
    errors = (model(inputs) - inputs.sum(1, keepdim=True)).square()
    errors.sum().backward()
    sw.normalize_grads_(model, len(inputs))  # Now the gradient of the mean over all 32.
    sw.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()

    loss = errors.detach().sum() / len(batch)
    dist.all_reduce(loss)
    if rank == 0 and (step + 1) % 10 == 0:
        print(f"step {step + 1}: loss {loss.item():.4f}")

sw.save(args.out, model, optimizer, extra={"steps": max(done, args.steps)})
