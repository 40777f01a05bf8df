"""`shardwise train --float8`, which the CPU emulates."""

from dataclasses import replace

import pytest
import torch
import transformers

from shardwise import ShardwiseError
from shardwise.train.float8 import float8_layers
from shardwise.train.job import Job
from tests.emulator.gpus import gpus  # noqa: F401
from tests.train.support import assert_matches_oracle, oracle, rows, save_tiny_model, train_on

pytest.importorskip("torchao")


def test_the_curve_is_one_processs_in_any_layout_and_through_a_resume(ranks, settings, tmp_path):
    settings = replace(settings, float8=True, steps=4)
    first = train_on(ranks, 2, replace(settings, steps=2, micro_batch_size=1, recompute=True))
    assert "8 linear layers compute in float8. The CPU emulates" in first.said, first
    assert "Resuming" in train_on(ranks, 1, replace(settings, packing=False)).said
    assert_matches_oracle(settings)

    ordinary = replace(settings, float8=False, steps=1, out=str(tmp_path / "ordinary"))
    assert train_on(ranks, 1, ordinary).code == 0
    assert 1e-4 < abs(rows(ordinary)[0]["loss"] / rows(settings)[0]["loss"] - 1) < 0.05


def test_lora_trains_beside_float8_layers(ranks, settings):
    settings = replace(settings, float8=True, steps=3, lora_rank=16)
    outcome = train_on(ranks, 2, settings)
    assert "8 linear layers compute in float8" in outcome.said, outcome
    assert_matches_oracle(settings)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "options",
    [{"compile": True}, {"copies": 2}, {"offload": True}, {"precision": "fp16"}, {"residual": True}],
    ids=str,
)
def test_with_other_options(ranks, settings, options):
    settings = replace(settings, float8=True, steps=3, **options)
    outcome = train_on(ranks, 2, settings, deadline=800)
    assert outcome.code == 0, outcome
    assert_matches_oracle(settings, tolerance=2e-2 if options.keys() & {"precision", "residual"} else 1e-4)


def _be_an_a100(patch):
    patch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 0))


@pytest.mark.slow
def test_a_gpu_uses_its_own_products_or_is_refused(gpus, settings):  # noqa: F811
    settings = replace(settings, float8=True, steps=3)
    assert "--float8 needs a GPU with float8" in train_on(gpus, 2, settings, _be_an_a100).error
    outcome = train_on(gpus, 2, settings)
    assert outcome.code == 0 and "compute in float8.\n" in outcome.said, outcome
    assert [row["loss"] for row in rows(settings)] == pytest.approx([each[0] for each in oracle(settings)[1]], rel=2e-2)


def test_the_head_and_routers_are_left_alone():
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "kv_channels": 16, "num_local_experts": 16}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.JetMoeConfig(**sizes))
    chosen = float8_layers(model)
    linear = {name: layer in chosen for name, layer in model.named_modules() if type(layer) is torch.nn.Linear}
    assert {name for name, is_chosen in linear.items() if is_chosen} == {"model.layers.0.self_attention.kv_proj"}
    assert {"lm_head", "model.layers.0.mlp.router.layer"} < linear.keys()


def test_a_model_with_no_such_layer_is_refused(settings, tmp_path):
    save_tiny_model(tmp_path / "gpt2", family="gpt2")
    with pytest.raises(ShardwiseError, match="--float8 would do nothing"):
        Job.prepare(replace(settings, model=str(tmp_path / "gpt2"), float8=True))
