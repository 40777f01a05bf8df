"""`shard(checksums=True)` names a real flipped bit before the update, and takes no edit for one."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise.engine import sharded_param_of
from tests.support.parity import Net, assert_same_weights, average_gradients, batch, seeded

BF16 = sw.Precision(compute=torch.bfloat16)
OPTIONS = {
    "full": {},
    "grads": {"strategy": "grads"},
    "optimizer, bf16": {"strategy": "optimizer", "precision": BF16},
    "none": {"strategy": "none"},
    "none, bf16": {"strategy": "none", "precision": BF16},
    "offload": {"offload": True, "recompute": True},
    "residual": {"precision": sw.Precision(compute=torch.bfloat16, residual=True)},
    "kept": {"keep_bytes": 2**20, "lockstep": True},
    "nf4": {"quantize": "nf4"},
}
QUICK = ("full", "optimizer, bf16", "offload", "residual")
CASES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in OPTIONS]


def flip(tensor):
    """The lowest bit of its first element, behind the back of every version counter."""
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    memory[tensor.storage_offset() * tensor.itemsize] ^= 1


def _linear_in(block):
    return next(each for each in block.modules() if isinstance(each, nn.Linear))


class Training:
    def __init__(self, name):
        self.device, self.rank, self.steps = sw.init(), dist.get_rank(), 0
        model = seeded(lambda: Net(width=64))
        model.blocks[2].requires_grad_(False)
        self.model = sw.shard(model, checksums=True, **OPTIONS[name])
        self.optimizer = sw.AdamW([each for each in model.parameters() if each.requires_grad])

    def backward(self):
        self.steps += 1
        self.optimizer.zero_grad()
        self.model(batch(self.rank, self.steps).to(self.device)).float().square().mean().backward()

    def step(self):
        self.backward()
        self.optimizer.step()

    def victim(self, block):
        """The largest of the block's parameters on rank 1."""
        params = [sharded_param_of(each) for each in self.model.blocks[block].parameters()]
        names = [None] * dist.get_world_size()
        dist.all_gather_object(names, max(params, key=lambda param: len(param.values)).name)
        return next(param for param in params if param.name == names[1])


def flips_at_rest(name, folder):
    job = Training(name)
    job.step()
    sw.save(folder / "sound", job.model, job.optimizer)
    trained, frozen = job.victim(1), job.victim(2)
    targets = [(trained.name, lambda: trained.values), (frozen.name, lambda: frozen.values)]
    targets += [(trained.name, lambda: trained.residual)] * (name == "residual")
    state = f"the optimizer's exp_avg for {trained.name}"
    targets += [(state, lambda: job.optimizer.state[trained.parameter]["exp_avg"]._local)]
    for named, memory in targets:
        job.step()
        if job.rank == 1:
            flip(memory())
        job.backward()
        before = trained.values.clone()
        for call in (job.optimizer.step, lambda: sw.save(folder / "corrupt", job.model)):
            with pytest.raises(sw.CorruptionError, match=rf"Rank 1 \(host .*\) has a corrupt shard of {named}:"):
                call()
        assert torch.equal(before, trained.values) and not (folder / "corrupt").exists()
        sw.load(folder / "sound", job.model, job.optimizer)
    job.step()


@pytest.mark.parametrize("name", CASES)
def test_a_flip_at_rest(ranks, tmp_path, name):
    ranks.run(2, flips_at_rest, name, tmp_path)


def flips_in_copies(name):
    job = Training(name)
    for block in (0, 2):  # The first is in the forward that is audited.
        linear, part = _linear_in(job.model.blocks[block]), []

        def strike(module, args, part=part):
            if job.rank == 1 and not part:
                part.append(next(each for each, value in module._parameters.items() if value is not None))
                flip(module._parameters[part[0]])

        if block == 0:
            sw.local(linear.weight).norm()  # What is over before the gather does not keep it from being checked.
        with linear.register_forward_pre_hook(strike):
            job.backward()
        with pytest.raises(sw.CorruptionError, match=rf"Rank 1 .* computed with a corrupt copy of blocks\.{block}\."):
            job.optimizer.step()
        job.step()


@pytest.mark.parametrize("name", [case for case in CASES if case.values != ("none",)])  # There the copy is the shard.
def test_a_flip_in_a_gathered_copy(ranks, name):
    ranks.run(2, flips_in_copies, name)


def edits(name, folder):
    job = Training(name)
    model, optimizer, weight = job.model, job.optimizer, _linear_in(job.model.blocks[0]).weight
    ema, held = sw.EMA(model, 0.5), []

    def write_back():
        with sw.gathered(model, writeback=True), torch.no_grad():
            _linear_in(model.blocks[0]).weight.add_(0.01)

    def evaluate(*, alone=False):
        if not alone or job.rank == 0:
            with ema.applied(), torch.no_grad():
                model(batch(0).to(job.device))
        sw.join(model)

    def raw(tensor):
        sw.join(model)
        if job.device.type == "cuda":
            torch.cuda.synchronize()
        tensor.data.mul_(0.9)

    def park():
        with sw.offloaded(model, optimizer):
            pass

    def unfreeze():
        model.blocks[2].requires_grad_(name != "nf4")

    for edit in (
        lambda: sw.save(folder / "own", model, optimizer),
        ema.update,
        evaluate,
        lambda: evaluate(alone=name == "full"),
        write_back,
        lambda: weight.data.mul_(0.9),
        lambda: optimizer.state[weight]["exp_avg"].zero_(),
        lambda: raw(sw.local(weight)),
        lambda: raw(sw.local(optimizer.state[weight]["exp_avg"])),
        lambda: held.append(sw.local(weight)),
        lambda: raw(held[0]),
        lambda: raw(held.pop()),
        lambda: sw.load(folder / "own", model, optimizer),
        lambda: model.load_state_dict(sw.full_state_dict(model)),
        lambda: optimizer.load_state_dict(optimizer.state_dict()),
        park,
        unfreeze,
    ):
        job.step()
        edit()
        job.step()


@pytest.mark.parametrize("name", CASES)
def test_no_edit_is_a_false_alarm(ranks, tmp_path, name):
    ranks.run(2, edits, name, tmp_path)


def _hidden(how, folder):
    job = Training("full")
    model, optimizer = job.model, job.optimizer
    job.step()
    sw.save(folder / "trained", model, optimizer, trainable_only=True)
    sw.save(folder / "weights", model)
    victim = job.victim(2 if how == "a load of the trained weights" else 1)
    if how == "an earlier read":
        sw.local(victim.parameter).norm()
        job.backward()
    if job.rank == 1:
        is_state = how in ("a load of the weights", "an earlier read")
        flip(optimizer.state[victim.parameter]["exp_avg"]._local if is_state else victim.values)
    if how == "an edit":
        victim.parameter.data.mul_(0.5)
    elif how == "a load of the trained weights":
        sw.load(folder / "trained", model, optimizer, trainable_only=True)
    elif how == "a load of the weights":
        sw.load(folder / "weights", model)
    elif how == "a new module":
        model.blocks[1].added = nn.Identity()
        model.blocks[1].added.gain = nn.Parameter(torch.ones(4))
    elif how == "parking":
        with sw.offloaded(model, optimizer):
            pass
    with pytest.raises(sw.CorruptionError, match=victim.name):
        job.step()


@pytest.mark.parametrize(
    "how",
    ["an edit", "an earlier read", "a load of the trained weights", "a load of the weights", "a new module", "parking"],
)
def test_nothing_hides_a_flip(ranks, tmp_path, how):
    ranks.run(2, _hidden, how, tmp_path)


def _uneven_ranks_on_a_mesh():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    plain, model = seeded(Net), sw.shard(seeded(Net), mesh=mesh, checksums=True)
    optimizers = [torch.optim.Adafactor(each.parameters()) for each in (plain, model)]
    paths = [[0, 1, 2], [2], None, [1, 1]]
    for step in range(3):
        for rank, path in enumerate(paths):
            for each in [plain, model][: 1 + (rank == dist.get_rank())] if path else ():
                each(batch(rank, step), path).square().mean().backward()
        average_gradients(plain, 4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, plain)


def test_ranks_that_take_different_paths_train_as_without_checksums(ranks):
    ranks.run(4, _uneven_ranks_on_a_mesh)
