"""Feed-forward layers that run on a few tokens at a time."""

from functools import partial

import pytest
import torch
from peft.helpers import rescale_adapter_scale

import shardwise as sw
from tests.context.support import batch, check_pass, tiny
from tests.context.test_features import with_lora
from tests.context.test_mixing import Pooling, with_branch
from tests.support.parity import Net


def saved_bytes(model):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**batch("plain")).loss.backward()
    return sum(storages.values())


def check_tiles(family):
    build = partial(tiny, family, intermediate_size=400, n_inner=400)
    plain, model = build(), sw.shard(build(), tile_tokens=9)
    check_pass(model, plain, partial(batch, "padded"))
    assert saved_bytes(model) < 0.25 * saved_bytes(sw.shard(build()))
    with torch.no_grad():
        torch.testing.assert_close(model(**batch("plain")).logits, plain(**batch("plain")).logits)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_tiles_give_the_same_gradient_and_keep_no_wide_activation(ranks, family):
    ranks.run(2, check_tiles, family)


def check_scaled_adapters(options):
    """The scale is gone by the time that backward computes the layers again."""

    def scaled_loss(model, inputs):
        with rescale_adapter_scale(model, 0.5):
            return model(**inputs).loss

    check_pass(
        sw.shard(with_lora(tiny("llama")), **options), with_lora(tiny("llama")), partial(batch, "plain"), scaled_loss
    )


@pytest.mark.parametrize("options", [{"tile_tokens": 9}, {"recompute": True}], ids=str)
def test_recomputation_sees_the_adapters_as_forward_did(ranks, options):
    ranks.run(2, check_scaled_adapters, options)


def check_refusals():
    with pytest.raises(sw.ShardwiseError, match=r"mlp\.branch \(Pooling\) mixes tokens"):
        sw.shard(with_branch(Pooling), tile_tokens=9)(**batch("plain"))
    for options, message in [
        ({"tile_tokens": 9}, "finds no feed-forward layer in this Net"),
        ({"tile_tokens": True}, "whole number of tokens"),
        ({"offload_inputs": True}, "Pass recompute=True too"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.shard(Net(), **options)


def test_refusals(ranks):
    ranks.run(2, check_refusals)
