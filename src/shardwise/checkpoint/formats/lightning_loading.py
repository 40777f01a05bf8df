"""Reading a file that Lightning saved, without running code from it.

Lightning pickles whatever a module is given, and torch's restricted loader refuses a whole file for one unknown class.
A resume needs no hyperparameter, so unknown classes are read as inert stand-ins, which may occur only among those.
"""

import enum
import io
import pathlib
import sys
from typing import IO, Any

import numpy as np
import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from shardwise.checkpoint.formats.lightning_file import HYPERPARAMETER_TYPES, HYPERPARAMETERS
from shardwise.checkpoint.formats.registry import readable_format_in
from shardwise.checkpoint.formats.stand_ins import StandIn, leaves, stand_in
from shardwise.errors import CheckpointError
from shardwise.object_store import AnyPath, ObjectPath

_ZIP_MAGIC = b"PK\x03\x04"


def is_single_file(path: AnyPath) -> bool:
    """Whether `torch.save` wrote `path`, and not as a part of a checkpoint folder."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC and readable_format_in(path.parent) is None


def read_file(source: AnyPath | IO[bytes], name: Any) -> tuple[dict[str, Any], list[str]]:
    """The checkpoint, and the hyperparameters that it lacks because they are objects. `name` is for errors."""
    if isinstance(source, ObjectPath):
        # torch's reader would report a failed request as damage, so all is fetched before it looks.
        with source.open("rb", buffering=0) as file:
            source = io.BytesIO(file.read())
    advice = (
        "If you trust it, allow its classes with torch.serialization.add_safe_globals, or give the strategy "
        "checkpoint_io=TorchCheckpointIO()."
    )
    try:
        checkpoint = _restricted_load(source)
    except Exception as error:
        raise CheckpointError(
            f"{name} is damaged, is no checkpoint, or holds more than tensors and plain data. {advice}"
        ) from error
    if not isinstance(checkpoint, dict):
        raise CheckpointError(f"{name} holds a {type(checkpoint).__name__}. Give a checkpoint that Lightning saved.")
    left_out = []
    for key in checkpoint.keys() & {*HYPERPARAMETERS, *HYPERPARAMETER_TYPES}:
        if isinstance(given := checkpoint[key], dict):
            left_out += [each for each, value in given.items() if _unknown_in(value)]
            checkpoint[key] = {each: value for each, value in given.items() if not _unknown_in(value)}
        elif _unknown_in(given):
            left_out.append(key)
            del checkpoint[key]
    for key, value in checkpoint.items():
        if unknown := _unknown_in(value):
            raise CheckpointError(f"{key!r} in {name} needs {unknown}, so it is not plain data. {advice}")
    return checkpoint, left_out


def _restricted_load(source: pathlib.Path | IO[bytes]) -> Any:
    is_local = isinstance(source, pathlib.Path)
    try:
        names = get_unsafe_globals_in_checkpoint(source)
    except ValueError:  # Not a zip archive: torch's older format, which cannot be mapped either.
        names, is_local = [], False
    if not isinstance(source, pathlib.Path):
        source.seek(0)
    allowed: list[Any] = [(_harmless(name) or stand_in(name), name) for name in names]
    with safe_globals([*allowed, StandIn]):
        # Mapped, so that the ranks of a host share one copy, and each reads only what it uses.
        return torch.load(source, map_location="cpu", weights_only=True, mmap=is_local)


def _harmless(name: str) -> Any:
    """Paths, numpy's numbers, and the enums that this program has already defined. Nothing is imported."""
    module, _, attribute = name.rpartition(".")
    if name in ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"):
        return _numpy_number
    if name == "builtins.getattr":  # How pickle reaches nested classes and methods, and in some Pythons enums' members.
        return lambda owner, member: owner[member] if isinstance(owner, enum.EnumMeta) else StandIn
    found = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    is_path = found is pathlib.PosixPath or found is pathlib.PurePosixPath
    return found if is_path or (isinstance(found, enum.EnumMeta) and len(found)) else None


def _numpy_number(dtype: Any, data: bytes) -> Any:
    """Unlike numpy's own function, this makes no objects."""
    return np.frombuffer(data, dtype.arguments[0] if isinstance(dtype, StandIn) else dtype)[0]


def _unknown_in(value: Any) -> str | None:
    for leaf in leaves(value):
        if issubclass(kind := leaf if isinstance(leaf, type) else type(leaf), StandIn):
            return "a class" if kind is StandIn else kind.__name__
    return None
