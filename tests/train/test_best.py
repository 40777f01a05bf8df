"""The best step, stopping early, exporting kept steps, and going on past a schedule's end."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers

from shardwise.cli import main
from shardwise.train.job import Job
from tests.train.support import checkpoints, mean_loss, oracle, rows, train_on


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def assert_alike(model, expected):
    probe = torch.arange(30)[None]
    torch.testing.assert_close(model(probe).logits, expected(probe).logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"lora_rank": 4, "copies": 2, "lr": 3e-2}, marks=pytest.mark.slow)],
    ids=["full", "lora-copies"],
)
def test_a_run_stops_when_it_overfits_and_exports_its_best_step(ranks, settings, options, tmp_path):
    settings = replace(settings, steps=200, lr=1e-2, eval_fraction=0.3, eval_every=2, patience=3, keep=1, save_every=1)
    settings = replace(settings, **options)
    outcome = train_on(ranks, 2, settings)
    assert outcome.code == 0 and "--patience 3 has run out" in outcome.said, outcome.error
    best = min(rows(settings, "eval.jsonl")[1:], key=lambda row: row["loss"])
    assert checkpoints(settings) == [f"step-{best['step'] + 6:08d}"] and len(rows(settings)) == best["step"] + 6
    assert json.loads(Path(settings.out, "best-held-out/best.json").read_text()) == best
    assert len(list(Path(settings.out, "best-held-out").glob("step-*"))) == 1

    assert main(["export", settings.out, "--step", "best", "--out", str(tmp_path / "best")]) == 0
    held_out = list(Job.prepare(settings).corpus.held_out)
    for folder in (tmp_path / "best", Path(settings.out, "model")):
        assert mean_loss(load(folder), held_out).item() == pytest.approx(best["loss"], rel=1e-4)

    assert "already finished" in train_on(ranks, 2, settings).said
    assert train_on(ranks, 2, replace(settings, patience=4)).code == 0
    assert len(rows(settings)) >= best["step"] + 8


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_any_kept_step_is_exported(ranks, settings, lora_rank, tmp_path, capsys):
    settings = replace(settings, steps=4, save_every=1, lora_rank=lora_rank, lr=1e-2)
    assert train_on(ranks, 2, settings).code == 0
    expected, _ = oracle(replace(settings, steps=3, out=""))

    def export(name, *flags):
        return main(["export", settings.out, "--out", str(tmp_path / name), *flags])

    assert export("third", "--step", "3") == 0
    assert_alike(load(tmp_path / "third"), expected)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "third").chat_template
    assert export("adapter", "--step", "3", "--adapter") == (0 if lora_rank else 1)
    if lora_rank:
        assert_alike(peft.PeftModel.from_pretrained(load(settings.model), tmp_path / "adapter"), expected)
    assert (export("third"), export("first", "--step", "1"), export("x", "--model", str(tmp_path / "third"))) == (
        1,
        1,
        1,
    )
    said = capsys.readouterr().err
    assert "not an empty folder" in said and "Choose from: 4, 3, 2" in said and "is not the model that the run" in said


def test_the_best_step_is_found_among_earlier_checkpoints_and_not_among_abandoned_steps(ranks, settings):
    settings = replace(settings, steps=30, lr=1e-2, eval_fraction=0.3, eval_every=2, save_every=2, keep=99)
    assert train_on(ranks, 1, settings).code == 0
    best = min(rows(settings, "eval.jsonl")[1:], key=lambda row: row["loss"])["step"]
    assert 2 < best < 28
    assert f"Exporting step {best}," in train_on(ranks, 1, replace(settings, steps=32, keep_best=True)).said

    # As if the run had been killed before its first checkpoint.
    for name in ("checkpoints", "model"):
        shutil.rmtree(Path(settings.out, name))
    assert "Exporting step 2," in train_on(ranks, 1, replace(settings, steps=2, lr=1e-5, keep_best=True)).said


def test_an_export_has_the_runs_dtype_and_passes_over_a_torn_checkpoint(ranks, settings, tmp_path):
    assert train_on(ranks, 1, replace(settings, steps=1, export_dtype="bf16")).code == 0
    Path(settings.out, "checkpoints/step-00000002").mkdir()
    assert main(["export", settings.out, "--out", str(tmp_path / "newest")]) == 0
    ours, runs = (Path(folder, "model.safetensors") for folder in (tmp_path / "newest", f"{settings.out}/model"))
    assert ours.read_bytes() == runs.read_bytes()


def test_each_held_out_source_is_reported(ranks, settings, tmp_path):
    (other := tmp_path / "other.txt").write_text("w1 w2 w3 w4")
    settings = replace(settings, steps=1, eval_data=[str(other), settings.data])
    assert "other.txt" in train_on(ranks, 2, settings).said
    corpus, model, last = (
        Job.prepare(settings).corpus,
        load(Path(settings.out, "model")),
        rows(settings, "eval.jsonl")[-1],
    )
    expected = {name: mean_loss(model, list(part)).item() for name, part in corpus.held_out_parts.items()}
    assert len(expected) == 2 and last["losses"] == pytest.approx(expected, rel=1e-4)
    assert last["loss"] == pytest.approx(mean_loss(model, list(corpus.held_out)).item(), rel=1e-4)


def test_more_steps_raise_a_decayed_rate_only_when_asked(ranks, settings):
    settings = replace(settings, schedule="cosine", warmup_steps=1)
    for steps in (4, 6, 12):
        outcome = train_on(ranks, 1, replace(settings, steps=steps))
    assert "add --rewarm" in outcome.said
    rates = [row["lr"] for row in rows(settings)]
    assert rates == sorted(rates, reverse=True) and rates[-1] == pytest.approx(settings.lr_at(12, 12))
    assert train_on(ranks, 1, replace(settings, steps=20, rewarm=True)).code == 0
    assert rows(settings)[12]["lr"] == settings.lr_at(13, 20) > rates[-1]
