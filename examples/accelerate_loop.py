"""An ordinary Accelerate script, written for DDP. The command that starts it is what shards it.

shardwise run --nproc 2 --accelerate examples/accelerate_loop.py
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

accelerator = Accelerator()

torch.manual_seed(0)
blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(4))
model = nn.Sequential(nn.Linear(8, 64), *blocks, nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
loader = DataLoader(torch.randn(1280, 8), batch_size=16)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for step, inputs in enumerate(loader, start=1):
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        accelerator.print(f"step {step}: loss {accelerator.reduce(loss, 'mean').item():.4f}")

accelerator.save_state("runs/accelerate")
