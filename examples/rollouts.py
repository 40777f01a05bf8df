"""Teach a language model to answer with digits, by policy gradient on its own completions.

shardwise run --nproc 2 examples/rollouts.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw

PROMPTS = ["My favourite thing is", "The answer is", "She looked up and saw", "It was about"]


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a causal language model's name on the hub, or its folder")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--lr", type=float, default=2e-5)
    args = parser.parse_args(argv)

    device = sw.init()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = sw.shard(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))
    optimizer = sw.AdamW(model.parameters(), lr=args.lr)
    rollout = sw.Rollout(model)  # Or sw.Rollout(model, vllm.LLM(...)).

    means = []
    for step in range(args.steps):
        prompt = tokenizer(PROMPTS[(step + dist.get_rank()) % len(PROMPTS)]).input_ids
        with rollout:  # The engine now has the current weights.
            completions = rollout.generate([prompt], max_new_tokens=8, n=8, stop_token_ids=[])
        rewards = torch.tensor([reward(tokenizer.decode(each.tokens)) for each in completions], device=device)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

        tokens = torch.tensor([prompt + each.tokens for each in completions], device=device)
        logits = model(tokens[:, :-1]).logits[:, len(prompt) - 1 :]
        logprobs = logits.log_softmax(-1).gather(-1, tokens[:, len(prompt) :, None])
        (-advantages[:, None, None] * logprobs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

        means.append(rewards.mean().item())
        if dist.get_rank() == 0:
            print(f"step {step}: reward {means[-1]:.2f}", flush=True)
    return means


if __name__ == "__main__":
    main()
