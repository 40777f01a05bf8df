"""`shard(quantize="nf4")`, against bitsandbytes quantizing whole tensors in one plain process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise.engine import quantized_parameters
from shardwise.weights import sources
from tests.quantization.support import adapted, assert_trains_alike, load, logits, on_meta, one_pass, qlora, save_base
from tests.support import parity
from tests.support.parity import STRATEGIES, Net, seeded


def from_files(base, **options):
    return sw.shard(adapted(on_meta(base)), weights=base, quantize="nf4", **options)


def _trains(base, strategies):
    for strategy in strategies:
        assert_trains_alike(from_files(base, strategy=strategy), qlora(base, "nf4"))
    assert_trains_alike(sw.shard(qlora(base, None), quantize="nf4", recompute=True), qlora(base, "nf4"))


@pytest.mark.parametrize(("size", "strategies"), [(2, STRATEGIES), (1, ["full"]), (3, ["full"])])
def test_it_trains_as_a_model_that_transformers_loads_in_4_bits(ranks, base, size, strategies):
    ranks.run(size, _trains, base, strategies)


def frozen_net(dtype=torch.float32, width=67):
    """No matrix is a whole number of blocks, or of bytes."""
    model = Net(width=width).to(dtype).requires_grad_(False)
    model.first.requires_grad_(True)
    return model


def _bytes_and_scales(folder):
    from bitsandbytes.functional import quantize_4bit

    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        plain = seeded(lambda dtype=dtype: frozen_net(dtype))
        sw.export(folder, sw.shard(copy.deepcopy(plain)))
        with torch.device("meta"):
            empty = frozen_net(dtype)
        own = copy.deepcopy(plain) if dist.get_rank() == 0 else frozen_net(dtype)
        starts = [
            (copy.deepcopy(empty), {"weights": folder}),
            (own, {}),
            (copy.deepcopy(empty if dist.get_rank() else plain), {}),
            (copy.deepcopy(plain), {"broadcast": False}),
        ]
        for model, options in starts:
            with mock.patch("shardwise.weights.quantized.nf4._BLOCKS_AT_ONCE", 7):
                state = sw.full_state_dict(sw.shard(model, quantize="nf4", **options))
            for name in (f"blocks.{index}.{layer}.weight" for index in range(3) for layer in ("up", "down")):
                packed, expected = quantize_4bit(plain.get_parameter(name), quant_type="nf4")
                assert torch.equal(state[name], packed)
                assert torch.equal(state[f"{name}.absmax"].float(), expected.absmax)
            assert torch.equal(state["head.weight"], plain.head.weight)


def test_bytes_and_scales_are_those_of_the_whole_tensor_from_any_start(ranks, tmp_path):
    ranks.run(3, _bytes_and_scales, tmp_path)


def _elements_read(base):
    with mock.patch.object(sources, "read_range", wraps=sources.read_range) as read:
        from_files(base)
    return sum(call.args[2].numel() for call in read.call_args_list if call.args[0].shape.numel() >= 64 * 64)


def test_a_rank_reads_only_its_own_ranges(ranks, base):
    """All ranks together read each weight once for its bytes, and once for its scales."""
    whole = sum(each.numel() for each in quantized_parameters(adapted(on_meta(base))))
    counts = ranks.run(3, _elements_read, base)
    assert sum(counts) == 2 * whole and max(counts) < whole


def dequantized_twin(model):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for parameter in quantized_parameters(model):
        parameter.data = dequantize_4bit(*quantize_4bit(parameter, quant_type="nf4"))
    return model


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_key_value_heads": 2}


def _other_families(base, targets, implementations):
    for implementation in implementations:
        plain = dequantized_twin(adapted(load(base), target_modules=targets))
        model = sw.shard(adapted(on_meta(base), target_modules=targets), weights=base, quantize="nf4")
        for each in (plain, model) if implementation else ():
            each.set_experts_implementation(implementation)
        assert_trains_alike(model, plain)
    return sorted({name.partition(".0.")[2] for name, each in model.named_parameters() if each.dtype == torch.uint8})


def _experts_exported_or_adapted(base, folder):
    model = sw.shard(adapted(on_meta(base), target_modules=["q_proj"]), weights=base, quantize="nf4")
    sw.export(folder, model)
    torch.testing.assert_close(logits(load(folder)), logits(model))
    with pytest.warns(UserWarning, match="leaves stacked experts with LoRA on them as they are"):
        model = sw.shard(adapted(on_meta(base), target_modules="all-linear"), weights=base, quantize="nf4")
    one_pass(model, 0, 0)


def test_stacked_experts_are_quantized_and_their_router_is_not(ranks, tmp_path):
    base = save_base(tmp_path, "qwen3_moe", **EXPERTS)
    names, _ = ranks.run(2, _other_families, base, ["q_proj"], ["eager", "grouped_mm", "batched_mm"])
    assert [name for name in names if "mlp" in name] == ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
    ranks.run(2, _experts_exported_or_adapted, base, tmp_path / "merged")


def test_what_is_left_unquantized(base):
    def names(model):
        chosen = set(quantized_parameters(model))
        return {name.split("layers.0.")[-1] for name, each in model.named_parameters() if each in chosen}

    model = adapted(on_meta(base), target_modules=["q_proj", "lm_head"], modules_to_save=["mlp"])
    found = {name for name in names(model.requires_grad_(False)) if "layers.1" not in name}
    assert found == {f"self_attn.{name}.weight" for name in ("q_proj.base_layer", "k_proj", "v_proj", "o_proj")}
    model = frozen_net()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    assert names(model) == {f"blocks.{name}.weight" for name in ("0.down", "1.down", "2.up", "2.down")}


class Attending(nn.Module):
    """torch's attention reads the weight of its `out_proj`, and never calls that layer."""

    def __init__(self, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 2)

    def forward(self, x):
        return self.attention(x, x, x)[0]


def _read_directly():
    def build():
        model = Net(width=16, block=Attending)
        model.blocks.requires_grad_(False)
        return model

    plain, model = dequantized_twin(seeded(build)), sw.shard(seeded(build), quantize="nf4")
    weight = model.blocks[0].attention.out_proj.weight
    assert torch.equal(weight, plain.blocks[0].attention.out_proj.weight)
    with pytest.raises(sw.ShardwiseError, match="cannot be edited"):
        weight.data[0].zero_()
    assert_trains_alike(model, plain, parity.one_pass)


def test_a_weight_that_is_read_directly_is_dequantized(ranks):
    ranks.run(2, _read_directly)


def _autocast_pass(model, rank, step):
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(parity.batch(rank, step)).float().square().mean()
    loss.backward()
    return loss.detach()


@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernel for rows of an odd length.
def _precisions():
    def build(**options):
        return sw.shard(seeded(lambda: frozen_net(width=64)), quantize="nf4", **options)

    def scales(model):
        return dict(sw.full_tensors(model, dtype=torch.bfloat16))["blocks.0.up.weight.absmax"]

    plain, exact = dequantized_twin(seeded(lambda: frozen_net(width=64))), scales(build())
    assert_trains_alike(build(), copy.deepcopy(plain), _autocast_pass, steps=1)
    expected = plain.bfloat16()(x := parity.batch(0).bfloat16())
    for model in (build(precision=sw.Precision(compute=torch.bfloat16)), build().bfloat16()):
        assert torch.equal(model(x), expected)
        assert exact.dtype == torch.float32 and torch.equal(scales(model), exact)
    assert torch.equal(scales(sw.unshard(model).half()), exact)


def test_autocast_mixed_precision_and_casts_round_no_scale(ranks):
    ranks.run(2, _precisions)


def _refusals(base, folder):
    with torch.device("meta"):
        empty = frozen_net()
    for model, options, message in (
        (frozen_net(), {"quantize": "int3"}, "quantize is 'nf4' or None, not 'int3'"),
        (Net(), {"quantize": "nf4"}, "this model has none. Add LoRA"),
        (sw.shard(frozen_net()), {"quantize": "nf4"}, r"blocks.0.up.weight is sharded already"),
        (empty, {"quantize": "nf4"}, "blocks.0.up.weight is on the meta device, and quantize= needs its values"),
        (frozen_net(), {"quantize": "nf4" if dist.get_rank() else None}, "Every rank must build the same model"),
    ):
        before = [(name, each.shape, each.device) for name, each in model.named_parameters()]
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.shard(model, **options)
        assert [(name, each.shape, each.device) for name, each in model.named_parameters()] == before
    model = from_files(base)
    assert f"{adapted(on_meta(base)).num_parameters():,} parameters" in sw.describe(model)
    one_pass(sw.shard(model, quantize="nf4", strategy="grads"), 0, 0)
    torch.testing.assert_close(logits(model), logits(qlora(base, "nf4")))
    with pytest.raises(sw.ShardwiseError, match="from_pretrained could not read"):
        model.get_base_model().save_pretrained(folder)


def test_refusals_leave_the_model_as_it_was(ranks, base, tmp_path):
    ranks.run(2, _refusals, base, tmp_path)
