"""What this rank holds of a model, by `state_dict` key. Checkpoints are built on this, and work on plain models too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.comm import HostGroup, Mesh
from shardwise.engine.model.lookup import Models, is_ignored, parameters_of, sharded_params_in
from shardwise.engine.model.publishing import publish, records_by_journal
from shardwise.engine.model.sharded_model import models_of
from shardwise.engine.spec.units import plain_name
from shardwise.engine.storage.flat import ShardedParam
from shardwise.engine.storage.values import Record
from shardwise.engine.tensor.retyping import promote
from shardwise.engine.tensor.sharded import ShardedTensor
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import ShardwiseError
from shardwise.weights.wrappers import unwrap


@dataclass(frozen=True, eq=False)
class Piece:
    """This rank's range `[start, stop)` of one flattened parameter."""

    names: tuple[str, ...]
    parameter: nn.Parameter
    shape: torch.Size
    dtype: torch.dtype
    """What it was before sharding. `values` may be its fp32 master."""
    start: int
    stop: int
    values: Tensor
    """Plain and 1-D. It is the parameter's own memory, unless that is of a plain parameter and not contiguous."""
    residual: Tensor | None
    """If there is one, `values` are the bf16 halves of fp32 masters; see `engine.spec.residual`."""
    mesh: Mesh | None
    """The ranks that have its other ranges, and its replicas. A plain parameter has none."""


@dataclass(frozen=True, eq=False)
class ShardedState:
    module: nn.Module
    host_group: HostGroup
    pieces: list[Piece]
    buffers: dict[str, Tensor]
    ignored: frozenset[str] = frozenset()
    """The names of the parameters and buffers from `shard(ignore=...)`, which may differ by rank."""


def state_of(module: nn.Module) -> dict[str, Any]:
    """`state_dict`, with the live parameters."""
    state = {plain_name(name): value for name, value in unwrap(module).state_dict(keep_vars=True).items()}
    for name, value in state.items():
        if isinstance(value, ShardedTensor) and not sharded_param_of(value):
            raise ShardwiseError(
                f"The model's state_dict computes {name!r} from a parameter, of which each rank has only a slice. "
                "Call it inside shardwise.gathered(model)."
            )
    return state


def sharded_state(model: nn.Module) -> ShardedState:
    """Local: no rank waits for another."""
    module = unwrap(model)
    parameters = parameters_of(module, "A checkpoint call", local=True)
    names: dict[Tensor, list[str]] = {parameter: [] for parameter in parameters}
    buffers = {}
    for name, value in state_of(module).items():
        if isinstance(value, Tensor) and value in names:
            names[value].append(name)
        elif isinstance(value, Tensor) and not name.endswith("_extra_state"):
            buffers[name] = value
    for name, parameter in module.named_parameters():
        names[parameter] = names[parameter] or [plain_name(name)]
    pieces = [_piece(parameter, tuple(names[parameter])) for parameter in parameters]

    models = models_of(sharded_params_in(parameters))
    own = {b for each in models for b in each.module.buffers()} - {b for each in models for b in each.buffers}
    ignored = [name for name, buffer in buffers.items() if buffer in own]
    ignored += [name for parameter in filter(is_ignored, parameters) for name in names[parameter]]
    meshes = [each.mesh for each in models]
    if not meshes:
        return ShardedState(module, HostGroup.alone(), pieces, buffers, frozenset(ignored))
    if any(mesh.host_group is not meshes[0].host_group for mesh in meshes):
        raise ShardwiseError("The parts of this model are sharded over different ranks. Pass each part by itself.")
    return ShardedState(module, meshes[0].host_group, pieces, buffers, frozenset(ignored))


def _piece(parameter: nn.Parameter, names: tuple[str, ...]) -> Piece:
    if p := sharded_param_of(parameter):
        return Piece(names, parameter, p.shape, p.dtype, p.start, p.stop, p.values.detach(), p.residual, p.flat.mesh)
    values = parameter.detach().reshape(-1)
    return Piece(names, parameter, parameter.shape, parameter.dtype, 0, len(values), values, None, None)


def give_master(parameter: Tensor) -> None:
    """Let a frozen 16-bit parameter have an fp32 master, as a trainable one does. Earlier pieces go stale."""
    if param := sharded_param_of(parameter):
        promote(param.flat)


def register_reader(model: nn.Module, wait: Callable[[], None]) -> None:
    """Call `wait` before the sharded weights or their optimizer state next change."""
    for each in models_of(sharded_params_in(model.parameters())):
        each.readers.append(wait)


def kept_for(model: nn.Module) -> dict[str, Tensor]:
    """A place for memory that is worth keeping between calls, until the model is freed. A plain model has none."""
    return next((each.kept for each in models_of(sharded_params_in(model.parameters()))), {})


@contextmanager
def writing(
    models: Models,
    optimizers: Sequence[Optimizer] = (),
    more: Sequence[tuple[ShardedParam, Record]] = (),
    *,
    replaced: Sequence[Tensor] = (),
) -> Iterator[None]:
    """Every rank enters this, after a sync point, to write to the pieces' values or to the optimizers' state.

    Gathered copies then count as stale, and a rank that reads this one's shards waits for the end of the block.
    Values that are not among the `replaced` come from the old ones, and are as corrupt as they.
    """
    params = sharded_params_in(parameters_of(models, "writing", local=True))
    for each in models_of(params):
        each.before_update()
        if each.checksums is not None:
            each.checksums.before_load(replaced, optimizers)
    for journal, records in records_by_journal(params, optimizers, more).items():
        journal.withdraw(records)
    try:
        yield
    finally:
        torch.autograd.graph.increment_version([param.values for param in params])
        publish(params, optimizers, more)
