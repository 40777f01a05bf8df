"""`shard` of a model of which parts, or all, are sharded already."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw
from benchmarks.meters import LiveBytes
from shardwise.engine import sharded_param_of
from tests.engine.changing import check_resumes, passes, train
from tests.support.parity import STRATEGIES, Net, assert_same_weights, batch, one_pass, seeded, sgd, twins

BF16 = sw.Precision(compute=torch.bfloat16)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        torch.manual_seed(1)
        self.inner, self.value, self.tied = inner, nn.Linear(3, 6), nn.Linear(6, 3)
        self.tied.weight = inner.head.weight

    def forward(self, x):
        return self.tied(self.value(self.inner(x)))


def blocks_first(model, **options):
    for block in model.blocks:
        sw.shard(block, **options)
    return sw.shard(model, **options)


def exchanges_of_a_pass(model):
    channel = sharded_param_of(model.head.weight).flat.runtime.channel
    before = channel.exchanges
    one_pass(model, 0, 0)
    return channel.exchanges - before


def _blocks_first():
    for options in (*({"strategy": each} for each in STRATEGIES), {"recompute": True, "offload": True}):
        plain, once = twins(**options)
        model = blocks_first(seeded(Net), **options)
        assert sw.describe(model) == sw.describe(once)
        check_resumes(plain, model, train(plain, model))
    for options in ({"bucket_bytes": 1700}, {"precision": sw.Precision(residual=True)}):
        once, model = sw.shard(seeded(Net), **options), blocks_first(seeded(Net), **options)
        assert sw.describe(model) == sw.describe(once)
        assert exchanges_of_a_pass(model) == exchanges_of_a_pass(once)
        assert_same_weights(model, seeded(Net), rtol=0, atol=0)


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_the_blocks_and_then_the_root_give_the_model_of_one_call(ranks, size):
    ranks.run(size, _blocks_first)


def _tied_parts():
    def build():
        model = Net()
        model.blocks[2].up.weight = model.blocks[0].up.weight
        return model

    plain, model = seeded(build), blocks_first(seeded(build))
    assert sw.describe(model) == sw.describe(sw.shard(build()))
    train(plain, model)


def test_parts_may_share_a_weight(ranks):
    ranks.run(2, _tied_parts)


def _meta_parts():
    with torch.device("meta"):
        model = Net()
    plain = Net()
    plain.load_state_dict(sw.full_state_dict(blocks_first(model)))
    train(plain, model)


def test_a_model_on_the_meta_device_may_be_sharded_block_by_block(ranks):
    ranks.run(2, _meta_parts)


def _around_trained(make_optimizer):
    plain, model = twins()
    optimizers = train(plain, model, [make_optimizer(each.parameters()) for each in (plain, model)])
    average, start = sw.EMA(model, 0.5), sw.full_state_dict(model)
    copy, alias = model.head.bias.detach().clone(), model.head.weight.data[1:]
    passes(plain, model, 7)
    plain, model = Wrapper(plain), sw.shard(Wrapper(model))
    assert sw.describe(model).count("Mesh:") == 1 and model.tied.weight is model.inner.head.weight
    for each, optimizer in zip((plain, model), optimizers, strict=True):
        optimizer.add_param_group({"params": [*each.value.parameters(), each.tied.bias]})
        optimizer.step()
        optimizer.zero_grad()
    check_resumes(plain, model, train(plain, model, optimizers))
    assert torch.equal(copy, start["head.bias"])
    torch.testing.assert_close(torch.empty(2, 6).copy_(alias), plain.inner.head.weight.detach()[1:])
    average.update()
    with average.applied():
        expected = {name: (start[name] + value) / 2 for name, value in plain.inner.state_dict().items()}
        torch.testing.assert_close(sw.full_state_dict(model.inner), expected)


def half_on_the_host(parameters):
    return sw.AdamW(parameters, lr=0.01, offload_state=0.5)


@pytest.mark.parametrize("make_optimizer", [sgd, half_on_the_host])
def test_a_new_module_around_a_trained_one_keeps_all_its_state(ranks, make_optimizer):
    ranks.run(3, _around_trained, make_optimizer)


def _differing_options():
    model = seeded(Net)
    sw.shard(model.blocks[0], strategy="grads")
    with pytest.raises(sw.ShardwiseError, match=r"Block.*strategy='grads'.*offload=True.*ignore="):
        sw.shard(model, offload=True)
    sw.shard(model.blocks[1])
    text = sw.describe(sw.shard(model))
    assert text.count("Mesh:") == 2 and "strategy 'grads'" in text
    train(seeded(Net), model)
    assert sw.describe(sw.shard(model.blocks[2])) in text
    with pytest.raises(sw.ShardwiseError, match=r"part of a Net.*offload=True"):
        sw.shard(model.blocks[2], offload=True)

    model = seeded(Net)
    sw.shard(model.blocks[0])
    assert sw.describe(sw.shard(model, precision=BF16)) == sw.describe(sw.shard(Net(), precision=BF16))


def test_no_option_of_either_call_is_dropped(ranks):
    ranks.run(2, _differing_options)


def _again():
    plain, model = twins()
    optimizers = train(plain, model)
    shard = sharded_param_of(model.head.weight).flat.shard
    assert sw.shard(model) is model and sharded_param_of(model.head.weight).flat.shard is shard
    replicas = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    for options in ({"strategy": "none"}, {"units": nn.Linear, "offload": True}, {"mesh": replicas}, {}):
        passes(plain, model, 5)
        assert sw.describe(sw.shard(model, **options)) == sw.describe(sw.shard(Net(), **options))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        train(plain, model, optimizers, steps=1)
    masters = sw.full_state_dict(model)
    for precision in (BF16, sw.Precision(residual=True), "auto"):
        twin = sw.shard(sw.unshard(sw.shard(Net())), precision=precision)
        with sw.gathered(twin, writeback=True):
            twin.load_state_dict(masters)
        sw.shard(model, precision=precision)
        torch.testing.assert_close(sw.full_state_dict(model), masters, rtol=0, atol=0)
        torch.testing.assert_close(model(batch(0)), twin(batch(0)), rtol=0, atol=0)
    train(plain, model, optimizers)


def test_other_options_shard_a_model_again_and_the_same_change_nothing(ranks):
    ranks.run(2, _again)


def _frozen_masters():
    model = sw.shard(seeded(Net).bfloat16())
    model.blocks[0](batch(0, width=6).bfloat16()).sum().backward()
    sgd(model.parameters()).step()
    masters = sw.full_state_dict(model)
    whole = sw.full_state_dict(sw.shard(model.requires_grad_(False), recompute=True))
    assert all(torch.equal(whole[name].float(), masters[name]) for name in masters)
    assert (whole["blocks.0.up.weight"].dtype, whole["blocks.1.up.weight"].dtype) == (torch.float32, torch.bfloat16)


def test_frozen_weights_keep_their_masters_only_if_those_have_more_bits(ranks):
    ranks.run(2, _frozen_masters)


def _peak():
    model = blocks_first(Net(depth=12, width=64))
    whole = sum(parameter.numel() * 4 for parameter in model.parameters())
    with LiveBytes([]) as live:
        sw.shard(model, units=nn.Linear)
    assert live.peak < whole * (1 / dist.get_world_size() + 0.25)


def test_sharding_again_never_makes_the_model_whole(ranks):
    ranks.run(3, _peak)
