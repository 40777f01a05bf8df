"""`shard`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise.comm import as_seconds, grid_of, host_group_of
from shardwise.comm import init as init_ranks
from shardwise.engine.api.ema import averages
from shardwise.engine.api.queries import options_of
from shardwise.engine.init.building import Builder
from shardwise.engine.init.materializer import WeightsChoice, at_one_commit
from shardwise.engine.init.nesting import absorb, inherit, is_within, models_in
from shardwise.engine.init.validation import find_ignored
from shardwise.engine.model.changes import LateGradients
from shardwise.engine.model.lookup import refuse_if_gathered
from shardwise.engine.model.sharded_model import ShardedModel
from shardwise.engine.runtime.coordinator import Coordinator
from shardwise.engine.spec.options import Options
from shardwise.engine.spec.parallel import Parallel, around_tensor_group, arrange
from shardwise.engine.spec.precision import Precision
from shardwise.engine.spec.recipe import Recipe
from shardwise.engine.spec.units import UnitChoice, lasting_choice
from shardwise.engine.storage.context import outside_transforms
from shardwise.engine.tensor.scope import Caller, running_as
from shardwise.errors import ShardwiseError
from shardwise.layout.strategies import MegatronStrategy, Strategy, strategy_named
from shardwise.model_parallel import adopt_dtensors, tensor_ranks_of
from shardwise.weights.defaults import Initialiser

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def shard(
    model: ModuleT,
    *,
    units: UnitChoice = None,
    ignore: Iterable[nn.Module | torch.Tensor] | nn.Module | torch.Tensor = (),
    strategy: Strategy | MegatronStrategy = "full",
    precision: Precision | Literal["auto"] = "auto",
    weights: WeightsChoice = None,
    init: Initialiser | None = None,
    quantize: Literal["nf4"] | None = None,
    mesh: Any = None,
    parallel: Parallel | DeviceMesh | None = None,
    tp_plan: Mapping[str, str] | None = None,
    device: torch.device | str | int | None = None,
    broadcast: bool = True,
    offload: bool = False,
    recompute: bool | int = False,
    offload_inputs: bool = False,
    tile_tokens: int = 0,
    lockstep: bool = False,
    prefetch: bool = True,
    overlap: bool = True,
    all_to_all: bool = True,
    bucket_bytes: int = 0,
    keep_bytes: int = 0,
    checksums: bool = False,
    timeout: float | timedelta | None = None,
) -> ModuleT:
    """Split `model` across the ranks, in place, and return it. Every rank of the mesh calls this with the same model.

    Parts that are sharded already become units of the one model, and keep their masters, gradients and optimizer
    state. A model that is sharded as a whole is sharded again if the options differ.

    Args:
        units: The modules that are gathered as one: classes, modules or a predicate. None finds the repeated blocks.
        ignore: Modules, parameters or buffers to leave alone: not split, moved, broadcast or averaged.
        strategy: What is split. "full": weights, gradients and optimizer state (ZeRO-3). "grads": the last two
            (ZeRO-2). "optimizer": the last (ZeRO-1). "none": nothing, as in DDP. Megatron's names for these work too.
        precision: With "auto", each parameter computes in its own dtype, and a trainable 16-bit one has an fp32 master.
        weights: For a model on the meta device: a safetensors file, a Hugging Face folder, a name on the hub, or
            `Weights` to give a subfolder or revision. Each rank reads only its own ranges.
        init: Sets what is on the meta device and not in `weights`. It is called on modules, as by `Module.apply`.
        quantize: Keep the weights of frozen linear layers and experts, but for the head, in 4 bits.
        mesh: A process group or DeviceMesh; all ranks by default. Dimensions are "shard" and those of `Parallel`.
        parallel: The sizes of those dimensions, without a mesh. `Parallel(context=2)` splits each sequence in two.
        tp_plan: Styles for tensor parallelism by layer, in transformers' words. They go before the model's own.
        device: Where the model computes. By default, what `shardwise.init` returns.
        broadcast: Start every rank from rank 0's weights and buffers. If False, they must be equal already.
        offload: Let shards, gradients and optimizer state stay on the host, and stream to the device ahead of use.
        recompute: Keep only each unit's inputs, and compute its activations again in backward. A number does so
            for only that many units: the first ones, not counting embeddings.
        offload_inputs: Keep the inputs of recomputed units in host memory until backward needs them.
        tile_tokens: Run each feed-forward layer on this many tokens at a time, and each tile again in backward.
        lockstep: A promise that all ranks always take one path through the model, which saves agreeing on it.
        prefetch: Gather the next unit while this one computes.
        overlap: Reduce a unit's gradients while backward goes on.
        all_to_all: Send a gradient that was computed in 16 bits as it is, for its owner to add in fp32. If False, it is
            cast to fp32 for the back end's reduce-scatter, which sends twice the bytes for the same sums.
        bucket_bytes: Neighbouring units share their collectives while together they are no larger than this.
        keep_bytes: Device memory that may hold gathered weights and unreduced gradients beyond need, to save traffic.
        checksums: Before each update and save, check the shards and the gathered weights for flipped bits.
        timeout: How many seconds a rank waits for the others. It holds for all models on these ranks.
    """
    own_device = init_ranks()
    split_over = tensor_ranks_of(model)
    grid, parallel = around_tensor_group(mesh, parallel, split_over) if split_over else arrange(mesh, parallel)
    host_group = host_group_of(grid.ranks, None if timeout is None else as_seconds(timeout))
    coordinator = Coordinator.of(host_group)
    coordinator.sync_point("shard")
    weights = at_one_commit(weights, host_group)
    with host_group.raise_on_all_ranks():
        options = Options(
            strategy=strategy_named(strategy),
            precision=Precision() if precision == "auto" else precision,
            parallel=parallel,
            tp_plan=tp_plan,
            broadcast=broadcast,
            offload=offload,
            recompute=recompute,
            offload_inputs=offload_inputs,
            tile_tokens=tile_tokens,
            lockstep=lockstep,
            prefetch=prefetch,
            overlap=overlap,
            all_to_all=all_to_all,
            bucket_bytes=bucket_bytes,
            keep_bytes=keep_bytes,
            checksums=checksums,
        )
        if split_over:
            adopt_dtensors(model)
        ignored = frozenset(find_ignored(model, ignore))
        refuse_if_gathered(model.parameters(), "shard")
        with running_as(Caller.MODEL):  # For the parameters' own dtypes.
            options = replace(options, precision=options.precision.for_model(model))
        units, device = lasting_choice(model, units), _resolve(device, own_device)
        recipe = Recipe(options=options, grid=grid, device=device, units=units, ignored=ignored)
        outer = [each for each in models_in(model, ignored) if not is_within(each, model)]
    for each in outer:  # Its hooks are on modules of `model`, so what those have gained must become its own.
        hooked = (module for module in model.modules() if module in each.hooks)
        if any(parameter in each.changes.added for module in hooked for parameter in module.parameters()):
            _take_in(each)
    with host_group.raise_on_all_ranks():
        recipe, absorbed = absorb(model, recipe, Recipe(options=Options(), grid=grid_of(None), device=own_device))
    _build(Builder(model, recipe, absorbed, host_group, weights, init, quantize), {})
    return model


def ignore_buffers(model: nn.Module, buffers: Iterable[torch.Tensor]) -> None:
    """Collective. Leave these buffers of a sharded model to each rank from now on. All its other options stay."""
    wanted = frozenset(buffers)
    for each in models_in(model, frozenset()):
        # Sharding again moves all state, and only persistent buffers are ever broadcast after the start.
        if not wanted.isdisjoint(each.buffers.persistent()):
            root = each.changes.root
            shard(root, **options_of(root), ignore=[buffer for buffer in each.buffers if buffer in wanted])


def _resolve(device: torch.device | str | int | None, own: torch.device) -> torch.device:
    chosen = own if device is None else torch.device(device)
    if chosen.type not in ("cpu", "cuda") or (chosen.type == "cuda" and not torch.cuda.is_available()):
        raise ShardwiseError(f"device={device!r} is not available: Shardwise runs on 'cuda' and 'cpu'. Leave it out.")
    return torch.device("cpu") if chosen.type == "cpu" else own if chosen.index is None else chosen


def _take_in(old: ShardedModel) -> None:
    """Shard a changed model again, with the options that it has."""
    model, keep_bytes = old.changes.root, old.keep_bytes
    old.coordinator.sync_point(f"taking in a change to the parameters of a {type(model).__name__}")
    recipe = inherit(model, old.recipe, [old])
    recipe = replace(recipe, options=replace(recipe.options, broadcast=True))
    with outside_transforms():
        builder = Builder(model, recipe, [old], old.mesh.host_group)
        _build(builder, old.changes.check_early_gradients())
    for each in models_in(model, recipe.left_alone):
        each.spend(keep_bytes)


def _build(builder: Builder, late: LateGradients) -> None:
    if builder.is_needed:
        handover = builder.build(_take_in, late)
        described = [(repr([each.decay, each.updates, [p.name for p in each.shadows]]), each) for each in averages]
        for average in handover.on_every_rank(described):
            average.follow(handover.moved)
