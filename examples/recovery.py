"""Train on when a rank is lost. Rank 0 kills itself in step 20, and the others finish the job.

shardwise run --nproc 3 examples/recovery.py
"""

import os
import signal

import torch
from torch import nn

import shardwise as sw

device = sw.init()
torch.manual_seed(0)
blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(4))
model = sw.shard(nn.Sequential(nn.Linear(8, 64), *blocks, nn.Linear(64, 1)))
optimizer = sw.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
loss = torch.zeros((), device=device)
is_doomed = os.environ.get("RANK") == "0" and os.environ["WORLD_SIZE"] != "1"


def gradients(step):
    """It is called again for a step that a fault cuts short, with the same index and other ranks."""
    batch = torch.randn(32, 8, generator=torch.Generator().manual_seed(step.index))
    inputs = step.share(batch).to(device)
    errors = (model(inputs) - inputs.sum(1, keepdim=True)).square()
    if is_doomed and step.index == 19:
        os.kill(os.getpid(), signal.SIGKILL)
    errors.sum().backward()
    sw.normalize_grads_(model, len(inputs))
    sw.clip_grad_norm_(model, 1.0)
    torch.distributed.all_reduce(loss.copy_(errors.detach().sum() / len(batch)), group=step.group)


def after_step(step):
    if step.rank == 0 and (step.index + 1) % 10 == 0:
        print(f"step {step.index + 1} on {step.world_size} ranks: loss {loss.item():.4f}")


result = sw.Elastic(model, optimizer, scheduler=scheduler).run(gradients, steps=40, after_step=after_step)
raise SystemExit(result.exit_code)
