"""Random models, sharded at random, with random work on each rank, match one process."""

import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw
from tests.engine.random_models import STEPS, Case
from tests.support.parity import sgd
from tests.zoo.masters import Masters

QUICK_SEEDS, ALL_SEEDS = 20, 400


def _run(model, microbatch):
    """The loss, and the gradient of the input."""
    with sw.no_sync(model) if microbatch.unsynced else nullcontext():
        loss = sum((model(microbatch.x, path) - 0.5).square().mean() for path in microbatch.paths)
        if microbatch.has_backward and loss.requires_grad:
            loss.backward()
    return loss.detach(), microbatch.x.grad


def _check(seed):
    rank, size = dist.get_rank(), dist.get_world_size()
    case = Case(seed, size)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            _compare(case, rank, size)
    except Exception as error:
        error.add_note(repr(case))
        raise


def _compare(case, rank, size):
    model, masters = case.build(), Masters(case.build())
    names, shape = case.mesh
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names) if names else None
    sw.shard(model, units=case.units(model), mesh=mesh, **case.options)
    optimizers = sgd(model.parameters()), sgd(masters.parameters())
    for step in range(STEPS):
        for each in (model, masters.model):
            case.refreeze(each, step)
        expected = {each: [] for each in range(size)}
        for each, results in expected.items():
            for microbatch in case.microbatches(masters.model, each, step):
                results.append(_run(masters.model, microbatch))
                masters.take_gradients(size)
        results = [_run(model, microbatch) for microbatch in case.microbatches(model, rank, step)]
        torch.testing.assert_close(results, expected[rank])

        norm, expected_norm = sw.clip_grad_norm_(model, 0.5), nn.utils.clip_grad_norm_(masters.parameters(), 0.5)
        torch.testing.assert_close(norm.float(), expected_norm.float())
        for (name, master), param in zip(masters.named.items(), model.parameters(), strict=True):
            assert (param.grad is None) == (master.grad is None), name
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        _compare_and_adopt_weights(model, masters)


def _compare_and_adopt_weights(model, masters):
    """Both sides start each step equal, as a master that differs in its last bit may round to another 16-bit weight."""
    whole = sw.full_state_dict(model)
    for name, master in masters.named.items():
        ours = whole[name].to(master.dtype)
        torch.testing.assert_close(ours, master.detach(), rtol=1e-6, atol=1e-7, msg=lambda text, n=name: f"{n}: {text}")
        master.data.copy_(ours)
    masters.publish()


def size_for(seed):
    return (2, 3, 4, 2, 4, 3, 1)[seed % 7]


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed >= QUICK_SEEDS else ()) for seed in range(ALL_SEEDS)]
)
def test_a_random_model_matches_one_process(ranks, seed):
    ranks.run(size_for(seed), _check, seed)
