"""Folders, data sets and names that lead nowhere."""

import os
from pathlib import Path

import datasets
import pytest

from shardwise.train.data import prepare
from tests.data.support import json_lines, refusal, texts

CARD = """---
configs:
- config_name: sea
  data_files:
  - {split: train, path: sea/a.csv}
  - {split: test, path: sea/b.csv}
- config_name: land
  data_files: land.csv
---
Not data.
"""


@pytest.fixture
def repository(write):
    write("repo/README.md", CARD)
    write("repo/sea/a.csv", "text\nwave\ntide\n")
    write("repo/sea/b.csv", "text\nreef\n")
    write("repo/land.csv", "text\nNA\n007\n")
    return Path("repo").resolve()


@pytest.fixture
def hub(repository, monkeypatch):
    """A hub whose one data set, `crew/words`, is the local repository."""
    load = datasets.load_dataset_builder

    def load_dataset_builder(name, *args, **options):
        if name == "crew/unknown":
            raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{name}' doesn't exist on the Hub")
        return load(str(repository), *args, **options)

    monkeypatch.setattr(datasets, "load_dataset_builder", load_dataset_builder)


def test_a_folder_is_read_in_order_of_name_without_what_is_not_data(write, tokenizer):
    for name in ("b.TXT", "a/z.md", "test.txt", "README.md", "LICENSE", ".git/x.txt", "._b.txt", "logo.png"):
        write(f"data/{name}", name)
    write("data/c.jsonl", json_lines([{"text": "row"}]))
    Path("data/a/loop").symlink_to("..")
    assert texts("data", tokenizer) == ["a/z.md", "b.TXT", "row"]
    assert "Skipped 1 file of a type that is not data (data/logo.png)." in prepare("data", tokenizer, seq_len=9).notes


def test_test_files_beside_train_files_are_not_trained_on(write, tokenizer):
    for name in ("extra", "train-00", "train-01", "wiki.valid", "test/a"):
        write(f"data/{name}.txt", name)
    assert texts("data", tokenizer) == ["extra", "train-00", "train-01"]
    assert texts("data@validation", tokenizer) == ["wiki.valid"]
    assert "Skipped 2 files outside the `train` split" in prepare("data", tokenizer, seq_len=64).notes[1]
    assert "Splits: `test`, `train`, `validation`" in refusal("data@other", tokenizer)


def test_a_saved_dataset(write, tokenizer):
    splits = {name: datasets.Dataset.from_dict({"text": [name] * 70}) for name in ("train", "test", "spare")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert texts("saved", tokenizer) == ["train"] * 70
    assert texts("saved@spare", tokenizer) == texts("saved/spare", tokenizer) == ["spare"] * 70


def test_a_local_copy_of_a_hub_data_set_follows_its_card(repository, write, tokenizer):
    assert texts("repo:sea", tokenizer) == ["wave", "tide"]
    assert texts("repo:sea@test", tokenizer) == ["reef"]
    assert texts("repo:land", tokenizer) == ["NA", "007"]
    assert "['sea', 'land']" in refusal("repo", tokenizer)
    assert "`train`, `test`" in refusal("repo:sea@dev", tokenizer)
    write("repo/sea/b.csv", "text\nreed\n")
    assert texts("repo:sea@test", tokenizer) == ["reed"]


def test_a_hub_data_set(hub, tokenizer, capfd):
    assert texts("crew/words:sea", tokenizer) == ["wave", "tide"]
    assert texts("crew/words:sea@test", tokenizer) == ["reef"]
    assert texts("crew/words:sea@train[1:]", tokenizer) == ["tide"]
    assert "NAME:CONFIG@SPLIT" in refusal("crew/words", tokenizer)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "name, expected",
    [
        ("crew/unknown", "no such file or folder, and the hub did not give a data set of this name"),
        ("repo/see", "Did you mean `repo/sea`?"),
        ("repo/Land.cvs", "Did you mean `repo/land.csv`?"),
        ("nowhere/train.jsonl", "no such file or folder. Check the path"),
        ("json", "a hub data set is OWNER/NAME"),
        ("repo/land.csv@test", "Give the file alone"),
        ("", "the name is empty"),
        ("x" * 5000, "name too long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_name(name, expected, hub, tokenizer):
    assert expected in refusal(name, tokenizer)


def test_a_file_may_have_selector_characters_in_its_name(write, tokenizer):
    assert texts(write("10:30 me@home.txt", "fine"), tokenizer) == ["fine"]


def test_folders_pipes_and_links_with_nothing_to_read(write, tokenizer):
    write("pictures/a.png", "")
    assert "no data files" in refusal("pictures", tokenizer)
    os.mkfifo("pipe")
    assert "Save it to a file" in refusal("pipe", tokenizer)
    Path("pictures/gone.txt").symlink_to("missing")
    assert refusal("pictures", tokenizer).startswith("pictures/gone.txt: cannot read this")
