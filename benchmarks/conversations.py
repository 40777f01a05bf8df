"""What the benchmarks of `shardwise train` share: made-up chat data, a tokenizer for it, and the logs."""

import json
import os
import random
from pathlib import Path

import tokenizers
import transformers

from benchmarks.settings import TINY, Settings, build_model
from shardwise.train.settings import Settings as Run

_WORDS = ["the", "a", "of", "and", "to", "in", "is", "it", "that", "for", "on", "with", "as", "at", "by", "from"]


def write_conversations(path: Path, count: int) -> Path:
    """Random words. Questions and answers have log-normal lengths, and a fifth of the conversations a second turn."""
    pick = random.Random(0)

    def message(role: str, log_words: float) -> dict[str, str]:
        words = min(1 + int(pick.lognormvariate(log_words, 0.9)), 250)
        return {"role": role, "content": " ".join(pick.choices(_WORDS, k=words))}

    with path.open("w") as file:
        for _ in range(count):
            turns = [(message("user", 2.4), message("assistant", 3.3)) for _ in range(1 + (pick.random() < 0.2))]
            print(json.dumps({"messages": [part for turn in turns for part in turn]}), file=file)
    return path


def save_tokenizer(folder: Path) -> None:
    vocabulary = {word: index for index, word in enumerate(["<end>", "<unk>", *_WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)


def model_folder(settings: Settings, folder: Path) -> str:
    """Made-up weights come with a made-up tokenizer, so that nothing but a config has to be fetched."""
    if settings.model != TINY and not settings.random_weights:
        return settings.model
    build_model(settings).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


def column(log: Path, name: str) -> list[float]:
    return [json.loads(row)[name] for row in log.read_text().splitlines()]


def use_own_cache(ours: Run) -> None:
    os.environ["HF_DATASETS_CACHE"] = str(Path(ours.out).with_name("cache"))
