"""What a DATA argument names: a file, a folder, or a data set on the Hugging Face hub."""

import difflib
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import xxhash

from shardwise.train.data.columns import Columns
from shardwise.train.data.files import FORMATS, format_by_name, read_file, unreadable
from shardwise.train.data.hub import HubSource, card_files
from shardwise.train.data.rows import Place, Reading, Row, Tally, listed, quoted

# Up to this size in all, files are told apart by content. Past it every rank would spend long reading them at each
# start, so the file system's change time, which an edit cannot keep or set, stands in.
_HASHED_BYTES = 128 << 20
_TIMESTAMP_RESOLUTION_S = 2.0

_SELECTOR = re.compile(r"(?P<name>.+?)(:(?P<config>[^:@/]+))?(@(?P<split>[^@/]+))?", re.DOTALL)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    "test": "test",
}
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow", re.IGNORECASE
)
_HIDDEN_PREFIXES = (".", "__MACOSX", "__pycache__", "~$")


class Source(Protocol):
    def identity(self) -> str:
        """Changes whenever the rows, or what is said about them, may have."""

    def rows(self, tally: Tally) -> Iterator[Row]:
        """A row's `Document`, if it has one, must be consumed before the next row is asked for."""


@dataclass(frozen=True)
class FileSource:
    files: list[Path]
    skipped: dict[Path, str] = field(default_factory=dict)  # with the reason
    columns: Columns = field(default_factory=Columns)
    encoding: str | None = None

    def identity(self) -> str:
        needed = self.columns.needed
        options = sorted(self.columns.renamed.items()), needed if needed is None else sorted(needed), self.encoding
        digest = xxhash.xxh3_128(ascii((self.files, self.skipped, options)).encode())
        try:
            stats = [path.stat() for path in self.files]
            by_content = sum(stat.st_size for stat in stats) <= _HASHED_BYTES
            if not by_content:
                # An edit in the same clock tick as the last one would go unseen, so let that tick pass before reading.
                age = time.time() - max(stat.st_ctime for stat in stats)
                time.sleep(_TIMESTAMP_RESOLUTION_S - age if 0 <= age < _TIMESTAMP_RESOLUTION_S else 0)
            for path, stat in zip(self.files, stats, strict=True):
                if by_content:
                    digest.update(_content_digest(path))
                else:
                    digest.update(str((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
        except OSError as error:
            raise unreadable(error.filename, error) from error
        return digest.hexdigest()

    def rows(self, tally: Tally) -> Iterator[Row]:
        for path, reason in self.skipped.items():
            tally.count(f"Skipped {{}} {reason}", Place(str(path)), noun="file")
        for path in self.files:
            yield from read_file(path, Reading(tally, self.columns, self.encoding))


def without_held_out(source: Source, held_out: list[Source]) -> Source | None:
    """`source` less the files that `held_out` reads too; None if that leaves nothing."""
    if not isinstance(source, FileSource):
        return None if source.identity() in (each.identity() for each in held_out) else source
    reserved = {os.path.realpath(path) for each in held_out if isinstance(each, FileSource) for path in each.files}
    shared = {path: "held out for evaluation" for path in source.files if os.path.realpath(path) in reserved}
    files = [path for path in source.files if path not in shared]
    return replace(source, files=files, skipped=source.skipped | shared) if files else None


def _content_digest(path: Path) -> bytes:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.digest()


def open_source(source: str, *, columns: Columns = Columns(), encoding: str | None = None) -> Source:
    """`source` is a path, or `NAME[:CONFIG][@SPLIT]` where NAME is a folder or a hub data set."""
    selector = _SELECTOR.fullmatch(source)
    if selector is None:
        raise Place("DATA").error("the name is empty. Give a file, a folder or a hub data set.")
    is_path = os.path.lexists(os.path.expanduser(source))
    name, config, split = (source, None, None) if is_path else selector.group("name", "config", "split")
    path = Path(os.path.expanduser(name))
    try:
        if path.is_dir():
            return replace(_open_folder(path, config, split), columns=columns, encoding=encoding)
        if path.is_file() and is_path:
            return FileSource([path], {}, columns, encoding)
        if path.is_file():
            raise Place(source).error("only a folder or a hub data set has configs and splits. Give the file alone.")
        if path.exists():
            raise Place(source).error("this is a pipe or device, which can be read only once. Save it to a file.")
        similar = _similar_path(path)
    except OSError as error:
        raise unreadable(error.filename or path, error) from error
    hint = f" Did you mean {quoted(similar)}?" if similar else ""
    if _HUB_NAME.fullmatch(name) and format_by_name(path) is None:
        return HubSource.load(name, config, split, columns, hint)
    raise Place(source).error(f"no such file or folder.{hint or ' Check the path; a hub data set is OWNER/NAME.'}")


def _similar_path(path: Path) -> Path | None:
    if not path.parent.is_dir():
        return None
    siblings = {sibling.name.lower(): sibling for sibling in path.parent.iterdir()}
    close = difflib.get_close_matches(path.name.lower(), siblings, n=1, cutoff=0.65)
    return siblings[close[0]] if close and siblings[close[0]] != path else None


def _open_folder(folder: Path, config: str | None, split: str | None) -> FileSource:
    if (declared := card_files(folder, config, split)) is not None:
        return FileSource(declared)
    if config:
        raise Place(str(folder)).error(f"it has no README.md that declares configs. Leave out {quoted(':' + config)}.")
    found = sorted(_walk(folder))
    skipped = {path: "of a type that is not data" for path in found if format_by_name(path) is None}
    files = [path for path in found if path not in skipped]
    if not files:
        raise Place(str(folder)).error(f"this folder has no data files. Their names must end in {', '.join(FORMATS)}.")
    splits = {path: _split_of(path.relative_to(folder), split) for path in files}
    named = sorted({name for name in splits.values() if name})
    # Only beside `train` files does a name like `test.txt` mean a split, and then it must not be trained on.
    if split or ("train" in named and len(named) > 1):
        wanted = _SPLITS.get(split.lower(), split) if split else "train"
        if wanted not in named:
            raise Place(str(folder)).error(f"no file is named for {quoted(split)}. Splits: {listed(named) or 'none'}.")
        takes_unnamed = not split and not (folder / "dataset_dict.json").exists()
        taken = {wanted, None} if takes_unnamed else {wanted}
        skipped |= {path: f"outside the {quoted(wanted)} split" for path in files if splits[path] not in taken}
    return FileSource([path for path in files if path not in skipped], skipped)


def _split_of(relative: Path, requested: str | None) -> str | None:
    if requested and requested.lower() not in _SPLITS and requested in (*relative.parts, relative.stem):
        return requested
    return next((_SPLITS[word] for word in re.findall("[a-z]+", str(relative).lower()) if word in _SPLITS), None)


def _walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    for path in folder.iterdir():
        if path.name.startswith(_HIDDEN_PREFIXES):
            continue
        if path.is_dir():
            yield from _walk(path, ancestors | {real})
        elif not _NOT_DATA.fullmatch(path.name) and (path.is_file() or not path.exists()):
            yield path  # a broken link too: missing data must be reported, not passed over
