"""See a NaN traced to its source. Rank 1 computes one in block 2, and the job names the rank and the block.

shardwise run --nproc 2 examples/trace_nan.py
"""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw

device = sw.init()
torch.manual_seed(0)
blocks = OrderedDict((f"block{index}", nn.Sequential(nn.Linear(64, 64), nn.GELU())) for index in range(4))
model = sw.shard(nn.Sequential(blocks), units=list(blocks.values()))
optimizer = sw.AdamW(model.parameters(), lr=3e-3)

for step in range(1, 5):
    if step == 3 and dist.get_rank() == 1:  # From here on, this rank's device is faulty.
        model.block2[1].register_forward_hook(lambda module, inputs, output: output * torch.nan)
    model(torch.randn(16, 64, device=device)).square().mean().backward()
    norm = sw.clip_grad_norm_(model, 1.0)
    if norm.isfinite():  # The norm is the same on all ranks, so they all skip the same steps.
        optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: gradient norm {norm.item():.4f}")
