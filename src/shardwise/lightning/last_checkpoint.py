"""`ModelCheckpoint`'s folder and `ckpt_path="last"`, where that folder is a URL.

Lightning lists that folder, drops the scheme from what it finds, and looks for those paths on the local disk. So it
would start the run again from its first step. It chooses before a strategy is given the Trainer, hence the patch.
"""

import re
from collections.abc import Iterator
from functools import wraps
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from shardwise.checkpoint import formats
from shardwise.lightning.checkpoint_io import with_single_slashes
from shardwise.object_store import is_url, locate

_resolve_folder = ModelCheckpoint._ModelCheckpoint__resolve_ckpt_dir


def install(strategy_type: type) -> None:
    """Trainers with other strategies stay as they are."""
    choose = _CheckpointConnector._parse_ckpt_path

    @wraps(choose)
    def choose_among_urls_too(self: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        if ckpt_path == "last" and isinstance(self.trainer.strategy, strategy_type):
            ckpt_path = max(_last_checkpoints(self.trainer), default=(0, ckpt_path))[1]
        return choose(self, state_fn, ckpt_path, *args, **kwargs)

    @wraps(_resolve_folder)
    def resolve_as_we_write(self: ModelCheckpoint, trainer: Any) -> Any:
        folder = _resolve_folder(self, trainer)
        return with_single_slashes(folder) if isinstance(trainer.strategy, strategy_type) else folder

    _CheckpointConnector._parse_ckpt_path = choose_among_urls_too
    ModelCheckpoint._ModelCheckpoint__resolve_ckpt_dir = resolve_as_we_write


def _last_checkpoints(trainer: Any) -> Iterator[tuple[float, str]]:
    """The time and the URL of each."""
    for saver in trainer.checkpoint_callbacks:
        if not isinstance(saver, ModelCheckpoint):
            continue
        given = str(_resolve_folder(saver, trainer)).rstrip("/")
        for folder in {given, with_single_slashes(given)} if is_url(given) else ():
            yield from _last_in(folder, saver)


def _last_in(folder: str, saver: ModelCheckpoint) -> Iterator[tuple[float, str]]:
    (filesystem := get_filesystem(folder)).invalidate_cache()
    last = rf"{re.escape(saver.CHECKPOINT_NAME_LAST)}(-v\d+)?{re.escape(saver.FILE_EXTENSION)}"
    for entry in filesystem.ls(folder, detail=True) if filesystem.exists(folder) else ():
        if not re.fullmatch(last, name := entry["name"].rstrip("/").rpartition("/")[2]):
            continue
        url = f"{folder}/{name}"
        if entry["type"] == "file":
            yield filesystem.modified(url).timestamp(), url
        elif format := formats.format_in(locate(url)):
            yield (locate(url) / formats.MARKERS[format][0]).stat().st_mtime, url
