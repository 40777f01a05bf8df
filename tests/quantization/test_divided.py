"""Quantized weights under tensor and expert parallelism. The oracle has the same weights in one process."""

import pytest

import shardwise as sw
from shardwise.weights.quantized.nf4 import NF4
from tests.parallel.support import divide, weights_seen
from tests.quantization.support import adapted, assert_trains_alike, load, one_pass, qlora, save_base, slow


def one_batch(model, rank, step):
    return one_pass(model, 0, step)


def check_layers(base, kind):
    """96 features in two parts of 48, so the cuts go through blocks of 64."""
    plain = qlora(base, "nf4" if kind == "option" else kind)
    model = qlora(base, None if kind == "option" else kind)
    divide(model, tensor=2, quantize="nf4" if kind == "option" else None)
    assert_trains_alike(model, plain, one_batch)
    with weights_seen() as seen:
        one_batch(model, 0, 0)
    assert (2, 48) in seen  # LoRA's matrices follow their layer.


@pytest.mark.parametrize("kind", ["option", "double", "Int8WeightOnlyConfig", *slow("NF4Tensor", "fp4-as-floats")])
def test_a_quantized_layer_is_divided(ranks, base, kind):
    ranks.run(2, check_layers, base, kind)


def check_experts(base):
    """Returns how many experts each quantized stack has when this rank computes with it."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    plain, model = (adapted(load(base), target_modules=["q_proj"]) for _ in range(2))
    for weight in sw.engine.quantized_parameters(plain):
        weight.data = dequantize_4bit(*quantize_4bit(weight.data, blocksize=64, quant_type="nf4"))
    divide(model, expert=2, quantize="nf4")
    counts, inner = set(), NF4.dequantize

    def dequantize(format, parts):
        counts.update(format.shape[:-2])
        return inner(format, parts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NF4, "dequantize", dequantize)
        assert_trains_alike(model, plain)
    return counts


def test_a_rank_gathers_only_its_own_quantized_experts(ranks, tmp_path):
    base = save_base(tmp_path, "mixtral", num_local_experts=5, num_key_value_heads=2)
    assert sorted(ranks.run(2, check_experts, base), key=max) == [{2}, {3}]


def refuse_experts(base):
    with pytest.raises(sw.ShardwiseError, match="quantized in blocks that span two experts"):
        divide(adapted(load(base), target_modules=["q_proj"]), expert=2, quantize="nf4")


def test_experts_that_share_a_block_are_refused(ranks, tmp_path):
    sizes = {"hidden_size": 12, "intermediate_size": 6, "num_key_value_heads": 2}
    ranks.run(2, refuse_experts, save_base(tmp_path, "mixtral", **sizes))
