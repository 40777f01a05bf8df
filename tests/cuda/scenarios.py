"""Training programs that between them use every transfer. They run on emulated GPUs, and on real ones.

Each takes a `Trainer`, and is run twice: on a plain model in one process, which does every rank's work in turn, and
on a sharded one. Nothing is compared until both have ended, as reading a result would stall the host and hide races.
"""

import contextlib
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw
from shardwise.engine import sharded_state, writing
from tests.support.parity import STRATEGIES, Net, average_gradients, batch, seeded, sgd


class Trainer:
    """One plain process."""

    def __init__(self, device, folder, options):
        self.device, self.folder, self.results = device, folder, []
        self.ranks = range(1 if "tp_plan" in options else dist.get_world_size())
        self.model = self.prepare(seeded(Net).to(device), options)
        self.optimizer = sgd(self.model.parameters())
        self._inputs = torch.stack([batch(seed) for seed in range(16)]).to(device)
        self._steps = 0

    def loss(self, rank, microbatch=0, path=None):
        return self.model(self._inputs[(rank + 3 * microbatch + 5 * self._steps) % 16], path).float().square().mean()

    def backward(self, microbatch=0):
        for rank in self.ranks:
            self.loss(rank, microbatch).backward()

    def train(self, steps=1):
        for _ in range(steps):
            self.backward()
            self.step()

    def step(self):
        self.results.append(self.clip(0.5))
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._steps += 1

    def note(self, tensors):
        self.results.append({name: tensor.detach().float().clone() for name, tensor in tensors})

    def prepare(self, model, options):
        return model

    def clip(self, most):
        average_gradients(self.model, len(self.ranks))
        return nn.utils.clip_grad_norm_(self.model.parameters(), most).float()

    def weights(self):
        return self.model.state_dict().items()

    def no_sync(self):
        return contextlib.nullcontext()

    def gathered(self):
        return contextlib.nullcontext()

    def offloaded(self):
        return contextlib.nullcontext()

    def unshard(self):
        average_gradients(self.model, len(self.ranks))

    def save(self):
        """Returns what waits for the save to end."""
        self._saved = {name: tensor.clone() for name, tensor in self.weights()}
        return lambda: None

    def load(self):
        self.model.load_state_dict(self._saved)


def in_pairs():
    """Models that are sharded in this context reduce in two levels, which real hosts do only from six ranks."""
    return mock.patch("shardwise.comm.mesh.first_level_size", lambda hosts: len(hosts) if len(hosts) % 2 else 2)


class ShardedTrainer(Trainer):
    def prepare(self, model, options):
        self.ranks = [dist.get_rank()]
        if "tp_plan" in options:
            self.ranks, options = [0], options | {"parallel": sw.Parallel(tensor=dist.get_world_size())}
        if replicas := options.get("mesh"):
            shape, names = (replicas, dist.get_world_size() // replicas), ("replicate", "shard")
            options = options | {"mesh": init_device_mesh(self.device.type, shape, mesh_dim_names=names)}
        options = dict(options)
        with in_pairs() if options.pop("two_levels", False) else contextlib.nullcontext():
            return sw.shard(model, device=self.device, **options)

    def clip(self, most):
        return sw.clip_grad_norm_(self.model, most)

    def weights(self):
        return sw.full_tensors(self.model, reuse=True)

    def no_sync(self):
        return sw.no_sync(self.model)

    def gathered(self):
        return sw.gathered(self.model, writeback=True)

    def offloaded(self):
        return sw.offloaded(self.model, self.optimizer)

    def unshard(self):
        sw.unshard(self.model)

    def save(self):
        return sw.save(self.folder, self.model, self.optimizer, wait=False).result

    def load(self):
        sw.load(self.folder, self.model)


def steps(trainer):
    # The first step runs on a guessed schedule, and the second on a remembered one.
    trainer.train(2)


def accumulation(trainer):
    for _ in range(2):
        with trainer.no_sync():
            trainer.backward(0)
        trainer.backward(1)
        trainer.backward(2)
        trainer.step()


def divergence(trainer):
    """Ranks skip, repeat and reorder blocks, and run none, one or two microbatches."""
    paths = [[[0, 1, 2]], [[2, 0], [1, 1]], [], [[0]]]
    for step in range(3):
        for rank in trainer.ranks:
            for microbatch, path in enumerate(paths[(rank + step) % len(paths)]):
                trainer.loss(rank, microbatch, path).backward()
        trainer.step()


def uneven_sums(trainer):
    """Rank 0 skips a block while it accumulates, so its bucket is narrow where the others' are wide."""
    for _ in range(2):
        for rank in trainer.ranks:
            with trainer.no_sync():
                trainer.loss(rank, 0, [0, 1, 2] if rank else [0, 2]).backward()
            trainer.loss(rank, 1).backward()
        trainer.step()


def evaluation(trainer):
    trainer.train()
    with torch.inference_mode():
        trainer.results.append(trainer.loss(0, path=[0, 2]))
    trainer.train()


class _Fault(Exception):
    pass


def _fail(*_):
    raise _Fault


def retries(trainer):
    """A forward fails with a gather in flight, and then a backward with a reduce in flight."""
    trainer.train()
    block = trainer.model.blocks[1]
    for register in (block.up.register_forward_hook, block.register_full_backward_pre_hook):
        with register(_fail), pytest.raises(_Fault):
            trainer.backward()
        trainer.optimizer.zero_grad()
        trainer.train()


def _halve(trainer):
    with torch.no_grad():
        for param in trainer.model.parameters():
            param.mul_(0.5)


def edit_after_failure(trainer):
    with trainer.model.blocks[1].up.register_forward_hook(_fail), pytest.raises(_Fault):
        trainer.backward()
    _halve(trainer)
    trainer.train()


def whole_tensors(trainer):
    trainer.train()
    trainer.note(trainer.weights())
    next(iter(trainer.weights()))  # Left early, with the next gather in flight.
    with trainer.gathered():
        _halve(trainer)
    trainer.train()
    trainer.backward()
    trainer.unshard()
    trainer.note((name, param.grad) for name, param in trainer.model.named_parameters())


def forward_only(trainer):
    """Leaves the compute stream busy and the masters as they were, so that they can be compared exactly."""
    with torch.no_grad():
        trainer.loss(0)


def _while_saving(trainer, change):
    trainer.train()
    finish = trainer.save()
    change(trainer)
    finish()
    trainer.note(trainer.weights())
    trainer.load()


def save_then_step(trainer):
    for _ in range(2):  # The second save reuses the first one's host memory.
        _while_saving(trainer, Trainer.train)


class _LocalDecay(torch.optim.Optimizer):
    """Like a custom kernel, it writes to memory without the engine seeing an operation."""

    def step(self):
        for param in self.param_groups[0]["params"]:
            sw.local(param).detach().mul_(0.5)


def save_then_local_step(trainer):
    _while_saving(trainer, lambda trainer: _LocalDecay(trainer.model.parameters(), {}).step())


def save_then_edit(trainer):
    _while_saving(trainer, _halve)


def save_then_overwrite(trainer):
    """As a loader does it: straight into the shards' memory."""

    def overwrite(trainer):
        with writing(trainer.model):
            for piece in sharded_state(trainer.model).pieces:
                piece.values.fill_(0.25)

    _while_saving(trainer, overwrite)


def save_then_reset_momentum(trainer):
    def reset(trainer):
        for state in trainer.optimizer.state.values():
            state["momentum_buffer"].zero_()

    _while_saving(trainer, reset)


def save_then_write_back(trainer):
    def write_back(trainer):
        with trainer.gathered():
            _halve(trainer)

    _while_saving(trainer, write_back)


def save_then_drop_optimizer(trainer):
    def drop_state(trainer):
        trainer.optimizer.state.clear()

    _while_saving(trainer, drop_state)


def parking(trainer):
    trainer.train()
    trainer.backward()
    with trainer.offloaded():
        trainer.backward(1)
        with torch.no_grad():
            trainer.results.append(trainer.loss(0))
    trainer.step()


def save_then_park(trainer):
    def park(trainer):
        with trainer.offloaded():
            _halve(trainer)

    _while_saving(trainer, park)


def save_then_average(trainer):
    ema = sw.EMA(trainer.model, 0.5) if isinstance(trainer, ShardedTrainer) else None
    trainer.train()
    if ema:
        saving = sw.save(trainer.folder, trainer.model, state={"ema": ema}, wait=False)
        ema.update()
        saving.result()


def save_then_apply_average(trainer):
    ema = sw.EMA(trainer.model, 0.5) if isinstance(trainer, ShardedTrainer) else None

    def swap_in_and_out(trainer):
        with ema.applied() if ema else contextlib.nullcontext():
            pass

    _while_saving(trainer, swap_in_and_out)


def offloaded_state(trainer):
    """AdamW's large eps keeps the comparison from hanging on gradients that are nearly zero."""
    options = {"lr": 0.05, "eps": 1e-2}
    if isinstance(trainer, ShardedTrainer):
        trainer.optimizer = sw.AdamW(trainer.model.parameters(), offload_state=0.6, **options)
    else:
        trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), **options)
    trainer.train()
    _while_saving(trainer, Trainer.train)


def whole_tensor_optimizer(trainer):
    trainer.optimizer = torch.optim.Adafactor(trainer.model.parameters())
    with mock.patch("shardwise.engine.model.per_tensor.exchange.SMALLEST_ROUND", 1):
        trainer.train(2)


def save_then_unshard(trainer):
    trainer.train()
    finish = trainer.save()
    trainer.unshard()
    finish()


@dataclass(frozen=True)
class Scenario:
    program: object
    options: dict = field(default_factory=dict)
    """For `shard`. But `mesh` counts replicas, `two_levels` asks for `in_pairs`, and `tp_plan` for one tensor group."""
    ranks: int = 2

    def run(self, device, folder, around=contextlib.nullcontext):
        """Return the sharded results, made within the context `around()`, and the plain ones."""
        compute = getattr(self.options.get("precision"), "compute", None)
        expected = self._results(Trainer, device, folder, compute)
        with around():
            return self._results(ShardedTrainer, device, folder, None), expected

    def _results(self, kind, device, folder, compute):
        trainer = kind(device, folder, self.options)
        if compute:
            trainer.model.forward = partial(_forward_in, compute, trainer.model, seeded(Net))
        self.program(trainer)
        trainer.note(trainer.weights())
        return trainer.results


def _forward_in(dtype, model, skeleton, inputs, path):
    """Mixed precision by hand: fp32 masters, cast for each pass."""
    cast = {name: param.to(dtype) for name, param in model.named_parameters()}
    return torch.func.functional_call(skeleton, cast, (inputs.to(dtype), path))


_BF16 = {"precision": sw.Precision(compute=torch.bfloat16)}
_OFFLOAD = {"offload": True}

SCENARIOS = {
    **{f"steps-{strategy}": Scenario(steps, {"strategy": strategy}) for strategy in STRATEGIES},
    "steps-bf16": Scenario(steps, _BF16),
    "steps-bf16-grads": Scenario(steps, _BF16 | {"strategy": "grads"}),
    "steps-bf16-reduce-scatter": Scenario(steps, _BF16 | {"all_to_all": False}),
    "steps-bf16-two-levels": Scenario(steps, _BF16 | {"two_levels": True}, ranks=4),
    "steps-bf16-mesh": Scenario(steps, _BF16 | {"mesh": 2}, ranks=4),
    "uneven-sums-bf16": Scenario(uneven_sums, _BF16),
    "steps-recompute": Scenario(steps, {"recompute": True}),
    "steps-offloaded-inputs": Scenario(steps, {"recompute": True, "offload_inputs": True}),
    "retries-offloaded-inputs": Scenario(retries, {"recompute": True, "offload_inputs": True}),
    "steps-tensor": Scenario(steps, {"tp_plan": {"up": "colwise", "down": "rowwise"}}),
    "steps-lockstep": Scenario(steps, {"lockstep": True}),
    "steps-no-overlap": Scenario(steps, {"prefetch": False, "overlap": False}),
    "steps-mesh": Scenario(steps, {"mesh": 2}, ranks=4),
    "steps-offload": Scenario(steps, _OFFLOAD),
    "steps-offload-grads": Scenario(steps, _OFFLOAD | _BF16 | {"strategy": "grads"}),
    "accumulation-offload": Scenario(accumulation, _OFFLOAD),
    "accumulation-replicas-offload": Scenario(accumulation, _OFFLOAD | {"mesh": 2}),
    "divergence-offload": Scenario(divergence, _OFFLOAD),
    "edit-after-failure-offload": Scenario(edit_after_failure, _OFFLOAD),
    "whole-tensors-offload": Scenario(whole_tensors, _OFFLOAD),
    "background-save-offload": Scenario(save_then_step, _OFFLOAD),
    "optim-staging-full": Scenario(offloaded_state),
    "optim-staging-grads": Scenario(offloaded_state, {"strategy": "grads"}),
    "per-tensor-exchange": Scenario(whole_tensor_optimizer),
    "per-tensor-offload": Scenario(whole_tensor_optimizer, _OFFLOAD),
    "parked-memory": Scenario(parking),
    "save-then-parked-memory": Scenario(save_then_park),
    "save-then-ema-update": Scenario(save_then_average),
    "save-then-ema-swap": Scenario(save_then_apply_average),
    "accumulation-full": Scenario(accumulation),
    "accumulation-optimizer": Scenario(accumulation, {"strategy": "optimizer"}),
    "divergence-full": Scenario(divergence, ranks=3),
    "divergence-grads": Scenario(divergence, {"strategy": "grads"}),
    "divergence-mesh": Scenario(divergence, {"mesh": 2}, ranks=4),
    "evaluation": Scenario(evaluation),
    "retries-full": Scenario(retries),
    "retries-grads": Scenario(retries, {"strategy": "grads"}),
    "edit-after-failure-full": Scenario(edit_after_failure),
    "edit-after-failure-grads": Scenario(edit_after_failure, {"strategy": "grads"}),
    "whole-tensors-full": Scenario(whole_tensors),
    "whole-tensors-grads": Scenario(whole_tensors, {"strategy": "grads"}),
    "whole-tensors-piece-with-residual": Scenario(forward_only, {"precision": sw.Precision(residual=True)}),
    "background-save-full": Scenario(save_then_step),
    "background-save-grads": Scenario(save_then_step, {"strategy": "grads"}),
    "save-then-local-stepping": Scenario(save_then_local_step),
    "save-then-writing-weights": Scenario(save_then_edit),
    "save-then-writing-momentum": Scenario(save_then_reset_momentum),
    "save-then-settle": Scenario(save_then_overwrite),
    "save-then-write-back": Scenario(save_then_write_back),
    "save-then-free-download-source": Scenario(save_then_drop_optimizer),
    "save-then-unshard": Scenario(save_then_unshard),
}
