"""`shardwise run --accelerate`, on a script that was written for DDP."""

import json
import sys

import pytest
import torch

import shardwise as sw
from shardwise.cli.accelerating import prelude
from shardwise.cli.entry import build_parser
from shardwise.hf.unchanged import _shard_options
from shardwise.imports import when_imported
from tests.cli.commands import SHARDWISE, run

# It asks for nothing that a job of several CPU ranks needs: no cpu=True, and no use_cpu.
SCRIPT = """
import sys
import torch, transformers
from accelerate import Accelerator, PartialState

def held(model):
    return [type(parameter).__name__ for parameter in model.parameters()]

found = {"ranks": PartialState().num_processes, "arguments": sys.argv[1:]}
accelerator = Accelerator()
model = accelerator.prepare(torch.nn.Linear(4, 4))
found |= {"precision": accelerator.mixed_precision, "prepared": held(model)}
try:
    Accelerator(mixed_precision="fp8")
except RuntimeError as error:
    found["refusal"] = str(error)

class Regression(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}

    def to(self, *args, **kwargs):
        found["was_too_big"] = True
        raise torch.OutOfMemoryError

class Late(transformers.Trainer):
    def train(self):
        found["trained"] = held(self.model)
        return super().train()

torch.manual_seed(0)
data = [{"x": torch.randn(4), "labels": torch.randn(2)} for _ in range(4)]
arguments = transformers.TrainingArguments(
    "out", max_steps=1, per_device_train_batch_size=2, save_strategy="no", report_to=[], disable_tqdm=True
)
trainer = Late(Regression(4, 2), arguments, train_dataset=data)
found["made"] = held(trainer.model)
trainer.train()
found["trainer_ranks"] = trainer.args.world_size
sw = sys.modules["shardwise"]
second = Late(sw.shard(Regression(4, 2)), arguments, train_dataset=data)
second.train()
third = sw.hf.enable(Late(Regression(4, 2), arguments, train_dataset=data), prefetch=False)
found["description"] = sw.describe([model, trainer.model, second.model, third.model])
accelerator.save(found, "found.pt")
accelerator.end_training()
"""


def test_every_accelerator_and_trainer_shards(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    flags = "--nproc", 2, "--accelerate", "--mixed-precision", "bf16", "--strategy", "grads"
    done = run(*SHARDWISE, "run", *flags, "script.py", "--re", "--offload", cwd=tmp_path)
    assert done.code == 0, done.stderr
    found = torch.load(tmp_path / "found.pt")
    assert found.pop("description").count("strategy 'grads'\nMesh: 1 replicate x 2 shard") == 4
    assert "fp8" in found.pop("refusal")
    assert found == {
        "ranks": 2,
        "arguments": ["--re", "--offload"],
        "precision": "bf16",
        "prepared": ["ShardedParameter"] * 2,
        "was_too_big": True,
        "made": ["Parameter"] * 2,
        "trained": ["ShardedParameter"] * 2,
        "trainer_ranks": 2,
    }


@pytest.fixture
def flags_of(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)

    def parse(line, is_elastic=False):
        return json.loads(prelude(build_parser().parse_args(["run", *line.split(), "x.py"]), is_elastic=is_elastic)[1])

    return parse


def test_flags_become_shards_options(flags_of):
    line = "--accelerate --mixed_precision no --precision bf16 --recompute-units 3 --bucket-mib 2 --keep-bytes 1kB"
    flags = flags_of(f"{line} --no-prefetch")
    assert flags.pop("mixed_precision") == "no"
    assert _shard_options(flags) == {
        "precision": sw.Precision(compute=torch.bfloat16),
        "recompute": 3,
        "bucket_bytes": 2**21,
        "keep_bytes": 1000,
        "prefetch": False,
    }


def _replicated():
    with pytest.raises(sw.ShardwiseError, match="--replicas 3 does not divide"):
        _shard_options({"replicas": 3})
    return sw.describe(sw.shard(torch.nn.Linear(2, 2), **_shard_options({"replicas": 2})))


def test_replicas_make_a_mesh(ranks):
    assert "2 replicate x 1 shard" in ranks.run(2, _replicated)[0]


def test_the_precision_of_accelerates_config_is_not_lost(flags_of, tmp_path):
    (config := tmp_path / "accelerate" / "default_config.yaml").parent.mkdir()
    for text, expected in ("mixed_precision: bf16", "bf16"), ("mixed_precision: no", None), ("", None):
        config.write_text(text)
        assert flags_of("--accelerate")["mixed_precision"] == expected
    config.write_text("[")
    with pytest.raises(sw.ShardwiseError, match="Cannot read"):
        flags_of("--accelerate")
    assert flags_of("--accelerate --mixed-precision fp16")["mixed_precision"] == "fp16"


def test_flags_that_would_do_nothing_are_refused(flags_of):
    with pytest.raises(sw.ShardwiseError, match="--offload needs --accelerate"):
        flags_of("--offload")
    with pytest.raises(sw.ShardwiseError, match="takes no --respawn"):
        flags_of("--accelerate", is_elastic=True)


def test_a_library_is_patched_when_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    when_imported("imported_late", lambda module: seen.append(module.value))
    assert not seen and "imported_late" not in sys.modules
    __import__("imported_late")
    when_imported("imported_late", lambda module: seen.append(module.value + 1))
    assert seen == [1, 2]
