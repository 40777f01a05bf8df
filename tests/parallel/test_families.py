"""transformers' families under tensor and expert parallelism, alone and in pairs, against one process."""

from functools import partial

import pytest
import torch.distributed as dist

import shardwise as sw
from tests.context.support import batch, check_pass
from tests.parallel.support import build, divide, weights_seen

DENSE = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt_neox", "phi3", "olmo2", "cohere"]
DENSE += ["starcoder2"]
MIXTURES = ["mixtral", "deepseek_v3", "gpt_oss", "qwen3_moe", "qwen2_moe"]


def check_family(family, sizes):
    plain, model = build(family), divide(build(family), **sizes)
    for kind in ("padded", "packed"):
        check_pass(model, plain, partial(batch, kind))
    assert "weights are divided" in sw.describe(model)
    assert sw.data_rank(model)[1] * sizes.get("tensor", 1) * sizes.get("context", 1) == dist.get_world_size()


def cases(families, *layouts, quick=None):
    """All but the first `quick` families are slow."""
    return [
        pytest.param(
            family,
            size,
            sizes,
            id=f"{family}-{size}-{'-'.join(f'{k}{v}' for k, v in sizes.items())}",
            marks=[pytest.mark.slow] * (family not in families[:quick]),
        )
        for size, sizes in layouts
        for family in families
    ]


@pytest.mark.parametrize(
    ("family", "size", "sizes"),
    [
        *cases([*DENSE, *MIXTURES], (2, {"tensor": 2})),
        *cases(MIXTURES, (2, {"expert": 2})),
        *cases(MIXTURES, (2, {"tensor": 2, "expert": 2}), quick=2),
        *cases(["llama", "cohere", "qwen2", "deepseek_v3"], (4, {"tensor": 4}), (4, {"tensor": 2}), quick=1),
        *cases(["llama", "gemma2", "mixtral"], (4, {"tensor": 2, "context": 2}), quick=1),
        *cases(["qwen2"], (4, {"tensor": 2, "replicate": 2})),
        *cases(
            ["qwen3_moe", "deepseek_v3"],
            (4, {"expert": 4}),
            (4, {"expert": 2}),
            (4, {"tensor": 2, "expert": 4}),
            quick=1,
        ),
        *cases(["mixtral"], (4, {"expert": 2, "replicate": 2}), (4, {"expert": 2, "context": 2})),
        *cases(["qwen2_moe"], (4, {"tensor": 2, "expert": 2}), (4, {"tensor": 2, "context": 2, "expert": 4})),
    ],
)
def test_a_family_gets_the_gradient_of_one_process(ranks, family, size, sizes):
    ranks.run(size, check_family, family, sizes)


def parts_in_a_forward(family, sizes):
    model = divide(build(family, num_hidden_layers=1), **sizes)
    with weights_seen() as seen:
        model(**batch("plain")).loss.backward()
    return seen


def test_nine_heads_and_three_key_heads_are_dealt_to_two_ranks(ranks):
    first, second = ranks.run(2, parts_in_a_forward, "llama", {"tensor": 2})
    mlp_and_head = [(10, 36), (10, 36), (36, 10), (25, 36)]
    assert first == [(20, 36), (8, 36), (8, 36), (36, 20), *mlp_and_head]
    assert second == [(16, 36), (8, 36), (8, 36), (36, 16), *mlp_and_head]
