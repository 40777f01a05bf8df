"""Which files a model has, and bringing those of a hub name to this host. Everything is then opened from one folder."""

import os
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

from shardwise.errors import ShardwiseError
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


class ModelFiles:
    """A folder, or one commit of a hub name."""

    def __init__(self, name: str, revision: str | None, *, offline: bool = False) -> None:
        self.name = name = os.path.expanduser(name)
        self._snapshot: Snapshot | None = None
        if os.path.isdir(name):
            if not Path(name, "config.json").exists():
                raise ShardwiseError(f"{name} has no config.json. MODEL must be a folder written by save_pretrained.")
            if revision is not None:
                raise ShardwiseError(f"{name} is a folder, and only a hub name has revisions. Leave out --revision.")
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

    def weights(self) -> list[Path]:
        """With them comes the generation config."""
        find: Callable[[str], Path | None] = self._snapshot.optional if self._snapshot else self._local
        find("generation_config.json")
        first = next(filter(None, map(find, _WEIGHT_FILES)), None)
        if first is None:
            if self._snapshot and self._snapshot.offline:
                raise self._snapshot.lacks("weights")
            raise ShardwiseError(f"{self.name} has no weights: none of {', '.join(_WEIGHT_FILES)}.")
        names = indexed_names(first) if first.suffix == ".json" else [first.name]
        return [self._required(name) for name in names]

    def _local(self, file: str) -> Path | None:
        return path if (path := Path(self.name, file)).is_file() else None

    def _required(self, file: str) -> Path:
        path = self._snapshot.required(file) if self._snapshot else self._local(file)
        if path is None:
            raise ShardwiseError(f"{self.name} has no {file}, which its index names. Download or export it again.")
        return path
