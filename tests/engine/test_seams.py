"""`ignore=`, `describe`, and the profiler's labels."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from tests.support.parity import Net, assert_same_weights, batch, check_training, one_pass, seeded, sgd


def per_rank_head(rank):
    model = seeded(Net)
    model.head.weight.data += rank
    model.blocks[1].up.bias.data -= rank
    return model


def own_parameters(model):
    return [*model.head.parameters(), model.blocks[1].up.bias]


def _ignored(strategy):
    """The oracle is a model for each rank, with their other parameters tied."""
    rank, size = dist.get_rank(), dist.get_world_size()
    oracles, model = [per_rank_head(each) for each in range(size)], per_rank_head(rank)
    own = {name for name, p in model.named_parameters() if any(p is each for each in own_parameters(model))}
    for other in oracles[1:]:
        for name, parameter in oracles[0].named_parameters():
            if name not in own:
                owner, _, attribute = name.rpartition(".")
                setattr(other.get_submodule(owner), attribute, parameter)
    everything = nn.ModuleList(oracles)
    sw.shard(model, ignore=[model.head, model.blocks[1].up.bias], strategy=strategy)
    assert all(type(parameter) is nn.Parameter for parameter in own_parameters(model))
    optimizers = sgd(everything.parameters()), sgd(model.parameters())
    for step in range(3):
        for each in range(size):
            one_pass(oracles[each], each, step)
        for name, parameter in oracles[0].named_parameters():
            parameter.grad /= 1 if name in own else size
        one_pass(model, rank, step)
        torch.testing.assert_close(
            sw.clip_grad_norm_(model, 1.0), nn.utils.clip_grad_norm_(everything.parameters(), 1.0)
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model(batch(0)), oracles[rank](batch(0)))
    assert_same_weights(model, oracles[0])

    one_pass(model, rank, 0)
    with pytest.raises(sw.ShardwiseError, match=r"ignore=.*shardwise\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizers[1].step()


@pytest.mark.parametrize("strategy", ["full", "optimizer", "none"])
def test_ignored_parameters_are_each_ranks_own(ranks, strategy):
    ranks.run(2, _ignored, strategy)


def _ignored_copies():
    plain, model = seeded(Net), seeded(Net)
    sw.shard(model, ignore=model.head)
    for each in (plain, model):
        one_pass(each, 0, 0)
    torch.testing.assert_close(sw.clip_grad_norm_(model, 1.0), nn.utils.clip_grad_norm_(plain.parameters(), 1.0))


def test_ignored_gradients_that_are_equal_on_all_ranks_count_once(ranks):
    ranks.run(2, _ignored_copies)


def _ignored_and_sharded_apart():
    shard = sw.shard

    def head_first(model, **options):
        return shard(model, ignore=[shard(model.head, strategy="none")], **options)

    def head_last(model, **options):
        shard(model, ignore=[model.head], **options)
        shard(model.head, strategy="grads")
        return model

    for order in (head_first, head_last):
        with mock.patch.object(sw, "shard", order):
            check_training()


def test_an_ignored_module_may_be_sharded_by_itself(ranks):
    ranks.run(2, _ignored_and_sharded_apart)


def _bad_ignore():
    model = Net()
    with torch.device("meta"):
        empty = Net()
    for each, ignore, cause in (
        (model, ["head"], "not 'head'"),
        (model, "head", "not 'head'"),
        (model, [nn.Linear(1, 1)], "a Linear that is not in the model"),
        (empty, [empty.head], r"head\.weight is ignored.*meta"),
        (model, [model.head] if dist.get_rank() else [], "Every rank must"),
    ):
        with pytest.raises(sw.ShardwiseError, match=cause):
            sw.shard(each, ignore=ignore)
    assert sw.describe(sw.shard(model, ignore=model)) == "Not sharded."


def test_a_bad_ignore_is_refused(ranks):
    ranks.run(2, _bad_ignore)


def _describe():
    model = Net(depth=2).bfloat16()
    model.blocks[0].requires_grad_(False)
    sw.shard(model, ignore=[model.head])
    text = sw.describe(model) if dist.get_rank() == 1 else None
    dist.barrier()
    return text


def test_describe_needs_no_other_rank(ranks):
    assert ranks.run(2, _describe)[1].splitlines() == [
        "Net: 410 parameters, strategy 'full'",
        "Mesh: 1 replicate x 2 shard. This is replica 0, shard 1.",
        "Computes on cpu. Shards, gradients and optimizer state are on cpu.",
        "0 of 3 units stay gathered, and 0 reduces wait for a step's last backward.",
        "Unit                  Parameters  Trainable    Master   Compute   Reduce  Gradient  Shard bytes",
        "the model's own unit          36         36   float32  bfloat16  float32   float32           72",
        "blocks.0                     187          0  bfloat16  bfloat16        -         -          188",
        "blocks.1                     187        187   float32  bfloat16  float32   float32          376",
        "Ignored: head.weight, head.bias",
    ]


def _labels():
    model = sw.shard(Net(depth=2))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        one_pass(model, 0, 0)
        sgd(model.parameters()).step()
    names = {event.name for event in profile.events()}
    for phase in ("gather", "wait for gather", "reduce", "wait for reduce"):
        assert {f"shardwise::{phase} (blocks.{index})" for index in range(2)} <= names
    assert any(name.startswith("shardwise::update (") and "blocks.1" in name for name in names)


def test_the_profiler_shows_each_phase_with_its_unit(ranks):
    ranks.run(2, _labels)
