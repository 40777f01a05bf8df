import json
import random
from dataclasses import replace

import pytest

from shardwise.grpo.settings import GrpoSettings
from tests.train.support import WORDS, save_tiny_model

# Rows marked `tied` give their whole group one reward.
REWARD = """
def share(prompt, completion, wanted, tied):
    words = completion.split()
    return 0.1 if tied else sum(word in wanted.split() for word in words) / max(len(words), 1)

def varied(prompt, completion, **columns):
    return len(set(completion.split()))
"""


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    save_tiny_model(folder / "tiny")
    (folder / "score.py").write_text(REWARD)
    pick = random.Random(0)
    with (folder / "prompts.jsonl").open("w") as file:
        for number in range(7):
            question = [{"role": "user", "content": " ".join(pick.choices(WORDS, k=pick.randint(1, 12)))}]
            print(json.dumps({"prompt": question, "wanted": " ".join(WORDS[:10]), "tied": number < 2}), file=file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(folder / "cache"))
        yield GrpoSettings(
            model=str(folder / "tiny"),
            data=str(folder / "prompts.jsonl"),
            reward=f"{folder}/score.py:share",
            out="",
            steps=4,
            batch_size=3,
            generations=4,
            max_new_tokens=8,
            lr=1e-3,
        )


@pytest.fixture
def settings(base, tmp_path):
    return replace(base, out=str(tmp_path / "out"))
