"""Write a model, sharded or not, as a folder that the Hugging Face libraries open."""

import re
import sys
from collections import deque
from collections.abc import Callable, Container
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from shardwise.checkpoint.exporting import huggingface
from shardwise.checkpoint.exporting.destination import (
    ADAPTER,
    DIFFUSERS_MODEL,
    MODEL,
    checking_base,
    holds_model,
    refuse_orphaning_config,
)
from shardwise.checkpoint.exporting.quantized import dequantized, is_quantized
from shardwise.checkpoint.exporting.rules import Outline, Rule, Stream, follow, rename, stand_in
from shardwise.checkpoint.live.finite import finiteness, not_finite
from shardwise.checkpoint.live.ignored import require_equal_ignored
from shardwise.checkpoint.storage.replacing import finish_interrupted
from shardwise.comm import joining
from shardwise.engine import ShardedState, full_tensors, sharded_state, sync_point
from shardwise.errors import CheckpointError
from shardwise.object_store import AnyPath, PathLike, locate
from shardwise.weights.matching import fp32_patterns
from shardwise.weights.wrappers import base_of, is_a, is_diffusers_model, is_transformers_model

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def export(
    path: PathLike,
    model: nn.Module,
    *,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    lora: Literal["merged", "adapter"] = "merged",
    max_file_bytes: int = huggingface.MAX_FILE_BYTES,
) -> None:
    """Write `model` to the folder or URL `path` as `save_pretrained` would. Collective; rank 0 writes a unit at a time.

    Args:
        tokenizer: A tokenizer or processor. Its files are committed together with the weights.
        dtype: For all floating-point tensors. By default each has the dtype that it had before sharding.
        lora: Fold LoRA into the weights, or write only the adapter, for `PeftModel.from_pretrained`.
        max_file_bytes: A larger model is split into several files with an index. An adapter is always one file.

    Raises:
        CheckpointError: On every rank, if any fails or a weight is not finite. The folder is then as it was.
    """
    if not isinstance(model, nn.Module):
        raise CheckpointError(f"export takes a path and one model, not {type(model).__name__}. Use a folder for each.")
    folder = locate(path)
    if joining():  # As in `save`.
        return
    sync_point(model, "export")
    state = sharded_state(model)
    host_group, doing = state.host_group, f"Could not export to {folder}"
    # Rank 0 commits when the stack closes, which is after all ranks have reported that they got through.
    with host_group.raise_on_all_ranks(CheckpointError, doing), ExitStack() as commit, torch.no_grad():
        require_equal_ignored(
            host_group, [state], "An export has room for one. Use shardwise.save, or make them equal."
        )
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            _check_options(tokenizer, dtype, lora)
            if host_group.rank == 0:
                finish_interrupted(folder)
                plan = _plan(state, dtype, lora)
                if plan.stem == MODEL and not plan.has_config:
                    refuse_orphaning_config(folder, plan.outline.tensors)
                staging = commit.enter_context(huggingface.replacing_weights(folder, plan.stem))
                plan.write_config(staging.local_folder())
                if tokenizer is not None:
                    _write_tokenizer(staging.local_folder(), folder, tokenizer, plan)
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            tensors = full_tensors(model, reuse=True)
            try:
                if host_group.rank == 0:
                    limit = sys.maxsize if plan.stem == ADAPTER else max_file_bytes
                    based = checking_base(folder, outline_of(state), tensors) if plan.stem == ADAPTER else tensors
                    checked = _checking_finite(based, state.buffers)
                    huggingface.write_weights(staging, plan.stem, plan.specs(dtype), plan.convert(checked), limit)
            finally:
                deque(tensors, maxlen=0)  # Every rank takes part in every gather, even one that could not write.


def _write_tokenizer(staged: Path, folder: AnyPath, tokenizer: Any, plan: "_Plan") -> None:
    """A folder of an adapter gets the generation config too, so that it has all that chatting needs."""
    if plan.stem == ADAPTER and holds_model(folder):
        raise CheckpointError(
            f"{folder} holds a model, whose tokenizer would be replaced. Leave out tokenizer=, or export the adapter "
            "to another folder."
        )
    tokenizer.save_pretrained(str(staged))
    if plan.stem == ADAPTER and is_transformers_model(base := base_of(plan.outline.module)[1]):
        from shardwise.checkpoint.exporting.transformers_model import write_generation_config

        write_generation_config(staged, base)


def _checking_finite(tensors: Stream, buffers: Container[str] = ()) -> Stream:
    """Only parameters are checked here, as a buffer may be a mask of infinities."""
    for name, tensor in tensors:
        if name not in buffers and finiteness([tensor]):
            raise not_finite(name)
        yield name, tensor


def _checking_merge(rule: Rule) -> Rule:
    """Finite weights and adapters may still overflow when they are merged."""
    return Rule(rule.sources, lambda tensors: dict(_checking_finite(rule.make(tensors).items())))


def _check_options(tokenizer: Any, dtype: Any, lora: Any) -> None:
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise CheckpointError(f"tokenizer must have a save_pretrained, and a {type(tokenizer).__name__} has none.")
    if dtype is not None and dtype not in _DTYPES:
        raise CheckpointError(f"dtype must be None or one of {', '.join(map(str, _DTYPES))}, not {dtype!r}.")
    if lora not in ("merged", "adapter"):
        raise CheckpointError(f"lora must be 'merged' or 'adapter', not {lora!r}.")


@dataclass
class _Plan:
    outline: Outline
    """What the files will hold."""
    stages: list[list[Rule]] = field(default_factory=list)
    stem: str = MODEL
    write_config: Callable[[Path], None] = lambda folder: None
    has_config: bool = False
    keep_fp32: list[str] = field(default_factory=list)
    """Patterns of the keys that the model's library would not load in 16 bits."""

    def add(self, outline: Outline, rules: list[Rule]) -> None:
        self.outline = outline
        self.stages.append(rules)

    def convert(self, tensors: Stream) -> Stream:
        for rules in self.stages:
            tensors = follow(rules, tensors)
        return tensors

    def specs(self, dtype: torch.dtype | None) -> huggingface.Specs:
        def stored_as(name: str, tensor: torch.Tensor) -> torch.dtype:
            if dtype is None or not tensor.is_floating_point():
                return tensor.dtype
            kept = dtype.itemsize < 4 and any(re.search(pattern, name) for pattern in self.keep_fp32)
            return torch.float32 if kept else dtype

        return {name: (tensor.shape, stored_as(name, tensor)) for name, tensor in self.outline.tensors.items()}


def _plan(state: ShardedState, dtype: torch.dtype | None, lora: str) -> _Plan:
    """The modules for PEFT and transformers are imported only for a model that is built from those libraries."""
    plan = _Plan(outline_of(state))
    plan.add(plan.outline, [rename(name, name) for name in plan.outline.tensors])

    if lora == "merged" and is_quantized(state.module):
        plan.add(*dequantized(plan.outline))
    if any(map(_is_pefts, state.module.modules())):
        from shardwise.checkpoint.exporting import lora as peft_lora

        if lora == "adapter":
            plan.add(*peft_lora.adapter(plan.outline))
            plan.stem = ADAPTER
            plan.write_config = lambda folder: peft_lora.write_adapter_config(folder, plan.outline.module)
            return plan
        outline, rules = peft_lora.merged(plan.outline)
        plan.add(outline, [_checking_merge(rule) if len(rule.sources) > 1 else rule for rule in rules])
    elif lora == "adapter":
        raise CheckpointError("lora='adapter' needs a model with LoRA from PEFT, and this one has none. Leave it out.")

    model: Any = plan.outline.module
    if getattr(model, "hf_quantizer", None) is not None:
        raise CheckpointError("Quantized weights cannot be exported. Use lora='adapter', or its own save_pretrained.")
    if is_transformers_model(model):
        from shardwise.checkpoint.exporting import transformers_model

        outline = plan.outline
        plan.add(*transformers_model.as_saved(outline))
        plan.write_config = lambda folder: transformers_model.write_config(folder, outline, dtype)
        plan.has_config = True
    elif is_diffusers_model(model):
        plan.stem, plan.write_config = DIFFUSERS_MODEL, model.save_config
    plan.keep_fp32 = fp32_patterns(model, dtype)
    return plan


def outline_of(state: ShardedState) -> Outline:
    tensors = {}
    for piece in state.pieces:
        tensors.update(dict.fromkeys(piece.names, torch.empty(piece.shape, dtype=piece.dtype, device="meta")))
    buffers = {id(buffer): torch.empty_like(buffer, device="meta") for buffer in state.buffers.values()}
    tensors.update({name: buffers[id(buffer)] for name, buffer in state.buffers.items()})
    return Outline(stand_in(state.module, tensors), tensors)


def _is_pefts(module: nn.Module) -> bool:
    return is_a(module, "peft", "PeftModel") or is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer")
