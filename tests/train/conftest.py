import json
import random
from dataclasses import replace

import pytest

from shardwise.train.settings import Settings
from tests.train.support import WORDS, save_tiny_model


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    """Settings for a tiny model on 23 conversations of mixed lengths: in batches of 5, an epoch ends on a short one."""
    folder = tmp_path_factory.mktemp("inputs")
    save_tiny_model(folder / "tiny")
    pick = random.Random(0)
    with (folder / "chat.jsonl").open("w") as file:
        for _ in range(23):
            question, answer = (" ".join(pick.choices(WORDS, k=pick.randint(1, most))) for most in (12, 30))
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(folder / "cache"))
        yield Settings(
            model=str(folder / "tiny"), data=str(folder / "chat.jsonl"), out="", steps=7, batch_size=5, lr=1e-3
        )


@pytest.fixture(scope="package")
def wide_model(tmp_path_factory):
    """Its matrices are large enough for 8-bit moments."""
    save_tiny_model(folder := tmp_path_factory.mktemp("wide"), width=64)
    return str(folder)


@pytest.fixture
def settings(base, tmp_path):
    return replace(base, out=str(tmp_path / "out"))
