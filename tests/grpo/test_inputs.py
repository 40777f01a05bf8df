"""Prompt files and options, good and bad."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from shardwise.cli import main
from shardwise.grpo.job import GrpoJob
from shardwise.train.data import read_prompts
from tests.train.support import TEMPLATE, arguments, save_tiny_model


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "w1 w2 \r\n\r\nw3\r\n"),
        ("p.csv", "Prompt\nw1 w2\nw3\n"),
        ("p.csv", "prompt,answer\nw1 w2,1\n,2\nw3,3\n"),
        ("p.jsonl", '{"prompt": "w1 w2", "completion": "w9"}\n{"prompt": "w1 w1 w1"}\n{"text": "w3"}\n'),
    ],
)
def test_plain_prompts(base, tmp_path, name, content):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base.model)
    (tmp_path / name).write_text(content)
    prompts = read_prompts(str(tmp_path / name), tokenizer, most_tokens=2)
    assert [(each.content, tokenizer.decode(each.ids)) for each in prompts.items] == [("w1 w2",) * 2, ("w3",) * 2]
    assert ("Dropped 1 prompt of over 2 tokens" in " ".join(prompts.notes)) == (name == "p.jsonl")


def test_a_conversation_is_asked_without_its_last_answer(base, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base.model)
    chat = [{"role": role, "content": f"w{at}"} for at, role in enumerate(["user", "assistant"] * 2)]
    (tmp_path / "p.jsonl").write_text(json.dumps({"messages": chat}))
    (prompt,) = read_prompts(str(tmp_path / "p.jsonl"), tokenizer, most_tokens=50).items
    assert prompt.content == chat[:3]
    assert prompt.ids.tolist() == tokenizer.apply_chat_template(chat[:3], add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "score.py"}, "Give a file and a function"),
        ({"reward": "missing.py:f"}, "cannot read missing.py"),
        ({"generations": 1}, "at least 2"),
        ({"tp": 2}, "--tp 2 does not divide"),
        ({"engine_memory": 0.3}, "needs --engine vllm"),
        ({"max_new_tokens": 64}, "leaves no room for a prompt"),
        ({"max_new_tokens": 63}, "prompts.jsonl, line 1: this prompt has 10 tokens"),
        ({"max_new_tokens": 63, "seq_len": 64}, "there are no prompts. Dropped 7 prompts of over 1 tokens"),
    ],
)
def test_the_command_refuses_before_it_writes(settings, capsys, options, message):
    assert main([*arguments(replace(settings, **options), "grpo"), "--nproc=1"]) == 1
    assert message in capsys.readouterr().err
    assert not Path(settings.out).exists()


def test_generation_stops_at_the_templates_end_of_turn_and_sources_are_mixed(settings, tmp_path):
    save_tiny_model(tmp_path / "other", template=TEMPLATE.replace("<end>", "<unk>"))
    data = [{"path": settings.data, "weight": 2}, settings.data]
    job = GrpoJob.prepare(replace(settings, model=str(tmp_path / "other"), data=data))
    assert job.pretrained.tokenizer.convert_ids_to_tokens(job.stop_tokens) == ["<unk>", "<end>"]
    assert (job.order.batch(1) < 7).sum() == 2


def test_a_preview_shows_prompts_and_trains_nothing(settings, capsys):
    assert main([*arguments(settings, "grpo"), "--preview"]) == 0
    assert capsys.readouterr().out.count("<end> <assistant>") == 3 and not Path(settings.out).exists()
