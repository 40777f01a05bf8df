"""The files of a data set that has a card or lies on the Hugging Face hub. They are then read as any others are."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

import huggingface_hub
import xxhash

from shardwise.errors import ShardwiseError
from shardwise.object_store import AnyPath
from shardwise.train.data.folders import Selection, select, walk
from shardwise.train.data.rows import Origin, listed, printable, quoted
from shardwise.train.data.store import cache_folder
from shardwise.train.folder import replace_text

Files = tuple[list[AnyPath], dict[AnyPath, str]]
"""Those to read, and those that are skipped, with the reason."""

_CARD_WITH_CONFIGS = re.compile(rb"\s*---\s*\n((?!---).*\n)*?configs:")
_ADDRESS = re.compile(r"hf://datasets/(?P<name>[^@]+)@(?P<commit>\w+)/?(?P<file>.*)", re.DOTALL)


def folder_files(folder: Path, config: str | None, split: str | None, *, held_out: bool) -> Files:
    if declares_configs(card := folder / "README.md"):
        return [*files_by_card(folder, str(card), config, split)], {}
    names: list[PurePath] = [path.relative_to(folder) for path in walk(folder)]
    chosen = files_by_name(str(folder), names, config, split, held_out=held_out)
    return [folder / name for name in chosen.files], {folder / name: why for name, why in chosen.skipped.items()}


def files_by_card(folder: Path, card: str, config: str | None, split: str | None) -> list[Path]:
    """`card` is what errors call the folder's README.md."""
    with _quiet_datasets() as datasets:
        try:
            # An absolute path, because a folder called `json` or `text` would name one of the library's loaders.
            builder = datasets.load_dataset_builder(str(folder.resolve()), config)
        except Exception as error:
            raise Origin(card).error(f"{_reason(error)}. Choose a part with FOLDER:CONFIG@SPLIT.") from error
    return [*map(Path, _declared(card, builder, split))]


def files_by_name(
    folder: str, names: list[PurePath], config: str | None, split: str | None, *, held_out: bool
) -> Selection:
    if config:
        raise Origin(folder).error(f"it has no README.md that declares configs. Leave out {quoted(':' + config)}.")
    return select(folder, names, split, held_out=held_out)


def hub_files(name: str, config: str | None, split: str | None, hint: str, *, held_out: bool) -> Files:
    """Downloads them, all from one commit. If the hub is away, they are those of the last complete download."""
    key = xxhash.xxh3_128_hexdigest(ascii((name, config, split, held_out)).encode())
    record = cache_folder() / f"{key}.json"
    try:
        files, skipped = _download(name, config, split, held_out=held_out)
    except ShardwiseError:
        raise
    except Exception as error:  # HTTP clients and `datasets` all raise their own.
        with suppress(OSError, ValueError):
            paths, reasons = json.loads(record.read_text())
            return [*map(Path, paths)], {Path(path): reason for path, reason in reasons.items()}
        raise Origin(name).error(
            f"no such file or folder, and the hub did not give a data set of this name ({_reason(error)})."
            + (hint or " Check the name, choose a part with NAME:CONFIG@SPLIT, or run `hf auth login`.")
        ) from error
    with suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        replace_text(record, json.dumps([[*map(str, files)], {str(path): why for path, why in skipped.items()}]))
    return files, skipped


def _download(name: str, config: str | None, split: str | None, *, held_out: bool) -> Files:
    with _quiet_datasets() as datasets:
        builder = datasets.load_dataset_builder(name, config)
    if builder.base_path and os.path.isdir(builder.base_path) and builder.config.data_files:
        return folder_files(Path(builder.base_path), config, split, held_out=held_out)
    if not (root := _ADDRESS.fullmatch(builder.base_path or "")):  # `datasets` has fallen back on tables that it made.
        raise ConnectionError("it cannot be reached")

    def fetch(file: object) -> Path:
        return Path(
            huggingface_hub.hf_hub_download(root["name"], str(file), repo_type="dataset", revision=root["commit"])
        )

    names = huggingface_hub.list_repo_files(root["name"], repo_type="dataset", revision=root["commit"])
    if "README.md" in names and declares_configs(fetch("README.md")):
        return [fetch(address.removeprefix(root[0]).lstrip("/")) for address in _declared(name, builder, split)], {}
    chosen = select(name, [*map(PurePath, names)], split, held_out=held_out)
    return [*map(fetch, chosen.files)], {Path(name, file): why for file, why in chosen.skipped.items()}


def declares_configs(card: Path) -> bool:
    if not card.is_file():
        return False
    with card.open("rb") as file:
        return bool(_CARD_WITH_CONFIGS.match(file.read(1 << 20)))


def _declared(card: str, builder: Any, split: str | None) -> list[str]:
    splits, wanted = builder.config.data_files, split or "train"
    if wanted not in splits:
        raise Origin(card).error(f"there is no split {quoted(wanted)}. Add @ and one of {listed(splits)}.")
    return list(splits[wanted])


def _reason(error: Exception) -> str:
    return printable(" ".join(str(error.__cause__ or error).split())).rstrip(".")


@contextmanager
def _quiet_datasets() -> Iterator[Any]:
    import datasets  # a second's work, which plain files do not need

    verbosity = datasets.logging.get_verbosity()
    hide_bars = datasets.is_progress_bar_enabled() and not sys.stderr.isatty()
    datasets.logging.set_verbosity_error()
    if hide_bars:
        datasets.disable_progress_bars()
    try:
        yield datasets
    finally:
        datasets.logging.set_verbosity(verbosity)
        if hide_bars:
            datasets.enable_progress_bars()
