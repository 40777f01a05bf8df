"""Strategies, meshes, units and the switches of `shard`."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw
from tests.support.parity import (
    Block,
    Net,
    batch,
    check_every_strategy,
    check_training,
    one_pass,
    seeded,
)


def units_of(model):
    """The names of each unit's parameters."""
    units = {}
    for name, param in model.named_parameters():
        units.setdefault(param._spec.param.flat.gather_operation, []).append(name)
    return list(units.values())


def _with(options):
    check_every_strategy(**options)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_every_strategy_matches_one_process(ranks, size):
    ranks.run(size, _with, {})


@pytest.mark.parametrize(
    "options",
    [
        {"prefetch": False},
        {"overlap": False},
        {"lockstep": True},
        {"recompute": True},
        {"recompute": 2},
        {"broadcast": False},
        {"bucket_bytes": 1500},
        {"bucket_bytes": 1500, "recompute": True},
        {"units": []},
        {"units": nn.Linear},
        {"units": (Block, nn.Linear), "recompute": True},
        {"units": (Block, nn.Linear), "recompute": 3},
    ],
    ids=str,
)
def test_options_change_no_result(ranks, options):
    ranks.run(3, _with, options)


def _run_twice(options):
    """The units whose forward runs again in backward."""
    model, runs = nn.Sequential(nn.Embedding(7, 6), Block(), Block(), Block()), []
    for index, unit in enumerate(model):
        unit.forward = lambda x, index=index, forward=unit.forward: runs.append(index) or forward(x)
    loss = sw.shard(model, units=list(model), **options)(torch.arange(7)).sum()
    runs.clear()
    loss.backward()
    return sorted(runs)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"recompute": 0}, []),
        ({"recompute": 1}, [1]),
        ({"recompute": 2, "bucket_bytes": 10**6}, [1, 2]),
        ({"recompute": 9}, [1, 2, 3]),
        ({"recompute": True}, [0, 1, 2, 3]),
    ],
    ids=str,
)
def test_a_number_recomputes_the_first_blocks(ranks, options, expected):
    assert ranks.run(1, _run_twice, options) == [expected]


def _wrong_recompute():
    for wrong in (-1, 0.5, "2", None):
        with pytest.raises(sw.ShardwiseError, match="whole number of units"):
            sw.shard(Net(), recompute=wrong)


def test_recompute_is_a_truth_or_a_count(ranks):
    ranks.run(1, _wrong_recompute)


def _two_dimensions(names):
    check_every_strategy(mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=names))


@pytest.mark.parametrize("names", [("replicate", "shard"), ("shard", "replicate")])
def test_replicate_by_shard(ranks, names):
    ranks.run(4, _two_dimensions, names)


def _subgroup():
    group = dist.new_group([0, 2])
    if dist.get_rank() == 1:
        with pytest.raises(sw.ShardwiseError, match="not in the mesh"):
            sw.shard(Net(), mesh=group)
    else:
        check_every_strategy(mesh=group, members=[0, 2])


def test_a_subgroup_needs_no_other_rank(ranks):
    ranks.run(3, _subgroup)


def _units():
    root = ["first.weight", "first.bias", "head.weight", "head.bias"]
    found = units_of(sw.shard(Net()))
    assert found[0] == root and [len(names) for names in found[1:]] == [6, 6, 6]
    assert [len(names) for names in units_of(sw.shard(Net(depth=5), bucket_bytes=1500))] == [4, 12, 12, 6]
    model = Net()
    assert [len(names) for names in units_of(sw.shard(model, units=[model.blocks[1]]))] == [16, 6]
    assert len(units_of(sw.shard(Net(), units=lambda module: isinstance(module, nn.LayerNorm)))) == 4
    with pytest.raises(sw.ShardwiseError, match="Conv1d, which is not in the model"):
        sw.shard(Net(), units=nn.Conv1d)


def test_units_are_found_or_named(ranks):
    ranks.run(2, _units)


def _in_place():
    model = Net()
    model.scale = nn.Parameter(torch.tensor(2.0))
    model.first.weight.note = "kept"
    before = dict(model.named_parameters())
    shapes = {name: param.shape for name, param in before.items()}
    assert sw.shard(model) is model and type(model) is Net
    assert all(param is before[name] and param.shape == shapes[name] for name, param in model.named_parameters())
    assert model.first.weight.note == "kept"
    return sum(sw.local(param).numel() for param in model.parameters())


def test_parameters_keep_their_identity_and_are_held_once(ranks):
    held = ranks.run(3, _in_place)
    assert sum(held) == sum(param.numel() for param in Net().parameters()) + 1
    assert max(held) - min(held) < 12


def _broadcast():
    def build():
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))

    torch.manual_seed(dist.get_rank())
    model = build()
    model[1].running_mean.fill_(dist.get_rank() + 1)
    sw.shard(model)
    assert model[1].running_mean.eq(1).all()
    assert torch.equal(sw.full_state_dict(model)["0.weight"], seeded(build)[0].weight)


def test_every_rank_starts_from_rank_0(ranks):
    ranks.run(3, _broadcast)


def _accumulate(model, rank, step):
    for microbatch in range(3):
        one_pass(model, rank, 10 * step + microbatch)


def _accumulate_unsynced(model, rank, step):
    with sw.no_sync(model):
        _accumulate(model, rank, step)
    if step != 1:  # Gradients that no later backward takes along are reduced when they are needed.
        model(batch(rank), path=[1]).sum().backward()


@pytest.mark.parametrize("work", [_accumulate, _accumulate_unsynced])
@pytest.mark.parametrize("lockstep", [False, True])
def test_accumulation(ranks, work, lockstep):
    ranks.run(2, _with, {"work": work, "lockstep": lockstep})


def _whole_gradients_kept():
    model = sw.shard(Net())
    flats = {param._spec.param.flat for param in model.parameters()}
    one_pass(model, 0, 0)
    assert not any(flat.runtime.has_grad_bucket(flat) for flat in flats)
    with sw.no_sync(model):
        one_pass(model, 0, 0)
    assert all(flat.runtime.has_grad_bucket(flat) for flat in flats)


def test_accumulation_keeps_gradients_sharded_unless_asked(ranks):
    ranks.run(2, _whole_gradients_kept)


def _compiled(when):
    torch._dynamo.reset()
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def build():
        model = Net(depth=10)
        for index, block in enumerate(model.blocks):
            if when == "before":
                block.compile(backend=counting, fullgraph=True)
            elif when == "wrapped":
                model.blocks[index] = torch.compile(block, backend=counting, fullgraph=True)
        return model

    compiled = {}

    def work(model, rank, step):
        if model not in compiled:
            compiled[model] = torch.compile(model, backend=counting) if when == "whole" else model
            for block in model.blocks if when == "after" else ():
                block.compile(backend=counting, fullgraph=True)
        one_pass(compiled[model], rank, step)

    check_training(build, work)
    check_training(build, work, strategy="grads", recompute=True, precision=sw.Precision(compute=torch.float32))
    return len(graphs)


@pytest.mark.parametrize("when", ["before", "after", "wrapped", "whole"])
def test_compiled_blocks_share_their_graph(ranks, when):
    assert all(0 < graphs <= 6 for graphs in ranks.run(2, _compiled, when))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        torch._dynamo.graph_break()
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class DoublingBlock(Block):
    def forward(self, x):
        return Doubling.apply(super().forward(x))


def _compiled_with_a_break():
    def build():
        model = Net(depth=1, block=DoublingBlock)
        model.blocks[0].compile(backend="eager")
        return model

    check_training(build, steps=1)


def test_a_custom_function_may_break_the_graph(ranks):
    ranks.run(1, _compiled_with_a_break)
