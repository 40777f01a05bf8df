"""Train a small sharded Llama, export it, and open the result with transformers alone.

shardwise run --nproc 2 examples/export_model.py
"""

import os

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig

import shardwise as sw

device = sw.init()
config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
model = sw.shard(AutoModelForCausalLM.from_config(config))
optimizer = sw.AdamW(model.parameters(), lr=1e-2)

tokens = torch.tensor([list(b"Ahoy! This model was trained in shards.")])
for _ in range(30):
    model(tokens.to(device), labels=tokens.to(device)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

sw.export("runs/exported", model)

if dist.get_rank() == 0:
    print("Files:", *sorted(name for name in os.listdir("runs/exported") if not name.startswith(".")))
    plain = AutoModelForCausalLM.from_pretrained("runs/exported")
    reply = plain.generate(tokens[:, :5], max_length=tokens.shape[1], do_sample=False)
    print("After 30 steps:", bytes(reply[0].tolist()).decode(errors="replace"))
