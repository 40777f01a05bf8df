"""What an export may lie beside. It never deletes a model or an adapter of another kind.

transformers puts an adapter on top of the weights in the same folder. So the two may share one only if those weights
are the adapter's base.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import torch

from shardwise.checkpoint.exporting.rules import Outline, Stream
from shardwise.errors import CheckpointError
from shardwise.object_store import AnyPath
from shardwise.weights.files import read_entries, read_json, weight_files
from shardwise.weights.matching import match, saved_tensors
from shardwise.weights.sources import TensorSource
from shardwise.weights.wrappers import base_of

# How the names of weight files begin.
MODEL, DIFFUSERS_MODEL, ADAPTER = "model", "diffusion_pytorch_model", "adapter_model"

_COMPARED_ELEMENTS = 2**18


def weight_file_pattern(stem: str) -> str:
    return rf"{stem}(-\d{{5,}}-of-\d{{5,}})?\.safetensors|{stem}\.safetensors\.index\.json"


def holds_model(folder: AnyPath) -> bool:
    return bool(weight_files(folder)) or any(folder.glob("*pytorch_model*.bin"))


def refuse_other_kind(folder: AnyPath, stem: str) -> None:
    if folder.is_file():  # A bucket would take the files beside it, and could then not be copied to a disk.
        raise CheckpointError(f"{folder} is a file, and an export is a folder. Choose another path.")
    if stem == ADAPTER or not folder.is_dir():
        return
    if stem == MODEL and (folder / "adapter_config.json").exists():
        raise CheckpointError(
            f"{folder} holds an adapter, which from_pretrained would apply on top of this export. "
            "Move the adapter away, or export to another folder."
        )
    other = DIFFUSERS_MODEL if stem == MODEL else MODEL
    if any(re.fullmatch(weight_file_pattern(other), path.name) for path in folder.iterdir()):
        raise CheckpointError(
            f"{folder} holds a model of another library ({other}.safetensors), and the two cannot share a config.json. "
            "Export to another folder."
        )


def refuse_orphaning_config(folder: AnyPath, keys: Collection[str]) -> None:
    """For an export with no config of its own. Under another model's config, its weights would load as random ones."""
    config, files = folder / "config.json", weight_files(folder)
    if files and config.is_file() and "model_type" in read_json(config) and read_entries(files).keys() != set(keys):
        raise CheckpointError(
            f"{folder} holds a transformers model, and this module has other tensors. Export it to another folder."
        )


def checking_base(folder: AnyPath, outline: Outline, tensors: Stream) -> Iterator[tuple[str, torch.Tensor]]:
    """Pass on the tensors of a LoRA model, and raise if `folder` holds other weights than those under its adapter."""
    refusal = CheckpointError(
        f"{folder} holds weights that are not this adapter's base, such as a merged export, and from_pretrained would "
        "apply the adapter on top of them. Export it to another folder."
    )
    sources = _sources(folder, outline) if holds_model(folder) else {}
    if sources is None:  # Their values cannot be compared, so only the model's own word counts.
        origin = getattr(base_of(outline.module)[1], "name_or_path", None)
        if not origin or Path(origin).resolve() != folder.resolve():
            raise refusal
    for name, tensor in tensors:
        # An adapter may train and carry biases and whole modules of its own.
        is_base = tensor.ndim > 1 and tensor.is_floating_point() and ".modules_to_save." not in name
        if sources and is_base and name in sources and not _begins_alike(sources[name], tensor):
            raise refusal
        yield name, tensor


def _sources(folder: AnyPath, outline: Outline) -> dict[str, TensorSource] | None:
    """Where the folder has each tensor. None unless it has every adapted one, unquantized, in safetensors files."""
    tensors = saved_tensors(outline.module)
    with suppress(CheckpointError):
        found = match(outline.module, read_entries(weight_files(folder))).sources
        if all(tensor in found for name, tensor in tensors.items() if ".base_layer." in name and ".lora_" not in name):
            return {name: found[tensor] for name, tensor in tensors.items() if tensor in found}
    return None


def _begins_alike(source: TensorSource, tensor: torch.Tensor) -> bool:
    """Either may be the other, rounded."""
    live = tensor.detach().reshape(-1)[:_COMPARED_ELEMENTS].cpu()
    stored = source.part(0, live.numel(), torch.float32)
    return any(torch.equal(stored.to(dtype), live.to(dtype)) for dtype in (torch.bfloat16, torch.float16))
