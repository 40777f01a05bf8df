"""torchao's float8 linear layers, in emulation.

They scale each tensor by its own largest value, so a gradient depends on which rows share a microbatch. The one process
that they are held to runs the same microbatches as the ranks.
"""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from benchmarks.meters import LiveBytes
from tests.support.parity import STRATEGIES, Net, average_gradients, batch, seeded, twins

pytestmark = pytest.mark.skipif(not find_spec("torchao"), reason="torchao is not installed")

RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")


class WideBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


def float8_net(recipe="tensorwise", *, depth=2, width=32, emulate=True, **options):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate, **options)
    model = Net(depth, width, WideBlock)
    convert_to_float8_training(model.blocks, config=config)
    return model


def check_gradients(plain, model, device="cpu"):
    """From equal weights: after an update, one last bit of a weight could round to another float8 value."""

    def run(module, rank):
        for index in range(2):
            module(batch(rank, index, rows=16).to(device)).square().mean().backward()

    for rank in range(dist.get_world_size()):
        run(plain, rank)
    average_gradients(plain, dist.get_world_size())
    run(model, dist.get_rank())
    theirs = {name: parameter.grad for name, parameter in plain.named_parameters()}
    ours = {name: torch.empty_like(theirs[name]).copy_(parameter.grad) for name, parameter in model.named_parameters()}
    torch.testing.assert_close(ours, theirs)


def _gradients(recipe):
    for options in (*({"strategy": name} for name in STRATEGIES), {"recompute": True}, {"offload": True}):
        plain, model = twins(partial(float8_net, recipe), **options)
        check_gradients(plain, model)

    ordinary = seeded(partial(Net, 2, 32, WideBlock))
    assert not torch.allclose(ordinary(batch(0)), plain(batch(0)), atol=1e-3), "nothing was rounded to float8"


@pytest.mark.parametrize(("size", "recipe"), list(zip((2, 3, 2), RECIPES, strict=True)))
def test_gradients_are_one_processs(ranks, size, recipe):
    ranks.run(size, _gradients, recipe)


def _kept_for_backward(recipe, depth):
    model = sw.shard(float8_net(recipe, depth=depth, width=256))
    with LiveBytes(map(sw.local, model.parameters())) as live:
        model(batch(0, rows=1))
    return live.peak


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_copy_of_a_weight_waits_for_backward(ranks, recipe):
    shallow, deep = (max(ranks.run(2, _kept_for_backward, recipe, depth)) for depth in (3, 7))
    assert deep - shallow < 2 * 256 * 256  # Four more blocks take less than one matrix would in float8.


def _saved_by_compiled_blocks(recipe):
    model, sizes = float8_net(recipe, width=256), []
    for block in model.blocks:
        block.compile()
    sw.shard(model)

    def note(tensor):
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):  # They get all but gathered weights.
        model(batch(0)).sum().backward()
    torch.compiler.reset()
    return sizes


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_compiler_saves_no_cast_of_a_weight_either(ranks, recipe):
    (sizes,) = ranks.run(1, _saved_by_compiled_blocks, recipe, deadline=800)
    assert 4 * 512 <= max(sizes) < 256 * 512  # It saw the blocks' activations, and nothing as large as a matrix.


def _with_float8_all_gather():
    plain = seeded(partial(float8_net, enable_fsdp_float8_all_gather=True))
    with pytest.raises(sw.ShardwiseError, match="without enable_fsdp_float8_all_gather"):
        sw.shard(plain)


def test_fsdp2s_float8_all_gather_is_refused_by_name(ranks):
    ranks.run(2, _with_float8_all_gather)
