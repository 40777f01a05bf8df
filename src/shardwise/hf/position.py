"""The Trainer finds its place in the data by counting steps. So a run must resume with as many samples in a step."""

import pickletools
import zipfile
from itertools import pairwise
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINING_ARGS_NAME

from shardwise.errors import CheckpointError

CONTEXT_RANKS = "shardwise_context_ranks"
"""An attribute of the training arguments, and so of their file: how many ranks have each sample, if not one."""
_BOOLEANS = {"NEWTRUE": 1, "NEWFALSE": 0}


def require_same_global_batch(trainer: Any, checkpoint: Path) -> None:
    """Call it once the Trainer has loaded its state from `checkpoint`. A plain Trainer may have written that."""
    args, saved = trainer.args, _saved_integers(checkpoint / TRAINING_ARGS_NAME)
    loaders = 1 if args.accelerator_config.split_batches else args.world_size // getattr(args, CONTEXT_RANKS, 1)
    now = trainer._train_batch_size * args.gradient_accumulation_steps * loaders

    # The state's batch size is the one that `auto_find_batch_size` found, but a plain resume does not update it.
    batch = trainer.state.train_batch_size or trainer._train_batch_size
    if "per_device_train_batch_size" in saved and not saved.get("auto_find_batch_size"):
        batch = saved["per_device_train_batch_size"] * max(1, saved.get("_n_gpu", 1))
    ranks = saved.get("num_processes") or len(list(checkpoint.glob("rng_state*.pth"))) or args.world_size
    ranks //= saved.get(CONTEXT_RANKS, 1)
    loaders = 1 if saved.get("split_batches", args.accelerator_config.split_batches) else ranks
    before = batch * saved.get("gradient_accumulation_steps", args.gradient_accumulation_steps) * loaders

    if before != now and trainer.state.global_step and not args.ignore_data_skip:
        raise CheckpointError(
            f"A step had {before} samples when {checkpoint} was saved, and now has {now}. The Trainer finds its place "
            "by counting steps, so it would repeat or skip samples. Keep ranks x per_device_train_batch_size x "
            "gradient_accumulation_steps, over the size of any context group, as it was. Or set ignore_data_skip=True "
            "to start from an epoch's beginning."
        )


def _saved_integers(path: Path) -> dict[str, int]:
    """The integer attributes in a `torch.save` file, at any depth, by name. The pickle is scanned and never run."""
    if not zipfile.is_zipfile(path):  # A subclass's `_save` need not write the arguments.
        return {}
    with zipfile.ZipFile(path) as archive:
        data = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    # PUT and GET carry the number of a memo, which is no value.
    ops = [(op.name, value) for op, value, _ in pickletools.genops(data) if "PUT" not in op.name]
    tokens = [None if "GET" in op else _BOOLEANS.get(op, value) for op, value in ops]
    return {name: value for name, value in pairwise(tokens) if isinstance(name, str) and isinstance(value, int)}
