"""A folder trains on none of its held-out files, and on all the others."""

from pathlib import PurePath

import pytest
from xopen import xopen

from shardwise import ShardwiseError
from shardwise.train.data import prepare
from shardwise.train.data.folders import select
from shardwise.train.folder import Recipe, RunFolder
from tests.data.support import json_lines, refusal, texts


def chosen(*names, split=None):
    return [str(name) for name in select("data", [*map(PurePath, names)], split, held_out=False).files]


@pytest.mark.parametrize(
    "names",
    [
        (
            "data.jsonl",
            "test.jsonl",
            "Validation.JSONL.gz",
            "dev/a.txt",
            "held_out.csv",
            "testData.csv",
            "eval_set.json",
            "testa.jsonl",
            "devtest.csv",
        ),
        ("chat.jsonl", "chat_test.jsonl", "chat.valid.jsonl"),
        ("data/train-00000-of-00002-0a1b2c3d4e5f6a7b.parquet", "data/test-00000-of-00001-fa1b2c3d4e5f6a7b.parquet"),
        ("c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz"),
        ("poems_train.txt", "poems_test.txt", "sonnets_val.txt"),
        ("train_sft.jsonl", "test_prefs.jsonl", "train/test.jsonl", "test/train.jsonl", "test/cat.dat"),
    ],
    ids=lambda names: names[0],
)
def test_only_the_first_is_trained_on(names):
    assert chosen(*names) == [names[0]]


def test_a_title_names_no_split():
    titles = ["The Turing test.txt", "a-test-of-time.md", "dev-notes.md", "latest.txt", "license.jsonl", "state.json"]
    for beside in ("Night train.txt", "train.txt", "notes.txt"):
        assert chosen(beside, *titles) == sorted([beside, *titles])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("blood_test_faq.csv", "may be named for a held-out split"),
        ("turing_test.txt", "may be named for a held-out split"),
        ("part-1.jsonl.lz4", "this may be data"),
        ("test_en.txt", "may be named for a held-out split"),
        ("dev-clean/a.txt", "may be named for a held-out split"),
        ("wiki_00", "this may be data"),
        ("more.xlsx", "this may be data"),
    ],
)
def test_a_doubtful_file_is_named(name, cause):
    with pytest.raises(ShardwiseError, match=f"data/{name}: .*{cause}"):
        chosen("train.jsonl", name)


def test_a_folder_of_test_files_is_held_out_data_only(write, tokenizer):
    write("checks/test.txt", "held")
    assert "no file is named for `train`" in refusal("checks", tokenizer)
    assert len(prepare(write("a.txt", "seen"), tokenizer, eval_source="checks").held_out) == 1


def test_shards_in_any_compression_are_read(write, tokenizer):
    write("data/0.jsonl", json_lines([{"text": "plain"}]))
    for suffix in ("bz2", "gz", "xz", "zst"):
        with xopen(f"data/1.jsonl.{suffix}", "w", threads=0) as file:
            file.write(json_lines([{"text": suffix}]))
    assert texts("data", tokenizer) == ["plain", "bz2", "gz", "xz", "zst"]


def test_what_a_run_wrote_is_not_data(write, tokenizer):
    for name in ("a.txt", "run/metrics.jsonl", "run/model/merges.txt", "run/mine.txt", "other/model/b.txt"):
        write(f"data/{name}", name)
    names = dict.fromkeys(("model", "model_fingerprint", "data", "data_fingerprint"), "")
    RunFolder("data/run").write_record(Recipe(**names, steps=1, fixed={}, adjustable={}))
    assert texts("data", tokenizer) == ["a.txt", "other/model/b.txt", "run/mine.txt"]


def test_a_source_names_its_encoding_and_columns(write, tokenizer):
    path = write("a.csv", "\n".join(["Текст;Автор", "Привет;я"]).encode("cp1251"))
    message = refusal(path, tokenizer)
    assert "`encoding`" in message and "125" not in message
    source = {"path": path, "encoding": "cp1251", "columns": {"text": "Текст"}}
    assert texts(source, tokenizer) == ["Привет"]
    assert "no row has the column `Regel`" in refusal(
        source | {"columns": {"text": "Текст", "system": "Regel"}}, tokenizer
    )
    assert "our name first" in refusal(source | {"columns": {"Текст": "text"}}, tokenizer)
