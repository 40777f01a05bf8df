"""Real architectures in bf16, against one process that keeps master weights by hand, at fp32's tolerance."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from tests.support.parity import STRATEGIES, seeded, sgd
from tests.zoo.masters import Masters
from tests.zoo.models import ZOO, llama, video_loss, wan

BF16 = sw.Precision(compute=torch.bfloat16)
WAN_FP32 = {"time_embedder", "scale_shift_table", "norm2"}


def _to_bf16(model):
    """As `from_pretrained(dtype=torch.bfloat16)` leaves a model: buffers and Wan's sensitive modules stay fp32."""
    for name, param in model.named_parameters():
        if WAN_FP32.isdisjoint(name.split(".")):
            param.data = param.data.bfloat16()
    return model


def _compare(model, masters, work):
    rank, size = dist.get_rank(), dist.get_world_size()
    optimizers = sgd(model.parameters()), sgd(masters.parameters())
    for step in range(2):
        losses = []
        for each in range(size):
            losses.append(work(masters.model, each, step))
            masters.take_gradients(size)
        torch.testing.assert_close(work(model, rank, step), losses[rank])
        norm = nn.utils.clip_grad_norm_(masters.parameters(), torch.inf)
        torch.testing.assert_close(sw.clip_grad_norm_(model, torch.inf), norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        masters.publish()
    whole = sw.full_state_dict(model)
    trained = [name for name, param in masters.model.named_parameters() if param.requires_grad]
    torch.testing.assert_close({name: whole[name] for name in trained}, {name: masters.named[name] for name in trained})


def _check(name, stored, **options):
    build, work = ZOO[name].build, ZOO[name].work
    if name == "wan":
        work = partial(work, dtype=torch.bfloat16)
    if stored == "bf16":
        model, masters = sw.shard(_to_bf16(seeded(build)), **options), Masters(_to_bf16(seeded(build)))
    else:
        model, masters = sw.shard(seeded(build), precision=BF16, **options), Masters(seeded(build))
        _to_bf16(masters.model)
    _compare(model, masters, work)


def _cases():
    for m, name in enumerate(("llama", "lora", "wan")):
        for k, stored in enumerate(("bf16", "fp32")):
            for s, strategy in enumerate(STRATEGIES):
                yield pytest.param(name, stored, strategy, marks=() if s == (m + k) % 2 + 2 * k else pytest.mark.slow)


@pytest.mark.parametrize(("name", "stored", "strategy"), list(_cases()))
def test_bf16_matches_master_weights_kept_by_hand(ranks, name, stored, strategy):
    ranks.run(2, _check, name, stored, strategy=strategy)


def _small_steps():
    moved = []
    for model in (sw.shard(_to_bf16(seeded(llama))), _to_bf16(seeded(llama))):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        ZOO["llama"].work(model, dist.get_rank(), 0)
        optimizer.step()
        moved.append(sw.full_state_dict(model)["model.norm.weight"].ne(1).tolist())
    assert all(moved[0]) and not any(moved[1])


def test_a_step_that_bf16_would_round_away_is_kept(ranks):
    ranks.run(2, _small_steps)


def _wan_with_fp32_inputs():
    model = sw.shard(seeded(wan), precision=BF16)
    embedder, seen = model.condition_embedder, {}
    embedder.timesteps_proj.register_forward_hook(lambda _, args, output: seen.update(timestep=args[0].item()))
    watched = {
        "time": embedder.time_embedder.linear_1,
        "norm": model.blocks[1].norm2,
        "query": model.blocks[1].attn1.to_q,
    }
    for key, module in watched.items():
        module.register_forward_hook(lambda module, *_, key=key: seen.update({key: module.weight.dtype}))
    video_loss(model, dist.get_rank(), timestep=999.0).backward()
    assert seen == {"timestep": 999.0, "time": torch.float32, "norm": torch.float32, "query": torch.bfloat16}

    masters = Masters(seeded(wan))
    plain = _to_bf16(masters.model)
    for module in (plain, plain.condition_embedder.time_proj, plain.condition_embedder.text_embedder):
        module.register_forward_pre_hook(lambda _, args: (args[0].bfloat16(), *args[1:]))
    model.zero_grad()
    _compare(model, masters, ZOO["wan"].work)


def test_wan_keeps_its_fp32_modules_and_a_timestep_of_999(ranks):
    ranks.run(2, _wan_with_fp32_inputs)
