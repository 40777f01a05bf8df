"""Models that bitsandbytes or torchao has quantized, against the same model in one plain process."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from tests.quantization.support import LOADED, TORCHAO, adapted, assert_trains_alike, load, logits, qlora, slow
from tests.support.parity import STRATEGIES, Net, batch, seeded

KINDS = (*LOADED, *TORCHAO)


def _trains(base, kind, strategies):
    for strategy in strategies:
        model, plain = sw.shard(qlora(base, kind), strategy=strategy), qlora(base, kind)
        # LLM.int8() rounds its inputs, which would magnify the last bit of an update.
        torch.testing.assert_close(logits(model), logits(plain))
        assert_trains_alike(model.train(), plain.train())


@pytest.mark.parametrize("kind", ["double", "fp4-as-floats", "int8", "Float8WeightOnlyConfig"])
def test_losses_and_gradients_are_one_processs(ranks, base, kind):
    ranks.run(2, _trains, base, kind, ["full", STRATEGIES[1 + KINDS.index(kind) % 3]])


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_at_every_size_and_with_every_strategy(ranks, base, kind, size):
    ranks.run(size, _trains, base, kind, STRATEGIES)


def _prepared(base, kind, reentrant):
    from peft import prepare_model_for_kbit_training

    def build():
        model = load(base, kind, dtype=torch.bfloat16)
        options = {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
        return adapted(prepare_model_for_kbit_training(model, **options), bias="lora_only")

    assert_trains_alike(sw.shard(build()), build())


@pytest.mark.parametrize(("kind", "reentrant"), [("double", True), ("int8", False)])
def test_prepared_for_kbit_training_and_with_trained_biases(ranks, base, kind, reentrant):
    ranks.run(2, _prepared, base, kind, reentrant)


def _with_options(base):
    for options in ({"offload": True}, {"recompute": True}, {"units": nn.Linear}, {"keep_bytes": 20_000}):
        assert_trains_alike(sw.shard(qlora(base, "double"), **options), qlora(base, "double"), steps=1)
    assert_trains_alike(sw.shard(qlora(base, "double", use_dora=True)), qlora(base, "double", use_dora=True))
    late = adapted(sw.shard(load(base, "double").requires_grad_(False)))
    assert_trains_alike(late, qlora(base, "double"))


@pytest.mark.slow
def test_offload_recomputation_dora_and_an_adapter_that_comes_later(ranks, base):
    ranks.run(2, _with_options, base)


def _comes_back(base, kind):
    plain, model = load(base, kind).requires_grad_(False), load(base, kind).requires_grad_(False)
    expected, classes = logits(plain), [type(each) for each in (*plain.modules(), *plain.parameters())]
    logits(model)  # Linear8bitLt then has its scales in its state.
    parameters = list(model.parameters())
    sw.shard(model)
    with sw.gathered(model):
        assert torch.equal(logits(model), expected)
    with torch.inference_mode():
        assert torch.equal(logits(model), expected)
    assert torch.equal(logits(copy.deepcopy(model)), expected)
    if kind in LOADED:  # torchao's layers cannot be unpickled, sharded or not.
        assert torch.equal(logits(pickle.loads(pickle.dumps(model))), expected)
    sw.unshard(model)
    assert [type(each) for each in (*model.modules(), *model.parameters())] == classes
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("kind", ["fp4-as-floats", "int8", "NF4Tensor", *slow("nf4", "double", *TORCHAO[:3])])
def test_gathered_copied_and_unsharded(ranks, base, kind):
    ranks.run(2, _comes_back, base, kind)


def _saved_as_loaded(base, kind, folder):
    model = sw.shard(load(base, kind).requires_grad_(False))
    state, expected = sw.full_state_dict(model), load(base, kind).state_dict()
    assert {key for key in state if not key.endswith("nested_offset")} == expected.keys()
    for given in (state, expected):
        for value in model.state_dict().values():
            value.zero_()
        assert not any(model.load_state_dict(given))
        torch.testing.assert_close(sw.full_state_dict(model), state, rtol=0, atol=0)
    with pytest.raises(sw.ShardwiseError, match=r"cannot be loaded from torch\.float32"):
        model.load_state_dict(load(base).state_dict(), strict=False)
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    sw.join(model)
    assert torch.equal(logits(load(folder)), logits(model))


@pytest.mark.parametrize("kind", ["double", *slow("fp4-as-floats", "int8")])
def test_save_pretrained_writes_what_bitsandbytes_loads(ranks, base, kind, tmp_path):
    ranks.run(2, _saved_as_loaded, base, kind, tmp_path)


def _int4_and_tied():
    from torchao import quantization
    from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

    def int4():
        model = nn.Sequential(nn.Linear(5, 256), nn.Linear(256, 256), nn.ReLU(inplace=True))
        quantization.quantize_(model[1], PrototypeInt4WeightOnlyConfig())
        return model

    def tied():
        model = nn.Sequential(nn.Embedding(11, 64), nn.Linear(64, 64), nn.Linear(64, 11))
        quantization.quantize_(model[2], quantization.IntxWeightOnlyConfig())
        model[0].weight = model[2].weight
        return model

    for build, x in ((int4, batch(0)), (tied, torch.tensor([1, 2]))):
        model, expected = sw.shard(seeded(build)), seeded(build)(x)
        assert torch.equal(model(x), expected)
        model(x).sum().backward()
        assert torch.equal(sw.unshard(model)(x), expected)
    assert model[0].weight is model[2].weight


def test_an_opaque_int4_layout_and_a_tied_embedding(ranks):
    ranks.run(2, _int4_and_tied)


def four_bit_net(seed):
    import bitsandbytes as bnb

    torch.manual_seed(seed)
    model = Net(width=64)
    for block in model.blocks:
        block.up, block.down = bnb.nn.LinearNF4(64, 128), bnb.nn.LinearNF4(128, 64)
    return model


def _from_rank_0():
    import bitsandbytes as bnb
    from accelerate.hooks import ModelHook, add_hook_to_module

    model = four_bit_net(dist.get_rank()).to("cpu")
    add_hook_to_module(model.blocks[0].up, ModelHook())  # As a device_map may. It keeps bitsandbytes' forward.
    sw.shard(model)
    assert torch.equal(model(batch(0)), four_bit_net(0).to("cpu")(batch(0)))

    model, plain = four_bit_net(0).to("cpu"), four_bit_net(0).to("cpu")
    for each in (model, plain):  # What an evaluation does on a CPU with AVX512-BF16.
        weight = each.blocks[0].up.weight
        weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    plain.state_dict()  # It undoes that.
    for block in model.blocks:
        block.up.support_avx512bf16_for_cpu = True
    with torch.no_grad():
        assert torch.equal(sw.shard(model).eval()(batch(0)), plain(batch(0)))


def test_all_of_a_weight_is_rank_0s_and_none_is_repacked_for_the_cpu(ranks):
    ranks.run(2, _from_rank_0)


def _refusals(base, folder):
    from torchao import quantization

    with pytest.raises(sw.ShardwiseError, match=r"a Params4bit, is quantized.*once a move to their device"):
        sw.shard(four_bit_net(0))
    quantization.quantize_((model := seeded(Net)).blocks, quantization.Int8DynamicActivationInt8WeightConfig())
    with pytest.raises(sw.ShardwiseError, match="no gradient passes through"):
        sw.shard(model)

    model = qlora(base, "double")
    with pytest.raises(sw.ShardwiseError, match="weights= is for a model on the meta device"):
        sw.shard(model, weights=base)
    assert type(model.model.model.layers[0].mlp.up_proj.weight).__name__ == "Params4bit"

    for kind in ("double", "int8", "Int8WeightOnlyConfig"):
        model = sw.shard(qlora(base, kind))
        before = logits(model)
        with pytest.raises(sw.ShardwiseError, match="cannot be edited, replaced or merged into"):
            model.merge_adapter()
        assert torch.equal(logits(model), before)
    with pytest.raises(sw.ShardwiseError, match="from_pretrained could not read"):
        model.get_base_model().save_pretrained(folder)


def test_refusals_leave_the_model_as_it_was(ranks, base, tmp_path):
    ranks.run(2, _refusals, base, tmp_path)
