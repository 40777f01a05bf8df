"""Taking over a model that torch's `parallelize_module` has split: its styles become a plan, and its weights plain."""

import inspect
import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise.errors import ShardwiseError
from shardwise.model_parallel.plan import ADOPTED_PLAN
from shardwise.weights.wrappers import is_a

_LIBRARY = "torch.distributed.tensor"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def tensor_ranks_of(model: nn.Module) -> tuple[int, ...] | None:
    """The job ranks over which its DTensors are split, if it has any."""
    if _LIBRARY not in sys.modules or not isinstance(model, nn.Module):
        return None
    found = set()
    for name, module in model.named_modules():
        for parameter in filter(_is_dtensor, module.parameters(recurse=False)):
            if (mesh := parameter.device_mesh).ndim > 1 or not any(map(_is_torchs, _hooks_around(model, name))):
                raise ShardwiseError(
                    f"The weights of {name} are DTensors that do not come from torch's parallelize_module alone. Build "
                    "the model without FSDP2 and without transformers' own parallelism, and pass shard "
                    "parallel=Parallel(tensor=N, expert=M)."
                )
            found.add(tuple(dist.get_process_group_ranks(mesh.get_group())))
    if len(found) > 1:
        raise ShardwiseError("This model's DTensors are on several meshes. Split all of it over one.")
    return next(iter(found), None)


def adopt_dtensors(model: nn.Module) -> None:
    """Collective. Each weight becomes a new, whole parameter on the host, or on the meta device if it was there."""
    modules = dict(model.named_modules())
    plan = {name: word for name, module in modules.items() if (word := _style_of(module))}
    # The code after a layer that returned a DTensor counts on its whole shape, up to the next rowwise layer.
    is_local = {name: _layouts(modules[name], 1)[1] for name, word in plan.items() if word == "colwise"}
    plan |= {name: "colwise_gather_output" for name in is_local if not is_local[name]}
    for name in [name for name, word in plan.items() if word == "rowwise"]:
        if is_local and not is_local[max(is_local, key=partial(_closeness, name))]:
            plan[name] = "rowwise_split_input"
    made: dict[Any, nn.Parameter] = {}
    for module in modules.values():
        for key, parameter in [item for item in module._parameters.items() if _is_dtensor(item[1])]:
            if parameter not in made:
                made[parameter] = _whole(parameter)
            module._parameters[key] = made[parameter]
        for table in (getattr(module, name) for name in _HOOKS):
            for key in [key for key, hook in table.items() if _is_torchs(hook)]:
                del table[key]
                module._forward_pre_hooks_with_kwargs.pop(key, None)
        if "_tp_plan" in vars(module):
            vars(module)["_tp_plan"] = {}
    vars(model)[ADOPTED_PLAN] = plan


def _closeness(name: str, other: str) -> int:
    """How many modules are around both."""
    return sum(other.startswith(name[: at + 1]) for at, letter in enumerate(name) if letter == ".")


@torch.no_grad()
def _whole(split: Any) -> nn.Parameter:
    values = torch.empty(split.shape, dtype=split.dtype, device="meta") if split.is_meta else split.full_tensor().cpu()
    return nn.Parameter(values, split.requires_grad)


def _style_of(module: nn.Module) -> str | None:
    weights: list[Any] = list(filter(_is_dtensor, module.parameters(recurse=False)))
    if not any(weight.placements[0].is_shard() for weight in weights):
        return "sequence_parallel" if weights else None
    if not isinstance(module, nn.Linear | nn.Embedding) or not module._forward_hooks:
        raise ShardwiseError(
            f"A {type(module).__name__} was split by a style that Shardwise does not have. It takes torch's "
            "ColwiseParallel, RowwiseParallel, SequenceParallel, and those that prepare inputs and outputs."
        )
    is_by_rows = weights[0].placements[0].dim == 0
    if isinstance(module, nn.Embedding):
        return "embedding_rowwise" if is_by_rows else "embedding_colwise"
    if is_by_rows:
        return "colwise" if _layouts(module, 1)[0][0].is_shard() else "colwise_gather_output"
    return "rowwise" if _layouts(module, 0)[0][0].is_shard() else "rowwise_split_input"


def _layouts(module: nn.Module, table: int) -> tuple[Any, ...]:
    """What a style has bound to its hook: the inputs' layouts, or the output's and `use_local_output`."""
    hook = next(filter(_is_torchs, getattr(module, _HOOKS[table]).values()))
    return inspect.getclosurevars(hook).nonlocals[("input_fn", "output_fn")[table]].args


def _hooks_around(model: nn.Module, name: str) -> list[Any]:
    """A style may be given to a module whose weights are in a child."""
    owners = [model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])]
    return [hook for owner in owners for hook in owner._forward_hooks.values()]


def _is_torchs(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_LIBRARY)


def _is_dtensor(value: Any) -> bool:
    return is_a(value, _LIBRARY, "DTensor")
