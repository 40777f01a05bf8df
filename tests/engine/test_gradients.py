"""Weighting, clipping, loss scaling and optimizers."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from tests.engine.test_divergence import uneven_microbatches
from tests.engine.test_models import fail_in_backward
from tests.support.parity import (
    STRATEGIES,
    Net,
    assert_same_weights,
    average_gradients,
    batch,
    check_training,
    one_pass,
    seeded,
    sgd,
    twins,
)


def after_backward(work=one_pass, build=Net, step=0, **options):
    plain, model = twins(build, **options)
    for rank in range(dist.get_world_size()):
        work(plain, rank, step)
    average_gradients(plain, dist.get_world_size())
    work(model, dist.get_rank(), step)
    return plain, model


def assert_same_step(plain, model, optimizer=sgd):
    optimizer(plain.parameters()).step()
    optimizer(model.parameters()).step()
    assert_same_weights(model, plain)


def _unequal_counts(strategy):
    plain, model = twins(strategy=strategy)
    shares = [[batch(rank, part, rows=1 + 3 * part + rank) for part in range(rank)] for rank in range(3)]
    everything = torch.cat([rows for share in shares for rows in share])
    plain(everything).square().sum(1).mean().backward()
    for rows in shares[dist.get_rank()]:
        model(rows).square().sum().backward()
    assert sw.normalize_grads_(model, torch.tensor(sum(map(len, shares[dist.get_rank()])))) == len(everything)
    assert_same_step(plain, model)

    model.zero_grad()
    model(batch(0)[:0]).sum().backward()
    assert sw.normalize_grads_(model, 0) == 0
    assert sw.clip_grad_norm_(model, 1.0) == 0
    with pytest.raises(sw.ShardwiseError, match="count must be"):
        sw.normalize_grads_(model, 1 - dist.get_rank())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_normalizing_weights_unequal_counts(ranks, strategy):
    ranks.run(3, _unequal_counts, strategy)


def _clipping(strategy):
    clippers = [
        sw.clip_grad_norm_,
        lambda model, *args: nn.utils.clip_grad_norm_(model.parameters(), *args),
        lambda model, *args: nn.utils.clip_grad_norm_(model.parameters(), *args, foreach=False),
    ]
    for clip in clippers:
        for order in (2.0, 1.0, math.inf):
            plain, model = after_backward(uneven_microbatches, strategy=strategy)  # Rank 0 has no microbatch.
            norm = clip(model, 0.1, order)
            assert type(norm) is torch.Tensor
            torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.1, order))
            assert_same_step(plain, model)
    plain, model = after_backward(uneven_microbatches, strategy=strategy)
    for each in (plain, model):
        nn.utils.clip_grad_value_(each.parameters(), 0.05)
    assert_same_step(plain, model)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_way_to_clip_is_global(ranks, strategy):
    ranks.run(3, _clipping, strategy)


def _hand_written_loop():
    plain, model = after_backward()
    for measure in (
        lambda grads: sum(grad.data.norm(2).item() ** 2 for grad in grads),
        lambda grads: torch.cat([grad.flatten() for grad in grads]).norm(),
        lambda grads: torch.stack([grad.abs().max() + grad.mean() + (grad**2).sum() for grad in grads]),
        lambda grads: [torch.isfinite(grad).all().item() for grad in grads],
    ):
        torch.testing.assert_close(*(measure([p.grad for p in each.parameters()]) for each in (model, plain)))
    for each in (plain, model):
        with torch.no_grad():
            for param in each.parameters():
                param.grad = param.grad / 2
                param -= 0.1 * param.grad
                param.data = param.data.clamp(-0.3, 0.3)
    assert_same_weights(model, plain)
    torch.testing.assert_close(model(batch(0)), plain(batch(0)))


def test_hand_written_norms_and_updates_are_right(ranks):
    ranks.run(3, _hand_written_loop)


def _scaler(strategy, optimizer):
    plain, model = twins(strategy=strategy)
    scales = []
    for each, members in ((plain, range(3)), (model, [dist.get_rank()])):
        scaler, stepper = torch.amp.GradScaler("cpu", 1024.0), optimizer(each.parameters())
        for step in range(3):
            for rank in members:
                # One element overflows, on one rank, and lands in one shard.
                spike = torch.tensor([1.0, 1.0, math.inf if (step, rank) == (1, 2) else 1.0])
                with each.head.bias.register_hook(lambda grad, spike=spike: grad * spike):
                    scaler.scale(each(batch(rank, step)).square().mean() / len(members)).backward()
            scaler.step(stepper)
            scaler.update()
            stepper.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == [512, 512]
    assert_same_weights(model, plain)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("optimizer", [sgd, sw.AdamW])
def test_all_ranks_skip_an_overflow(ranks, strategy, optimizer):
    ranks.run(3, _scaler, strategy, optimizer)


def _optimizer(name, options):
    def grouped(params):
        params = list(params)
        groups = [
            {"params": [p for p in params if p.ndim >= 2]},
            {"params": [p for p in params if p.ndim < 2], "lr": 0.02},
        ]
        optimizer = getattr(torch.optim, name)(groups, lr=0.01, **options)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        optimizer.register_step_post_hook(lambda *_: schedule.step())
        return optimizer

    check_training(optimizer=grouped)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    "name", ["ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]
)
def test_stock_optimizers(ranks, name, foreach):
    ranks.run(3, _optimizer, name, {"foreach": foreach})


@pytest.mark.parametrize("name", ["Adagrad", "Adam", "AdamW", "SGD"])
def test_fused_optimizers(ranks, name):
    ranks.run(3, _optimizer, name, {"fused": True})


def _our_adamw():
    def either(params):
        params = list(params)
        kind = torch.optim.AdamW if type(params[0]) is nn.Parameter else sw.AdamW
        return kind(params, 0.01, (0.8, 0.9), weight_decay=0.1, amsgrad=True)

    check_training(optimizer=either)
    for nothing in ([], sw.shard(Net().requires_grad_(False)).parameters()):
        sw.AdamW(nothing).step()


def test_adamw_gives_torchs_results(ranks):
    ranks.run(3, _our_adamw)


def _made_before_shard():
    plain, model = seeded(Net), seeded(Net)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01) for each in (plain, model)]
    for step in range(4):
        for each, optimizer in zip((plain, model), optimizers, strict=True):
            optimizer.zero_grad(set_to_none=False)
            if step == 3:
                optimizer.step(partial(one_pass, each, 0, step))
                continue
            one_pass(each, 0, step)
            if step == 1 and each is model:
                sw.shard(model)
            optimizer.step()
    assert_same_weights(model, plain)


def test_state_and_gradients_from_before_shard_are_kept(ranks):
    ranks.run(3, _made_before_shard)


def _whole_matrix_optimizers():
    _, model = after_backward()
    before = sw.full_state_dict(model)
    matrices = [param for param in model.parameters() if param.ndim == 2]

    class Orthogonal(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for param in matrices:
                param -= param.grad @ param.grad.T @ param.grad

    with pytest.raises(sw.ShardwiseError, match=r"needs the whole tensor.*per_tensor"):
        Orthogonal(matrices).step()
    torch.testing.assert_close(sw.full_state_dict(model), before)


def test_an_unknown_optimizer_that_needs_whole_matrices_is_refused(ranks):
    ranks.run(2, _whole_matrix_optimizers)


def _half_done_steps():
    model = sw.shard(Net())
    optimizer = sgd(model.parameters())
    fail_in_backward(model, 0)
    one_pass(model, 0, 0)
    with pytest.raises(sw.ShardwiseError, match="backward pass that failed"):
        optimizer.step()
    optimizer.zero_grad()

    one_pass(model, 0, 0)
    if dist.get_rank() == 1:
        optimizer.zero_grad()
        one_pass(model, 0, 0)
    with pytest.raises(sw.ShardwiseError, match="cleared their gradients at different moments"):
        optimizer.step()
    optimizer.zero_grad()

    for halve in (lambda param: param.grad.mul_(0.5), lambda param: setattr(param, "grad", param.grad / 2)):
        if dist.get_rank() == 1:
            one_pass(model, 0, 0)
        for param in model.parameters():
            if param.grad is not None:
                halve(param)
        with pytest.raises(sw.ShardwiseError, match="Some ranks changed"):
            optimizer.step()
        optimizer.zero_grad()

    one_pass(model, 0, 0)
    optimizer.zero_grad()
    if dist.get_rank() == 1:
        one_pass(model, 0, 0)
    assert nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 0
    optimizer.step()


def test_gradients_that_only_some_ranks_changed_are_never_applied(ranks):
    ranks.run(2, _half_done_steps)


def _partly_sharded():
    model = seeded(Net)
    for block in model.blocks:
        sw.shard(block)
    one_pass(model, dist.get_rank(), 0)
    for use in (lambda: sw.clip_grad_norm_(model, 1.0), sgd(model.parameters()).step):
        with pytest.raises(sw.ShardwiseError, match="not sharded, and their gradients differ"):
            use()


def test_plain_parameters_cannot_drift_apart_beside_sharded_ones(ranks):
    ranks.run(2, _partly_sharded)


def _idle_scaler():
    model, scaler = sw.shard(Net()), torch.amp.GradScaler("cpu", 8.0)
    optimizer = sgd(model.parameters())
    if dist.get_rank() == 0:
        scaler.scale(model(batch(0)).sum()).backward()
        next(param.grad for param in model.parameters() if sw.local(param).numel()).fill_(math.inf)
    scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale()


def test_an_idle_rank_shares_the_scalers_verdict(ranks):
    assert ranks.run(2, _idle_scaler) == [4, 4]


def _kept_gradient():
    _, model = after_backward()
    kept = model.head.weight.grad
    copy = sw.local(kept).clone()
    model.zero_grad()
    one_pass(model, 5, 5)
    assert torch.equal(sw.local(kept), copy)


def test_a_gradient_that_the_user_kept_is_not_overwritten(ranks):
    ranks.run(2, _kept_gradient)
