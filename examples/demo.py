"""Fine-tune a small chat model on two ranks, and show its replies before and after. `make demo` runs this."""

import os
import shlex
from pathlib import Path

import torch
import transformers

from shardwise.cli import main as shardwise
from shardwise.launch.console import printable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUT = "runs/demo"
COMMAND = f"train {MODEL} examples/sample-chat.jsonl --out {OUT} --nproc 2 --steps 16 --lr 2e-4 --schedule linear"
QUESTIONS = ["What is the capital of Canada?", "How do I get better at chess?"]  # Neither is in the sample.


def replies(name: str) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    answers = model.generate(**prompts, max_new_tokens=32, do_sample=False)[:, prompts["input_ids"].shape[1] :]
    return [" ".join(text.split()) for text in tokenizer.batch_decode(answers, skip_special_tokens=True)]


def main() -> int:
    os.chdir(Path(__file__).resolve().parents[1])
    transformers.logging.disable_progress_bar()
    if torch.cuda.device_count() == 1:  # Two ranks need two GPUs, or none.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    print(f"$ shardwise {COMMAND}", flush=True)
    if code := shardwise(shlex.split(COMMAND)):
        return code
    torch.set_num_threads(1)  # Threads that wait for each other crawl on a busy machine, and two replies need few.
    for question, before, after in zip(QUESTIONS, replies(MODEL), replies(f"{OUT}/model"), strict=True):
        print(printable(f"\n{question}\n  Before: {before}\n  After:  {after}"))
    print(f"\nThe loss curve is {OUT}/loss.png. To train again from the start, delete {OUT}.")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
