"""From what the user names to files on this host or in a bucket."""

import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from shardwise.errors import CheckpointError, require_extra
from shardwise.object_store import AnyPath, ObjectPath, PathLike, is_url, locate
from shardwise.weights.files import FIRST_FILES, indexed_names, weight_files

if TYPE_CHECKING:
    from shardwise.weights.hub import Snapshot

_ONLY_SAFETENSORS = "weights= reads only safetensors: load other formats into the model before shard."


@dataclass(frozen=True)
class Weights:
    """Where `shard(weights=...)` reads from, when a path or a name alone does not say it.

    Args:
        source: A safetensors file, an index of such files, a Hugging Face folder, the URL of one, or a name on the hub.
        subfolder: The part of a folder or hub repository, such as a pipeline's "transformer".
        revision: A branch, tag or commit on the hub. All ranks read the commit that it stands for on rank 0.
    """

    source: PathLike
    _: KW_ONLY
    subfolder: str | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.source, str | os.PathLike | ObjectPath):
            raise CheckpointError(
                f"weights= takes a path, a name on the hub or a shardwise.Weights, not a {type(self.source).__name__}."
            )
        locate(self.source)

    def __str__(self) -> str:
        return "/".join(filter(None, [str(self.source), self.subfolder]))

    def files(self) -> list[AnyPath]:
        """Downloads what the hub's cache lacks."""
        if self._is_on_hub():
            return self._download()
        path = locate(self.source)
        if not path.exists():
            raise CheckpointError(f"There is no file or folder {path}.")
        if self.revision is not None:
            raise CheckpointError(f"{path} is not on the hub, and only a name on the hub has revisions. Leave it out.")
        path = path / (self.subfolder or "")
        if path.name.endswith(".json") and path.is_file():
            return [path.with_name(name) for name in indexed_names(path)]
        if files := weight_files(path):
            return files
        if parts := sorted(part.name for part in path.glob("*/") if weight_files(part)):
            raise CheckpointError(
                f"{path} has weights only in its subfolders {', '.join(parts)}. "
                f"Pass shardwise.Weights(..., subfolder={parts[0]!r}) or another of them."
            )
        raise CheckpointError(f"{path} holds no model.safetensors, nor an index of such files. {_ONLY_SAFETENSORS}")

    def commit(self) -> str | None:
        """What a name on the hub stands for now. Anything else has none."""
        return self._snapshot().commit if self._is_on_hub() else None

    def _is_on_hub(self) -> bool:
        name = self.source
        if not isinstance(name, str) or is_url(name) or Path(name).expanduser().exists():
            return False
        is_path = name.startswith((".", "/", "~")) or name.endswith((".safetensors", ".json"))
        return name.count("/") <= 1 and not is_path

    def _snapshot(self) -> "Snapshot":
        require_extra("train", "huggingface_hub")
        from shardwise.weights.hub import Snapshot

        return Snapshot.of(str(self.source), self.revision, probes=[*map(self._within, FIRST_FILES)])

    def _within(self, file: str) -> str:
        return str(PurePosixPath(self.subfolder or "", file))

    def _download(self) -> list[AnyPath]:
        snapshot = self._snapshot()
        first = next(filter(None, (snapshot.optional(self._within(file)) for file in FIRST_FILES)), None)
        if first is None:
            raise snapshot.lacks(f"{self._within(FIRST_FILES[0])} or index of such files")
        if first.suffix != ".json":
            return [first]
        return [snapshot.required(self._within(part)) for part in indexed_names(first)]
