"""GPT-2's transposed layers, of which transformers makes linear ones for bitsandbytes."""

import pytest
import torch

import shardwise as sw
from tests.quantization.support import adapted, assert_trains_alike, load, logits, on_meta, qlora, save_base, slow

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

TARGETS = {"target_modules": ["c_attn", "c_proj"]}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    return save_base(tmp_path_factory.mktemp("gpt2"), "gpt2", tie_word_embeddings=True, **no_dropout)


def _trains(base):
    model = sw.shard(adapted(on_meta(base), **TARGETS), weights=base, quantize="nf4")
    assert_trains_alike(model, qlora(base, "nf4", **TARGETS))


def test_the_option_quantizes_them_as_transformers_does(ranks, gpt2):
    ranks.run(3, _trains, gpt2)


def _exports(base, folder, kind, use_dora):
    model = sw.shard(qlora(base, kind, use_dora=use_dora, **TARGETS), quantize=None if kind else "nf4")
    sw.export(folder, model)
    torch.testing.assert_close(logits(load(folder)), logits(model))


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("kind", ["double", *slow(None)])
def test_an_export_has_them_transposed_again(ranks, gpt2, tmp_path, kind, use_dora):
    ranks.run(2, _exports, gpt2, tmp_path, kind, use_dora)


def _rollout(base):
    model = sw.shard(qlora(base, "double", **TARGETS))
    with sw.Rollout(model) as rollout:
        (completion,) = rollout.generate([[1, 2, 3]], max_new_tokens=3, temperature=0, stop_token_ids=[])
    expected = model.eval().generate(input_ids=torch.tensor([[1, 2, 3]]), max_new_tokens=3, do_sample=False)
    assert list(completion.tokens) == expected[0, 3:].tolist()


def test_so_has_a_rollout(ranks, gpt2):
    ranks.run(2, _rollout, gpt2)


def _casts(base, folder):
    model = sw.shard(qlora(base, None, **TARGETS), quantize="nf4")
    exact = logits(model)
    assert logits(model.double()).dtype == torch.float64
    sw.export(folder, model)
    exported = load(folder)
    assert {parameter.dtype for parameter in exported.parameters()} == {torch.float64}
    torch.testing.assert_close(logits(exported), logits(model))
    assert torch.equal(logits(model.float()), exact)
    assert logits(sw.unshard(model).bfloat16()).dtype == torch.bfloat16


def test_a_weight_that_is_read_directly_follows_a_cast(ranks, gpt2, tmp_path):
    ranks.run(2, _casts, gpt2, tmp_path)
