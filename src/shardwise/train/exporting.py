"""A run's model as folders that transformers and PEFT open, with all that it needs to chat."""

import os
from typing import Any

import torch

import shardwise as sw
from shardwise import comm
from shardwise.launch.console import say
from shardwise.launch.environment import launched_world_size
from shardwise.object_store import AnyPath, StoreError, is_url
from shardwise.train.folder import Record, RunFolder
from shardwise.train.locations import checked, exists, location
from shardwise.train.pretrained import Pretrained, set_stop_tokens
from shardwise.train.settings import Settings
from shardwise.train.train_state import DTYPES


def write_export(
    model: Any, tokenizer: Any, merged: AnyPath | None, adapter: AnyPath | None, dtype: str | None
) -> None:
    """Collective."""
    for folder, lora in ((merged, "merged"), (adapter, "adapter")):
        if folder is not None:
            sw.export(folder, model, tokenizer=tokenizer, dtype=DTYPES.get(dtype or ""), lora=lora)  # type: ignore[arg-type]


def export_step(run: str, step: str | None, out: str, *, model: str | None, dtype: str | None, adapter: bool) -> None:
    """Collective if a launcher started this process. Otherwise the whole model is held in the host's memory."""
    folder, target, model = RunFolder(run), location(out), model and checked(model)
    if (record := folder.record()) is None:
        raise sw.ShardwiseError(f"{folder.path} holds no run. Give the folder that was --out to `shardwise train`.")
    recipe, checkpoint = record.recipe, _kept_checkpoint(folder, step)
    if adapter and not recipe.fixed["--lora-rank"]:
        raise sw.ShardwiseError("This run trained all weights, so it has no adapter. Leave out --adapter.")
    if not launched_world_size():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    pretrained = _base_model(record, model)
    host_group = comm.world()
    with host_group.raise_on_all_ranks():
        if host_group.rank == 0 and exists(target) and not (target.is_dir() and not _holds_files(target)):
            raise sw.ShardwiseError(f"{target} exists, and is not an empty folder. Choose another --out.")

    lora = {name[2:].replace("-", "_"): value for name, value in recipe.fixed.items() if name.startswith("--lora")}
    settings = Settings(model=recipe.model, data="", out="", lora_dropout=recipe.adjustable["--lora-dropout"], **lora)
    module, weights = pretrained.for_sharding(settings, torch.float32 if recipe.precision == "fp32" else "auto")
    set_stop_tokens(module, recipe.stop_tokens)
    pretrained.tokenizer.chat_template = recipe.chat_template or pretrained.tokenizer.chat_template
    sw.shard(module, weights=weights, quantize=recipe.fixed.get("--quantize"))
    sw.load(checkpoint, module, trainable_only=bool(settings.lora_rank))
    dtype = dtype or recipe.export_dtype
    write_export(module, pretrained.tokenizer, None if adapter else target, target if adapter else None, dtype)
    if host_group.rank == 0:
        say(f"Exported {checkpoint} to {target}")


def _holds_files(folder: AnyPath) -> bool:
    """An export that was killed leaves a hidden folder, which must not stop the next."""
    return any(not path.name.startswith(".shardwise-") for path in folder.iterdir())


def _kept_checkpoint(folder: RunFolder, step: str | None) -> AnyPath:
    kept = {str(number): folder.checkpoint(number) for number in folder.checkpoint_steps()}
    if best := folder.best_step():
        kept["best"] = folder.best_checkpoint(best[0])
        kept.setdefault(str(best[0]), kept["best"])
    if not kept:
        raise sw.ShardwiseError(f"{folder.path} has kept no checkpoint. A run keeps them unless it is given --keep 0.")
    if step is not None and (step.lstrip("0") not in kept):
        hint = " A run keeps its best step only with --keep-best." * (step == "best")
        raise sw.ShardwiseError(f"{folder.path} has not kept step {step}.{hint} Choose from: {', '.join(kept)}.")
    return kept[step.lstrip("0")] if step else next(iter(kept.values()))


def _base_model(record: Record, moved_to: str | None) -> Pretrained:
    recipe = record.recipe
    name = moved_to or recipe.model
    try:
        is_folder = is_url(name) or os.path.isdir(os.path.expanduser(name))
        pretrained = Pretrained.find(name, revision=None if is_folder else recipe.revision)
    except sw.ShardwiseError as error:
        if isinstance(error.__cause__, StoreError):
            raise
        raise sw.ShardwiseError(f"{error} The run began from that model. If it has moved, give --model.") from error
    if not pretrained.is_model_of(record):
        raise sw.ShardwiseError(f"{name} is not the model that the run began from. Give that one with --model.")
    return pretrained
