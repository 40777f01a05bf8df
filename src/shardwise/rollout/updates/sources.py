"""Which ranges of which tensors a rank publishes."""

import warnings
from collections.abc import Collection, Hashable, Iterator
from functools import partial

import torch
from torch import Tensor

from shardwise.engine import Piece, ShardedState, join_master, version_of
from shardwise.rollout.trainer import Trainer
from shardwise.rollout.transfer import WeightConverter, send
from shardwise.rollout.updates.manifest import Spec
from shardwise.rollout.updates.ranges import RangeWriter
from shardwise.rollout.updates.recipes import Recipe, Recipes, after_merging, after_renaming, dtype_named


class OwnShards:
    """The trainer's tensors as they rest, with no gather. The servers convert them."""

    def __init__(self, trainer: Trainer, converter: WeightConverter, state: ShardedState) -> None:
        self._trainer, self._dtypes = trainer, {}
        self.tensors: dict[str, Spec] = {}
        recipes: Recipes = {}
        for piece in state.pieces:
            own = piece.values.dtype if piece.residual is None else torch.float32
            keeps = not own.is_floating_point or not converter.unrounded.isdisjoint(piece.names)
            self._dtypes[source := piece.names[0]] = own if keeps else converter.dtype
            self.tensors[source] = Spec(str(self._dtypes[source]), piece.shape)
            recipes |= dict.fromkeys(piece.names, Recipe(source, self.tensors[source].dtype))
        for name, buffer in state.buffers.items():
            self.tensors[name], recipes[name] = Spec(str(buffer.dtype), buffer.shape), Recipe(name, str(buffer.dtype))
        self.recipes = _converted(recipes, converter)
        """None if the servers could not make the engine's weights from these."""

    def write(self, state: ShardedState, writer: RangeWriter) -> None:
        is_first = state.host_group.rank == 0
        for piece in state.pieces:
            if piece.mesh.replica == 0 if piece.mesh else is_first:
                name, read = piece.names[0], partial(_values, piece, self._dtypes[piece.names[0]])
                writer.write(name, piece.start, piece.stop, read, stamp=_stamp(piece))
        for name, buffer in state.buffers.items() if is_first else ():  # Rank 0's running statistics are the model's.
            writer.write(name, 0, buffer.numel(), buffer.detach().contiguous().view(-1).__getitem__)


class GatheredWeights:
    """The engine's weights, as for one on the same devices. Each rank publishes an equal part of each."""

    def __init__(self, trainer: Trainer, converter: WeightConverter) -> None:
        self._trainer, self._converter = trainer, converter
        self.tensors: dict[str, Spec] = {}
        self.recipes: Recipes = {}

    def write(self, state: ShardedState, writer: RangeWriter) -> None:
        """Collective."""
        send(self._trainer, self._converter, partial(self._write, writer), verify=False)

    def _write(self, writer: RangeWriter, weights: Iterator[tuple[str, Tensor]]) -> Collection[str]:
        host_group, previous, source = self._trainer.host_group, None, ""
        for name, tensor in weights:
            if tensor is not previous:
                previous, source = tensor, name
                self.tensors[name] = Spec(str(tensor.dtype), tensor.shape)
                start, stop = (tensor.numel() * (host_group.rank + end) // host_group.size for end in (0, 1))
                writer.write(name, start, stop, tensor.detach().contiguous().view(-1)[start:stop].__getitem__)
            self.recipes[name] = Recipe(source, str(tensor.dtype))
        return ()


def source_for(trainer: Trainer, converter: WeightConverter, state: ShardedState) -> OwnShards | GatheredWeights:
    if (shards := OwnShards(trainer, converter, state)).recipes is not None:
        return shards
    if state.host_group.rank == 0:
        warnings.warn(
            "Each sync gathers this model's weights, which is right but slower: a server can merge only plain LoRA, "
            "and neither dequantizes nor joins tensors. Only what has changed is published all the same.",
            stacklevel=1,
        )
    return GatheredWeights(trainer, converter)


def _converted(recipes: Recipes, converter: WeightConverter) -> Recipes | None:
    """The steps of `converter.convert`, as recipes."""
    merge, rename = converter.merge, converter.rename
    if converter.dequantize or not (merged := after_merging(merge.rules, recipes, merge.sources) if merge else recipes):
        return None
    for name, recipe in merged.items():
        if name not in converter.uncast and dtype_named(recipe.dtype).is_floating_point:
            merged[name] = recipe._replace(dtype=str(converter.dtype))
    return after_renaming(rename.rules, merged, rename.sources) if rename else merged


def _values(piece: Piece, dtype: torch.dtype, part: slice) -> Tensor:
    values = piece.values[part]
    if piece.residual is not None and dtype != values.dtype:
        values = join_master(values, piece.residual[part].to(values.device))
    return values.to(dtype)


def _stamp(piece: Piece) -> Hashable:
    """A plain parameter can change unseen, so it gets none."""
    is_frozen = piece.mesh is not None and not piece.parameter.requires_grad
    return (version_of(piece.parameter),) if is_frozen else None
