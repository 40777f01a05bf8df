"""Checkpoints of what `shard(ignore=...)` leaves to each rank."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from shardwise.checkpoint import offline
from tests.support.parity import Net, assert_same_weights, batch, one_pass, seeded, sgd


def own_head(rank):
    """Its values, its shapes and even its names depend on the rank."""
    torch.manual_seed(rank)
    # Before a BatchNorm, the gradient of a bias is only rounding error, which Adam would magnify.
    head = nn.Sequential(nn.Linear(6, 2 + rank, bias=False), nn.BatchNorm1d(2 + rank), *[nn.PReLU()] * (2 * rank))
    head.register_buffer("own", torch.full((2,), float(rank)))
    return head


def with_head(rank):
    model = seeded(Net)
    model.head = own_head(rank)
    return model


def optimizers_of(model, rank):
    body = [parameter for name, parameter in model.named_parameters() if not name.startswith("head.")]
    return [sgd(body), torch.optim.Adam(model.head.parameters(), lr=0.01 * (rank + 1), eps=1e-3)]


def train(model, optimizers, steps):
    for step in steps:
        one_pass(model, dist.get_rank(), step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def plain_run(size, steps):
    """A model for each rank, which share all but their heads."""
    models = [with_head(rank) for rank in range(size)]
    for model in models[1:]:
        model.first, model.blocks = models[0].first, models[0].blocks
    optimizers = [optimizers_of(model, rank) for rank, model in enumerate(models)]
    body = optimizers[0][0]
    for step in range(steps):
        for rank, model in enumerate(models):
            one_pass(model, rank, step)
        for parameter in body.param_groups[0]["params"]:
            parameter.grad /= size
        for optimizer in (body, *(own for _, own in optimizers)):
            optimizer.step()
            optimizer.zero_grad()
    return models


def sharded(rank):
    model = with_head(rank)
    return sw.shard(model, ignore=model.head)


def _save(folder, options):
    rank = dist.get_rank()
    model = sharded(rank)
    optimizers = optimizers_of(model, rank)
    train(model, optimizers, range(2))
    with sw.Checkpoints(folder) as checkpoints:
        checkpoints.save(2, model, optimizers, **options)
        train(model, optimizers, [7])  # This must not reach a save in the background.
    return checkpoints.path(2)


def _resume(path):
    rank = dist.get_rank()
    model = sharded(rank)
    for tensor in model.head.state_dict().values():
        tensor.zero_()
    optimizers = optimizers_of(model, rank=5)
    with sw.Checkpoints(path.parent) as checkpoints:
        loaded = checkpoints.resume(model, optimizers)
    assert (loaded.step, loaded.missing, loaded.unexpected) == (2, [], [])
    train(model, optimizers, range(2, 4))
    with sw.gathered(model):
        torch.testing.assert_close(model.state_dict(), plain_run(dist.get_world_size(), 4)[rank].state_dict())


@pytest.mark.parametrize(
    "options", [{}, {"format": "dcp"}, {"format": "megatron"}, {"wait": False}, {"trainable_only": True}], ids=str
)
def test_each_rank_gets_its_own_back(ranks, tmp_path, options):
    path, *_ = ranks.run(3, _save, tmp_path, options)
    ranks.run(3, _resume, path)


def _load_at_another_size(path):
    model = sharded(dist.get_rank())
    with pytest.raises(sw.CheckpointError, match=r"3 saving ranks has its own head\.0\.weight.*strict=False"):
        sw.load(path, model)
    assert "head.0.weight" in sw.load(path, model, strict=False).missing
    torch.testing.assert_close(model.head[0].weight, own_head(dist.get_rank())[0].weight)
    with sw.gathered(model):
        torch.testing.assert_close(model.blocks.state_dict(), plain_run(3, 2)[0].blocks.state_dict())


def _load_without_ignore(path):
    with pytest.raises(sw.CheckpointError, match=r"its own head\.0\.weight.*same ignore="):
        sw.load(path, sw.shard(with_head(0)))


def test_what_differed_loads_in_no_other_layout(ranks, tmp_path):
    path, *_ = ranks.run(3, _save, tmp_path, {})
    ranks.run(2, _load_at_another_size, path)
    ranks.run(3, _load_without_ignore, path)
    with pytest.raises(sw.CheckpointError, match=r"its own head\.0\.weight"):
        sw.load(path, with_head(0))


def test_converting_keeps_each_ranks_own_or_refuses(ranks, tmp_path):
    path, _ = ranks.run(2, _save, tmp_path / "native", {})
    with offline.open_checkpoint(path) as opened:
        offline.verify(opened, lambda *_: None)
        offline.convert(opened, tmp_path / "dcp" / path.name, "dcp", lambda *_: None)
        for single in ("hf", "lightning"):
            with pytest.raises(sw.CheckpointError, match=r"its own head\.0\.weight.*room for one"):
                offline.convert(opened, tmp_path / single, single, lambda *_: None)
            assert not (tmp_path / single).exists()
    ranks.run(2, _resume, tmp_path / "dcp" / path.name)


def _copies(folder, saves):
    """All ranks have one batch, so their heads stay equal."""
    plain, model = seeded(Net), seeded(Net)
    sw.shard(model, ignore=model.head)
    optimizers = {each: sgd(each.parameters()) for each in (plain, model)}

    def step(each):
        one_pass(each, 0, 0)
        optimizers[each].step()
        optimizers[each].zero_grad()

    step(plain)
    if saves:
        step(model)
        sw.save(folder / "saved", model, optimizers[model])
        sw.export(folder / "exported", model)
        torch.testing.assert_close(load_file(folder / "exported/model.safetensors"), dict(plain.state_dict()))
    else:
        sw.load(folder / "saved", model, optimizers[model])
    step(plain), step(model)
    assert_same_weights(model, plain)
    torch.testing.assert_close(model(batch(0)), plain(batch(0)))


def test_what_was_equal_on_all_ranks_is_exported_and_loads_at_any_size(ranks, tmp_path):
    ranks.run(2, _copies, tmp_path, True)
    ranks.run(3, _copies, tmp_path, False)


def _frozen(folder, saves):
    model = seeded(Net)
    own = model.head.requires_grad_(False).weight.add_(dist.get_rank()).clone()
    sw.shard(model, ignore=model.head)
    if saves:
        sw.save(folder / "all", model)
        sw.save(folder / "trainable", model, trainable_only=True)
        with pytest.raises(sw.CheckpointError, match=r"head\.weight is in shard\(ignore=\.\.\.\) and differs"):
            sw.export(folder / "exported", model)
    sw.load(folder / "trainable", model)
    sw.load(folder / "all", model, trainable_only=True)
    assert torch.equal(model.head.weight, own)


def test_frozen_ones_that_differ_may_be_left_out_but_not_exported(ranks, tmp_path):
    ranks.run(2, _frozen, tmp_path, True)
    ranks.run(3, _frozen, tmp_path, False)
    assert not (tmp_path / "exported").exists()
