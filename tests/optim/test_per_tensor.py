"""From equal gradients, an optimizer that needs whole tensors gives one process's bits in any layout."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw
from shardwise.comm import Mesh
from tests.optim.per_tensor import (
    OPTIMIZERS,
    Shampoo,
    assert_identical,
    build,
    expected,
    give_gradients,
    matrices,
    outcome,
    start,
    train,
)
from tests.support.parity import STRATEGIES, Net, batch, check_training, seeded

STOCK = [name for name in OPTIMIZERS if name != "sw.Muon"]


def resume_and_save(name, folder, first, saved_as="native"):
    model, optimizer = start(name)
    if first:
        sw.load(folder / str(first), model, optimizer)
    train(model, optimizer, range(first, first + 2))
    assert_identical(outcome(model, optimizer), expected(name, first + 2))
    sw.save(folder / str(first + 2), model, optimizer, format=saved_as)
    return sum(map(bool, optimizer.state.values()))


@pytest.mark.parametrize("name", STOCK)
def test_weights_and_state_are_one_processs_through_checkpoints_at_other_sizes(ranks, tmp_path, name):
    for first, size in ((0, 2), (2, 3), (4, 1)):
        counts = ranks.run(size, resume_and_save, name, tmp_path, first)
        assert all(counts) and sum(counts) == len(expected(name, 1)["state"])  # Each state lives on one rank.
    model, optimizer = start(name, sharded=False)
    sw.load(tmp_path / "4", model, optimizer)
    train(model, optimizer, [4])
    assert_identical(outcome(model, optimizer), expected(name, 5))
    train(model, optimizer, [5])
    sw.save(tmp_path / "6", model, optimizer)
    ranks.run(2, resume_and_save, name, tmp_path, 6)


@pytest.mark.parametrize("name", ["Adafactor", "bitsandbytes", "torchao", "vouched"])
def test_a_dcp_checkpoint_has_the_state(ranks, tmp_path, name):
    ranks.run(2, resume_and_save, name, tmp_path, 0, "dcp")
    ranks.run(3, resume_and_save, name, tmp_path, 2)


def with_every_option(name):
    names = "replicate", "shard"
    wanted = expected(name, 3)
    for options in (
        *({"strategy": strategy} for strategy in STRATEGIES[1:]),
        {"offload": True},
        {"precision": sw.Precision(residual=True, grad=torch.bfloat16)},
        {"mesh": init_device_mesh("cpu", (2, 2), mesh_dim_names=names)},
    ):
        model, optimizer = start(name, **options)
        train(model, optimizer, range(3))
        assert_identical(outcome(model, optimizer), wanted)


@pytest.mark.parametrize("name", ["Muon", "vouched"])
def test_strategies_offload_residuals_and_replicas(ranks, name):
    ranks.run(4, with_every_option, name)


def accumulating():
    def work(model, rank, step):
        for microbatch in range(1 + rank):
            model(batch(rank, step, microbatch).double(), [0, 1 + step % 2]).square().mean().backward()

    for strategy in STRATEGIES:
        check_training(lambda: Net().double(), work, optimizer=torch.optim.Adafactor, strategy=strategy)


def test_real_gradients_with_accumulation_and_clipping(ranks):
    ranks.run(3, accumulating)


def through_torch_save(name):
    model, optimizer = start(name)
    train(model, optimizer, range(2))
    files = [None]
    if dist.get_rank() == 0:  # The others are in the broadcast meanwhile.
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        files = [file.getvalue()]
    dist.broadcast_object_list(files)
    weights, state = torch.load(io.BytesIO(files[0]), weights_only=True)
    model, optimizer = start(name)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_identical(outcome(model, optimizer), expected(name, 2))
    optimizer.load_state_dict(optimizer.state_dict())  # As Accelerate does.
    train(model, optimizer, [2])
    assert_identical(outcome(model, optimizer), expected(name, 3))
    assert 0 < sum(map(bool, optimizer.state.values())) < len(state["state"])


@pytest.mark.parametrize("name", ["Adafactor", "bitsandbytes", "torchao"])
def test_state_dict_is_whole_on_one_rank_alone(ranks, name):
    ranks.run(3, through_torch_save, name)


def changing(folder):
    """The optimizer has state before `shard`, a plain parameter, a scheduler, a closure, and later another group."""
    results = []
    for is_sharded in (True, False):
        model = seeded(build)
        model.temperature = loose = nn.Parameter(torch.ones(3, 2))
        first = [each for each in model.parameters() if all(each is not p for p in model.head.parameters())]
        optimizer, fired = sw.per_tensor(Shampoo(first)), []
        optimizer.register_step_post_hook(lambda *_, fired=fired: fired.append(1))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        train(model, optimizer, [0])
        if is_sharded:
            sw.shard(model, ignore=[loose])
        train(model, optimizer, [1])
        scheduler.step()
        optimizer.add_param_group({"params": list(model.head.parameters())})
        for parameter in model.head.parameters():
            optimizer.state[parameter]["sum"] = torch.ones_like(parameter)
        if is_sharded:
            assert optimizer.step(lambda model=model: give_gradients(model, 2) or 7) == 7
            model.extra = nn.Linear(2, 2).requires_grad_(False)
            sw.join(model)
            sw.save(folder, model, optimizer, wait=False).result()
            sw.load(folder, model, optimizer)
            del model.extra
            sw.join(model)
        else:
            train(model, optimizer, [2])
        train(model, optimizer, [3])
        assert optimizer.calls == len(fired) == 4
        results.append(outcome(model, optimizer))
    assert_identical(*results)


def test_an_optimizer_and_a_model_that_change(ranks, tmp_path):
    ranks.run(3, changing, tmp_path)


def count_exchanges(depth):
    model, calls = sw.shard(Net(depth=depth, width=64)), []
    optimizer, trade = torch.optim.Muon(matrices(model)), Mesh.trade
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Mesh, "trade", lambda *args: calls.append(len(args[1])) or trade(*args))
        train(model, optimizer, [0])
    return len(calls), max(calls)


def test_rounds_grow_with_the_units_and_their_size_does_not(ranks):
    (few, small), (many, large) = (ranks.run(3, count_exchanges, depth)[0] for depth in (4, 16))
    assert 2 < few < many <= 2 * 18
    assert large <= 2 * small


class SharedRate(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"total": 0.0})

    def step(self):
        for group in self.param_groups:
            group["total"] += sum(float(p.grad.norm()) for p in group["params"])


class Distributed(SharedRate):
    def step(self):
        dist.all_reduce(torch.zeros(1))


class FailsOnOneTensor(SharedRate):
    def step(self):
        if any(p.shape == (3, 64) for p in self.param_groups[0]["params"]):
            raise MemoryError("no room for the head")


class Wrapper(SharedRate):
    def __init__(self, params):
        super().__init__(params := list(params))
        self.inner = torch.optim.SGD(params, momentum=0.9)

    def step(self):
        self.inner.step()


class Clipped(torch.optim.Adafactor):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
        super().step()


class Muon(SharedRate):
    pass


def refusals(folder):
    from prodigyopt import Prodigy

    model, _ = start("Muon")
    give_gradients(model, 0)
    for kind in (torch.optim.LBFGS, Prodigy):
        with pytest.raises(sw.ShardwiseError, match=f"{kind.__name__} couples its tensors"):
            sw.per_tensor(kind(model.parameters()))
    for optimizer, message in (
        (torch.optim.LBFGS(model.parameters()), "LBFGS couples its tensors"),
        (Muon(model.parameters()), "Muon needs whole tensors.*per_tensor"),
        (sw.per_tensor(SharedRate(model.parameters())), "SharedRate couples its tensors: its 'total'"),
        (sw.per_tensor(Distributed(model.parameters())), "calls all_reduce.*single device"),
        (sw.per_tensor(FailsOnOneTensor(model.parameters())), r"no room for the head \(on rank \d\)"),
        (Clipped(model.parameters()), "Clipped needs whole tensors.*per_tensor"),
        (sw.per_tensor(Clipped(model.parameters())), "Clipped couples its tensors: in a trial"),
    ):
        with pytest.raises(sw.ShardwiseError, match=message):
            optimizer.step()

    wrapper = Wrapper(model.parameters())
    with pytest.raises(sw.ShardwiseError, match="Wrapper wraps a SGD, and per_tensor takes no wrapper"):
        sw.per_tensor(wrapper)
    wrapper.step()
    with pytest.raises(sw.CheckpointError, match="wraps a SGD with state of its own"):
        sw.save(folder, model, wrapper)
    sw.save(folder, model, [wrapper, wrapper.inner])

    model, optimizer = start("vouched")
    train(model, optimizer, [0])
    assert_identical(outcome(model, optimizer), expected("vouched", 1))
    sw.save(folder, model, optimizer)
    with pytest.raises(sw.CheckpointError, match="per_tensor, do that before you load"):
        sw.load(folder, model, Shampoo(model.parameters()))
    sw.unshard(model)
    for call in (optimizer.step, optimizer.state_dict):
        with pytest.raises(sw.ShardwiseError, match="sharded over earlier"):
            call()
    sw.load(folder, model, optimizer)
    train(model, optimizer, [1])
    assert_identical(outcome(model, optimizer), expected("vouched", 2))


def test_what_cannot_be_exact_is_refused_on_every_rank(ranks, tmp_path):
    ranks.run(2, refusals, tmp_path)


def prodigy():
    from prodigyopt import Prodigy

    check_training(
        lambda: Net().double(), lambda m, *seed: m(batch(*seed).double()).sum().backward(), optimizer=Prodigy
    )


def test_prodigy_is_exact(ranks):
    ranks.run(2, prodigy)


def one_rank_loads():
    model, optimizer = start("Adafactor")
    train(model, optimizer, [0])
    if dist.get_rank() == 0:
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    with pytest.raises(sw.ShardwiseError, match="revision"):
        train(model, optimizer, [1])


def test_a_load_on_one_rank_is_refused(ranks):
    ranks.run(2, one_rank_loads)


def state_from_another_optimizer():
    model, old = start("Adafactor")
    train(model, old, [0])
    new = torch.optim.Adafactor(model.parameters())
    new.state.update(old.state)
    with pytest.raises(sw.ShardwiseError, match="only load_state_dict can move such state"):
        train(model, new, [1])


def test_state_from_another_optimizer_is_refused(ranks):
    ranks.run(2, state_from_another_optimizer)


def copying_and_resetting(name):
    def reset(optimizer):
        parameter = optimizer.param_groups[0]["params"][0]
        optimizer.state[parameter]["momentum_buffer"] = torch.ones_like(parameter)

    runs = [start(name), start(name, sharded=False)]
    for model, optimizer in runs:
        train(model, optimizer, [0])
        reset(optimizer)
        train(model, optimizer, [1])
    runs.append(copy.deepcopy(runs[0]))
    for model, optimizer in runs:
        train(model, optimizer, [2])
        assert_identical(dict(sw.full_state_dict(model)), dict(sw.full_state_dict(runs[0][0])))


@pytest.mark.parametrize("name", ["Muon", "sw.Muon"])
def test_a_momentum_may_be_reset_and_a_copy_has_all_the_state(ranks, name):
    ranks.run(2, copying_and_resetting, name)


class Noisy(SharedRate):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data.add_(torch.randn_like(p))


def drawing_noise():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = sw.shard(seeded(build), mesh=mesh)
    optimizer, before = sw.per_tensor(Noisy(model.parameters())), torch.manual_seed(dist.get_rank()).get_state()
    moves = []
    for step in range(2):
        start = sw.full_state_dict(model)["head.weight"]
        train(model, optimizer, [step])
        moves.append(sw.full_state_dict(model)["head.weight"] - start)
    assert torch.equal(torch.get_rng_state(), before) and not torch.allclose(*moves, atol=0.1)
    return torch.cat([sw.local(each).detach().view(-1) for each in model.parameters()])


def test_replicas_draw_the_same_noise_whatever_their_seeds(ranks):
    shards = ranks.run(4, drawing_noise)
    assert_identical(shards[:2], shards[2:])


def compiled_step():
    model, optimizer = start("Adafactor")
    step = torch.compile(optimizer.step, backend="eager")
    for number in range(2):
        give_gradients(model, number)
        step()
    assert_identical(outcome(model, optimizer), expected("Adafactor", 2))


def test_the_step_may_be_compiled(ranks):
    ranks.run(2, compiled_step)


def compiled_torchao():
    results = []
    for sharded in (True, False):
        model, optimizer = start("torchao", sharded=sharded)
        for step in range(2):
            give_gradients(model, step)
            optimizer.step()
        results.append(outcome(model, optimizer))
    assert_identical(*results)


@pytest.mark.slow
def test_torchaos_compiled_kernels(ranks):
    ranks.run(2, compiled_torchao, deadline=900)
