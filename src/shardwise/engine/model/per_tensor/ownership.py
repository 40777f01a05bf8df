"""Which rank keeps a per-tensor optimizer's state for each parameter, and how another rank reads it."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from shardwise.comm import Grid, Mesh, ShardServer, written_event
from shardwise.engine.model.per_tensor.counters import Place
from shardwise.engine.model.per_tensor.exchange import Item
from shardwise.engine.model.per_tensor.packing import PackedState, allocate, contents, describe, trusted_libraries
from shardwise.engine.spec.optimizers import by_saved_id, innermost, is_known, is_per_tensor, stepped_by
from shardwise.engine.storage.flat import ShardedParam
from shardwise.engine.storage.values import Memory, require_host_memory
from shardwise.engine.tensor.sharded import ShardedTensor, read_full
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import ShardwiseError
from shardwise.layout.owners import choose_owners

_ownerships: "WeakKeyDictionary[Optimizer, Ownership]" = WeakKeyDictionary()


def ownership_of(optimizer: Optimizer) -> "Ownership | None":
    """None unless it is a per-tensor optimizer."""
    if (inner := innermost(optimizer)) not in _ownerships and is_per_tensor(inner):
        _ownerships[inner] = Ownership(inner)
        if not is_known(inner):
            trusted_libraries.add(type(inner).__module__.partition(".")[0])
        inner.register_state_dict_post_hook(_add_other_ranks_state, prepend=True)
    return _ownerships.get(inner)


class Ownership:
    """A parameter gets an owner when it first needs one, and keeps it. An owner is a shard's number, in every replica.

    Every rank must call the methods that change it in one order, with equal arguments. None waits for another rank.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._orthogonalizes = "Muon" in type(optimizer).__name__
        self._state: object = optimizer.state
        """`load_state_dict` replaces this object, in any optimizer."""
        self._owners: dict[Tensor, tuple[Grid, int]] = {}
        self._loads: dict[Grid, list[int]] = {}
        self._keys: dict[Grid, int] = {}
        """What the owners on each grid have last published their state as."""
        self._published: list[tuple[ShardServer, int]] = []
        self.revision = 0
        """Ranks that disagree on it have loaded or stepped differently."""
        self.is_probed = False
        self.counted: set[Place] = set()
        """The optimizer's attributes that its steps change, and that a resume therefore needs."""

    def item_of(self, param: ShardedParam) -> Item:
        numel, short = param.shape.numel(), min(param.shape, default=1)
        return Item.of(param, short * (2 * numel + short * short) if self._orthogonalizes else numel)

    def assign(self, params: Iterable[ShardedParam]) -> None:
        """Choose owners for those that have none."""
        by_grid: dict[Grid, list[ShardedParam]] = {}
        for param in (param for param in params if self.owner_of(param.parameter) is None):
            by_grid.setdefault(param.flat.mesh.grid, []).append(param)
        for grid, new in by_grid.items():
            loads = self._loads.setdefault(grid, [0] * len(grid.rows[0]))
            owners = choose_owners([self.item_of(param).task for param in new], loads)
            self._owners |= {param.parameter: (grid, owner) for param, owner in zip(new, owners, strict=True)}

    def owner_of(self, parameter: Tensor) -> int | None:
        """None if it has none among the ranks that shard it now."""
        grid, owner = self._owners.get(parameter, (None, None))
        return owner if (param := sharded_param_of(parameter)) and param.flat.mesh.grid == grid else None

    def is_elsewhere(self, parameter: Tensor) -> bool:
        param = sharded_param_of(parameter)
        return param is not None and self.owner_of(parameter) not in (None, param.flat.mesh.shard)

    def draft(self, params: Iterable[ShardedParam]) -> "Ownership":
        """A copy in which `params` have owners too, for a load that may yet fail. `adopt` makes it count."""
        draft = copy.copy(self)
        draft._owners, draft._loads = dict(self._owners), copy.deepcopy(self._loads)
        draft.assign(params)
        return draft

    def adopt(self, draft: "Ownership") -> None:
        """After a sync point, as all the state is replaced."""
        self.withdraw()
        self._owners = {each: at for each, at in draft._owners.items() if draft.owner_of(each) is not None}
        self._loads = draft._loads

    def reset(self) -> None:
        """When the job has other ranks, some of which may be new."""
        self.withdraw()
        self._owners, self._loads, self._keys, self.revision = {}, {}, {}, 0

    def describe(self) -> str:
        """For a sync point. Ranks differ in it if only some have loaded, or state has come from another optimizer's."""
        params = filter(None, map(sharded_param_of, self._owners))
        digest = sum(hash((param.key, self._owners[param.parameter][1])) for param in params) % 2**32
        return f"revision {self.revision} of state with owners {digest:08x}; only load_state_dict can move such state"

    def require_reachable(self) -> None:
        for parameter, (grid, _) in self._owners.items():
            if len(grid.rows[0]) > 1 and self.owner_of(parameter) is None:
                raise ShardwiseError(
                    "The optimizer's state lies with the ranks that its parameters were sharded over earlier, as after "
                    "shardwise.unshard. Make a new optimizer. To keep the state, call shardwise.save before the change "
                    "and shardwise.load after it."
                )

    def is_loaded(self, optimizer: Optimizer) -> bool:
        """Whether this rank has been given all the state since `keep_owned`."""
        return optimizer.state is not self._state

    def keep_owned(self, optimizer: Optimizer) -> None:
        """Share out the state that every rank has: from `load_state_dict`, or from before the first sharded step."""
        if is_loaded := self.is_loaded(optimizer):
            self._owners = {each: at for each, at in self._owners.items() if self.owner_of(each) is not None}
        self.require_reachable()
        params = [
            param
            for param in map(sharded_param_of, stepped_by(optimizer))
            if param and optimizer.state.get(param.parameter) and (is_loaded or param.parameter not in self._owners)
        ]
        self.assign(params)
        for param in params:
            state = optimizer.state.pop(param.parameter)
            if not self.is_elsewhere(param.parameter):
                packed = PackedState.of(tree_map_only(ShardedTensor, read_full, state))
                optimizer.state[param.parameter] = packed.to(param.values.device, copy=True).unpack()
        for parameter in self._owners:  # The user may have put a value there on every rank, to reset a momentum.
            if (state := optimizer.state.get(parameter)) and self.is_elsewhere(parameter):
                state.clear()
            elif state and any(isinstance(value, ShardedTensor) for value in state.values()):
                state.update(tree_map_only(ShardedTensor, _whole_beside_shard, state))
        if params or is_loaded:
            self.publish(optimizer)

    def without_other_ranks_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """A hook before `load_state_dict`, which would put all the state on the device."""
        parameters = by_saved_id(optimizer, saved)
        with_state = (each for number, each in parameters.items() if saved["state"].get(number))
        self.assign(filter(None, map(sharded_param_of, with_state)))
        theirs = {number for number, each in parameters.items() if self.is_elsewhere(each)}
        return saved | {"state": {number: state for number, state in saved["state"].items() if number not in theirs}}

    # For a rank that reads all the state alone.

    def publish(self, optimizer: Optimizer) -> None:
        """What was published before stays until `withdraw`, as a rank that is behind may still want it."""
        self._state, self.revision = optimizer.state, self.revision + 1
        for mesh, params in self._by_mesh(optimizer).items():
            if not optimizer.state:  # torch's `get_state_dict` would take it for new, and step it on this rank alone.
                optimizer.state[params[0].parameter] = {}
            own = {param.key: state for param in params if (state := optimizer.state.get(param.parameter))}
            number, server = params[0].flat.runtime.journal.number_of(self), ShardServer.of(mesh.host_group)
            key = self._keys[mesh.grid] = hash((number, self.revision, mesh.grid.rows))
            with server.publishing() as published:
                published[key] = _PublishedState(own, number, written_event(mesh.device))
            self._published.append((server, key))

    def withdraw(self) -> None:
        """After a sync point, before the state changes."""
        for server, key in self._published:
            with server.publishing() as published:
                published.pop(key, None)
        self._published = []

    def read_other_ranks(self, optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
        """A copy on the host of the state that they own."""
        found: dict[Tensor, dict[str, Any]] = {}
        for mesh, params in self._by_mesh(optimizer).items():
            by_key = {param.key: param.parameter for param in params}
            owners = {self._owners[param.parameter][1] for param in params} - {mesh.shard}
            for owner in sorted(owners) if mesh.grid in self._keys else ():
                states = _read(mesh, owner, self._keys[mesh.grid])
                found |= {by_key[key]: state.unpack() for key, state in states.items()}
        return found

    def _by_mesh(self, optimizer: Optimizer) -> dict[Mesh, list[ShardedParam]]:
        """The parameters that have an owner among several ranks. Models on one grid go by the first one's mesh."""
        meshes: dict[Grid, Mesh] = {}
        grouped: dict[Mesh, list[ShardedParam]] = {}
        for param in map(sharded_param_of, stepped_by(optimizer)):
            if param and (mesh := param.flat.mesh).shards > 1 and self.owner_of(param.parameter) is not None:
                grouped.setdefault(meshes.setdefault(mesh.grid, mesh), []).append(param)
        return grouped


def _whole_beside_shard(tensor: ShardedTensor) -> Tensor:
    return read_full(tensor).to(tensor._spec.param.values.device)


@dataclass(eq=False)
class _PublishedState:
    """One run of bytes: the length of a description of the states, that description, and their tensors."""

    states: dict[int, dict[str, Any]]
    model: int
    """The journal forgets it by this number, once every rank has dropped the optimizer."""
    written: Any
    memory: None = field(default=None, init=False)

    @cached_property
    def _description(self) -> Tensor:
        description = describe({key: PackedState.of(state) for key, state in self.states.items()})
        return torch.cat([torch.tensor([len(description)], device="cpu").view(torch.uint8), description])

    def read(self, start: int, stop: int) -> Tensor:
        packed = {key: PackedState.of(state) for key, state in self.states.items()}
        return Memory((self._description, *contents(packed))).read(start, stop)


def _read(mesh: Mesh, owner: int, key: int) -> dict[int, PackedState]:
    server, rank, position = ShardServer.of(mesh.host_group), mesh.replica * mesh.shards + owner, 0

    def read_next(into: Tensor) -> Tensor:
        nonlocal position
        server.read(rank, key, position, into, patience=mesh.host_group.timeout)
        position += len(into)
        return into

    length = int(read_next(torch.empty(8, dtype=torch.uint8, device="cpu")).view(torch.int64))
    description = read_next(torch.empty(length, dtype=torch.uint8, device="cpu"))
    require_host_memory(sum(map(len, contents(allocate(description, "meta")))))
    states = allocate(description, "cpu")
    for tensor in contents(states):
        read_next(tensor)
    return states


def _all_state(optimizer: Optimizer) -> dict[Any, Any]:
    """`optimizer.state` as one process would have it."""
    ownership = _ownerships.get(optimizer)
    if ownership is None or ownership.is_loaded(optimizer):
        return optimizer.state
    ownership.require_reachable()
    own = {key: state for key, state in optimizer.state.items() if not ownership.is_elsewhere(key)}
    return defaultdict(dict, own | ownership.read_other_ranks(optimizer))


def _add_other_ranks_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    states = _all_state(optimizer)
    numbered = {number: states[each] for number, each in by_saved_id(optimizer, saved).items() if each in states}
    saved["state"] = numbered | {key: value for key, value in states.items() if not isinstance(key, Tensor)}


def with_all_state(getstate: Callable[[Optimizer], dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """For `Optimizer.__getstate__`, so that a copy or a pickle has the other ranks' state too."""

    @wraps(getstate)
    def whole(optimizer: Optimizer) -> dict[str, Any]:
        if optimizer not in _ownerships:
            return getstate(optimizer)
        states = _all_state(optimizer)
        for parameter in filter(_ownerships[optimizer].is_elsewhere, list(states)):
            states[parameter] = PackedState.of(states[parameter]).to(parameter.device).unpack()
        return getstate(optimizer) | {"state": states}

    return whole
