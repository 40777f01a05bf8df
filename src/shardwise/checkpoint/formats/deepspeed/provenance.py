"""Whether a model file and the optimizer files are of one save. DeepSpeed gives a save no mark of its own."""

import math
import re
import warnings
from typing import Any

import torch

from shardwise.checkpoint.formats.deepspeed.archive import Archive, Span
from shardwise.checkpoint.formats.deepspeed.folder import mixed
from shardwise.checkpoint.formats.deepspeed.optimizer import SavedOptimizer
from shardwise.checkpoint.formats.deepspeed.partitions import MASTER, Layout
from shardwise.checkpoint.formats.deepspeed.pickles import SavedTensor
from shardwise.errors import DamagedError

_SAMPLE = 256


def compare_weights(model: Archive, layout: Layout, rank: int, spans: list[Span]) -> None:
    """Below stage 3, the model file has the masters again, rounded. Compare a sample from one rank's `spans`."""
    best = 0, "", 0, 0, 0
    for index, group in enumerate(() if layout.is_stage3 else layout.groups):
        for name, (stride, skip, _) in group.placements.items():
            saved, size = model.tree["module"].get(name), math.prod(group.shapes[name])
            if isinstance(saved, SavedTensor) and saved.numel == size and saved.dtype.is_floating_point:
                start, stop = max(0, rank * stride - skip), min(size, (rank + 1) * stride - skip)
                if stop - start > best[0] and saved.is_contiguous:
                    best = stop - start, name, start, index, skip + start - rank * stride
    count, name, start, index, first = best
    if count < 4:
        return
    saved, span = model.tree["module"][name], spans[list(layout.dtypes).index((index, MASTER))]
    weights = torch.empty(min(count, _SAMPLE), dtype=saved.dtype, device="cpu")
    masters = torch.empty_like(weights, dtype=layout.dtypes[index, MASTER])
    model.files.read(model.span(saved), start, weights)
    model.files.read(span, first, masters)
    limits = torch.finfo(saved.dtype)
    agree = torch.isclose(weights.double(), masters.double(), rtol=limits.eps, atol=limits.tiny, equal_nan=True)
    if 2 * agree.sum() < len(agree):
        raise DamagedError(
            f"{name} in {model.files.folder / model.name} differs from its master in {span.member.file}. Either the "
            "files are from different saves, or the weight was changed outside the optimizer. Use another checkpoint, "
            "or load a folder that has only the model file, for its weights alone."
        )


def compare_steps(model: Archive, optimizer: SavedOptimizer, scheduler: dict[str, Any]) -> None:
    """The counts also differ if a run restarted its optimizer, so alone they prove nothing."""
    engine, skipped, steps = model.tree.get("global_steps"), model.tree.get("skipped_steps"), optimizer.steps()
    if not (steps and isinstance(engine, int) and isinstance(skipped, int)):
        return
    release = tuple(map(int, re.findall(r"\d+", str(model.tree.get("ds_version")))[:2]))
    # Old releases allocate the state by a step with zero gradients.
    if max(steps) - (engine - skipped) in ((0, 1) if release < (0, 14) else (0,)):
        return
    evidence = f"{model.name} has had {engine - skipped} steps, and the optimizer {max(steps):g}"
    if optimizer.rates() and list(map(float, scheduler.get("_last_lr", optimizer.rates()))) != optimizer.rates():
        raise mixed(model.files.folder, f"{evidence}, at another learning rate")
    warnings.warn(
        f"In {model.files.folder}, {evidence}. Unless that run restarted its optimizer or its count, the files are "
        "from different saves, and the buffers and schedule do not belong to the weights.",
        stacklevel=2,
    )
