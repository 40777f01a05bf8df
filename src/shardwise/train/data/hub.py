"""Data sets that `datasets` resolves: on the Hugging Face hub, or a local copy with a data set card."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.train.data.columns import Columns
from shardwise.train.data.files import ARROW_BATCH_ROWS, arrow_rows
from shardwise.train.data.rows import Place, Row, Tally, listed, printable, quoted

_CARD_WITH_CONFIGS = re.compile(rb"\s*---\s*\n((?!---).*\n)*?configs:")


@dataclass(frozen=True)
class HubSource:
    name: str
    dataset: Any  # a `datasets.Dataset`, memory-mapped from that library's cache
    columns: Columns

    @classmethod
    def load(cls, name: str, config: str | None, split: str | None, columns: Columns, hint: str) -> "HubSource":
        with _quiet_datasets() as datasets:
            try:
                return cls(name, datasets.load_dataset(name, config, split=split or "train"), columns)
            except Exception as error:  # HTTP clients, Arrow and each format's parser all raise their own
                raise Place(name).error(
                    f"no such file or folder, and the hub did not give a data set of this name ({_reason(error)})."
                    + (hint or " Check the name, choose a part with NAME:CONFIG@SPLIT, or run `hf auth login`.")
                ) from error

    def identity(self) -> str:
        # The fingerprint covers the repository's revision, the config and the split.
        return f"{self.name} {self.dataset._fingerprint} {sorted(self.columns.renamed.items())}"

    def rows(self, tally: Tally) -> Iterator[Row]:
        return arrow_rows(self.name, self.dataset.with_format("arrow").iter(ARROW_BATCH_ROWS), self.columns)


def card_files(folder: Path, config: str | None, split: str | None) -> list[Path] | None:
    """The files that the folder's data set card gives for a split; None if there is no card that says."""
    card = folder / "README.md"
    if not card.is_file():
        return None
    with card.open("rb") as file:
        if not _CARD_WITH_CONFIGS.match(file.read(1 << 20)):
            return None
    with _quiet_datasets() as datasets:
        try:
            # An absolute path, because a folder called `json` or `text` would name one of the library's loaders.
            splits = datasets.load_dataset_builder(str(folder.resolve()), config).config.data_files
        except Exception as error:
            raise Place(str(card)).error(f"{_reason(error)}. Choose a part with FOLDER:CONFIG@SPLIT.") from error
    wanted = split or "train"
    if wanted not in splits:
        raise Place(str(card)).error(f"there is no split {quoted(wanted)}. Add @ and one of {listed(splits)}.")
    return [Path(file) for file in splits[wanted]]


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
