"""A stock optimizer's step, run on whole tensors by their owners."""

import threading
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shardwise.engine.model.lookup import sharded_params_in
from shardwise.engine.model.per_tensor.counters import Counters
from shardwise.engine.model.per_tensor.exchange import Item, run_on_owners
from shardwise.engine.model.per_tensor.ownership import Ownership
from shardwise.engine.model.per_tensor.packing import PackedState
from shardwise.engine.model.per_tensor.probe import refuse_if_coupled
from shardwise.engine.model.sharded_model import models_of
from shardwise.engine.spec.optimizers import is_known, library_of, stepped_by
from shardwise.engine.storage.flat import ShardedParam
from shardwise.engine.tensor.sharded import ShardedTensor
from shardwise.errors import ShardwiseError

_COLLECTIVES = ("all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all", "broadcast", "gather", "scatter")


class _Running(threading.local):
    optimizer: Optimizer | None = None
    """The one whose own code is at work on a batch."""


running = _Running()


@dataclass
class PreparedUpdate:
    """All that a step needs from other ranks, worked out with no change to the weights or the optimizer's state."""

    results: dict[Tensor, Tensor] = field(default_factory=dict)
    """By parameter, this rank's part of what its owner computed. For a stock optimizer that is the new master."""
    states: dict[Tensor, dict[str, Any]] = field(default_factory=dict)
    """The new state of the parameters that this rank owns."""
    counters: Counters | None = None
    seed: int | None = None


class PerTensorStep:
    """One step of `optimizer`. `step` is its class's own code, without the hooks."""

    def __init__(self, optimizer: Optimizer, ownership: Ownership, step: Callable[[Optimizer], Any]) -> None:
        self._optimizer, self._ownership, self._step = optimizer, ownership, step
        self._library, self._is_known = library_of(optimizer), is_known(optimizer)
        self._prepared: PreparedUpdate | None = None
        self._seed: int | None = None

    def run(self) -> None:
        """Collective."""
        self._finish(self._exchange())

    def prepare(self) -> PreparedUpdate:
        """Collective. With `apply`, it does what `run` does."""
        self._prepared = PreparedUpdate()
        self._prepared.counters, self._prepared.seed = self._exchange(), self._seed
        return self._prepared

    @torch.no_grad()
    def apply(self, prepared: PreparedUpdate) -> None:
        assert prepared.counters is not None
        for param in sharded_params_in(prepared.results):
            param.set_master(prepared.results[param.parameter])
        self._optimizer.state.update(prepared.states)
        self._seed = prepared.seed
        self._finish(prepared.counters)

    def _sharded(self) -> list[ShardedParam]:
        """An optimizer that is not known may also update a tensor that has no gradient."""
        params = dict.fromkeys(sharded_params_in(stepped_by(self._optimizer)))
        return [p for p in params if p.grad is not None or (not self._is_known and p.parameter.requires_grad)]

    @torch.no_grad()
    def _exchange(self) -> Counters:
        optimizer, ownership, params = self._optimizer, self._ownership, self._sharded()
        if not (self._is_known or ownership.is_probed):
            refuse_if_coupled(optimizer, self._step_guarded)
            ownership.is_probed = True
        ownership.assign(params)
        if not self._is_known and params:
            own_seed = zlib.crc32(torch.get_rng_state().numpy().tobytes(), ownership.revision)
            seeds = params[0].flat.mesh.host_group.combine(np.array([own_seed]), np.maximum, "to agree on a seed")
            self._seed = int(seeds[0])
        if self._library == "bitsandbytes" and not getattr(optimizer, "initialized", True):
            optimizer.check_overrides()  # type: ignore[attr-defined]  # It must see all the parameters at once.
        self._counters = Counters(optimizer)
        for model in models_of(params):
            own = [param for param in params if param.context is model]
            if self._prepared is not None:
                self._prepared.results |= {p.parameter: p.values.new_empty(0, dtype=p.flat.master_dtype) for p in own}
            owners: Any = [ownership.owner_of(param.parameter) for param in own]
            run_on_owners(model, [ownership.item_of(param) for param in own], self, owners)
            if model.mesh.host_group.any(bool(self._counters.changes), "at the end of an optimizer's step"):
                for changes in model.mesh.host_group.exchange(self._counters.changes):
                    self._counters.merge(changes)
        return self._counters

    def _finish(self, counters: Counters) -> None:
        """Every rank updates its own plain parameters."""
        params = self._sharded()
        plain = {each for each in stepped_by(self._optimizer) if not isinstance(each, ShardedTensor)}
        if plain or not params:
            with _seeded(self._seed, 0, next(iter(plain)).device if plain else torch.device("cpu")):
                self._step_only(plain)
            counters.rewind()
        counters.advance()
        self._ownership.counted.update(counters.changed_attributes)
        # On ranks that hold none of a parameter too, so that all come to the same view of what to gather again.
        torch.autograd.graph.increment_version([param.values for param in params])

    # The `Work` of the exchange.

    def dtypes(self, item: Item) -> Sequence[torch.dtype]:
        flat, grad = item.param.flat, item.param.grad
        return (flat.master_dtype,) if grad is None else (flat.master_dtype, flat.grad_dtype)

    def inputs(self, item: Item) -> Sequence[Tensor]:
        grad: Any = item.param.grad
        return (item.param.master(),) if grad is None else (item.param.master(), grad._local)

    def compute(self, batch: dict[Item, list[Tensor]]) -> None:
        with ExitStack() as stack:
            for item, tensors in batch.items():
                stack.enter_context(self._state_on_device(item.param))
                stack.enter_context(_as_plain(item.param, tensors))
            stack.callback(self._counters.rewind)
            stack.enter_context(_seeded(self._seed, item.param.key, item.param.context.device))
            self._step_only({item.param.parameter for item in batch})

    def deliver(self, item: Item, result: Tensor) -> None:
        param = item.param
        if self._prepared is None:
            param.set_master(result.to(param.values.device))
        else:
            self._prepared.results[param.parameter] = result.to(param.values.device, copy=True)

    @contextmanager
    def _state_on_device(self, param: ShardedParam) -> Iterator[None]:
        """Offloaded state visits the device. For a prepared update, the optimizer works on a copy."""
        states, prepared, device = self._optimizer.state, self._prepared, param.context.device
        if prepared is None and not param.context.is_staged:
            yield
            return
        before = states.pop(param.parameter, {})
        try:
            if before:
                states[param.parameter] = PackedState.of(before).to(device, copy=True).unpack()
            yield
        finally:
            after = PackedState.of(states.pop(param.parameter, {})).to(param.values.device).unpack()
            if prepared is not None:
                prepared.states[param.parameter], after = after, before
            if after:
                states[param.parameter] = after

    def _step_only(self, parameters: Collection[Tensor]) -> None:
        optimizer = self._optimizer
        with ExitStack() as stack:
            for group in optimizer.param_groups:
                lists: dict[str, Any] = {name: group[name] for name in ("params", "param_names") if name in group}
                stack.callback(group.update, lists)
                chosen = [each in parameters for each in group["params"]]
                if self._library == "bitsandbytes":  # It looks up a tensor's options by its position.
                    absent = torch.empty(0, device="cpu")
                    group["params"] = [each if each in parameters else absent for each in group["params"]]
                else:
                    group.update({name: list(compress(values, chosen)) for name, values in lists.items()})
            self._step_guarded(optimizer)

    def _step_guarded(self, optimizer: Optimizer) -> None:
        running.optimizer = optimizer
        try:
            with nullcontext() if self._is_known else _refusing_collectives(optimizer):
                self._step(optimizer)
        finally:
            running.optimizer = None


@contextmanager
def _as_plain(param: ShardedParam, tensors: list[Tensor]) -> Iterator[None]:
    """The user's parameter is a plain, whole one in this context. It stays the same object, which may be a key.

    `tensors` are its weight and any gradient. Afterwards the first is the weight as the optimizer has left it.
    """
    parameter: Any = param.parameter
    sharded_class = type(parameter)
    spare = tensors[0].view(param.shape).detach().requires_grad_(parameter.requires_grad)
    torch._C._swap_tensor_impl(parameter, spare)
    parameter.__class__ = next(base for base in sharded_class.__mro__ if not issubclass(base, ShardedTensor))
    try:
        for grad in tensors[1:]:
            parameter.grad = grad.view(param.shape).to(parameter.dtype)
        yield
    finally:
        updated = parameter.detach()
        parameter.__class__ = sharded_class
        torch._C._swap_tensor_impl(parameter, spare)
        tensors[0] = updated.reshape(-1).to(tensors[0].dtype)


@contextmanager
def _seeded(seed: int | None, key: int, device: torch.device) -> Iterator[None]:
    """An owner draws what its replicas do, and leaves the program's generators as they are on the other ranks."""
    if seed is None:
        yield
        return
    seed, is_cuda = hash((seed, key)) % 2**63, device.type == "cuda"
    with torch.random.fork_rng(devices=[device] * is_cuda):
        torch.default_generator.manual_seed(seed)
        if is_cuda:
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def _refusing_collectives(optimizer: Optimizer) -> Iterator[None]:
    """Some optimizers share out their own work, taking every rank to have the same tensors. Here none has."""

    def guarded(collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if running.optimizer is None:  # Another thread's.
                return collective(*args, **kwargs)
            raise ShardwiseError(
                f"{type(optimizer).__name__}.step() calls {collective.__name__}, but under per_tensor each rank has "
                "other tensors. Use its version for a single device."
            )

        return call

    originals = {name: getattr(dist, name) for name in _COLLECTIVES}
    vars(dist).update({name: guarded(collective) for name, collective in originals.items()})
    try:
        yield
    finally:
        vars(dist).update(originals)
