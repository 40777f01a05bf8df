"""What an export may lie beside. It never deletes a model or an adapter of another kind.

transformers puts an adapter on top of the weights in the same folder. So the two may share one only if those weights
are the adapter's base.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import torch

from shardwise.checkpoint.export_rules import Stream
from shardwise.errors import CheckpointError
from shardwise.weights.files import Entry, read_entries, read_range, weight_files
from shardwise.weights.wrappers import original_name

# How the names of weight files begin.
MODEL, DIFFUSERS_MODEL, ADAPTER = "model", "diffusion_pytorch_model", "adapter_model"

_COMPARED_ELEMENTS = 2**18


def weight_file_pattern(stem: str) -> str:
    return rf"{stem}(-\d{{5,}}-of-\d{{5,}})?\.safetensors|{stem}\.safetensors\.index\.json"


def refuse_other_kind(folder: Path, stem: str) -> None:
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


def checking_base(folder: Path, tensors: Stream) -> Iterator[tuple[str, torch.Tensor]]:
    """Pass on the tensors of a LoRA model, and raise if `folder` holds other weights than those under its adapter."""
    entries = read_entries(weight_files(folder))
    for name, tensor in tensors:
        entry = entries.get(original_name(name).removeprefix("base_model.model.")) if ".base_layer." in name else None
        if entry and tensor.is_floating_point() and not _begins_alike(entry, tensor):
            raise CheckpointError(
                f"{folder} holds weights that are not this adapter's base, such as a merged export, and "
                "from_pretrained would apply the adapter on top of them. Export it to another folder."
            )
        yield name, tensor


def _begins_alike(entry: Entry, tensor: torch.Tensor) -> bool:
    """Either may be the other, rounded."""
    if entry.shape != tensor.shape:
        return False
    live = tensor.detach().reshape(-1)[:_COMPARED_ELEMENTS].cpu()
    stored = torch.empty(live.numel(), dtype=entry.dtype, device="cpu")
    read_range(entry, 0, stored)
    return torch.equal(stored.to(live.dtype), live) or torch.equal(stored, live.to(stored.dtype))
