"""A checkpoint as the one dict, in one file, that Lightning's Trainer or Fabric would have saved."""

import pickle
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from shardwise.checkpoint.formats.dcp.archive import ArchiveWriter
from shardwise.checkpoint.formats.stand_ins import leaves
from shardwise.checkpoint.schema.contents import MODEL, OPTIMIZER
from shardwise.checkpoint.storage.disk import sync
from shardwise.errors import CheckpointError
from shardwise.object_store import AnyPath, ObjectPath, Upload, uploading

FILE = "lightning"
"""This format's name."""
VERSION = "pytorch-lightning_version"
"""The key that marks a Trainer's checkpoint."""
OLDEST_VERSION = "2.6.0"
"""For weights that no Trainer saved. Lightning refuses a checkpoint that names none."""
SECTIONS = "shardwise_sections"
"""In the `extra` of a Fabric save: the section that holds each key of its `state`."""
PICKLED = "shardwise_pickled"
"""In the `extra` of a Trainer's save: under each of `HYPERPARAMETERS`, the pickles of those that are not plain data."""
HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
HYPERPARAMETER_TYPES = ("hparams_type", "datamodule_hparams_type")
MASTERS = "masters"
"""In an optimizer's `state_dict`, by parameter number: the fp32 masters of weights that the file has in 16 bits."""


@dataclass
class _Pickled:
    """Whoever opens the file with `weights_only=False` gets the object. Shardwise never unpickles it."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


def optimizer_section(index: int) -> str:
    return f"{OPTIMIZER}.{index}" if index else OPTIMIZER


def as_lightning(states: Mapping[str, Any], extra: Any) -> dict[str, Any]:
    """Put `state_dict`s, given by section, among the plain data that was saved with them."""
    extra = dict(extra) if isinstance(extra, Mapping) else {}
    if sections := extra.pop(SECTIONS, None):
        return extra | {key: states[section] for key, section in sections.items() if section in states}
    checkpoint = {VERSION: OLDEST_VERSION, **extra, "state_dict": states.get(MODEL, {}) | extra.get("state_dict", {})}
    for key, pickles in checkpoint.pop(PICKLED, {}).items():
        checkpoint[key] = checkpoint[key] | {name: _Pickled(data) for name, data in pickles.items()}
    if "optimizer_states" in extra:
        numbered = takewhile(states.__contains__, map(optimizer_section, count()))
        checkpoint["optimizer_states"] = [states[section] for section in numbered]
    return checkpoint


def sections_of(checkpoint: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `state_dict`s by section, and the rest. Fabric's keys are the user's, so only the usual two are known."""
    if VERSION not in checkpoint:
        states = {key: checkpoint[key] for key in (MODEL, OPTIMIZER) if key in checkpoint}
        return states, {key: value for key, value in checkpoint.items() if key not in states}
    states = {optimizer_section(index): state for index, state in enumerate(checkpoint.get("optimizer_states", ()))}
    rest = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
    return {MODEL: checkpoint.get("state_dict", {}), **states}, rest


def with_master(weight: Tensor, master: Tensor) -> Tensor:
    """`master` where `weight` is a rounding of it. Elsewhere someone has changed the weight, and that stands."""
    errors = ((master - master.to(dtype)).abs() for dtype in (torch.bfloat16, torch.float16))
    return torch.where((master - weight).abs() <= torch.maximum(*errors), master, weight)


def weights_part(extra: Any) -> dict[str, Any]:
    """What Lightning keeps of a Trainer's plain data in a checkpoint of weights only."""
    resuming = ("optimizer_states", "lr_schedulers", "callbacks")
    is_trainers = isinstance(extra, Mapping) and VERSION in extra
    return {key: value for key, value in extra.items() if key not in resuming} if is_trainers else {}


def require_file_path(path: AnyPath) -> None:
    if path.is_dir():
        raise CheckpointError(f"{path} is a folder, and this checkpoint is one file. Give a name such as model.ckpt.")


def draft_beside(path: Path) -> Path:
    """Without the name of `path`: Lightning would take a leftover with `hpc_ckpt_` in its name for a checkpoint."""
    return path.with_name(f".shardwise-draft-{secrets.token_hex(8)}")


def write_file(path: AnyPath, checkpoint: dict[str, Any]) -> None:
    size = sum(leaf.numel() * leaf.itemsize for leaf in leaves(checkpoint) if isinstance(leaf, Tensor))
    with replacing_file(path, size) as file:
        ArchiveWriter(file, path.name).add(checkpoint)


@contextmanager
def replacing_file(path: AnyPath, size: int) -> Iterator[BinaryIO | Upload]:
    """A new file of about `size` bytes, which replaces the one at `path` only once it is whole and durable."""
    if isinstance(path, ObjectPath):
        with uploading(path, size) as upload:
            yield upload
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_beside(path)
    try:
        with open(draft, "wb") as file:
            yield file
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
