"""See a stuck rank named. Rank 1's loader hangs in the third step, and the job says where.

shardwise run --nproc 2 examples/stuck_rank.py
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw

os.environ["SHARDWISE_DIAGNOSIS_SECONDS"] = "2"  # By default a rank is named after a minute.

device = sw.init()
model = sw.shard(nn.Linear(8, 1))
optimizer = sw.AdamW(model.parameters(), lr=3e-3)


def read_batch(step):
    if step == 3 and dist.get_rank() == 1:
        time.sleep(6)  # As if a disk did not answer.
    return torch.randn(16, 8, device=device)


for step in range(1, 5):
    model(read_batch(step)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step} is done")
