"""What anyone may ask about a model or a tensor. No rank waits for another, and plain ones have answers too."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import Mesh
from shardwise.engine.model.lookup import Models, modules_of, sharded_params_in
from shardwise.engine.model.sharded_model import ShardedModel, models_of
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import ShardwiseError
from shardwise.weights.quantized.format import own_parts, parts_in, quantized_in


def describe(model: Models) -> str:
    """The model's units, sizes, dtypes and mesh, and where its state is kept. It needs no other rank."""
    parameters = [parameter for module in modules_of(model, "shardwise.describe") for parameter in module.parameters()]
    return "\n\n".join("\n".join(_lines(each)) for each in models_of(sharded_params_in(parameters))) or "Not sharded."


def _lines(model: ShardedModel) -> Iterator[str]:
    mesh, options = model.mesh, model.options
    parts, own = parts_in(model.module), {param.parameter for param in model.params}
    layers = [each for each in model.module.modules() if not own.isdisjoint(own_parts(each))]
    quantized = sum(
        format.shape.numel() for format in {w.format for each in layers for w in quantized_in(each).values()}
    )
    total = quantized + sum(param.shape.numel() for param in model.params if param.parameter not in parts)
    yield f"{type(model.module).__name__}: {total:,} parameters, strategy {options.strategy!r}"
    if quantized:
        yield f"{quantized:,} are quantized. The table counts their packed bytes and their scales."
    yield f"Mesh: {mesh.replicas} replicate x {mesh.shards} shard. This is replica {mesh.replica}, shard {mesh.shard}."
    for group in filter(None, (model.groups.context, model.groups.tensor, model.groups.expert)):
        ranks = ", ".join(str(group.host_group.ranks[member]) for member in group.members)
        yield f"{group.kind.capitalize()} groups: {group.count} of {group.size} ranks. This one has ranks {ranks}."
    if divided := [flat.part.params[0] for flat in model.flats if flat.part]:
        whole, kept = sum(part.whole.shape.numel() for part in divided), sum(part.shape.numel() for part in divided)
        yield f"{len(divided)} weights are divided. Of their {whole:,} elements, this rank computes with {kept:,}."
    if model.ended:
        yield f"It has no state since shardwise.{model.ended}."
        return
    yield f"Computes on {model.device}. Shards, gradients and optimizer state are on {model.flats[0].shard.device}."
    units = model.units_in_training
    kept, deferred = sum(unit.is_resident for unit in units), sum(f.keeps_bucket for unit in units for f in unit.flats)
    yield f"{kept} of {len(units)} units stay gathered, and {deferred} reduces wait for a step's last backward."
    rows = [["Unit", "Parameters", "Trainable", "Master", "Compute", "Reduce", "Gradient", "Shard bytes"]]
    for flat in model.flats:
        sizes = [(param.shape.numel(), param.parameter.requires_grad) for param in flat.params]
        counts = sum(size for size, _ in sizes), sum(size for size, is_trainable in sizes if is_trainable)
        dtypes = [flat.master_dtype, flat.compute_dtype, flat.reduce_dtype, flat.grad_dtype]
        names = [str(dtype).removeprefix("torch.") if counts[1] or at < 2 else "-" for at, dtype in enumerate(dtypes)]
        shard_bytes = flat.layout.piece * flat.master_dtype.itemsize
        rows.append([flat.unit_name, *(f"{count:,}" for count in counts), *names, f"{shard_bytes:,}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
    if ignored := set(model.ignored):
        yield f"Ignored: {', '.join(name for name, each in model.module.named_parameters() if each in ignored)}"


def data_rank(model: Models) -> tuple[int, int]:
    """This rank's index among those that take different batches, and their number. It needs no other rank.

    The ranks of a context or tensor group have one index, and must pass the same batches. Ask again after a recovery.
    """
    parameters = [parameter for module in modules_of(model, "shardwise.data_rank") for parameter in module.parameters()]
    models = models_of(sharded_params_in(parameters))
    if not models:
        raise ShardwiseError("shardwise.data_rank takes a sharded model. Call shardwise.shard first.")
    groups = {each.groups.batch for each in models if each.groups.batch}
    if len({(group.index, group.count) for group in groups}) > 1:
        raise ShardwiseError("These models have context or tensor groups of different sizes. Ask for each of them.")
    host_group = models[0].mesh.host_group
    return next(((group.index, group.count) for group in groups), (host_group.rank, host_group.size))


def is_sharded(parameter: Tensor) -> bool:
    return sharded_param_of(parameter) is not None


def mesh_of(module: nn.Module) -> Mesh | None:
    """That of its first sharded parameter. Do not keep it: after a recovery the model has another."""
    return next((param.context.mesh for param in filter(None, map(sharded_param_of, module.parameters()))), None)


def strategy_of(module: nn.Module) -> str | None:
    return next((param.context.options.strategy for param in sharded_params_in(module.parameters())), None)


def options_of(module: nn.Module) -> dict[str, Any]:
    """The options with which `shard` would leave the model as it is. Empty unless it is sharded as a whole."""
    parameters = list(module.parameters())
    for model in models_of(sharded_params_in(parameters)):
        if set(model.changes.root.parameters()).issuperset(parameters):
            return model.recipe.settings() | {"mesh": model.recipe.grid, "units": model.recipe.units}
    return {}


def compute_dtype(parameter: Tensor) -> torch.dtype:
    return param.flat.compute_dtype if (param := sharded_param_of(parameter)) else parameter.dtype


def version_of(tensor: Tensor) -> int:
    """It grows with every change to a sharded parameter. A plain tensor also changes unseen, as through `.data`."""
    values = param.values if (param := sharded_param_of(tensor)) else tensor
    return 0 if values.is_inference() else values._version
