"""Models that must be refused, and a mixture of experts' balancing loss."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from shardwise import ShardwiseError
from shardwise.train.balancing import Balancing
from shardwise.train.causality import check_causal, sees_later_tokens
from tests.train.support import assert_matches_oracle, rows, save_tiny_model, train_on

config_of = transformers.AutoConfig.for_model


@pytest.mark.parametrize(
    ("family", "options", "cure"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "take that setting out"),
        ("llama", {"is_causal": False}, "take that setting out"),
        ("bert-generation", {}, '"is_decoder": true'),
        ("xlnet", {}, "predict the next token"),
        ("cpmant", {}, "predict the next token"),
        ("t5", {}, "predict the next token"),
    ],
)
def test_a_model_that_sees_later_tokens_is_refused(family, options, cure):
    with pytest.raises(ShardwiseError, match=f"not a causal language model.*{cure}"):
        check_causal("m", config_of(family, **options))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "mixtral", "gpt_oss", "qwen3_next", "mamba"])
def test_causal_models_are_seen_to_be(family):
    assert sees_later_tokens(config_of(family)) is False


def test_a_z_loss_is_refused_and_not_left_out():
    with pytest.raises(ShardwiseError, match="z-loss"):
        Balancing.of("m", config_of("bamba", z_loss_coefficient=0.1))


def test_only_a_model_that_adds_a_balancing_loss_gets_one():
    assert Balancing.of("m", config_of("gpt_oss", output_router_logits=True)).choices == 4
    assert Balancing.of("m", config_of("gpt_oss")) is None
    assert Balancing.of("m", config_of("llama4_text", output_router_logits=True)) is None


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {}),
        (3, {"micro_batch_size": 1, "recompute": True}),
        (4, {"packing": False, "lockstep": True}),
        (2, {"lora_rank": 2, "lora_targets": "q_proj,v_proj", "copies": 2, "micro_batch_tokens": 40}),
        (4, {"expert": 2, "micro_batch_size": 1, "batch_size": 6}),
        (2, {"expert": 2, "tensor": 2, "recompute": True}),
    ],
)
def test_the_balancing_loss_is_that_of_the_whole_batch(ranks, settings, tmp_path, size, options):
    experts = {"num_local_experts": 4, "num_key_value_heads": 2, "router_aux_loss_coef": 1.0}
    save_tiny_model(tmp_path / "experts", family="mixtral", output_router_logits=True, **experts)
    settings = replace(settings, model=str(tmp_path / "experts"), steps=5, **options)
    outcome = train_on(ranks, size, settings)
    assert outcome.code == 0, outcome.error
    assert rows(settings)[0]["loss"] > 5  # Of which the tokens' is under 4.
    assert_matches_oracle(settings)
    if settings.expert > 1:
        loads = list(map(json.loads, Path(settings.out, "expert-load.jsonl").read_text().splitlines()))
        for load, row in zip(loads, rows(settings), strict=True):
            counts = load["layers"]["model.layers.0.mlp.experts"]
            assert (
                load["step"] == row["step"] and 0 <= sum(counts) / 2 - row["tokens"] <= 3 * 2
            )  # An idle rank makes up two.
            assert row["expert_imbalance"] >= max(counts) * 4 / sum(counts)
