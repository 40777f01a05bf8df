"""Teach a small chat model by reward alone to answer with one word of a list. `make demo-grpo` runs this."""

import argparse
import json
import os
import random
import shlex
import shutil
from pathlib import Path
from statistics import fmean

import torch

from shardwise.cli import main as shardwise

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, OUT, PLOT = Path("runs/grpo-demo-prompts.jsonl"), Path("runs/grpo-demo"), Path("docs/images/grpo-reward.png")
COMMAND = (
    f"grpo {MODEL} {PROMPTS} --reward examples/grpo_reward.py:closeness --out {OUT} --nproc 2 --steps 40 "
    "--batch-size 4 --generations 4 --max-new-tokens 6 --lr 2e-5 --schedule linear"
)
NOUNS = (
    "apple bread chair cloud dog door fish garden horse house island king lamp moon night ocean paper queen river road "
    "salt ship snow stone table tiger train tree water window"
)


def write_prompts(count: int = 256) -> None:
    pick = random.Random(0)
    PROMPTS.parent.mkdir(exist_ok=True)
    with PROMPTS.open("w") as file:
        for _ in range(count):
            words = pick.sample(NOUNS.split(), 3)
            question = [{"role": "user", "content": f"Say the last word: {' '.join(words)}"}]
            # Without a system message of its own, the model's template would add one that doubles the prompt.
            print(json.dumps({"system": "Be brief.", "prompt": question, "answer": words[-1]}), file=file)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", action="store_true", help=f"copy the reward curve to {PLOT}")
    args, options = parser.parse_known_args()  # Any other option goes to `shardwise grpo`.
    os.chdir(Path(__file__).resolve().parents[1])
    if torch.cuda.device_count() == 1:  # Two ranks need two GPUs, or none.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    write_prompts()
    command = [*shlex.split(COMMAND), *options]
    print(f"$ shardwise {shlex.join(command)}", flush=True)
    if code := shardwise(command):
        return code
    rewards = [json.loads(line)["reward"] for line in (OUT / "metrics.jsonl").read_text().splitlines()]
    print(f"\nMean reward: {fmean(rewards[:3]):.2f} in the first three steps, {fmean(rewards[-3:]):.2f} in the last.")
    print(f"The curve is {OUT}/reward.png. To train again from the start, delete {OUT}.")
    if args.plot:
        PLOT.parent.mkdir(exist_ok=True)
        shutil.copy(OUT / "reward.png", PLOT)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
