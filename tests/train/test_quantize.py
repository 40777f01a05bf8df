"""`shardwise train --quantize nf4`, and models that are stored quantized. The oracle is QLoRA with bitsandbytes."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from shardwise import ShardwiseError
from shardwise.grpo.job import GrpoJob
from shardwise.grpo.settings import GrpoSettings
from shardwise.train.exporting import export_step
from shardwise.train.job import Job
from tests.train.support import assert_matches_oracle, load_as_nf4, save_tiny_model, train_on

pytest.importorskip("bitsandbytes")

PROBE = torch.arange(30)[None]


@pytest.fixture
def settings(settings, wide_model):
    return replace(settings, model=wide_model, steps=4, lora_rank=2, quantize="nf4")


def _export(run, out, adapter=False):
    export_step(run, None, str(out), model=None, dtype=None, adapter=adapter)


def _weights(folder):
    return next(Path(folder).glob("*.safetensors")).read_bytes()


def test_it_resumes_on_other_ranks_and_exports_both_ways(ranks, settings, tmp_path):
    from peft import PeftModel

    assert train_on(ranks, 2, replace(settings, steps=2)).code == 0
    assert "--quantize was nf4, now None" in train_on(ranks, 2, replace(settings, quantize=None)).error
    assert "Resuming from step 2" in train_on(ranks, 1, settings).said
    expected = assert_matches_oracle(settings)

    adapted = PeftModel.from_pretrained(load_as_nf4(settings.model), Path(settings.out, "adapter"))
    torch.testing.assert_close(adapted(PROBE).logits, expected(PROBE).logits, rtol=0, atol=1e-3)
    for name in ("model", "adapter"):
        ranks.run(2, _export, settings.out, tmp_path / name, name == "adapter")
        assert _weights(tmp_path / name) == _weights(Path(settings.out, name))


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "options",
    [
        {"copies": 2},
        {"offload": True, "recompute": True},
        {"strategy": "grads", "eval_fraction": 0.2, "eval_every": 4, "keep_best": True},
        {"lora_targets": "q_proj,v_proj"},
        {"compile": True},
        {"tensor": 2},
        {"precision": "bf16"},
        {"precision": "fp16"},
    ],
    ids=str,
)
def test_with_other_options(ranks, settings, options):
    settings = replace(settings, **options)
    outcome = train_on(ranks, 2, settings, deadline=800)
    assert outcome.code == 0, outcome
    assert_matches_oracle(settings, 2e-2 if "precision" in options else 1e-4)


@pytest.mark.slow
def test_a_model_that_is_opened_whole_is_quantized_too(ranks, settings, tmp_path):
    folder = shutil.copytree(settings.model, tmp_path / "bin")
    torch.save(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    outcome = train_on(ranks, 2, replace(settings, model=str(folder)))
    assert outcome.code == 0, outcome
    assert_matches_oracle(settings)


@pytest.mark.slow
def test_the_run_says_when_experts_are_not_quantized(ranks, settings, tmp_path):
    save_tiny_model(tmp_path / "moe", family="mixtral", width=32, num_local_experts=4, num_key_value_heads=2)
    settings = replace(settings, model=str(tmp_path / "moe"), steps=1, keep=0)
    assert "8,192 parameters are kept as NF4. Embeddings, the head and experts" in train_on(ranks, 2, settings).said
    outcome = train_on(ranks, 2, replace(settings, lora_targets="q_proj", out=str(tmp_path / "attention")))
    assert outcome.code == 0 and "45,056 parameters are kept as NF4.\n" in outcome.said, outcome


@pytest.fixture
def stored(settings, tmp_path):
    save_tiny_model(folder := tmp_path / "stored")  # For the tokenizer.
    load_as_nf4(settings.model).save_pretrained(folder)
    return replace(settings, model=str(folder), quantize=None)


def test_a_model_that_is_stored_in_4_bits_trains_alike(ranks, settings, stored, tmp_path):
    first = train_on(ranks, 2, replace(stored, steps=2))
    assert "Training 3,968 of 76,096 parameters" in first.said, first
    assert train_on(ranks, 1, stored).error is None
    assert_matches_oracle(settings)
    ranks.run(1, _export, settings.out, tmp_path / "again")
    assert _weights(tmp_path / "again") == _weights(Path(settings.out, "model"))


def test_what_a_stored_model_cannot_do_is_refused(stored):
    for options, cure in (({"lora_rank": 0}, "Add --lora-rank"), ({"quantize": "nf4"}, "--quantize takes ordinary")):
        with pytest.raises(ShardwiseError, match=f"stored quantized by bitsandbytes.*{cure}"):
            Job.prepare(replace(stored, **options))
    given = {"model": stored.model, "data": stored.data, "out": "", "reward": "", "max_new_tokens": 8, "lora_rank": 2}
    with pytest.raises(ShardwiseError, match="vLLM could not take"):
        GrpoJob.prepare(GrpoSettings(**given, engine="vllm"))
