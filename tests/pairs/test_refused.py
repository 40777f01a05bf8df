"""The manual's table of refused pairs has a row for each refusal here, and no other."""

import re
from functools import partial

import pytest
import torch

import shardwise as sw
from shardwise.cli.entry import main
from tests.examples.support import ROOT
from tests.hf.accelerated import accelerating
from tests.hf.support import run_script
from tests.hf.test_trl import trl_trainer
from tests.pairs.case import REFUSED, Case, save_bases
from tests.pairs.scripts import Stage
from tests.quantization.support import adapted, load
from tests.train.support import save_tiny_model

TRAIN = "train MODEL DATA --out OUT --nproc 2"
GRPO = "grpo MODEL DATA --out OUT --nproc 2 --reward examples/grpo_reward.py:closeness"
STALE = f"{GRPO} --engine http://127.0.0.1:1 --via OUT --max-staleness 1"
COMMANDS = [
    "run --accelerate --respawn examples/plain_loop.py",
    f"{TRAIN} --float8 --quantize nf4 --lora-rank 2",
    f"{TRAIN} --residual --precision fp16",
    f"{TRAIN} --grad-dtype bf16 --precision fp16",
    f"{TRAIN} --strategy none --tensor 2",
    f"{GRPO} --copies 2 --engine vllm",
    f"{GRPO} --copies 2 --tp 2",
    f"{STALE} --tool examples/grpo_reward.py:closeness",
    f"{STALE} --temperature 0.7",
    f"{STALE} --updates 2 --eval-fraction 0.1 --eval-every 3",
]


def message_of(call):
    with pytest.raises(sw.ShardwiseError) as refusal:
        call()
    return str(refusal.value)


def refuse_cases(bases, folder):
    messages = []
    for features in REFUSED:
        case = Case(**features)
        place = "s3://bucket/run" if case.store == "bucket" else str(folder / "saved")
        messages.append(message_of(Stage(case, case.base(bases), range(1), place, 1.0, {}).run))
    return messages


def refuse_others(base, tiny, folder):
    context, tensor = ({"parallel": sw.Parallel(**{kind: 2})} for kind in ("context", "tensor"))

    def ignoring(**options):
        return sw.shard(model := load(base), ignore=model.model.norm, **options)

    def under_accelerate(**arguments):
        with accelerating({}, **arguments) as accelerator:
            accelerator.save_state(None if arguments else "s3://bucket/run")

    calls = [
        under_accelerate,
        partial(under_accelerate, project_dir="s3://bucket/run"),
        lambda: sw.shard(adapted(load(base), use_dora=True), **tensor),
        lambda: sw.shard(adapted(load(base, "int8")), **tensor),
        partial(run_script, partial(trl_trainer, "GRPO"), tiny, folder / "grpo", options=context),
        partial(ignoring, **context),
        partial(ignoring, **tensor),
        lambda: sw.Elastic(model := ignoring(), torch.optim.SGD(model.parameters())),
        lambda: sw.EMA(ignoring(), 0.9),
        lambda: sw.Rollout(ignoring(), tp=2).sync(),
    ]
    return list(map(message_of, calls))


def test_the_table_lists_the_refused_pairs(ranks, tmp_path, capsys, monkeypatch):
    bases, tiny = save_bases(tmp_path), tmp_path / "tiny"
    save_tiny_model(tiny)
    messages = ranks.run(2, refuse_cases, bases, tmp_path)[0]
    messages += ranks.run(2, refuse_others, bases / "dense", str(tiny), tmp_path)[0]
    monkeypatch.chdir(ROOT)
    words = {"MODEL": tiny, "DATA": "examples/sample-chat.jsonl", "OUT": tmp_path / "saved"}
    for command in COMMANDS:
        capsys.readouterr()
        assert main([str(words.get(word, word)) for word in command.split()]) == 1, command
        messages.append(capsys.readouterr().err)
    assert not list(tmp_path.glob("saved/*"))

    quoted = re.findall(r'\| "([^"]+)" \|', (ROOT / "docs/combinations.md").read_text())
    assert [message for message in messages if not any(words in message for words in quoted)] == []
    assert [words for words in quoted if not any(words in message for message in messages)] == []
