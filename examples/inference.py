"""Generate with a language model that no rank ever holds whole. Each rank answers its own share of the prompts.

shardwise run --nproc 2 examples/inference.py HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" "Name a fruit."
"""

import argparse

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardwise as sw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a chat model's name on the hub, or its folder")
parser.add_argument("prompts", nargs="+")
parser.add_argument("--max-new-tokens", type=int, default=32)
args = parser.parse_args()

device = sw.init()
tokenizer = AutoTokenizer.from_pretrained(args.model)
with torch.device("meta"):  # No memory yet. Each rank then reads only its own part of the files.
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))
model = sw.shard(model.requires_grad_(False).eval(), weights=args.model)  # Frozen, so it gets no fp32 masters.

for prompt in args.prompts[dist.get_rank() :: dist.get_world_size()]:
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    tokens = model.generate(**inputs, max_new_tokens=args.max_new_tokens, do_sample=False)
    reply = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"{prompt!r} -> {reply!r}\n", end="", flush=True)  # One write, so that ranks' lines do not mix.
sw.join(model)  # A rank that has finished still holds weights that the others need.
