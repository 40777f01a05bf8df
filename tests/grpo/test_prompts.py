"""Prompts on disk: what comes back, their fingerprint, and those that are held out."""

import gzip
import tracemalloc

import numpy as np
import pytest
import xxhash

from shardwise import ShardwiseError
from shardwise.train.data import prompt_store, read_prompts
from shardwise.train.data.tokenizing import Encoder
from tests.data.support import TOOLS, byte_tokenizer, json_lines, user

TOKENIZER = byte_tokenizer()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.txt").write_text("".join(f"a{number}\n" for number in range(20)))
    (tmp_path / "b.jsonl").write_text(json_lines({"prompt": "b" * size} for size in range(1, 11)))
    return tmp_path


def read(source, **options):
    return read_prompts(source, TOKENIZER, **{"most_tokens": None} | options)


def contents(prompts):
    return [prompt.content for prompt in prompts]


def test_the_fingerprint_is_of_each_prompts_length_and_tokens_in_order(monkeypatch):
    """Run folders have recorded it, so it may never change."""
    monkeypatch.setattr(prompt_store, "_BATCH_BYTES", 100)
    prompts = read(["a.txt", "b.jsonl"], most_tokens=8)
    texts = [f"a{number}" for number in range(20)] + ["b" * size for size in range(1, 9)]
    assert (contents(prompts.items), prompts.sizes, prompts.longest) == (texts, [20, 8], 8)
    written = b"".join(np.array([len(ids), *ids], "<i4").tobytes() for ids in map(TOKENIZER.encode, texts))
    assert prompts.fingerprint == xxhash.xxh3_128_hexdigest(written)
    assert str(prompts.items[np.int64(19)].origin) == "a.txt, line 20" and not prompts.held_out


def test_a_row_comes_back_as_it_was_read(folder):
    row = r'{"prompt": "é", "answer": 1.10, "more": [{"big": 100000000000000000000, "x": NaN}, true, null, "\ud800"]}'
    (folder / "c.jsonl").write_text(row)
    (prompt,) = read("c.jsonl").items
    assert str(prompt.columns["answer"]) == "1.10"
    assert ascii(prompt.columns["more"]) == r"[{'big': 100000000000000000000, 'x': nan}, True, None, '\ud800']"


def test_an_empty_question_is_reported(folder):
    (folder / "c.jsonl").write_text(json_lines([{"prompt": [user("Hello")]}, {"prompt": [user(None)]}]))
    assert "Kept 1 row with an empty message from the user (c.jsonl, line 2)." in read("c.jsonl").notes


def test_the_cache_is_used_until_something_changes(folder, monkeypatch):
    first = read("b.jsonl")
    with monkeypatch.context() as patch:
        patch.delattr(Encoder, "prompt")
        again = read("b.jsonl")
    assert (again.fingerprint, again.notes) == (first.fingerprint, first.notes)
    assert len(read("b.jsonl", most_tokens=3).items) == 3
    (folder / "b.jsonl").write_text(json_lines([{"prompt": "b", "answer": 2}]))
    assert read("b.jsonl").items[0].columns["answer"] == 2


def test_held_out_prompts():
    whole = read(["a.txt", "b.jsonl"])
    split, same, other = (read(["a.txt", "b.jsonl"], eval_fraction=0.2, seed=seed) for seed in (0, 0, 1))
    assert split.sizes == [16, 8]
    assert {name: len(part) for name, part in split.held_out_parts.items()} == {"a.txt": 4, "b.jsonl": 2}
    assert sorted(contents(split.items) + contents(split.held_out)) == sorted(contents(whole.items))
    apart = read("a.txt", eval_source="b.jsonl")
    assert (contents(apart.items) + contents(apart.held_out), apart.longest) == (contents(whole.items), 10)
    assert split.fingerprint == same.fingerprint
    assert len({each.fingerprint for each in (whole, split, other, apart, read("a.txt"))}) == 5
    assert "will not show overfitting" in read("a.txt", eval_source="a.txt").notes[-1]
    with pytest.raises(ShardwiseError, match="one prompt, too few"):
        read("b.jsonl", most_tokens=1, eval_fraction=0.5)


def test_tools_replace_a_rows_own_and_need_a_conversation(folder):
    (folder / "c.jsonl").write_text(json_lines([{"prompt": [user("Hello")], "tools": [{"name": "older"}]}]))
    prompts = read("c.jsonl", tools=TOOLS)
    text = TOKENIZER.decode(prompts.items[0].ids)
    assert "convert" in text and "older" not in text and "not the row's own" in " ".join(prompts.notes)
    with pytest.raises(ShardwiseError, match=r"a.txt, line 1: .*--tool needs a conversation"):
        read("a.txt", tools=TOOLS)


@pytest.mark.parametrize("name", ["big.jsonl.gz", "big.txt.gz"])
def test_prompts_are_not_kept_in_memory(folder, name):
    padding = " " * 500_000
    line = json_lines([{"prompt": "a", "notes": padding}]) if "json" in name else f"a{padding}\n"
    (folder / name).write_bytes(gzip.compress(line.encode()) * 120)
    tracemalloc.start()
    try:
        assert len(read(name).items) == 120
        assert tracemalloc.get_traced_memory()[1] < 120 * len(padding) / 3
    finally:
        tracemalloc.stop()
