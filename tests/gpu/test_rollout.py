"""A rollout on a device: the engine's weights come and go, and the device's generator is the trainer's again."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from tests.gpu.layouts import delaying, every_layout

pytest.importorskip("transformers")

from tests.rollout.support import PROMPTS, assert_greedy, build

pytestmark = every_layout


def rollouts(device):
    plain, model = build(), sw.shard(build(), device=device)
    optimizer, tokens = sw.AdamW(model.parameters(), lr=0.01), torch.tensor(PROMPTS[:1], device=device)
    rollout = sw.Rollout(model, tp=dist.get_world_size(), offload=True, optimizer=optimizer)

    def state():
        return (torch.cuda.get_rng_state(device), torch.cuda.memory_allocated(device)) if device.type == "cuda" else ()

    for step in range(3):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        plain.load_state_dict(sw.full_state_dict(model))
        # The second time, the weights come back from the host, and there is no gather to delay.
        for around in (delaying("comm streams", device), nullcontext()):
            before = state()
            with around, rollout:
                assert_greedy(rollout, plain, PROMPTS)
                torch.rand(1, device=device)
            assert all(param.device.type == "cpu" for param in rollout.engine.model.parameters())
            if step:  # The first calls leave cuBLAS's workspaces.
                torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert rollout.transfers == 3


def test_rollouts_follow_training_and_give_the_device_back(ranks, layout):
    layout.run(ranks, 2, rollouts)
