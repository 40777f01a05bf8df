"""Reward files, prompt files and options, good and bad."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers

from shardwise import ShardwiseError
from shardwise.cli import main
from shardwise.grpo.job import GrpoJob
from shardwise.grpo.reward import Reward
from shardwise.train.data import Prompt, read_prompts
from shardwise.train.data.rows import Origin
from tests.train.support import TEMPLATE, arguments, save_tiny_model

PROMPT = Prompt(Origin("p.jsonl", 3), np.zeros(1), "Two and two?", {"prompt": "Two and two?", "answer": [4]})


def score(tmp_path, source, completion="four"):
    (tmp_path / "score.py").write_text(source)
    return Reward(f"{tmp_path}/score.py:f")(PROMPT, completion)


@pytest.mark.parametrize(
    "source",
    [
        "def f(completion): return len(completion)",
        "def f(completion, prompt, /): return len(completion) * prompt.endswith('?')",
        "def f(prompt, completion, *, Answer, extra=0): return Answer.pop() + extra",
        "def f(completion, **columns): return columns['answer'][0]",
        "def f(completion, row): return row['answer'][0]",
        "import torch\nf = lambda completion: torch.tensor([4.0])",
        "import dataclasses\n@dataclasses.dataclass\nclass F:\n    x: 'int'\n"
        "    def __call__(self, completion): return self.x\nf = F(4)",
    ],
)
def test_ways_to_write_a_reward(tmp_path, source):
    assert score(tmp_path, source) == 4.0
    assert PROMPT.columns["answer"] == [4]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(:", "SyntaxError.*line 1"),
        ("\nimport not_installed", "ModuleNotFoundError.*score.py, line 2"),
        ("raise SystemExit(0)", "loading .* raised SystemExit"),
        ("f = 3\ndef g(completion): ...", "has no function f. It defines `g`"),
        ("def f(question, answer): ...", "no parameter named `completion`"),
        ("def f(completion, solution): ...", "p.jsonl, line 3: .* asks for `solution`"),
        ("def f(completion):\n    return int(completion)", r"ValueError.*score.py, line 2.*`four`.*p.jsonl, line 3"),
        ("def f(completion): raise SystemExit", "raised SystemExit"),
        *(
            (f"def f(completion): return {value}", "returned .* one finite number")
            for value in ("float('nan')", "-float('inf')", "None", "'1'", "[1.0]", "1j", "10**400")
        ),
    ],
)
def test_bad_rewards(tmp_path, source, message):
    with pytest.raises(ShardwiseError, match=message):
        score(tmp_path, source)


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
