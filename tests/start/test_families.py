"""Every causal family of transformers starts from the meta device as it does by `from_pretrained`."""

import tempfile
from contextlib import suppress
from copy import deepcopy

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shardwise as sw
from shardwise.train.miniature import try_out
from shardwise.weights.constants import plain_attributes
from tests.start.support import CAUSAL, SIZES, publish, scrambled

DTYPES = torch.float32, torch.bfloat16, torch.float16
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_topk": 2}


def tensors_of(model):
    return dict(model.named_parameters(remove_duplicate=False)) | {
        f"{path}.{name}": tensor
        for path, module in model.named_modules()
        for name, tensor in (*module.named_buffers(recurse=False), *plain_attributes(module).items())
    }


def differences(plain, folder, dtype):
    with torch.device("meta"):
        model = CAUSAL.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=dtype)
    sw.unshard(sw.shard(model, weights=folder))
    ours, theirs = tensors_of(model), tensors_of(plain)
    wrong = sorted(ours.keys() ^ theirs.keys())
    if len(list(model.parameters())) != len(list(plain.parameters())):
        wrong.append("ties")
    for name in ours.keys() & theirs.keys():
        mine, expected = ours[name], theirs[name]
        # from_pretrained itself leaves a few plain attributes without values.
        if not expected.is_meta and (mine.is_meta or mine.dtype != expected.dtype or not torch.equal(mine, expected)):
            wrong.append(name)
    return wrong


def has_the_rotary_table(folder):
    for dtype in DTYPES[1:]:
        assert not differences(CAUSAL.from_pretrained(folder, dtype=dtype), folder, dtype)


@pytest.mark.parametrize("kind", ["gptj", "codegen"])
def test_rotary_tables_in_16_bits(ranks, tmp_path, kind):
    ranks.run(1, has_the_rotary_table, publish(tmp_path, kind, num_attention_heads=4, rotary_dim=4))


def initialises_xlnet():
    assert not fresh_differences(transformers.XLNetConfig(vocab_size=9, d_model=32, n_layer=1, n_head=2, d_inner=8))


def test_parameters_that_escape_the_meta_device(ranks):
    ranks.run(1, initialises_xlnet)


def published(kind, folder):
    """A small model of this kind in each dtype, or None if transformers cannot build, save and load one."""
    # Some families' defaults lack a size, and others do not survive being shrunk.
    for sizes in ({}, SIZES | {"head_dim": 8}, SIZES | {"head_dim": 8} | EXPERTS):
        with suppress(Exception):
            small = try_out(transformers.AutoConfig.for_model(kind, **sizes), lambda model: model)
            scrambled(small).save_pretrained(folder)
            CAUSAL.from_pretrained(folder).save_pretrained(folder)  # Zaya sets a constant within a loaded tensor.
            return {dtype: CAUSAL.from_pretrained(folder, dtype=dtype) for dtype in DTYPES}
    return None


def compare(kind):
    with tempfile.TemporaryDirectory() as folder:
        if (plain := published(kind, folder)) is None:
            return None
        wrong = [f"{dtype} {name}" for dtype in DTYPES for name in differences(plain[dtype], folder, dtype)]
        return wrong + [f"fresh {name}" for name in fresh_differences(plain[torch.float32].config)]


def fresh_differences(config):
    """Without weights=, what two real models have in common is equal, and the rest is as widely spread."""
    with torch.device("meta"):
        model = CAUSAL.from_config(deepcopy(config))
    try:
        ours = tensors_of(sw.unshard(sw.shard(model)))
    except sw.ShardwiseError as error:
        return [] if "no reset_parameters sets it" in str(error) else [str(error)]
    first, second = (tensors_of(CAUSAL.from_config(deepcopy(config))) for _ in range(2))

    def is_alike(name):
        if torch.equal(first[name], second[name]):
            return torch.equal(ours[name], first[name])
        return first[name].numel() < 500 or 0.8 < ours[name].std() / first[name].std() < 1.25

    return [name for name in first if not is_alike(name)]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_causal_family(ranks):
    results = {kind: ranks.run(1, compare, kind)[0] for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    compared = {kind: wrong for kind, wrong in results.items() if wrong is not None}
    print(f"Compared {len(compared)} of {len(results)} families. Left out: {sorted(results.keys() - compared.keys())}")
    assert not {kind: wrong for kind, wrong in compared.items() if wrong}
    assert len(compared) >= 175
