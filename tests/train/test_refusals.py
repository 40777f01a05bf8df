"""What cannot work is refused in one line, before any rank starts."""

import os
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from shardwise.checkpoint.storage.lock import FolderLock
from shardwise.cli import main
from shardwise.train import start
from tests.train.support import arguments


@pytest.fixture
def refusal(monkeypatch, capsys):
    monkeypatch.setattr(start, "launch", lambda *args, **options: pytest.fail("ranks were started"))
    monkeypatch.setattr(start.torch.cuda, "device_count", lambda: 0)

    def refusal(settings, **options):
        assert main([*arguments(replace(settings, **options)), "--nproc=2"]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return refusal


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": "./absent"}, "no model folder ./absent"),
        ({"data": "./absent.jsonl"}, "absent.jsonl"),
        ({"seq_len": 65}, "the 64 positions"),
        ({"lora_rank": 2, "lora_targets": "q_proj,v_prog"}, "no module named 'v_prog'"),
        ({"optimizer": "muon", "lora_rank": 1}, "would leave everything to AdamW"),
        ({"quantize": "nf4"}, "--quantize needs --lora-rank"),
        ({"quantize": "nf4", "lora_rank": 2, "float8": True}, "--float8 cannot be used with --quantize"),
        ({"optimizer": "adamw-8bit", "offload_state": 0.5}, "--offload-state cannot be used with --optimizer"),
    ],
)
def test_wrong_options(refusal, settings, options, reason):
    assert reason in refusal(settings, **options)
    assert not os.path.exists(settings.out)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot open the model"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no weights"),
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "Cannot open the model"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: transformers.BertConfig().save_pretrained(folder), "not a causal language model"),
        (lambda folder: transformers.T5Config().save_pretrained(folder), "not a causal language model"),
    ],
)
def test_broken_models(refusal, settings, tmp_path, spoil, reason):
    spoil(shutil.copytree(settings.model, tmp_path / "spoilt"))
    assert reason in refusal(settings, model=str(tmp_path / "spoilt"))


def test_broken_data(refusal, settings, tmp_path):
    (tmp_path / "broken.jsonl").write_text('{"text": "w1 w2"}\n{"text": "w3\n')
    line = refusal(settings, data=str(tmp_path / "broken.jsonl"))
    assert "broken.jsonl" in line
    assert "2" in line.partition("broken.jsonl")[2]


@pytest.mark.parametrize("name", ["model", "metrics.jsonl", "run.json"])
def test_a_folder_where_our_names_are_taken(refusal, settings, name):
    theirs = Path(settings.out, name)
    theirs.parent.mkdir()
    theirs.write_text("{}")
    assert name in refusal(settings)
    assert os.listdir(settings.out) == [name]
    assert theirs.read_text() == "{}"


def test_other_unusable_folders(refusal, settings):
    assert "is a file" in refusal(settings, out=settings.data)
    assert "which is read as data" in refusal(settings, data=str(Path(settings.out).parent))
    with closing(FolderLock(Path(settings.out), job="another")) as lock:
        lock.take()
        assert "in use" in refusal(settings)
