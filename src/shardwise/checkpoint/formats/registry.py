"""What a format provides, and which format a folder holds.

A format is a package beside this module, with the two functions of `Format`. It deals in files only:
`save`, `load` and `convert` do everything that involves a live model or optimizer.

Both functions, and a reader's methods, may raise on any one rank: the caller turns that into a `CheckpointError` on
all. But a rank that raises skips the collectives that follow, so wrap whatever comes before a collective of your own
in `host_group.raise_on_all_ranks(CheckpointError)`. Use no group but `host_group`: this may be a background thread, or
a lone process.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast, runtime_checkable

import torch

from shardwise.checkpoint.formats import deepspeed
from shardwise.checkpoint.schema.contents import Contents, Key, Metadata, Plain
from shardwise.checkpoint.storage.bucket_staging import reserve
from shardwise.checkpoint.storage.replacing import finish_interrupted
from shardwise.checkpoint.storage.staging import STAGING_PREFIX
from shardwise.comm import HostGroup
from shardwise.errors import CheckpointError
from shardwise.object_store import AnyPath, ObjectPath

# The files that tell each format, in the order of testing: a Megatron checkpoint is a DCP one with more files.
MARKERS = {"native": ("shardwise.json",), "megatron": (".metadata", "metadata.json"), "dcp": (".metadata",)}


class Reader(Protocol):
    """An open checkpoint, in Shardwise's names and shapes whatever the files call them. No method is collective."""

    metadata: Metadata
    """A format that stores a tied weight under each of its names lists each as a key, with no aliases."""

    def plain(self) -> Plain:
        """The verified plain data. What the format lacks keeps its default."""

    def verify(self, key: Key, start: int, stop: int) -> None:
        """Raise, naming the file or tensor, unless `read` of these elements will succeed and give what was saved.

        `load` verifies all that it needs before it changes anything. Memory use must not outlast the call.
        """

    def read(self, key: Key, start: int, out: torch.Tensor) -> None:
        """Fill `out` (1-D, contiguous, CPU, the spec's dtype) with the flattened tensor's elements from `start` on.

        The range has been verified. Ranges of one tensor are asked for in ascending order, perhaps twice over.
        """

    def close(self) -> None: ...


@runtime_checkable
class Prefetching(Protocol):
    """A reader that makes fewer requests to a bucket if it knows what will be read."""

    def expect(self, ranges: Iterable[tuple[Key, int, int]], *, twice: bool) -> None:
        """These come next, in this order. With `twice`, all are verified before the first is read."""


def announce(reader: Reader, ranges: Iterable[tuple[Key, int, int]], *, twice: bool) -> None:
    if isinstance(reader, Prefetching):
        reader.expect(((key, start, stop) for key, start, stop in ranges if start < stop), twice=twice)


class Format(Protocol):
    def write(self, folder: AnyPath, contents: Contents, host_group: HostGroup) -> None:
        """Collective. Replace the checkpoint in `folder`, by way of `storage.replacing`.

        Raise `CheckpointError` for contents that the format cannot hold; never drop them silently.
        """

    def open_reader(self, folder: AnyPath, host_group: HostGroup, target: Metadata | None) -> Reader:
        """Collective. `target` lists the weights and buffers of the models being loaded, for a format that needs their
        shapes or config to undo its renaming. On the command line it is None, or has a config and no specs."""


def by_name(name: str) -> Format:
    if name not in (*MARKERS, deepspeed.NAME):
        raise CheckpointError(f"There is no checkpoint format {name!r}. Choose from {', '.join(sorted(MARKERS))}.")
    return cast(Format, import_module(f"shardwise.checkpoint.formats.{name}"))


def format_in(folder: AnyPath) -> str | None:
    """The name of the format of the checkpoint in `folder`, or None if it holds none."""
    finish_interrupted(folder)
    return next((name for name, markers in MARKERS.items() if _all_in(folder, markers)), None)


def readable_format_in(folder: AnyPath) -> str | None:
    """As `format_in`, and also DeepSpeed's, which nothing here may take for a save of ours to replace or prune."""
    return format_in(folder) or (deepspeed.NAME if deepspeed.holds_deepspeed(folder) else None)


def detect(folder: AnyPath) -> str:
    """As `readable_format_in`, but a folder with no checkpoint is an error."""
    if name := readable_format_in(folder):
        return name
    if folder.is_file() and _holds_checkpoint(folder.parent):
        raise CheckpointError(f"{folder} is a file in a checkpoint. Give its folder, {folder.parent}")
    if not folder.is_dir():
        is_absent = isinstance(folder, ObjectPath) and not folder.is_file()
        what = "nothing has that prefix" if is_absent else "it is not a folder"
        raise CheckpointError(f"There is no checkpoint at {folder}: {what}. Give the path passed to save.")
    if any(folder.glob("model*.safetensors")):
        raise CheckpointError(
            f"{folder} holds Hugging Face weights, not a checkpoint. Open it with from_pretrained, or make one "
            "with `shardwise checkpoint convert --to native`."
        )
    if inner := sorted(path.name for path in folder.glob("[!.]*") if _holds_checkpoint(path)):
        listed = ", ".join(inner if len(inner) <= 5 else ["...", *inner[-5:]])
        raise CheckpointError(f"{folder} is not itself a checkpoint. Choose one of those in it: {listed}")
    raise CheckpointError(
        f"There is no checkpoint in {folder}: it has neither shardwise.json nor .metadata. "
        "Either no save to it has finished, or this is not the path passed to save."
    )


def refuse_other_format(folder: AnyPath, name: str) -> None:
    """A folder holds one format: the files of a second would leave some program reading the older checkpoint."""
    if name == deepspeed.NAME:
        raise CheckpointError(deepspeed.READ_ONLY)
    if folder.is_file() or (isinstance(folder, Path) and folder.exists() and not folder.is_dir()):
        raise CheckpointError(f"{folder} is a file, and a checkpoint is a folder. Choose another path.")
    if (found := readable_format_in(folder)) not in (None, name):
        raise CheckpointError(
            f"{folder} holds a checkpoint in the {found} format, which one in the {name} format will not replace. "
            "Choose another folder, or delete that checkpoint."
        )


def reserve_in_bucket(folder: ObjectPath, name: str) -> None:
    """Make the folder exist for a save in this format that has yet to begin. Its commit removes the trace."""
    refuse_other_format(folder, name)
    reserve(folder, MARKERS[name][0])


def remove_from_bucket(folder: ObjectPath, confirm: Callable[[], None] = lambda: None) -> None:
    """Delete a checkpoint's folder. A kill leaves it whole, or as a save that was cut short, and never as damaged."""
    begun = f"{STAGING_PREFIX}removal/.begun"
    confirm()
    (folder / begun).write_bytes(b"\n")
    names, uploads = folder.files(recursive=True).keys(), folder.unfinished_uploads()
    confirm()  # So this job held the folder after it had listed all that it deletes.
    markers = names & {markers[0] for markers in MARKERS.values()}
    folder.delete(markers)
    folder.abort(uploads)
    folder.delete(names - markers - {begun})
    folder.delete([begun])


def _holds_checkpoint(folder: AnyPath) -> bool:
    with suppress(OSError):
        return any(_all_in(folder, markers[:1]) for markers in MARKERS.values()) or deepspeed.holds_deepspeed(folder)
    return False


def _all_in(folder: AnyPath, names: Iterable[str]) -> bool:
    paths = (folder / name for name in names)
    return all(path.is_file() if isinstance(path, ObjectPath) else path.exists() for path in paths)
