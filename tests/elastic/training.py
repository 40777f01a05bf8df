"""A small job with all that makes recovery hard, written once for Elastic and once for one plain process."""

import copy
from dataclasses import dataclass, field

import torch
from torch import nn

import shardwise as sw
from shardwise.checkpoint.live import finish_earlier_saves

BATCH = 7  # No world size from 2 to 6 divides it.
DECAY = 0.9


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6)) for _ in range(3))
        self.blocks[1][0].requires_grad_(False)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.unused = nn.Parameter(torch.ones(5))
        self.register_buffer("running", torch.zeros(()))

    def forward(self, tokens):
        if self.training:  # A forward that is counted twice, or draws twice, changes every later loss.
            self.running.mul_(0.9).add_(0.1 * torch.rand(()))
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden) * (self.gain + self.running.clone())


class Stream:
    def __init__(self):
        self.position = 0

    def take(self):
        self.position += 1
        return torch.randint(11, (BATCH, 2), generator=torch.Generator().manual_seed(self.position))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@dataclass(frozen=True)
class Recipe:
    steps: int = 6
    optimizer: str = "Adam"
    shard: dict = field(default_factory=dict)
    elastic: dict = field(default_factory=dict)
    mesh: tuple | None = None
    edits: dict = field(default_factory=dict)
    """By step, what `after_step` does to the state: one of `edit`'s kinds."""
    skips: tuple = ()
    saves: tuple = ()
    awaits_saves: tuple = ()
    """The steps that first wait for the checkpoint in flight, so that there is surely one to fall back to."""
    evaluates: bool = False
    is_meta: bool = False


def make_optimizer(kind, params):
    if kind == "SGD":
        return torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.1)
    if kind == "Adam":
        return torch.optim.Adam(params, lr=0.02, eps=1e-3, weight_decay=0.1)
    return sw.AdamW(params, lr=0.02, eps=1e-3, offload_state=0.5 * (kind == "offloaded AdamW"))


def summed_loss(model, batch):
    return nn.functional.cross_entropy(model(batch[:, 0]).float(), batch[:, 1], reduction="sum")


def edit(kind, model, optimizer, folder):
    """None is idempotent, and each works on plain and sharded models."""
    if kind == "writeback":
        with sw.gathered(model, writeback=True), torch.no_grad():
            model.blocks[0][0].weight.mul_(0.5)[0].add_(1)
            model.blocks[1][0].weight.mul_(1.5)
    elif kind == "in place":
        for param in model.parameters():
            param.data.mul_(0.9)
    elif kind == "local":  # As a native kernel writes: no version counter shows it.
        for param in model.parameters():
            sw.local(param).data.mul_(0.9)
        sw.local(optimizer.state[model.gain]["exp_avg"]).data.zero_()
    elif kind == "hyperparameters":
        optimizer.param_groups[0]["weight_decay"] *= 3
        optimizer.param_groups[0]["lr"] *= 2
    elif kind == "forget":
        optimizer.state.clear()
    elif kind == "unfreeze":
        model.blocks[1][0].requires_grad_(True)
        optimizer.add_param_group({"params": list(model.blocks[1][0].parameters())})
    elif kind == "save":
        sw.save(folder / "own", model, optimizer)
    elif kind == "load":
        sw.load(folder / "own", model, optimizer)
    else:
        assert kind is None


class Halving:
    """A scheduler that works from the rate it finds, and copes with new groups, as torch's do not."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        for group in self.optimizer.param_groups:
            group["lr"] *= 1 - 0.3 / self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def make_scheduler(recipe, optimizer):
    return (
        Halving(optimizer)
        if "unfreeze" in recipe.edits.values()
        else torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    )


def plain_run(recipe, folder):
    """The weights and their average."""
    torch.manual_seed(0)
    model, stream = Net(), Stream()
    optimizer = make_optimizer(recipe.optimizer, [param for param in model.parameters() if param.requires_grad])
    scheduler, average = make_scheduler(recipe, optimizer), copy.deepcopy(model)
    for index in range(recipe.steps):
        (summed_loss(model, stream.take()) / BATCH).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if index not in recipe.skips:
            optimizer.step()
            scheduler.step()
        optimizer.zero_grad()
        for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
            ours.data.lerp_(theirs.data, 1 - DECAY) if theirs.requires_grad else ours.data.copy_(theirs.data)
        edit(recipe.edits.get(index), model, optimizer, folder)
        for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
            if not theirs.requires_grad:
                ours.data.copy_(theirs.data)
    average.running = model.running
    return model.state_dict(), average.state_dict()


def elastic_run(recipe, folder, at=lambda moment, step: None):
    """`at` is told of each moment at which a fault may strike."""
    torch.manual_seed(0)
    options, model, stream, now = dict(recipe.shard), Net(), Stream(), [None]
    if recipe.is_meta:
        random_state = torch.get_rng_state()
        with torch.device("meta"):
            model = Net()
        torch.set_rng_state(random_state)
        options["weights"] = folder / "first.safetensors"
    if recipe.mesh and not sw.joining():
        names = "replicate", "shard"
        options["mesh"] = torch.distributed.init_device_mesh("cpu", recipe.mesh, mesh_dim_names=names)
    sw.shard(model, **options)
    optimizer = make_optimizer(recipe.optimizer, [param for param in model.parameters() if param.requires_grad])
    ema, calls = sw.EMA(model, DECAY), []
    model.blocks[1].register_forward_hook(lambda *_: at("forward" if model.training else "evaluation", now[0]))
    model.blocks[0][2].bias.register_hook(lambda _: at("backward", now[0]))
    optimizer.register_step_post_hook(lambda *_: at("update", now[0]))

    def gradients(step):
        now[0] = step
        calls.append(("gradients", step.index, step.world_size))
        if step.index in recipe.awaits_saves:
            finish_earlier_saves()
        batch = step.share(stream.take())
        summed_loss(model, batch).backward()
        total = torch.tensor(len(batch))
        torch.distributed.all_reduce(total, group=step.group)
        assert sw.normalize_grads_(model, len(batch)) == total == BATCH
        sw.clip_grad_norm_(model, 1.0)
        if step.index in recipe.skips and step.rank == step.world_size - 1:
            step.skip()
        if step.index in recipe.saves:
            step.save()
        at("commit", step)

    def after_step(step):
        now[0] = step
        calls.append(("after_step", step.index, step.world_size))
        at("before the average", step)
        ema.update()
        at("after the average", step)
        if recipe.evaluates:
            with ema.applied(), torch.no_grad():
                model.eval()(torch.arange(3))
            model.train()
        edit(recipe.edits.get(step.index), model, optimizer, folder)
        at("after_step", step)

    def on_resize(step):
        calls.append(("on_resize", step.index, step.world_size))
        at("on_resize", step)

    scheduler, state = make_scheduler(recipe, optimizer), {"ema": ema, "stream": stream}
    elastic = sw.Elastic(model, optimizer, scheduler=scheduler, state=state, **recipe.elastic)
    result = elastic.run(gradients, steps=recipe.steps, after_step=after_step, on_resize=on_resize)
    weights = sw.full_state_dict(model)
    with ema.applied():
        average = sw.full_state_dict(model)
    shards = model.gain._spec.param.context.mesh.shards
    return {"result": result, "weights": weights, "average": average, "calls": calls, "shards": shards}
