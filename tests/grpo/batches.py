"""Fixed completions for the loss's tests, and a run of `Policy` on them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.grpo.policy import Policy
from shardwise.grpo.trajectory import Trajectory
from shardwise.train.pretrained import Pretrained
from shardwise.train.train_state import TrainState

END, VOCABULARY, GROUP = 0, 34, 3


@dataclass(frozen=True)
class Batch:
    trajectories: list[Trajectory]
    rewards: list[float]


def make_batch(seed, rewards=(1, 0, 0.3, 0.5, 0.5, 0.5, 0, 2, 0), truncated=(1, 4, 7), tools=False):
    """The second group is tied. The engine's log-probabilities are far enough off for some weights to pass the cap."""
    random, trajectories = np.random.default_rng(seed), []
    table = np.reshape(rewards, (-1, GROUP))
    advantages = (table - table.mean(1, keepdims=True)) / (table.std(1, ddof=1, keepdims=True) + 1e-4)
    for number, advantage in enumerate(advantages.flat):
        if number % GROUP == 0:
            prompt = random.integers(4, VOCABULARY, random.integers(1, 8))
        completion = random.integers(4, VOCABULARY, random.integers(5, 30))
        own = np.ones(len(completion), bool)
        if tools:
            own[2:4] = False
            own[-2:] = number != 1  # One episode is cut short in a tool's result.
        if number not in truncated:
            completion[-1] = END
        ids, sampled = np.concatenate([prompt, completion]), np.concatenate([np.zeros(len(prompt), bool), own])
        engine = random.uniform(-6, -2, own.sum())
        engine[0] = np.nan if number == 2 else engine[0]
        trajectories.append(Trajectory(ids, sampled, engine, number in truncated, float(advantage)))
    return Batch(trajectories, list(map(float, rewards)))


def start(settings):
    pretrained = Pretrained.find(settings.model)
    train_state = TrainState(
        settings, pretrained, sw.init(), longest=64, stop_tokens=[END], temperature=settings.temperature
    )
    train_state.set_rate(settings.peak_lr)
    return train_state, Policy(settings, pretrained, train_state)


def update(train_state, policy, trajectories):
    """Returns the figures, and the whole gradients that the optimizer used."""
    figures = policy.gradients(trajectories, dist.get_rank(), dist.get_world_size())()
    divisor = train_state.optimizer.grad_scale.cpu()
    with sw.gathered(train_state.model):
        named = train_state.model.named_parameters()
        gradients = {name: each.grad.cpu().float() / divisor for name, each in named if each.requires_grad}
    train_state.update()
    return figures, gradients


def learn(settings, batches):
    """On each rank. Returns what `update` does, for each step."""
    train_state, policy = start(replace(settings, max_grad_norm=0.0))
    steps = []
    for batch in batches:
        prepared = policy.prepare(batch.trajectories, dist.get_rank(), dist.get_world_size())
        steps += [update(train_state, policy, prepared) for _ in range(settings.updates)]
    return steps


def flat(gradients, names):
    return torch.cat([gradients[name].flatten() for name in names])
