"""The names that a command is given, each of which is a path on this host or a URL. It imports no torch."""

import os
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.object_store import AnyPath, ObjectPath, is_url, locate


def checked(name: str) -> str:
    """`name`, or the path of a file:// URL. Call it before quoting a name: it refuses a URL that holds a secret."""
    if is_url(url := name.lstrip()):
        locate(url)
        return url
    if url.lower().startswith("file:/"):
        return str(locate(url))
    locate(os.path.abspath(name))  # Refuses a URL that a script has joined to a folder.
    return name


def location(name: str) -> AnyPath:
    """Unlike `locate`, it leaves a relative path so, as messages should."""
    return locate(name) if is_url(name := checked(name)) else Path(os.path.expanduser(name))


def refuse_url(option: str, name: str) -> None:
    if is_url(name.lstrip()):
        raise ShardwiseError(f"{option} cannot be a URL. Copy it to this host, and give its path.")


def exists(path: AnyPath) -> bool:
    """A broken link does."""
    return path.exists() if isinstance(path, ObjectPath) else os.path.lexists(path)


def lies_in(path: AnyPath, folder: AnyPath) -> bool:
    if isinstance(path, Path) and isinstance(folder, Path):
        return path.resolve().is_relative_to(folder.resolve())
    return isinstance(path, ObjectPath) and isinstance(folder, ObjectPath) and path.is_relative_to(folder)
