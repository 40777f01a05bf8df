"""What a DATA argument names: a file or a folder, here or in a bucket, or a data set on the Hugging Face hub."""

import difflib
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

import xxhash

from shardwise.object_store import AnyPath, ObjectPath, locate
from shardwise.train.data.buckets import bucket_files, listing
from shardwise.train.data.columns import Columns
from shardwise.train.data.downloads import prefetch, reporting_store_failures, version_key
from shardwise.train.data.files import format_by_name, read_file, unreadable
from shardwise.train.data.hub import Files, folder_files, hub_files
from shardwise.train.data.rows import DataWarnings, Origin, Reading, Row, quoted
from shardwise.train.data_source import DataSource, is_bucket_url

# Up to this size in all, files are told apart by content. Past it every rank would spend long reading them at each
# start, so the file system's change time, which an edit cannot keep or set, stands in.
_HASHED_BYTES = 128 << 20
_TIMESTAMP_RESOLUTION_S = 2.0

_SELECTOR = re.compile(r"(?P<name>.+?)(:(?P<config>[^:@/]+))?(@(?P<split>[^@/]+))?", re.DOTALL)
_FILE_WITH_SELECTOR = "only a folder or a hub data set has configs and splits. Give the file alone."
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class _Part:
    """One split, or a slice of its rows as `datasets` spells it: `train[:1000]`."""

    files: list[AnyPath]
    slice: str | None = None


@dataclass(frozen=True)
class RowSource:
    parts: list[_Part]
    skipped: dict[AnyPath, str] = field(default_factory=dict)  # with the reason
    columns: Columns = field(default_factory=Columns)
    encoding: str | None = None

    @property
    def files(self) -> list[AnyPath]:
        return [path for part in self.parts for path in part.files]

    def identity(self) -> str:
        """Changes whenever the rows, or what is said about them, may have."""
        needed = self.columns.needed
        options = sorted(self.columns.renamed.items()), needed if needed is None else sorted(needed), self.encoding
        digest = xxhash.xxh3_128(ascii((self.parts, self.skipped, options)).encode())
        digest.update(version_key(path for path in self.files if isinstance(path, ObjectPath)).encode())
        files = [path for path in self.files if isinstance(path, Path)]
        try:
            stats = [path.stat() for path in files]
            by_content = sum(stat.st_size for stat in stats) <= _HASHED_BYTES
            if not by_content:
                # An edit in the same clock tick as the last one would go unseen, so let that tick pass before reading.
                age = time.time() - max(stat.st_ctime for stat in stats)
                time.sleep(_TIMESTAMP_RESOLUTION_S - age if 0 <= age < _TIMESTAMP_RESOLUTION_S else 0)
            for path, stat in zip(files, stats, strict=True):
                if by_content:
                    digest.update(_content_digest(path))
                else:
                    digest.update(str((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
        except OSError as error:
            raise unreadable(error.filename, error) from error
        return digest.hexdigest()

    def require_unchanged(self, identity: str, name: str) -> None:
        if self.identity() != identity:
            raise Origin(name).error("this changed while it was being read. Run again once it is complete.")

    def rows(self, warnings: DataWarnings) -> Iterator[Row]:
        """A row's `Document`, if it has one, must be consumed before the next row is asked for."""
        for path, reason in self.skipped.items():
            warnings.count(f"Skipped {{}} {reason}", Origin(str(path)), noun="file")
        unseen = {ours for ours, theirs in self.columns.renamed.items() if theirs is not None}
        for part in self.parts:
            start, stop = self._bounds(part) if part.slice else (0, None)
            for row in islice(self._read(part, warnings), start, stop):
                unseen = unseen and unseen - row.fields.keys()
                yield row
        if unseen:
            name = quoted(self.columns.renamed[min(unseen)])
            raise Origin(str(self.files[0])).error(
                f"no row has the column {name} that `columns` names. Check its spelling."
            )

    def _read(self, part: _Part, warnings: DataWarnings) -> Iterator[Row]:
        if not part.slice:  # A slice may need only the first.
            prefetch(part.files)
        return chain.from_iterable(
            read_file(path, Reading(warnings, self.columns, self.encoding)) for path in part.files
        )

    def _bounds(self, part: _Part) -> tuple[int, int]:
        from datasets import ReadInstruction

        from_the_end = not set("%-").isdisjoint(part.slice or "")
        rows = sum(1 for _ in self._read(part, DataWarnings())) if from_the_end else 2**62
        try:
            (bounds,) = ReadInstruction.from_spec(f"split{part.slice}").to_absolute({"split": rows})
        except (ValueError, AssertionError) as error:
            raise Origin(part.slice or "").error("this is no slice of rows. Write it as [:1000] or [10%:].") from error
        return bounds.from_, bounds.to


def open_sources(
    training: Sequence[DataSource], evaluation: Sequence[DataSource], needed: frozenset[str] | None
) -> tuple[list[RowSource], bool]:
    """The rows of each of `training` and then of `evaluation`, and whether the latter include one of the former.

    All are found before any is read, so that a mistyped name does not wait for another's tokenizing.
    """

    def rows(source: DataSource, *, held_out: bool) -> RowSource:
        columns = Columns(source.columns, needed)
        return open_source(source.path, columns=columns, encoding=source.encoding, held_out=held_out)

    own = [rows(each, held_out=False) for each in training]
    held_out = [rows(each, held_out=True) for each in evaluation]
    unseen = [_without_held_out(each, held_out) for each in own]
    return [left or whole for left, whole in zip(unseen, own, strict=True)] + held_out, None in unseen


def _without_held_out(source: RowSource, held_out: list[RowSource]) -> RowSource | None:
    """`source` less the files that `held_out` reads too; None if that leaves nothing. Slices are taken to be apart."""
    if any(each.parts == source.parts for each in held_out):
        return None
    if any(part.slice for part in source.parts):
        return source
    reserved = {_real(path) for each in held_out for path in each.files}
    shared = {path: "held out for evaluation" for path in source.files if _real(path) in reserved}
    files = [path for path in source.files if path not in shared]
    return replace(source, parts=[_Part(files)], skipped=source.skipped | shared) if files else None


def _real(path: AnyPath) -> str:
    return os.path.realpath(path) if isinstance(path, Path) else str(path)


def _content_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()


def open_source(
    source: str, *, columns: Columns = Columns(), encoding: str | None = None, held_out: bool = False
) -> RowSource:
    """`source` is a path or a URL, or `NAME[:CONFIG][@SPLIT]` where NAME is a folder or a hub data set."""
    selector = _SELECTOR.fullmatch(source)
    if selector is None:
        raise Origin("DATA").error("the name is empty. Give a file, a folder or a hub data set.")
    if is_bucket_url(source):
        with reporting_store_failures():
            return replace(_open_url(source, selector, held_out=held_out), columns=columns, encoding=encoding)
    is_path = os.path.lexists(os.path.expanduser(source))
    name, config, split = (source, None, None) if is_path else selector.group("name", "config", "split")
    path = Path(os.path.expanduser(name))

    def splits(find: Callable[[str | None], Files]) -> RowSource:
        return replace(_splits(split, find), columns=columns, encoding=encoding)

    try:
        if path.is_dir():
            return splits(lambda wanted: folder_files(path, config, wanted, held_out=held_out))
        if path.is_file() and is_path:
            return RowSource([_Part([path])], {}, columns, encoding)
        if path.is_file():
            raise Origin(source).error(_FILE_WITH_SELECTOR)
        if path.exists():
            raise Origin(source).error("this is a pipe or device, which can be read only once. Save it to a file.")
        similar = _similar_path(path)
    except OSError as error:
        raise unreadable(error.filename or path, error) from error
    hint = f" Did you mean {quoted(similar)}?" if similar else ""
    if _HUB_NAME.fullmatch(name) and format_by_name(path) is None:
        return splits(lambda wanted: hub_files(name, config, wanted, hint, held_out=held_out))
    raise Origin(source).error(f"no such file or folder.{hint or ' Check the path; a hub data set is OWNER/NAME.'}")


def _open_url(source: str, selector: re.Match[str], *, held_out: bool) -> RowSource:
    """Its objects are pinned, so what is read is what `identity` describes."""
    path = locate(source)
    name, config, split = (source, None, None) if path.exists() else selector.group("name", "config", "split")
    path = locate(name)
    assert isinstance(path, ObjectPath)
    if path.is_file():
        if name != source:
            raise Origin(source).error(_FILE_WITH_SELECTOR)
        return RowSource([_Part([path.pinned()])])
    if not path.is_dir():
        raise Origin(source).error("the bucket has no such object or folder. Check the URL.")
    found = listing(path)
    return _splits(split, lambda wanted: bucket_files(path, found, config, wanted, held_out=held_out))


def _splits(split: str | None, find: Callable[[str | None], Files]) -> RowSource:
    parts: list[_Part] = []
    skipped: dict[AnyPath, str] = {}
    for spec in split.split("+") if split else [""]:
        wanted, bracket, rest = spec.strip().partition("[")
        files, passed_over = find(wanted or None)
        parts.append(_Part(files, bracket + rest or None))
        skipped |= passed_over
    read = {path for part in parts for path in part.files}
    return RowSource(parts, {path: why for path, why in skipped.items() if path not in read})


def _similar_path(path: Path) -> Path | None:
    if not path.parent.is_dir():
        return None
    siblings = {sibling.name.lower(): sibling for sibling in path.parent.iterdir()}
    close = difflib.get_close_matches(path.name.lower(), siblings, n=1, cutoff=0.65)
    return siblings[close[0]] if close and siblings[close[0]] != path else None
