"""What a process must have in common with a job to join it: the job's secret, and its program."""

import hashlib
import json
import os
import secrets
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from shardwise.errors import ShardwiseError

SECRET_VARIABLE = "SHARDWISE_SECRET"
PROGRAM_VARIABLE = "SHARDWISE_PROGRAM"


def secret_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "shardwise", "secret")


def read_secret() -> str:
    """That of the variable, or else that of this user's file, which is made on first use."""
    if given := os.environ.get(SECRET_VARIABLE, "").strip():
        return given
    path = secret_file()
    try:
        if not path.exists():
            _create(path)
        status, secret = path.stat(), path.read_text().strip()
    except (OSError, ValueError) as error:
        raise ShardwiseError(
            f"Cannot use {path} ({error}). Set {SECRET_VARIABLE} for the job and its joiners."
        ) from error
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO) or status.st_uid != os.geteuid() or not secret:
        raise ShardwiseError(
            f"{path} is empty, or others can read it, so it holds no secret. Delete it to get a new one, or set "
            f"{SECRET_VARIABLE} for the job and its joiners."
        )
    return secret


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # Only its owner can read it.
        draft.write(secrets.token_hex(32) + "\n")
        draft.flush()
        with suppress(FileExistsError):  # Another launcher was quicker.
            os.link(draft.name, path)


def secret_environment(*, joins: bool) -> dict[str, str]:
    """For a launcher's ranks. With no usable file a job gets a secret of its own, which only its respawns know."""
    try:
        read_secret()
    except ShardwiseError:
        if joins:
            raise
        return {SECRET_VARIABLE: secrets.token_hex(32)}
    return {}


def program_digest(kind: str, target: str, arguments: Sequence[str]) -> str:
    """Of the main file's content and the arguments. A script may lie at another path on another host."""
    source = target if kind == "script" else _module_file(target) if kind == "module" else None
    content = Path(source).read_bytes() if source and os.path.isfile(source) else b""
    name = "" if kind == "script" and content else target
    return hashlib.sha256(json.dumps([name, *arguments]).encode() + content).hexdigest()


def _module_file(name: str) -> str | None:
    with suppress(ImportError, ValueError):  # Running it will say what is wrong.
        spec = find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            spec = find_spec(f"{name}.__main__")
        return spec.origin if spec else None
    return None
