"""From the trainer's tensors to the engine's: merged, named and cast as in an export, and all accounted for."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.checkpoint.exporting import Outline, Rule, Stream, Tensors, dequantized, follow, is_quantized, outline_of
from shardwise.engine import ShardedState, sharded_state
from shardwise.errors import CheckpointError, ShardwiseError
from shardwise.rollout.trainer import Trainer
from shardwise.terminal import first_few
from shardwise.weights.quantized.format import parts_in
from shardwise.weights.wrappers import is_transformers_model

Load = Callable[[Iterator[tuple[str, Tensor]]], Collection[str]]
"""As `Engine.load`."""


class Stage(NamedTuple):
    rules: list[Rule]
    sources: Tensors
    """The outline of what the rules read."""


class WeightConverter:
    """Making one is local. It holds while the same adapters are active."""

    def __init__(self, trainer: Trainer, dtype: torch.dtype, *, checkpoint_names: bool) -> None:
        state = sharded_state(trainer.module)
        self.checkpoint_names, self.adapters = checkpoint_names, trainer.adapters()
        self.dtype = dtype
        self.outline = outline_of(state)
        """What the engine gets, in the dtypes from before sharding."""
        self.uncast = trainer.kept_in_fp32(state) | state.buffers.keys()
        """The names, after merging, of tensors that keep their dtype."""
        self.unrounded = set(self.uncast)
        """The trainer's names for those, and for what LoRA's arithmetic reads: its result is rounded just once."""
        self.dequantize: Stage | None = None
        self.merge: Stage | None = None
        self.rename: Stage | None = None
        if is_quantized(trainer.module):
            self.dequantize = self._then(*dequantized(self.outline))
            self.unrounded |= (parts := _part_names(state))
            self.uncast -= parts
        if self.adapters or trainer.base is not trainer.module:
            rules, sources = self.merge = self._then(*_merge_lora(self.outline, dtype, self.uncast))
            kept = [rule for rule in rules if self.uncast.issuperset(rule.sources)]
            self.uncast = {name for name, _ in follow(kept, sources.items())}
            self.unrounded.update(source for rule in rules if len(rule.sources) > 1 for source in rule.sources)
        if checkpoint_names and is_transformers_model(self.outline.module):
            from shardwise.checkpoint.exporting import transformers_model

            # Files leave a tied head out, but an engine may keep a repacked copy of it.
            self.rename = self._then(*transformers_model.as_saved(self.outline, keep_tied=True))

    def current(self, trainer: Trainer) -> "WeightConverter":
        """This one, or a new one if other adapters are active now."""
        if self.adapters == trainer.adapters():
            return self
        return WeightConverter(trainer, self.dtype, checkpoint_names=self.checkpoint_names)

    def convert(self, tensors: Stream) -> Stream:
        stages = [stage for stage in (self.dequantize, self.merge) if stage is not None]
        for stage in stages:
            tensors = follow(stage.rules, tensors)
        tensors = self._cast(tensors) if stages else tensors
        return tensors if self.rename is None else follow(self.rename.rules, tensors)

    def _then(self, outline: Outline, rules: list[Rule]) -> Stage:
        stage, self.outline = Stage(rules, self.outline.tensors), outline
        return stage

    def _cast(self, tensors: Stream) -> Iterator[tuple[str, Tensor]]:
        previous = cast = None
        for name, tensor in tensors:
            if cast is None or tensor is not previous:  # Tied names stay tied.
                keeps = name in self.uncast or not tensor.is_floating_point()
                previous, cast = tensor, tensor if keeps else tensor.to(self.dtype)
            yield name, cast


def _part_names(state: ShardedState) -> set[str]:
    parts = parts_in(state.module)
    return {name for piece in state.pieces if piece.parameter in parts for name in piece.names}


def _merge_lora(outline: Outline, dtype: torch.dtype, uncast: Collection[str]) -> tuple[Outline, list[Rule]]:
    from shardwise.checkpoint.exporting import lora

    for layer in outline.module.modules():  # These are copies. PEFT's merge would ignore that adapters are off.
        if vars(layer).get("_disable_adapters"):
            vars(layer)["_active_adapter"] = []
    try:
        return lora.merged(outline, dtype, uncast)
    except CheckpointError as error:
        cause = str(error).partition(". ")[0]
        raise ShardwiseError(f"An engine gets what a merged export holds. {cause}. Train with plain LoRA.") from error


def send(trainer: Trainer, converter: WeightConverter, load: Load, *, verify: bool) -> None:
    """Collective, after a sync point. If any rank's engine fails or misses a weight, all ranks raise."""
    gathers = _Gathers(trainer.tensors(sharded_state(trainer.module), converter.dtype, converter.unrounded))
    unread = set(converter.outline.tensors)
    failure, unwritten = None, []
    with torch.no_grad(), torch.autocast(trainer.device.type, enabled=False):
        try:
            unwritten = list(load(_ticking_off(converter.convert(gathers), unread)))
        except Exception as error:
            if gathers.failed:  # The other ranks are in that gather, and would not hear of it before this one ends.
                raise
            failure = error
        deque(gathers, maxlen=0)  # Every rank takes part in every gather.
    with trainer.host_group.raise_on_all_ranks():
        if failure is not None:
            raise failure
        if verify and (unwritten or unread):
            problem = f"did not replace {listed(unwritten)}" if unwritten else f"did not read {listed(unread)}"
            raise ShardwiseError(
                f"The sync was partial: the engine {problem}. Check that the engine was made from the trainer's "
                "architecture and configuration, and that its load reads every tensor."
            )


class _Gathers:
    """The trainer's tensors. They can be read on to their end, whatever became of the first reader."""

    def __init__(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        self._tensors, self.failed = tensors, False

    def __iter__(self) -> "_Gathers":
        return self

    def __next__(self) -> tuple[str, Tensor]:
        self.failed = True
        item = next(self._tensors, None)
        self.failed = False
        if item is None:
            raise StopIteration
        return item


def _ticking_off(tensors: Stream, unread: set[str]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        unread.discard(name)
        yield name, tensor


def listed(names: Collection[str]) -> str:
    return first_few(sorted(names))
