"""Run folders of version 1. The release at f24268f wrote those in `version1`, which are at step 2 of 4."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from shardwise.cli import main
from shardwise.train.settings import Settings
from tests.train.support import rows, train_on


@pytest.fixture
def released(base, tmp_path):
    shutil.copytree(Path(__file__).with_name("version1"), tmp_path, dirs_exist_ok=True)

    def released(name):
        places = {"model": "tiny", "data": f"{name}.jsonl", "out": name}
        places = {key: str(tmp_path / place) for key, place in places.items()}
        return Settings(**places, batch_size=2, save_every=2, lr=1e-3, lora_rank=1, lora_targets="q_proj")

    return released


def test_a_run_whose_tokens_have_changed_goes_on_and_says_so(ranks, released):
    settings = released("chat")
    before = rows(settings)
    outcome = train_on(ranks, 2, settings)
    assert outcome.code == 0, outcome.error
    assert "An earlier release began this run. Its data now gives other tokens" in outcome.said
    assert "Resuming from step 2" in outcome.said
    assert rows(settings)[:2] == before[:2] and rows(settings)[2]["loss"] != pytest.approx(before[2]["loss"])
    assert "already finished" in train_on(ranks, 1, settings).said


def test_a_run_keeps_the_length_that_was_its_default(ranks, released):
    settings = released("pairs")
    before = [row["loss"] for row in rows(settings)]
    assert "keeps that release's default of --seq-len 64" in train_on(ranks, 2, settings).said
    assert [row["loss"] for row in rows(settings)] == pytest.approx(before, rel=1e-5)
    assert train_on(ranks, 1, replace(settings, steps=5)).code == 0
    assert "more tokens than the 64 positions" in train_on(ranks, 1, replace(settings, out=f"{settings.out}2")).error


def test_other_data_is_still_refused(ranks, released):
    settings = released("pairs")
    assert "on other data" in train_on(ranks, 1, replace(settings, data=released("chat").data)).error
    with open(settings.data, "a") as file:
        print(json.dumps({"prompt": "w1", "completion": " w2"}), file=file)
    assert "on other data" in train_on(ranks, 1, settings).error


def test_a_finished_run_is_not_restarted_by_having_more_steps_to_an_epoch(ranks, released):
    settings = released("chat")
    record = Path(settings.out, "run.json")
    record.write_text(record.read_text().replace('"steps": 4', '"steps": 2'))
    Path(settings.out, "model").mkdir()
    assert "already finished, at step 2" in train_on(ranks, 1, settings).said


def test_a_step_of_it_is_exported(released, tmp_path):
    settings = released("pairs")
    assert main(["export", settings.out, "--model", settings.model, "--out", str(tmp_path / "exported")]) == 0
    assert (tmp_path / "exported/model.safetensors").exists()
