"""Fine-tune with transformers' Trainer. One line shards it.

shardwise run --nproc 2 examples/hf_trainer.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
from pathlib import Path

import torch
import transformers

import shardwise as sw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a chat model's name on the hub, or its folder")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--out", default="runs/hf-trainer")
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
lines = Path(__file__).with_name("sample-chat.jsonl").read_text(encoding="utf-8").splitlines()
chats = [tokenizer.apply_chat_template(json.loads(line)["messages"]) for line in lines]

trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
    transformers.TrainingArguments(
        args.out,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=2e-4,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    ),
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=chats,
    processing_class=tokenizer,
)
sw.hf.enable(trainer)
trainer.train()
trainer.save_model()
