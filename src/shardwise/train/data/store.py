"""Token sequences on disk: one Arrow file per source, written once and then memory-mapped by every process."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from datetime import date
from importlib.metadata import version
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from huggingface_hub.constants import HF_HOME

from shardwise.checkpoint.storage import exclusively
from shardwise.train.data.batching import batched
from shardwise.train.data.rows import Origin, printable
from shardwise.train.data.token_rows import NO_LOSS
from shardwise.train.data.tokenizing import Sequence

_SCHEMA = pa.schema([("ids", pa.list_(pa.int32())), ("learned", pa.list_(pa.bool_()))])
_BATCH_TOKENS = 1 << 19
_Loaded = TypeVar("_Loaded")


@dataclass(frozen=True, eq=False)
class Sample:
    """`labels` is unshifted, as transformers wants it: `input_ids` where there is a loss, else -100."""

    input_ids: np.ndarray
    labels: np.ndarray
    weight: float = 1.0  # of each of its tokens' losses


@dataclass(frozen=True, eq=False)
class Samples:
    """Some rows of token files, or a stretch of each. Only their places and lengths are in memory."""

    _table: pa.Table
    _rows: np.ndarray
    _starts: np.ndarray
    lengths: np.ndarray

    @staticmethod
    def of(table: pa.Table) -> "Samples":
        lengths = pc.list_value_length(table["ids"]).to_numpy().astype(np.int64)
        return Samples(table, np.arange(len(lengths)), np.zeros(len(lengths), np.int32), lengths)

    @staticmethod
    def joined(parts: list["Samples"]) -> "Samples":
        if len(parts) == 1:
            return parts[0]
        firsts = accumulate((part._table.num_rows for part in parts), initial=0)
        return Samples(
            pa.concat_tables(part._table for part in parts),
            np.concatenate([first + part._rows for first, part in zip(firsts, parts, strict=False)]),
            np.concatenate([part._starts for part in parts]),
            np.concatenate([part.lengths for part in parts]),
        )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        row, start, length = int(self._rows[index]), int(self._starts[index]), int(self.lengths[index])
        ids, learned = (self._table[name][row].values.slice(start, length) for name in ("ids", "learned"))
        input_ids = ids.to_numpy().astype(np.int64)
        labels = np.where(learned.to_numpy(zero_copy_only=False), input_ids, NO_LOSS)
        labels[0] = NO_LOSS
        return Sample(input_ids, labels)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def select(self, indices: np.ndarray) -> "Samples":
        return self.cut(indices, np.zeros(len(indices), np.int32), self.lengths[indices])

    def cut(self, indices: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> "Samples":
        return Samples(self._table, self._rows[indices], self._starts[indices] + starts, lengths)


@dataclass(frozen=True)
class Summary:
    """What is known of a source once all of it has been read."""

    notes: list[str]
    stop_tokens: list[int]
    has_conversations: bool
    has_prompts: bool  # tokens that are read and not learned


@dataclass(frozen=True)
class TokenizedSource:
    samples: Samples
    digest: str  # of the tokens alone
    summary: Summary


def cache_folder() -> Path:
    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets")).expanduser() / "shardwise"


def cache_key(name: str, identity: str, recipe: str) -> str:
    return xxhash.xxh3_128_hexdigest(ascii((name, identity, recipe)).encode())


def tokenizing_recipe(tokenizer: Any, today: date) -> str:
    """Changes whenever the same rows may give other tokens."""
    dated = today if "strftime_now" in str(getattr(tokenizer, "chat_template", None)) else None
    return f"{dated} {_tokenizer_digest(tokenizer)} {_code_digest()}"


def tokenized(key: str, sequences: Iterable[Sequence], summary: Callable[[], Summary]) -> TokenizedSource:
    """The samples for `key`. If the cache lacks them, `sequences` is consumed, and then `summary` is called."""
    # One running digest per array, so that the result does not depend on where batches end.
    digests = [xxhash.xxh3_128() for _ in range(3)]

    def record_batches() -> Iterator[pa.RecordBatch]:
        for batch in batched(sequences, lambda sequence: len(sequence.ids), _BATCH_TOKENS):
            offsets = np.cumsum([0, *(len(sequence.ids) for sequence in batch)], dtype="<i4")
            ids = np.fromiter(chain.from_iterable(sequence.ids for sequence in batch), "<i4")
            learned = np.fromiter(chain.from_iterable(sequence.learned for sequence in batch), bool)
            for digest, array in zip(digests, (np.diff(offsets), ids, learned), strict=True):
                digest.update(array.tobytes())
            columns = [pa.ListArray.from_arrays(offsets, pa.array(values)) for values in (ids, learned)]
            yield pa.record_batch(columns, schema=_SCHEMA)

    def facts() -> dict[str, Any]:
        digest = xxhash.xxh3_128_hexdigest(b"".join(digest.digest() for digest in digests))
        return {"digest": digest, "summary": asdict(summary())}

    def read(table: pa.Table, known: dict[str, Any]) -> TokenizedSource:
        return TokenizedSource(Samples.of(table), known["digest"], Summary(**known["summary"]))

    return load_or_build(key, Contents(_SCHEMA, record_batches(), facts), read)


@dataclass(frozen=True)
class Contents:
    """What to write to a file of the cache."""

    schema: pa.Schema
    batches: Iterable[pa.RecordBatch]
    facts: Callable[[], dict[str, Any]]
    """Called after the last batch, for what is known only then."""


def load_or_build(key: str, contents: Contents, read: Callable[[pa.Table, dict[str, Any]], _Loaded]) -> _Loaded:
    """What `read` makes of the file for `key`. If there is none, one process writes it, and the others wait."""
    path = cache_folder() / f"{key}.arrow"

    def load() -> _Loaded | None:
        try:
            return read(*_open(path))
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
            return None  # absent or damaged: built again

    if stored := load():
        return stored
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with exclusively(path.with_suffix(".lock")):
            if stored := load():
                return stored
            try:
                _write(partial, contents)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            return read(*_open(path))
    except OSError as error:
        raise Origin(str(path.parent)).error(
            f"cannot write the token cache here ({printable(error.strerror or error)}). "
            "Make room, or set HF_DATASETS_CACHE to another folder."
        ) from error


def _open(path: Path) -> tuple[pa.Table, dict[str, Any]]:
    reader = pa.ipc.open_file(pa.memory_map(str(path)))
    last = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1).custom_metadata
    return reader.read_all(), json.loads(last[b"facts"])


def _write(path: Path, contents: Contents) -> None:
    with path.open("wb") as file:
        with pa.ipc.new_file(file, contents.schema) as writer:
            for batch in contents.batches:
                writer.write_batch(batch)
            # What is known only at the end rides on a last, empty batch: one file, so one rename commits it all.
            last = {"facts": json.dumps(contents.facts())}
            writer.write_batch(pa.RecordBatch.from_pylist([], schema=contents.schema), custom_metadata=last)
        file.flush()
        os.fsync(file.fileno())


def _tokenizer_digest(tokenizer: Any) -> str:
    # A call also resets the padding and truncation that an earlier call left in the back end's state.
    probe = tokenizer("A probe: 1 é\n")["input_ids"]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend is not None else sorted(tokenizer.get_vocab().items())
    settings = (
        type(tokenizer).__name__,
        probe,
        getattr(tokenizer, "chat_template", None),
        getattr(tokenizer, "split_special_tokens", None),
        tokenizer.special_tokens_map,
        version("transformers"),
    )
    return xxhash.xxh3_128_hexdigest(f"{settings!a}{rules}".encode())


def _code_digest() -> str:
    """Stands in for a format version that nobody can forget to raise."""
    modules = sorted(Path(__file__).parent.glob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(module.read_bytes() for module in modules))
