"""A run that is saved and loaded carries on as one plain process would."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw
from tests.checkpoint.training import (
    OPTIMIZERS,
    assert_identical,
    batch,
    build,
    loaded_plain,
    local_state,
    rank,
    train,
    trained,
)

STRATEGIES = ["full", "grads", "optimizer", "none"]


def _resume_beside_uninterrupted(path, **options):
    runs = []
    for seed in (0, 1):
        model, optimizer = build(seed, **options)
        runs.append((model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)))
    (model, optimizer, scheduler), (other, other_optimizer, other_scheduler) = runs
    train(model, optimizer, range(3), scheduler)
    sw.save(path, model, optimizer, state={"scheduler": scheduler})
    train(model, optimizer, range(3, 6), scheduler)

    train(other, other_optimizer, [50], other_scheduler)  # Leaves state and compute copies that the load must replace.
    result = sw.load(path, other, other_optimizer, state={"scheduler": other_scheduler})
    assert result.missing == result.unexpected == []
    train(other, other_optimizer, range(3, 6), other_scheduler)
    assert_identical(local_state(other, other_optimizer), local_state(model, optimizer))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_resumed_run_is_bit_identical(ranks, tmp_path, strategy, dtype):
    ranks.run(3, _resume_beside_uninterrupted, tmp_path, sharding={"strategy": strategy}, dtype=dtype)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_any_element_wise_optimizer_resumes(ranks, tmp_path, optimizer):
    _resume_beside_uninterrupted(tmp_path / "plain", optimizer=optimizer)
    ranks.run(2, _resume_beside_uninterrupted, tmp_path / "sharded", sharding={}, optimizer=optimizer)


def _with_mesh(sharding):
    if "mesh" not in sharding:
        return sharding
    return sharding | {"mesh": init_device_mesh("cpu", sharding["mesh"], mesh_dim_names=("replicate", "shard"))}


def _load_save_train(source, copy, sharding):
    model, optimizer = build(7, sharding=_with_mesh(sharding))
    sw.load(source, model, optimizer)
    sw.save(copy, model, optimizer)
    train(model, optimizer, range(2, 4))
    return sw.full_state_dict(model)


def test_state_passes_unchanged_through_every_layout(ranks, tmp_path):
    model, optimizer = trained(2)
    sw.save(tmp_path / "0", model, optimizer)
    saved = local_state(model, optimizer)
    train(model, optimizer, range(2, 4))
    layouts = [
        (3, {}),
        (2, {"strategy": "optimizer", "units": [torch.nn.Linear]}),
        (5, {"strategy": "grads"}),
        (4, {"mesh": (2, 2)}),
        (2, {"strategy": "none"}),
        (1, {}),
    ]
    for index, (size, sharding) in enumerate(layouts):
        source, copy = tmp_path / str(index), tmp_path / str(index + 1)
        for weights in ranks.run(size, _load_save_train, source, copy, sharding):
            torch.testing.assert_close(dict(weights), dict(model.state_dict()))
        assert_identical(loaded_plain(copy), saved)


def _change_precision(source, copy):
    model, optimizer = build(7, sharding={}, dtype=torch.bfloat16)
    sw.load(source, model, optimizer)
    sw.save(copy, model, optimizer)


def test_a_bf16_model_keeps_the_fp32_master(ranks, tmp_path):
    model, optimizer = trained()
    sw.save(tmp_path / "fp32", model, optimizer)
    ranks.run(2, _change_precision, tmp_path / "fp32", tmp_path / "bf16")
    expected = local_state(model, optimizer)
    expected[0]["frozen"] = expected[0]["frozen"].bfloat16().float()
    assert_identical(loaded_plain(tmp_path / "bf16"), expected)

    rounded = {name: value.bfloat16() if value.ndim else value for name, value in expected[0].items()}
    actual, _ = loaded_plain(tmp_path / "bf16", dtype=torch.bfloat16)
    assert all(torch.equal(actual[name], value) for name, value in rounded.items() if value.ndim)


def _resume_frozen(path):
    model, optimizer = trained(sharding={}, dtype=torch.bfloat16)
    sw.save(path, model, optimizer)
    frozen, its_optimizer = build(7, dtype=torch.bfloat16)
    sw.load(path, sw.shard(frozen.requires_grad_(False)), its_optimizer)
    actual, expected = (dict(sw.full_tensors(each, dtype=torch.float32)) for each in (frozen, model))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_weight_that_is_frozen_from_the_start_gets_its_master_back(ranks, tmp_path):
    ranks.run(2, _resume_frozen, tmp_path)


def _load_weights_under_a_live_optimizer(path, strategy):
    model, optimizer = trained(1, seed=3, sharding={"strategy": strategy}, dtype=torch.bfloat16)
    model(batch(0))
    sw.load(path, model)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    loss = model(batch(1))
    loss.backward()
    optimizer.step()
    return loss.item(), sw.full_state_dict(model, rank0_only=False)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_stale_copy_overwrites_loaded_weights(ranks, tmp_path, strategy):
    model, _ = build(dtype=torch.bfloat16)
    sw.save(tmp_path, model)
    expected = model(batch(1)).item()
    for loss, weights in ranks.run(3, _load_weights_under_a_live_optimizer, tmp_path, strategy):
        assert loss == expected
        torch.testing.assert_close(dict(weights), dict(model.state_dict()), rtol=0, atol=0, check_dtype=False)


def _freeze_save_thaw(path, sharding, dtype):
    def run(interrupted):
        model, optimizer = trained(2, sharding=sharding, dtype=dtype)
        model.blocks[0].requires_grad_(False)
        train(model, optimizer, [2])
        if interrupted:
            sw.save(path, model, optimizer)
            model, optimizer = trained(1, seed=5, sharding=sharding, dtype=dtype)
            model.blocks[0].requires_grad_(False)
            sw.load(path, model, optimizer)
        assert model.unused not in optimizer.state
        assert optimizer.state[model.blocks[0].up.weight]["step"] == 2
        model.blocks[0].requires_grad_(True)
        train(model, optimizer, [3, 4])
        return local_state(model, optimizer)

    assert_identical(run(True), run(False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_state_of_parameters_frozen_since_is_kept(ranks, tmp_path, dtype):
    _freeze_save_thaw(tmp_path / "plain", None, dtype)
    ranks.run(2, _freeze_save_thaw, tmp_path / "sharded", {}, dtype)


def _load_before_any_step(path):
    model, optimizer = build(sharding={})
    sw.save(path, model, optimizer)
    saved = local_state(model, optimizer)
    train(model, optimizer, range(2))
    sw.load(path, model, optimizer)
    assert not optimizer.state
    assert_identical(local_state(model, optimizer), saved)


def test_state_that_did_not_exist_yet_is_cleared(ranks, tmp_path):
    ranks.run(2, _load_before_any_step, tmp_path)


def _shard_and_save(path):
    model, optimizer = trained()
    sw.save(path, sw.shard(model), optimizer)


def test_state_from_before_sharding_is_saved(ranks, tmp_path):
    ranks.run(3, _shard_and_save, tmp_path)
    assert_identical(loaded_plain(tmp_path), local_state(*trained()))


def _drop_state_of_empty_ranges(path):
    model, optimizer = trained(sharding={})
    sw.save(path / "all", model, optimizer)
    empty = [param for param in optimizer.state if sw.local(param).numel() == 0]
    for param in empty:
        del optimizer.state[param]
    sw.save(path / "some", model, optimizer)
    if rank() == 1:
        optimizer.state.clear()
    with pytest.raises(sw.CheckpointError, match=r"ranks hold \d+ of the \d+ elements of optimizer/"):
        sw.save(path / "gap", model, optimizer)
    return len(empty)


def test_a_rank_needs_state_only_for_what_it_holds(ranks, tmp_path):
    assert all(ranks.run(3, _drop_state_of_empty_ranges, tmp_path))
    assert_identical(loaded_plain(tmp_path / "some"), loaded_plain(tmp_path / "all"))


def _several_of_everything(path, sharding, seed):
    (first, _), (second, _) = build(seed, sharding=sharding), build(seed + 1, sharding=sharding, width=4)
    critic, critic_optimizer = build(seed + 2, sharding=sharding, depth=1)
    plain, plain_optimizer = build(seed + 3, optimizer="sgd")
    both = torch.optim.Adam([*first.parameters(), *second.blocks.parameters()])
    rest = torch.optim.SGD(second.embed.parameters(), lr=0.1, momentum=0.5)
    arguments = path, [first, second], (both, rest)
    state = {"critic": critic, "critic_optimizer": critic_optimizer, "plain": plain, "its": plain_optimizer}

    def step(index):
        (first(batch(index)) + second(batch(index))).backward()
        for optimizer in (both, rest):
            optimizer.step()
            optimizer.zero_grad()
        train(critic, critic_optimizer, [index])
        train(plain, plain_optimizer, [index])

    if seed:
        sw.load(*arguments, state=state)
    else:
        step(0)
        sw.save(*arguments, state=state)
    step(1)
    whole = sw.full_state_dict if sharding is not None else lambda model: model.state_dict()
    return [dict(weights) for weights in (*map(whole, (first, second, critic)), plain.state_dict())]


def test_several_models_and_optimizers_go_in_one_commit(ranks, tmp_path):
    expected = _several_of_everything(tmp_path / "oracle", None, 0)
    ranks.run(2, _several_of_everything, tmp_path / "run", {}, 0)
    torch.testing.assert_close(_several_of_everything(tmp_path / "run", None, 10), expected)
    for weights in ranks.run(3, _several_of_everything, tmp_path / "run", {}, 10):
        torch.testing.assert_close(weights, expected)


def _of_unlike_parts(seed, sharded):
    parts = [build(seed, sharding=sharding if sharded else None)[0] for sharding in ({}, {"strategy": "none"}, None)]
    model = torch.nn.ModuleList(parts)
    optimizer = torch.optim.AdamW(model.parameters())
    sum(part(batch(0)) for part in parts).backward()
    optimizer.step()
    return model, optimizer


def _resume_unlike_parts(path, wait):
    saved, resumed = _of_unlike_parts(0, True), _of_unlike_parts(1, True)
    sw.save(path, *saved, wait=wait)
    sw.load(path, *resumed)
    assert_identical(local_state(*resumed), local_state(*saved))


@pytest.mark.parametrize("wait", [True, False])
def test_a_model_may_have_plain_parts_and_parts_sharded_otherwise(ranks, tmp_path, wait):
    ranks.run(2, _resume_unlike_parts, tmp_path, wait)
    plain = _of_unlike_parts(1, False)
    sw.load(tmp_path, *plain)
    torch.testing.assert_close(local_state(*plain)[0], local_state(*_of_unlike_parts(0, False))[0])


def _mixed_precision(path):
    sharding = {"precision": sw.Precision(compute=torch.bfloat16, buffer=torch.bfloat16)}
    _resume_beside_uninterrupted(path / "resumed", sharding=sharding)
    model, optimizer = trained(sharding=sharding)
    sw.save(path / "mixed", model, optimizer)
    return sw.full_state_dict(model)


def test_fp32_weights_that_compute_in_bf16_resume_and_load_unrounded(ranks, tmp_path):
    weights, (model, _) = ranks.run(2, _mixed_precision, tmp_path)[0], build(1)
    sw.load(tmp_path / "mixed", model)
    torch.testing.assert_close(dict(model.state_dict()), dict(weights), rtol=0, atol=0)
    assert not torch.equal(model.embed.weight, model.embed.weight.bfloat16().float())


def _save_on_some_ranks(path):
    group = dist.new_group([1, 2])
    if rank() > 0:
        sw.save(path, *trained(sharding={"mesh": group}), per_rank=rank(), extra=rank())


def test_rank_0_is_the_meshs(ranks, tmp_path):
    ranks.run(3, _save_on_some_ranks, tmp_path)
    model, _ = build(1)
    result = sw.load(tmp_path, model)
    assert (result.extra, result.per_rank) == (1, [1, 2])
    torch.testing.assert_close(model.state_dict(), trained()[0].state_dict())


def _save_and_load_a_plain_model(path):
    model, optimizer = trained()
    for _ in range(5):
        sw.save(path / "by_all", model, optimizer)
        assert_identical(loaded_plain(path / "by_all"), local_state(model, optimizer))
    if rank() == 1:
        sw.save(path / "by_one", model, optimizer)


def test_a_plain_model_is_saved_by_any_or_all_ranks(ranks, tmp_path):
    ranks.run(3, _save_and_load_a_plain_model, tmp_path)
    assert_identical(loaded_plain(tmp_path / "by_one"), loaded_plain(tmp_path / "by_all"))
    assert len(list((tmp_path / "by_all").iterdir())) == 3
