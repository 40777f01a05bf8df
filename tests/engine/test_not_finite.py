"""A NaN is traced to the rank and the unit in which it arose."""

import logging
import math
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from tests.support.parity import Net, batch, seeded


@contextmanager
def logged():
    """Yields a list, which has the messages once the block has ended."""
    handler, logger, messages = BufferingHandler(100), logging.getLogger("shardwise"), []
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        messages += [record.getMessage() for record in handler.buffer]


def spoil(model, where, is_due):
    """One element becomes NaN, whenever `is_due()`."""

    def spoiled(tensor):
        if not is_due():
            return tensor
        factors = torch.ones(tensor.shape)
        factors[1, 1] = math.nan
        return tensor * factors.to(tensor)

    def in_backward(module, args, output):
        if output.requires_grad:
            output.register_hook(spoiled)

    linear = next(each for each in model.blocks[1].modules() if isinstance(each, nn.Linear))
    if where == "one gradient":
        linear.weight.register_hook(spoiled)
    else:
        linear.register_forward_hook(in_backward if where == "backward" else lambda _, __, output: spoiled(output))


def train(where, options, bad_steps=(1,), ranks=(1,), width=6, skips=False, scaled=False):
    device, rank, now = sw.init(), dist.get_rank(), [0]
    model = sw.shard(seeded(lambda: Net(width=width)), **options)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler(device.type, enabled=scaled)
    spoil(model, where, lambda: rank in ranks and now[0] in bad_steps)
    with logged() as messages:
        for now[0] in range(6):
            for microbatch in range(2):
                scaler.scale(model(batch(rank, now[0], microbatch).to(device)).float().square().mean()).backward()
            norm = sw.clip_grad_norm_(model, math.inf)
            if not skips or norm.isfinite():
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad()
        sw.join(model)
    return messages


OPTIONS = [
    {},
    {"strategy": "optimizer", "lockstep": True},
    {"strategy": "none"},
    {"recompute": True, "offload": True, "precision": sw.Precision(compute=torch.bfloat16)},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
@pytest.mark.parametrize(("where", "place"), [("forward", "the output"), ("backward", "the gradients")])
def test_the_rank_and_the_unit_are_named_once(ranks, options, where, place):
    (message,), *others = ranks.run(3, train, where, options)
    assert "arose on rank 1 (host " in message and message.endswith(f"in {place} of blocks.1.") and others == [[], []]


def test_a_sample_of_a_large_unit_is_enough(ranks):
    (message,), _ = ranks.run(2, train, "backward", {}, (1,), (1,), 768)
    assert "rank 1" in message and message.endswith("blocks.1.")


def test_what_a_sample_misses_shows_in_the_norm_and_is_then_traced(ranks):
    (first, second), _ = ranks.run(2, train, "one gradient", {}, (1, 3, 5), (1,), 256, True)
    assert "reduced gradient of blocks.1." in first and "rank 1" in second and second.endswith("blocks.1.")


@pytest.mark.parametrize(("culprits", "said"), [((1, 2), "It also arose on rank 2."), ((0, 1, 2), "on every rank")])
def test_several_ranks(ranks, culprits, said):
    (message,) = ranks.run(3, train, "forward", {}, (1,), culprits)[0]
    assert said in message


@pytest.mark.parametrize(("where", "count"), [("backward", 0), ("forward", 1)])
def test_a_scaler_excuses_gradients_but_not_the_forward(ranks, where, count):
    assert len(ranks.run(2, train, where, {}, (0, 2), (1,), 6, False, True)[0]) == count


def _crosses_ranks_in_forward():
    def share(module, args, output):
        dist.all_reduce(mean := output.detach().mean())
        return output - mean

    model, rank = sw.shard(seeded(Net)), dist.get_rank()
    spoil(model, "forward", lambda: rank == 1)
    model.blocks[1].register_forward_hook(share)
    with logged() as messages:
        model(batch(rank)).sum().backward()
        sw.join(model)
    return messages


def test_a_rank_that_got_the_nan_from_another_is_not_its_origin(ranks):
    (message,), _ = ranks.run(2, _crosses_ranks_in_forward)
    assert "arose on rank 1 (host " in message and "blocks.1. It also arose on rank 0." in message


class _WithLoss(Net):
    def forward(self, x, labels):
        logits = super().forward(x).masked_fill(torch.tensor([False, False, True]), -math.inf)
        return {"logits": logits} if labels is None else {"loss": nn.functional.cross_entropy(logits, labels)}


def _no_labels_on_rank_1():
    model, rank = sw.shard(seeded(_WithLoss)), dist.get_rank()
    with logged() as masked:
        model(batch(rank), None)["logits"].softmax(-1)[:, 0].sum().backward()
        sw.join(model)
    with logged() as messages:
        model(batch(rank), torch.full((4,), -100 * rank))["loss"].backward()
        assert sw.clip_grad_norm_(model, 1.0).isfinite()
    return masked, messages


def test_a_loss_with_finite_gradients_is_named_and_masked_logits_are_not(ranks):
    masked, (message,) = ranks.run(2, _no_labels_on_rank_1)[0]
    assert not masked and "rank 1" in message and "in the loss that _WithLoss returned" in message


def _switched_off():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWISE_FINITE_CHECK", "0")
        return train("forward", {})


def test_it_can_be_switched_off(ranks):
    assert ranks.run(2, _switched_off) == [[], []]
