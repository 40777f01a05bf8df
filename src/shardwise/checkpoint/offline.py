"""Work on a checkpoint with no model: in one process, a tensor at a time unless the result is a single file."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from shardwise.checkpoint import formats
from shardwise.checkpoint.exporting import huggingface
from shardwise.checkpoint.formats import lightning_file, lightning_loading
from shardwise.checkpoint.live.full_state import FileReader, state_dicts
from shardwise.checkpoint.schema.contents import MODEL, Contents, Key, Metadata, Part, Plain, Spec
from shardwise.checkpoint.schema.rank_names import refuse_rank_names
from shardwise.comm import HostGroup, trim_heap
from shardwise.errors import CheckpointError
from shardwise.object_store import AnyPath
from shardwise.weights.files import read_entries, read_json, read_range, weight_files
from shardwise.weights.quantized.keys import parts_by_weight

HUGGING_FACE = "hf"
LIGHTNING = lightning_file.FILE
_WORTH_TRIMMING = 1 << 18

Progress = Callable[[int, int], None]
"""Told the bytes done and the bytes in all."""


@dataclass(frozen=True)
class OpenCheckpoint:
    path: AnyPath
    format: str
    reader: formats.Reader


@contextmanager
def open_checkpoint(path: AnyPath, config: dict[str, Any] | None = None) -> Iterator[OpenCheckpoint]:
    """Open a checkpoint of any format, or safetensors weights. `config` stands in for the model's `config.json`."""
    host_group = HostGroup.alone()
    with host_group.raise_on_all_ranks(CheckpointError, f"Could not read {path}"):
        if lightning_loading.is_single_file(path):
            opened = OpenCheckpoint(path, LIGHTNING, FileReader(lightning_loading.read_file(path, path)[0]))
        elif formats.readable_format_in(path) is None and (files := weight_files(path)):
            opened = OpenCheckpoint(path, HUGGING_FACE, _WeightsReader(path, files))
        else:
            name, target = formats.detect(path), None if config is None else Metadata({}, config)
            opened = OpenCheckpoint(path, name, formats.by_name(name).open_reader(path, host_group, target))
        if config is not None:
            opened.reader.metadata.config = config
    with closing(opened.reader):
        yield opened


def plain_of(opened: OpenCheckpoint) -> Plain:
    with HostGroup.alone().raise_on_all_ranks(CheckpointError, f"Could not read {opened.path}"):
        return opened.reader.plain()


def verify(opened: OpenCheckpoint, progress: Progress) -> None:
    """Check all of it, as far as its format allows. Raises `CheckpointError` at the first damage."""
    plain_of(opened)
    meter = _Meter(opened.reader.metadata.specs, progress)
    with HostGroup.alone().raise_on_all_ranks(CheckpointError, f"Could not read {opened.path}"):
        _announce(opened, opened.reader.metadata)
        for key, spec in opened.reader.metadata.specs.items():
            if spec.numel:
                opened.reader.verify(key, 0, spec.numel)
                meter.count(key)


def _announce(opened: OpenCheckpoint, wanted: Metadata) -> None:
    formats.announce(opened.reader, ((key, 0, spec.numel) for key, spec in wanted.specs.items()), twice=False)


def read_full_tensor(opened: OpenCheckpoint, key: Key) -> torch.Tensor:
    """One tensor, verified and flattened."""
    spec = opened.reader.metadata.specs[key]
    values = torch.empty(spec.numel, dtype=spec.dtype, device="cpu")
    if spec.numel:
        opened.reader.verify(key, 0, spec.numel)
        opened.reader.read(key, 0, values)
    return values


def convert(
    opened: OpenCheckpoint,
    folder: AnyPath,
    format: str,
    progress: Progress,
    *,
    weights_only: bool = False,
    dtype: torch.dtype | None = None,
    max_file_bytes: int = huggingface.MAX_FILE_BYTES,
) -> None:
    """Write what `opened` holds to `folder`, which for Lightning is a file.

    `dtype` and `max_file_bytes` are for Hugging Face folders.
    """
    if folder.resolve() == opened.path.resolve():
        raise CheckpointError(f"{folder} is the checkpoint that is being converted. Choose another folder.")
    if opened.format == LIGHTNING and format == LIGHTNING:
        _copy_file(opened.path, folder, weights_only)
        return
    if opened.format == LIGHTNING and format != HUGGING_FACE and not weights_only:
        raise CheckpointError(
            f"{opened.path} does not name its optimizers' parameters, as a folder must. Pass --weights-only, or "
            f"resume it with ShardwiseStrategy(ckpt_format={format!r}) and save."
        )
    metadata, plain = opened.reader.metadata, plain_of(opened)
    if weights_only or format == HUGGING_FACE:
        specs = {key: spec for key, spec in metadata.specs.items() if key.section == MODEL}
        kept = Plain(trainable_only=plain.trainable_only)
        if format == LIGHTNING:  # `load_from_checkpoint` needs the hyperparameters, and every key of the `state_dict`.
            kept.extra = lightning_file.weights_part(plain.extra)
            kept.objects = {name: state for name, state in plain.objects.items() if name.startswith(f"{MODEL}:")}
        metadata, plain = replace(metadata, specs=specs), kept
    meter = _Meter(metadata.specs, progress)

    def fetch(key: Key) -> torch.Tensor:
        if metadata.specs[key].numel >= _WORTH_TRIMMING:
            trim_heap()  # glibc may not reuse the holes that earlier tensors have left.
        values = read_full_tensor(opened, key)
        meter.count(key)
        return values

    host_group = HostGroup.alone()
    with host_group.raise_on_all_ranks(CheckpointError, f"Could not convert {opened.path}"):
        _announce(opened, metadata)
        if format == HUGGING_FACE:
            _require_full_model(opened.path, metadata, plain)
            if opened.format != HUGGING_FACE:
                _require_readable_weights(opened.path, metadata)
            _write_hugging_face(folder, metadata, fetch, dtype, max_file_bytes)
        elif format == LIGHTNING:
            lightning_file.require_file_path(folder)
            states = state_dicts(metadata, plain, fetch)
            lightning_file.write_file(folder, lightning_file.as_lightning(states, plain.extra))
        else:
            formats.refuse_other_format(folder, format)
            parts = [
                Part(key, 0, spec.numel, partial(fetch, key)) for key, spec in metadata.specs.items() if spec.numel
            ]
            contents = Contents(metadata, parts, replace(plain, per_rank=plain.per_rank or [None]))
            formats.by_name(format).write(folder, contents, host_group)


def _copy_file(source: AnyPath, target: AnyPath, weights_only: bool) -> None:
    with HostGroup.alone().raise_on_all_ranks(CheckpointError, f"Could not convert {source}"):
        lightning_file.require_file_path(target)
        if not weights_only:
            with source.open("rb") as original, lightning_file.replacing_file(target, source.stat().st_size) as file:
                shutil.copyfileobj(original, file, 64 << 20)
            return
        checkpoint, left_out = lightning_loading.read_file(source, source)
        if left_out:
            raise CheckpointError(
                f"The hyperparameters {left_out} in {source} are objects, which would be lost. Leave out "
                "--weights-only, or save with ModelCheckpoint(save_weights_only=True)."
            )
        weights = {key: value for key, value in checkpoint.items() if key == MODEL}  # If Fabric saved it.
        lightning_file.write_file(target, lightning_file.weights_part(checkpoint) or weights)


def _require_full_model(path: AnyPath, metadata: Metadata, plain: Plain) -> None:
    if not metadata.specs:
        raise CheckpointError(f"{path} holds no model weights.")
    advice = "A Hugging Face folder has room for one. Load it on those ranks, make them equal, and export."
    refuse_rank_names((key.name for key in metadata.specs), advice)
    if plain.trainable_only or any(key.name.startswith("base_model.model.") for key in metadata.specs):
        raise CheckpointError(
            f"{path} holds only the trainable weights, or a model with PEFT adapters, which from_pretrained would not "
            "open. Load it into the model and call shardwise.export."
        )


def _quantized_weights(metadata: Metadata) -> dict[str, list[str]]:
    return parts_by_weight({key.name: spec.dtype for key, spec in metadata.specs.items()})


def _require_readable_weights(path: AnyPath, metadata: Metadata) -> None:
    """Only bitsandbytes' parts say how they are packed, and a checkpoint has no shapes to dequantize the others by."""
    for weight, keys in _quantized_weights(metadata).items():
        if not any(key.endswith("SCB") or ".quant_state.bitsandbytes__" in key for key in keys):
            raise CheckpointError(
                f"{weight} in {path} is quantized in a way that from_pretrained would not read. Load the checkpoint "
                "into the model and call shardwise.export, which writes dequantized weights."
            )


def _write_hugging_face(
    folder: AnyPath,
    metadata: Metadata,
    fetch: Callable[[Key], torch.Tensor],
    dtype: torch.dtype | None,
    max_file_bytes: int,
) -> None:
    config = metadata.config
    has_own_head = any(key.name.endswith("lm_head.weight") and not spec.aliases for key, spec in metadata.specs.items())
    # vLLM and others would ignore the head. Encoder-decoders keep the flag, since T5's also scales the output.
    if config and has_own_head and not config.get("is_encoder_decoder"):
        config = _untied(config)
    names = {
        key: (key.name,) if _is_tied_on_loading(spec, config) else (key.name, *spec.aliases)
        for key, spec in metadata.specs.items()
    }
    specs: dict[str, tuple[torch.Size, torch.dtype]] = {}
    parts = {name for keys in _quantized_weights(metadata).values() for name in keys}  # No cast may round a scale.
    for key, spec in metadata.specs.items():
        is_cast = spec.dtype.is_floating_point and key.name not in parts
        written = dtype if dtype and is_cast else spec.model_dtype or spec.dtype
        specs |= dict.fromkeys(names[key], (spec.shape, written))
    floating = [entry for name, entry in specs.items() if entry[1].is_floating_point and name not in parts]
    if config and floating:
        main_dtype = max(floating, key=lambda entry: entry[0].numel())[1]
        config = {name: value for name, value in config.items() if name != "torch_dtype"}
        config["dtype"] = str(main_dtype).removeprefix("torch.")

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for key, spec in metadata.specs.items():
            tensor = fetch(key).view(spec.shape)
            yield from ((name, tensor) for name in names[key])

    huggingface.write_folder(
        folder,
        specs,
        tensors(),
        max_file_bytes=max_file_bytes,
        config=config,
        generation_config=metadata.generation_config,
    )


def _is_tied_on_loading(spec: Spec, config: dict[str, Any] | None) -> bool:
    """transformers ties word embeddings again. Any other tied weight has to be in the file under each of its names."""
    return bool(config and config.get("tie_word_embeddings") and spec.shape[:1] == (config.get("vocab_size"),))


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    inner = {name: _untied(value) for name, value in config.items() if isinstance(value, dict)}
    return config | inner | ({"tie_word_embeddings": False} if "tie_word_embeddings" in config else {})


class _WeightsReader:
    """A `Reader` of weights that are not a checkpoint: a safetensors file, or a Hugging Face folder of them."""

    def __init__(self, path: AnyPath, files: list[AnyPath]) -> None:
        self._entries = read_entries(files)
        specs = {Key(MODEL, name): Spec(entry.shape, entry.dtype) for name, entry in self._entries.items()}
        configs = path / "config.json", path / "generation_config.json"
        self.metadata = Metadata(specs, *(read_json(file) if file.is_file() else None for file in configs))

    def plain(self) -> Plain:
        return Plain(per_rank=[None])

    def verify(self, key: Key, start: int, stop: int) -> None:
        """The files have no checksums, and opening them has checked their sizes."""

    def read(self, key: Key, start: int, out: torch.Tensor) -> None:
        read_range(self._entries[key.name], start, out)

    def close(self) -> None:
        pass


class _Meter:
    """Counts each tensor once, however often a format fetches it."""

    def __init__(self, specs: dict[Key, Spec], progress: Progress) -> None:
        self._left = {key: spec.numel * spec.dtype.itemsize for key, spec in specs.items()}
        self._done, self._total = 0, sum(self._left.values())
        self._progress = progress

    def count(self, key: Key) -> None:
        self._done += self._left.pop(key, 0)
        self._progress(self._done, self._total)
