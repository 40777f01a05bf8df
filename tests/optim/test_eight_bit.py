"""8-bit moments stay near fp32 ones, and are the same bytes in every layout as in one plain process."""

import copy
import io
import math
from functools import partial

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.layout.flat import BLOCK
from shardwise.optim import spans
from shardwise.optim.coded_state import CODED
from shardwise.optim.codes import CODES
from tests import emulator
from tests.elastic.jobs import Fault, run_job
from tests.emulator.gpus import gpus  # noqa: F401
from tests.optim.test_kernels import _Largest
from tests.optim.training import BF16, assert_identical
from tests.support.parity import seeded

OPTIONS = {"lr": 1e-2, "weight_decay": 0.1, "moment_bits": 8}


def net():
    """Large tensors with a short last block and with none, and small ones that a cut may divide anywhere."""
    sizes = [(67, 71), (71, 64), (64, 64), (64, 61), (61, 9)]
    return nn.Sequential(*(nn.Sequential(nn.Linear(*size), nn.Tanh()) for size in sizes))


def plain(**options):
    model = seeded(net)
    return model, sw.AdamW(model.parameters(), **OPTIONS | options)


def sharded(adamw=None, **options):
    model = sw.shard(seeded(net), **options)
    return model, sw.AdamW(model.parameters(), **OPTIONS | (adamw or {}))


def train(model, optimizer, steps, times=1):
    """From whole gradients that bf16 holds exactly. One tensor misses a step, so its count is another."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for index, param in enumerate(model.parameters()):
            grad = torch.randn(param.shape, generator=generator) * torch.logspace(-6, 1, param.shape[-1])
            grad = (grad.to(BF16) * times).to(param.device, param.dtype)
            param.grad = None if (step, index) == (1, 2) else grad
        optimizer.step()
    return model, optimizer


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def whole(model, optimizer):
    weights = {name: each.cpu() for name, each in sw.full_state_dict(model).items()}
    return weights, through_a_file(optimizer.state_dict())["state"]


def decoded(state, name):
    codes = nn.functional.pad(state[f"{name}_codes"].view(-1), (0, -state[f"{name}_codes"].numel() % BLOCK))
    values = CODES[name].decode(codes.view(-1, BLOCK), state[f"{name}_scales"])
    return values.view(-1)[: state[f"{name}_codes"].numel()].view_as(state[f"{name}_codes"])


def round_trip(name, values, step=1):
    code = CODES[name]
    return code.decode(*code.encode(values.clone(), torch.tensor([float(step)])))


@pytest.mark.parametrize(("name", "reach"), [("exp_avg", 15), ("exp_avg_sq", 31)])
def test_a_value_goes_to_one_of_its_two_neighbours_without_bias(name, reach):
    values = torch.logspace(-reach, 0, BLOCK, base=2) * torch.logspace(-25, 30, 40).unsqueeze(1)
    if name == "exp_avg":
        values[:, ::2] *= -1
    ratios = torch.stack([round_trip(name, values, step) / values for step in range(400)])
    assert (ratios - 1).abs().max() < 1 / 8
    assert (ratios.mean(0) - 1).abs().max() < 0.002
    once = round_trip(name, values)
    assert_identical(round_trip(name, once, 2), once)


def test_what_is_out_of_reach_makes_an_update_smaller_and_never_larger():
    values = torch.tensor([[1.0, 1e-20, 0.0, *[1e-44] * 61], [0.0] * BLOCK, [1e-44] * BLOCK])
    assert (round_trip("exp_avg_sq", values) >= values.clamp(min=1e-38)).all()
    assert round_trip("exp_avg", values).sum() == 1


@pytest.mark.parametrize("name", CODES)
@pytest.mark.parametrize("bits", [0x7F800000, 0x7FC00000, 0x7FFFFFFF, -1])
def test_what_is_not_finite_stays_so(name, bits):
    values = torch.ones(2, BLOCK)
    values.view(torch.int32)[0, 5] = bits
    for step in range(8):
        assert (result := round_trip(name, values, step))[1].eq(1).all()
        assert result[0, 5].isnan() if math.isnan(values[0, 5]) else result[0, 5].isinf()


def test_a_slow_average_follows_its_gradients_up_and_down():
    """Rounded to nearest, the second moment would never fall."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randn(4096, generator=generator).exp()
    ours, theirs = (nn.Parameter(torch.zeros(4096)) for _ in range(2))
    optimizers = sw.AdamW([ours], moment_bits=8), torch.optim.AdamW([theirs])
    for steps, size in ((300, 1.0), (1200, 0.1)):
        for _ in range(steps):
            ours.grad = theirs.grad = (torch.randn(4096, generator=generator) + 0.3) * sizes * size
            for optimizer in optimizers:
                optimizer.step()
        ratios = (decoded(optimizers[0].state[ours], "exp_avg_sq") / optimizers[1].state[theirs]["exp_avg_sq"]).sqrt()
        print(f"After {steps} steps at {size}: mean {ratios.mean() - 1:+.1%}, standard deviation {ratios.std():.1%}")
        assert abs(ratios.mean() - 1) < 0.05
        assert ratios.std() < 0.1
        assert (ours - theirs).norm() < 0.1 * theirs.norm()


@pytest.mark.parametrize("options", [{}, {"maximize": True, "betas": (0.4, 0.9)}, {"foreach": True}])
def test_each_update_is_torchs_from_the_decoded_moments(options):
    model, optimizer = train(*plain(**options), range(2))
    other = copy.deepcopy(model)
    oracle = torch.optim.AdamW(other.parameters(), lr=1e-2, weight_decay=0.1, **options | {"foreach": None}, fused=True)
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        state = optimizer.state[ours]
        assert set(state) == {"step", *(CODED if ours.numel() >= 4096 else CODES)}
        moments = {name: state[name].clone() if name in state else decoded(state, name) for name in CODES}
        oracle.state[theirs] = {"step": state["step"].clone(), **moments}
    train(model, optimizer, [2]), train(other, oracle, [2])
    assert_identical(model.state_dict(), other.state_dict())


def test_state_and_scratch_are_small(monkeypatch):
    expected = whole(*train(*plain(), range(3)))
    monkeypatch.setattr(spans, "_CPU_CHUNK", 1024)
    assert_identical(whole(*train(*plain(), range(3))), expected)

    param = nn.Parameter(torch.ones(100_003))
    param.grad, optimizer = torch.ones_like(param), sw.AdamW([param], moment_bits=8)
    optimizer.step()
    assert sum(each.untyped_storage().nbytes() for each in optimizer.state[param].values()) <= 2.07 * param.numel()
    with _Largest() as largest:
        optimizer.step()
    assert largest.nbytes <= 4 * 1024


def test_threads_change_no_bit():
    results = []
    try:
        for threads in (3, 1):
            torch.set_num_threads(threads)
            model = seeded(lambda: nn.Linear(331, 313))
            results.append(whole(*train(model, sw.AdamW(model.parameters(), **OPTIONS), range(3))))
    finally:
        torch.set_num_threads(1)
    assert_identical(*results)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float64])
def test_plain_weights_of_other_dtypes_and_strides(dtype, tmp_path):
    def start(strides):
        model = seeded(lambda: nn.Conv2d(23, 21, 3, bias=False)).to(dtype, memory_format=strides)
        return model, sw.AdamW(model.parameters(), **OPTIONS)

    run = partial(train, times=256)  # Within fp16's range.
    expected = whole(*run(*start(torch.contiguous_format), range(3)))
    saver, loaders = run(*start(torch.channels_last), range(2)), [start(torch.channels_last) for _ in range(2)]
    sw.save(tmp_path, *saver)
    sw.load(tmp_path, *loaders[0])
    for loader, part in zip(loaders[1], saver, strict=True):
        loader.load_state_dict(through_a_file(part.state_dict()))
    for each in (saver, *loaders):
        assert_identical(whole(*run(*each, [2])), expected)
    model = start(torch.contiguous_format)[0].float()
    run(model, sw.AdamW(model.parameters(), **OPTIONS), range(3))
    torch.testing.assert_close(expected[0]["weight"].float(), model.weight.detach(), atol=2e-3, rtol=0)


def in_any_layout():
    expected = whole(*train(*plain(), range(4)))
    narrow = sw.Precision(compute=BF16, residual=True, grad=BF16)
    for options in (
        {},
        {"strategy": "none"},
        {"strategy": "grads", "precision": narrow},
        {"strategy": "optimizer", "precision": sw.Precision(compute=BF16, grad=BF16)},
        {"offload": True, "precision": narrow},
    ):
        assert_identical(whole(*train(*sharded(**options), range(4))), expected)

    model, optimizer = train(*plain(), range(2))
    assert_identical(whole(*train(sw.shard(model), optimizer, [2, 3])), expected)

    for found_inf in (None, torch.zeros(())):
        model, optimizer = sharded(precision=narrow)
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0), torch.ones(())
        train(model, optimizer, [9])
        optimizer.found_inf = found_inf
        assert_identical(whole(*train(model, optimizer, range(4), times=4)), expected)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_layout_has_the_bytes_of_one_process(ranks, size):
    ranks.run(size, in_any_layout)


def save(folder):
    for format in ("native", "dcp"):
        sw.save(folder / format, *train(*sharded(), range(2)), format=format)
    sw.save(folder / "32", *train(*sharded({"moment_bits": 32}), range(2)))


def resume(folder, start):
    expected = whole(*train(*plain(), range(4)))
    for format, steps in (("native", []), ("dcp", [7])):
        sw.load(folder / format, *(run := train(*start(), steps)))
        assert_identical(whole(*train(*run, [2, 3])), expected)

    for saver in (train(*plain(), range(2)), train(*start(), range(2))):
        for carry in (through_a_file, copy.deepcopy):
            for part, source in zip(run := start(), saver, strict=True):
                part.load_state_dict(carry(source.state_dict()))
            assert_identical(whole(*train(*run, [2, 3])), expected)


def convert(folder):
    """Through a checkpoint or a `state_dict`, and in either direction."""
    for name, bits in (("32", 8), ("native", 32)):
        sw.load(folder / name, *(saver := plain(moment_bits=40 - bits)))
        saved = through_a_file(saver[1].state_dict())
        runs = [plain(moment_bits=bits), sharded({"moment_bits": bits}), sharded({"moment_bits": bits})]
        for model, optimizer in runs[:2]:
            sw.load(folder / name, model)
            optimizer.load_state_dict(copy.deepcopy(saved))
        sw.load(folder / name, *runs[2])
        coded, moments = (each[0] for each in (whole(*runs[1])[1], saved["state"])[:: 1 if bits == 8 else -1])
        for moment in CODES:
            reach = 2**-15 * moments[moment].abs().max().item()
            torch.testing.assert_close(decoded(coded, moment), moments[moment], rtol=1 / 8, atol=reach)
        expected, *others = (whole(*train(*run, [2])) for run in runs)
        for other in others:
            torch.testing.assert_close(other, expected, **{"rtol": 0, "atol": 0} if bits == 8 else {})


def test_resuming_at_another_size_or_with_other_bits(ranks, tmp_path):
    ranks.run(2, save, tmp_path)
    ranks.run(3, resume, tmp_path, sharded)
    resume(tmp_path, plain)
    ranks.run(3, convert, tmp_path)


def test_a_copy_keeps_its_bits():
    model, optimizer = copy.deepcopy(train(*plain(), range(2)))
    assert_identical(whole(*train(model, optimizer, [2])), whole(*train(*plain(), range(3))))


@pytest.mark.parametrize(
    "options",
    [{"amsgrad": True}, {"capturable": True}, {"differentiable": True}, {"offload_state": 0.5}, {"moment_bits": 4}],
)
def test_options_that_are_refused(options):
    with pytest.raises(sw.ShardwiseError, match=next(iter(options))):
        plain(**options)


def test_other_refusals():
    model, optimizer = train(*plain(), [0])
    with pytest.raises(sw.ShardwiseError, match="not in a group"):
        sw.AdamW([{"params": model.parameters(), "moment_bits": 8}])
    with pytest.raises(sw.ShardwiseError, match="amsgrad"):
        optimizer.load_state_dict(torch.optim.AdamW(model.parameters(), amsgrad=True).state_dict())
    with pytest.raises(sw.ShardwiseError, match="another shape"):
        sw.AdamW(list(model.parameters())[::-1], moment_bits=8).load_state_dict(optimizer.state_dict())
    model = nn.Linear(3, 3, dtype=torch.complex64)
    with pytest.raises(sw.ShardwiseError, match="complex64"):
        train(model, sw.AdamW(model.parameters(), moment_bits=8), [0])


def on_a_device():
    device, expected = sw.init(), whole(*train(*plain(), range(3)))
    narrow = sw.Precision(compute=BF16, residual=True, grad=BF16)
    for options in ({}, {"precision": narrow}, {"offload": True}):
        # The emulator has the CPU's kernels, without the care that a CPU's tensors get at a cut.
        torch.testing.assert_close(whole(*train(*sharded(**options), range(3))), expected)

    launches = []
    for count in (2, 20):
        model = sw.shard(nn.Sequential(*(nn.Linear(64, 64) for _ in range(count))), units=[])
        optimizer = sw.AdamW(model.parameters(), moment_bits=8)
        for _ in range(2):
            model(torch.ones(2, 64, device=device)).sum().backward()
            with emulator.trace() as events:
                optimizer.step()
        assert not events.of(emulator.HostWait)
        # The emulator makes a launch for each tensor of `_foreach_copy_`, and CUDA does not.
        launches.append(sum(each.name != "aten::copy_" for each in events.of(emulator.Kernel)))
    assert launches[1] <= launches[0] + 2


def test_on_a_device_many_tensors_share_their_launches(gpus):  # noqa: F811
    gpus.run(2, on_a_device)


class GivenGradients:
    """A backward's gradients would differ in their last bits with the number of ranks."""

    def run(self, folder, at):
        model, optimizer = sharded()

        def gradients(step):
            self.give(model, step.index)
            at("commit", step)

        sw.Elastic(model, optimizer).run(gradients, steps=5)
        return {"whole": whole(model, optimizer)}

    def give(self, model, step):
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            param.grad = torch.randn(param.shape, generator=generator)


def test_a_shard_replica_has_its_primarys_bytes(tmp_path):
    program = GivenGradients()
    outcomes = run_job(tmp_path, 3, program, [Fault(1, 3, "commit")])
    assert [each["traceback"] for each in outcomes.values() if "error" in each] == []
    assert sorted(outcomes) == [0, 2]
    model, optimizer = plain()
    for step in range(5):
        program.give(model, step)
        optimizer.step()
    for outcome in outcomes.values():
        assert_identical(outcome["whole"], whole(model, optimizer))


def test_torchs_adamw_is_refused_8_bit_moments(tmp_path):
    model, optimizer = train(*plain(), range(1))
    sw.save(tmp_path, model, optimizer)
    with pytest.raises(sw.CheckpointError, match="has 8-bit moments"):
        sw.load(tmp_path, model, torch.optim.AdamW(model.parameters()))
