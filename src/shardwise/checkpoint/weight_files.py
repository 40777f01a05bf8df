"""A `Reader` of weights that are not a checkpoint: a safetensors file, or a Hugging Face folder of them."""

import json
from pathlib import Path
from typing import Any

import safetensors
import torch

from shardwise.checkpoint.contents import MODEL, Catalogue, Key, Plain, Spec
from shardwise.checkpoint.huggingface import DTYPE_NAMES
from shardwise.errors import CheckpointError

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def weight_files(path: Path) -> list[Path]:
    """The safetensors files that `path` stands for, which may be none."""
    if path.is_file():
        return [path] if path.suffix == ".safetensors" else []
    for stem in ("model", "diffusion_pytorch_model"):
        if (index := path / f"{stem}.safetensors.index.json").is_file():
            places = read_json(index).get("weight_map")
            if not (isinstance(places, dict) and places and all(isinstance(name, str) for name in places.values())):
                raise CheckpointError(f"{index} has no weight_map from tensors to files. Download or export it again.")
            names = sorted(set(places.values()))
            if outside := [name for name in names if Path(name).name != name]:
                raise CheckpointError(f"{index} names {outside[0]!r}, which is not in its folder.")
            return [path / name for name in names]
        if (single := path / f"{stem}.safetensors").is_file():
            return [single]
    return []


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Could not read {path}: {error}") from error
    if not isinstance(document, dict):
        raise CheckpointError(f"{path} does not hold a JSON object.")
    return document


class WeightsReader:
    def __init__(self, path: Path) -> None:
        self._files: dict[Key, Path] = {}
        specs = {}
        for file in weight_files(path):
            with _open(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    stored, key = tensors.get_slice(name), Key(MODEL, name)
                    if stored.get_dtype() not in _DTYPES:
                        raise CheckpointError(f"{name} in {file} has the unsupported dtype {stored.get_dtype()}.")
                    specs[key] = Spec(torch.Size(stored.get_shape()), _DTYPES[stored.get_dtype()])
                    self._files[key] = file
        config = path / "config.json"
        self.catalogue = Catalogue(specs, read_json(config) if config.is_file() else None)

    def plain(self) -> Plain:
        return Plain(per_rank=[None])

    def verify(self, key: Key, start: int, stop: int) -> None:
        """The files have no checksums, and opening them has checked their sizes."""

    def read(self, key: Key, start: int, out: torch.Tensor) -> None:
        # Opened for each read: the pages of a mapped file count as this process's memory until it is closed.
        with _open(self._files[key]) as tensors:
            out.copy_(tensors.get_tensor(key.name).reshape(-1)[start : start + out.numel()])

    def close(self) -> None:
        pass


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} is missing or damaged: {error}") from error
