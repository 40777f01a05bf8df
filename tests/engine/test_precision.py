"""Masters, and the compute, reduce and buffer dtypes."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from tests.support.parity import STRATEGIES, Net, assert_same_weights, batch, seeded, sgd


def _with_masters(strategy, given, compute):
    """The oracle keeps fp32 masters by hand, and adds up each rank's 16-bit gradients in fp32."""
    masters = seeded(Net).to(given).float()
    precision = "auto" if given == compute else sw.Precision(compute=compute)
    model = sw.shard(seeded(Net).to(given), strategy=strategy, precision=precision)
    optimizers = sgd(masters.parameters()), sgd(model.parameters())
    for step in range(3):
        for rank in range(2):
            working = copy.deepcopy(masters).to(compute)
            working.zero_grad()
            working(batch(rank, step).to(compute)).float().square().mean().backward()
            for master, param in zip(masters.parameters(), working.parameters(), strict=True):
                master.grad = param.grad.float() / 2 + (master.grad if rank else 0)
        output = model(batch(dist.get_rank(), step).to(given))
        assert output.dtype == compute
        output.float().square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, masters, rtol=0, atol=0)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("given", "compute"),
    [(torch.bfloat16, torch.bfloat16), (torch.float32, torch.bfloat16), (torch.float32, torch.half)],
)
def test_16_bit_compute_with_fp32_masters(ranks, strategy, given, compute):
    ranks.run(2, _with_masters, strategy, given, compute)


def _unfreezing(strategy):
    model = sw.shard(seeded(Net).bfloat16().requires_grad_(False), strategy=strategy)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    before = sw.full_state_dict(model)
    model(batch(0).bfloat16())
    model.blocks[1].requires_grad_(True)
    assert {name for name, p in model.named_parameters() if p.dtype == torch.float32} == {
        f"blocks.1.{name}" for name, _ in model.blocks[1].named_parameters()
    }
    model(batch(0).bfloat16()).sum().backward()
    optimizer.step()
    with sw.gathered(model, writeback=True):  # It rounds to bf16, and must not write that back.
        assert model.blocks[1].down.bias.dtype == torch.bfloat16
    moved = sw.full_state_dict(model)["blocks.1.down.bias"] - before["blocks.1.down.bias"]
    assert moved.ne(0).all() and moved.abs().max() < 1e-3


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_frozen_weights_get_a_master_when_unfrozen(ranks, strategy):
    ranks.run(2, _unfreezing, strategy)


class Timed(nn.Module):
    _keep_in_fp32_modules = ("clock",)

    def __init__(self):
        super().__init__()
        self.clock = nn.Linear(1, 4)
        self.mix = nn.Parameter(torch.randn(5, 4))
        self.norm = nn.BatchNorm1d(4)
        self.out = nn.Linear(4, 2)
        self.register_buffer("table", torch.ones(3))

    def forward(self, x, timestep):
        self.saw = {"x": x.dtype, "timestep": timestep[0].item(), "clock": self.clock.weight.dtype}
        return self.out(self.norm(x @ self.mix) + self.clock(timestep[:, None]))


def _casts():
    def saw(**options):
        model = sw.shard(Timed(), precision=sw.Precision(compute=torch.bfloat16, **options))
        model(batch(0), torch.full((4,), 999.0)).sum().backward()
        assert {param.grad.dtype for param in model.parameters()} == {torch.float32}
        return model.saw | {"table": model.table.dtype}

    usual = {"x": torch.bfloat16, "timestep": 999, "clock": torch.float32, "table": torch.float32}
    assert saw() == saw(reduce=torch.bfloat16) == usual
    assert saw(cast_inputs=True) == usual | {"timestep": 1000}
    assert saw(keep_fp32=False) == saw(keep_fp32=["out"]) == usual | {"clock": torch.bfloat16}
    assert saw(buffer=torch.bfloat16) == usual | {"table": torch.bfloat16}
    with pytest.raises(RuntimeError, match="dtype"):
        saw(cast_inputs=False)


def test_casts_spare_what_the_model_wants_in_fp32(ranks):
    ranks.run(2, _casts)


def _reported_dtype():
    class Reporting(nn.Linear):
        @property
        def dtype(self):
            return next(self.parameters()).dtype

    model = sw.shard(Reporting(5, 2).bfloat16())
    assert (model.dtype, model.weight.dtype) == (torch.bfloat16, torch.float32)
    stack = sw.shard(nn.Sequential(nn.Linear(5, 2)).bfloat16())
    assert stack(batch(0).to(stack[0].weight.dtype)).dtype == torch.bfloat16


def test_inputs_cast_to_the_models_dtype_fit_despite_masters(ranks):
    ranks.run(2, _reported_dtype)


def _reduce_dtype(reduce):
    model = sw.shard(nn.Linear(1, 1, bias=False), precision=sw.Precision(reduce=reduce))
    model(torch.tensor([[1 + 2**-12]])).backward()
    return model.weight.grad.item()


def test_gradients_are_added_in_the_reduce_dtype(ranks):
    assert ranks.run(2, _reduce_dtype, torch.float32) == [1 + 2**-12] * 2
    assert ranks.run(2, _reduce_dtype, torch.bfloat16) == [1, 1]


def _recomputed_statistics():
    def build():
        return nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout()) for _ in range(2)))

    plain, model = seeded(build), sw.shard(seeded(build), recompute=True)
    for each in (plain, model):
        seeded(lambda each=each: each(batch(0)).square().sum().backward())
        sgd(each.parameters()).step()
    torch.testing.assert_close(sw.full_state_dict(model), plain.state_dict())


def test_recompute_repeats_dropout_and_not_running_statistics(ranks):
    ranks.run(2, _recomputed_statistics)


def test_a_wrong_dtype_is_refused():
    with pytest.raises(sw.ShardwiseError, match="not 'bf16'"):
        sw.Precision(compute="bf16")
