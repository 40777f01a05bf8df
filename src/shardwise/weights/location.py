"""From what the user names to files on this host."""

import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from shardwise.errors import CheckpointError, require_extra
from shardwise.weights.files import FIRST_FILES, indexed_names, weight_files

_ONLY_SAFETENSORS = "weights= reads only safetensors: load other formats into the model before shard."


@dataclass(frozen=True)
class Weights:
    """Where `shard(weights=...)` reads from, when a path or a name alone does not say it.

    Args:
        source: A safetensors file, an index of such files, a Hugging Face folder, or a name on the hub.
        subfolder: The part of a folder or hub repository, such as a pipeline's "transformer".
        revision: A branch, tag or commit on the hub.
    """

    source: str | os.PathLike[str]
    _: KW_ONLY
    subfolder: str | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.source, str | os.PathLike):
            raise CheckpointError(
                f"weights= takes a path, a name on the hub or a shardwise.Weights, not a {type(self.source).__name__}."
            )

    def __str__(self) -> str:
        return "/".join(filter(None, [os.fspath(self.source), self.subfolder]))

    def files(self) -> list[Path]:
        """Downloads what the hub's cache lacks."""
        path = Path(self.source).expanduser()
        if not path.exists():
            if not (isinstance(self.source, str) and _could_be_on_hub(self.source)):
                raise CheckpointError(f"There is no file or folder {path}.")
            return self._download(self.source)
        if self.revision is not None:
            raise CheckpointError(f"{path} is on this host, and only a name on the hub has revisions. Leave it out.")
        path /= self.subfolder or ""
        if path.name.endswith(".json") and path.is_file():
            return [path.with_name(name) for name in indexed_names(path)]
        if files := weight_files(path):
            return files
        if parts := [part.name for part in sorted(path.glob("*/")) if weight_files(part)]:
            raise CheckpointError(
                f"{path} has weights only in its subfolders {', '.join(parts)}. "
                f"Pass shardwise.Weights(..., subfolder={parts[0]!r}) or another of them."
            )
        raise CheckpointError(f"{path} holds no model.safetensors, nor an index of such files. {_ONLY_SAFETENSORS}")

    def _download(self, name: str) -> list[Path]:
        require_extra("train", "huggingface_hub")
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        def fetch(file: str) -> Path:
            return Path(hf_hub_download(name, file, subfolder=self.subfolder, revision=self.revision))

        absence = None
        try:
            for file in FIRST_FILES:
                try:
                    found = fetch(file)
                except EntryNotFoundError as error:
                    absence = error
                    continue
                return [fetch(part) for part in indexed_names(found)] if file.endswith(".json") else [found]
        except CheckpointError:
            raise
        except Exception as error:  # The hub's client and the HTTP library under it share no root.
            raise CheckpointError(f"{self} is not on this host, and the hub did not give it: {error}") from error
        raise CheckpointError(
            f"{self} is not on this host, and the hub gave no safetensors weights for it. Check the name, subfolder "
            f"and revision. The last answer was: {absence}"
        )


def _could_be_on_hub(name: str) -> bool:
    is_path = name.startswith((".", "/", "~")) or name.endswith((".safetensors", ".json"))
    return name.count("/") <= 1 and not is_path
