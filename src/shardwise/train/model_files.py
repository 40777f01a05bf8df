"""Which files a model has, and bringing those of a hub name or a URL to this host, where they lie in one folder.

Only weights in a bucket stay where they are, to be read by range.
"""

import os
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.object_store import AnyPath, ObjectPath
from shardwise.train.data.downloads import download, download_folder, objects_in
from shardwise.train.locations import location
from shardwise.weights.files import indexed_names
from shardwise.weights.hub import Snapshot

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TOKENIZER_FILES = (
    "tokenizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer_config.json",
)
_VOCABULARIES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_OTHER_TOKENIZER_FILES = (
    "tokenizer*",
    "*vocab*",
    "merges*",
    "*.model",
    "*.spm",
    "*.codes",
    "tekken.json",
    "emoji.json",
)
_TEMPLATES = "additional_chat_templates"
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
OTHER_FILES = ("config.json", "generation_config.json", *_ADAPTER_FILES, *_TOKENIZER_FILES)
"""Besides the weights, those that decide what a model computes and how its export chats."""


def model_files(name: str, revision: str | None, *, offline: bool = False) -> "ModelFiles | BucketModelFiles":
    if isinstance(path := location(name), ObjectPath):
        return BucketModelFiles(path, revision)
    return ModelFiles(name, revision, offline=offline)


class BucketModelFiles:
    """As `ModelFiles`, for a folder in a bucket as one listing found it."""

    commit = None

    def __init__(self, path: ObjectPath, revision: str | None) -> None:
        self.name, self._objects = str(path), objects_in(path)
        _check_folder(self.name, "config.json" in self._objects, revision)
        self._objects |= {f"{_TEMPLATES}/{name}": file for name, file in objects_in(path / _TEMPLATES).items()}
        self._folder = download_folder(self._objects.values())

    def folder(self) -> Path:
        self._fetch("config.json")
        return self._folder

    def fetch_tokenizer(self) -> None:
        self._fetch(*_TOKENIZER_FILES, *_OTHER_TOKENIZER_FILES, f"{_TEMPLATES}/*")

    def weights(self) -> list[AnyPath]:
        self._fetch(*OTHER_FILES, *(name for name in _WEIGHT_FILES if name.endswith(".json")))
        if (first := next((name for name in _WEIGHT_FILES if name in self._objects), None)) is None:
            raise _no_weights(self.name)
        names = indexed_names(self._folder / first) if first.endswith(".json") else [first]
        if missing := [name for name in names if name not in self._objects]:
            raise _lacks_part(self.name, missing[0])
        return [self._objects[name] for name in names]

    def _fetch(self, *patterns: str) -> None:
        for name, file in self._objects.items():
            if any(fnmatch(name, pattern) for pattern in patterns):
                download(file, self._folder / name)


class ModelFiles:
    """A folder, or one commit of a hub name."""

    def __init__(self, name: str, revision: str | None, *, offline: bool = False) -> None:
        self.name = name = os.path.expanduser(name)
        self._snapshot: Snapshot | None = None
        if os.path.isdir(name):
            _check_folder(name, Path(name, "config.json").exists(), revision)
        elif os.path.exists(name) or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise ShardwiseError(f"There is no model folder {name}. MODEL must be a folder or a name on the hub.")
        else:
            self._snapshot = Snapshot.of(name, revision, offline=offline)
        self.commit = self._snapshot.commit if self._snapshot else None

    def folder(self) -> Path:
        """It holds the config, and whatever else has been asked for."""
        return self._snapshot.required("config.json").parent if self._snapshot else Path(self.name)

    def fetch_tokenizer(self) -> None:
        """Not left to transformers, which takes a file that it cannot reach for one that is absent."""
        if (snapshot := self._snapshot) is None:
            return
        # These are fetched last, so once the cache knows them it has the rest too, and no listing is needed.
        if not all(map(snapshot.knows, _TOKENIZER_FILES)):
            listed = snapshot.listing()
            others = [file for file in listed if any(fnmatch(file, like) for like in _OTHER_TOKENIZER_FILES)]
            templates = snapshot.listing(_TEMPLATES) if _TEMPLATES in listed else []
            for file in sorted(set(others) - set(_TOKENIZER_FILES)) + templates:
                snapshot.optional(file)
            if not listed:
                for file in _VOCABULARIES:
                    snapshot.optional(file)
        for file in _TOKENIZER_FILES:
            snapshot.optional(file)

    def weights(self) -> list[AnyPath]:
        """With them comes the generation config."""
        find: Callable[[str], Path | None] = self._snapshot.optional if self._snapshot else self._local
        find("generation_config.json")
        first = next(filter(None, map(find, _WEIGHT_FILES)), None)
        if first is None:
            if self._snapshot and self._snapshot.offline:
                raise self._snapshot.lacks("weights")
            raise _no_weights(self.name)
        names = indexed_names(first) if first.suffix == ".json" else [first.name]
        return [self._required(name) for name in names]

    def _local(self, file: str) -> Path | None:
        return path if (path := Path(self.name, file)).is_file() else None

    def _required(self, file: str) -> Path:
        path = self._snapshot.required(file) if self._snapshot else self._local(file)
        if path is None:
            raise _lacks_part(self.name, file)
        return path


def _check_folder(name: str, has_config: bool, revision: str | None) -> None:
    if not has_config:
        raise ShardwiseError(f"{name} has no config.json. MODEL must be a folder written by save_pretrained.")
    if revision is not None:
        raise ShardwiseError(f"{name} is a folder, and only a hub name has revisions. Leave out --revision.")


def _no_weights(name: str) -> ShardwiseError:
    return ShardwiseError(f"{name} has no weights: none of {', '.join(_WEIGHT_FILES)}.")


def _lacks_part(name: str, file: str) -> ShardwiseError:
    return ShardwiseError(f"{name} has no {file}, which its index names. Download or export it again.")
