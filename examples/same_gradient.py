"""Compare a sharded model's gradient with one process's, while each rank takes another path through the model.

shardwise run --nproc 2 examples/same_gradient.py
"""

import copy

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw

device = sw.init()
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
plain = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)).to(device)
sharded = sw.shard(copy.deepcopy(plain))
batches = torch.randn(ranks, 8, 16, device=device)


def loss_of(blocks: nn.ModuleList, rank: int) -> torch.Tensor:
    hidden = batches[rank]
    for index in [0, 1, 2, 3] if rank == 0 else [3, 0, 0]:  # The others skip, reorder and repeat blocks.
        hidden = blocks[index](hidden)
    return hidden.square().mean()


loss_of(sharded, rank).backward()
torch.stack([loss_of(plain, each) for each in range(ranks)]).mean().backward()

with sw.gathered(sharded):  # Whole weights and gradients, on every rank.
    pairs = zip(sharded.parameters(), plain.parameters(), strict=True)
    difference = max((ours.grad - theirs.grad).abs().max().item() for ours, theirs in pairs)
if rank == 0:
    print(f"This step's gradient differs from one process's by at most {difference:.1g}")
