"""The data files that a URL names. They are chosen as a folder's are, from one listing, and fetched only to be read."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePath

from shardwise.object_store import ObjectPath, locate
from shardwise.train.data.downloads import objects_in, on_this_host, reporting_store_failures
from shardwise.train.data.files import format_by_name
from shardwise.train.data.folders import is_hidden
from shardwise.train.data.hub import Files, declares_configs, files_by_card, files_by_name
from shardwise.train.data.rows import Origin
from shardwise.train.data_source import DataSource, Sources, is_bucket_url, sources_of
from shardwise.train.folder import RunFolder


def with_patterns_expanded(given: Sources) -> Sources:
    """A URL with `*` becomes a source for each match, as a shell would make of a path."""
    sources = sources_of(given)
    if not any(map(_is_pattern, sources)):
        return given
    with reporting_store_failures():
        return tuple(each for source in sources for each in (_matches(source) if _is_pattern(source) else [source]))


def _is_pattern(source: DataSource) -> bool:
    return is_bucket_url(source.path) and "*" in source.path


def _matches(source: DataSource) -> list[DataSource]:
    pattern, origin = locate(source.path), Origin(source.path)
    assert isinstance(pattern, ObjectPath)
    if "**" in pattern.key:
        raise origin.error("`**` is not supported. Give the folder, which is read with its subfolders.")
    folder = pattern
    while "*" in folder.key:
        folder = folder.parent
    found = [
        path for path in folder.glob(pattern.relative_to(folder)) if not is_hidden(PurePath(path.relative_to(folder)))
    ]
    if not found:
        raise origin.error("no object or folder matches this. Check the pattern.")
    if source.weight and len(found) > 1:
        raise origin.error("each match is a source, so one `weight` cannot be meant. Give their folder, or list them.")
    return [replace(source, path=str(path)) for path in found]


def listing(folder: ObjectPath) -> dict[PurePath, ObjectPath]:
    """As `walk`, by relative name."""
    found = {PurePath(name): path for name, path in objects_in(folder, recursive=True).items()}
    written = set(_written_by_runs(folder, list(found)))
    # Consoles and Hadoop mark a folder by an empty object, and Spark names folders like files, as in `train.parquet`.
    empty = (name for name, path in found.items() if not path.stat().st_size)
    markers = {name for name in empty if format_by_name(name) is None or not (folder / str(name)).is_file()}
    return {
        name: path
        for name, path in found.items()
        if not is_hidden(name) and name not in markers and written.isdisjoint((name, *name.parents))
    }


def _written_by_runs(folder: ObjectPath, names: list[PurePath]) -> Iterator[PurePath]:
    for parent in (name.parent for name in names if name.name == "run.json"):
        if (run := RunFolder(str(folder / str(parent)))).holds_run():
            yield from (parent / name for name in run.names)


def bucket_files(
    folder: ObjectPath, found: dict[PurePath, ObjectPath], config: str | None, split: str | None, *, held_out: bool
) -> Files:
    """`found` is its `listing`."""
    card = found.get(PurePath("README.md"))
    if card is None or not declares_configs(on_this_host(card)):
        chosen = files_by_name(str(folder), list(found), config, split, held_out=held_out)
        return [found[name] for name in chosen.files], {found[name]: why for name, why in chosen.skipped.items()}
    # `datasets` matches a card's patterns against a folder. Empty files of the same names are enough for that.
    with tempfile.TemporaryDirectory(prefix="shardwise-") as scratch:
        outline = Path(scratch).resolve()
        for name, path in found.items():
            (outline / name).parent.mkdir(parents=True, exist_ok=True)
            is_read = str(name) in ("README.md", "dataset_infos.json")
            (outline / name).write_bytes(on_this_host(path).read_bytes() if is_read else b"")
        declared = files_by_card(outline, str(card), config, split)
        if not all(path.is_relative_to(outline) for path in declared):
            raise Origin(str(card)).error("this names files outside its folder. Give them as sources of their own.")
        return [found[PurePath(path.relative_to(outline))] for path in declared], {}
