"""Prompts on disk, with their rows: one Arrow file per source, in the cache of `store`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from typing import Any, overload

import numpy as np
import pyarrow as pa
import xxhash

from shardwise.train.data.batching import batched
from shardwise.train.data.json_reader import DECODER, encoded
from shardwise.train.data.messages import Message
from shardwise.train.data.rows import Origin
from shardwise.train.data.store import Contents, load_or_build

# `tokens` has a prompt's length and then its ids. A fingerprint is of those bytes, so it is taken straight from here.
_SCHEMA = pa.schema([("tokens", pa.list_(pa.int32())), ("row", pa.string()), ("outline", pa.uint64())])
_BATCH_BYTES = 2 << 20


@dataclass(frozen=True, eq=False)
class Prompt:
    origin: Origin
    ids: np.ndarray
    content: str | list[Message]
    columns: dict[str, Any]  # all of its row
    options: dict[str, Any] = field(default_factory=dict)  # of the chat template
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Every column that any row of the data has, with the name that it has in its file."""


@dataclass(frozen=True)
class PromptSummary:
    """What is known of a source once all of it has been read."""

    notes: list[str]
    stop_tokens: list[int]
    has_conversations: bool
    longest: int
    spellings: dict[str, str]


@dataclass(frozen=True, eq=False)
class StoredPrompts(Sequence[Prompt]):
    """Some rows of prompt files. Only their places are in memory, and each access makes a new `Prompt`."""

    _table: pa.Table
    _rows: np.ndarray
    spellings: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def joined(parts: list["StoredPrompts"]) -> "StoredPrompts":
        firsts = accumulate((part._table.num_rows for part in parts), initial=0)
        rows = np.concatenate([first + part._rows for first, part in zip(firsts, parts, strict=False)])
        return replace(parts[0], _table=pa.concat_tables(part._table for part in parts), _rows=rows)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...

    @overload
    def __getitem__(self, index: slice | np.ndarray) -> "StoredPrompts": ...

    def __getitem__(self, index: int | slice | np.ndarray) -> "Prompt | StoredPrompts":
        if isinstance(index, slice | np.ndarray):
            return replace(self, _rows=self._rows[index])
        row = int(self._rows[index])
        origin, content, columns, options = DECODER.decode(self._table["row"][row].as_py())
        ids = self._table["tokens"][row].values.to_numpy()[1:].copy()
        return Prompt(Origin(*origin), ids, content, columns, options, self.spellings)

    def one_of_each_outline(self) -> "StoredPrompts":
        """The first prompt for each set of columns and of members in those, with messages or without."""
        _, firsts = np.unique(self._table["outline"].to_numpy()[self._rows], return_index=True)
        return self[np.sort(firsts)]

    def token_bytes(self) -> Iterator[memoryview]:
        """Each prompt's length and ids, for all rows of the files."""
        return (chunk.flatten().to_numpy().data for chunk in self._table["tokens"].chunks)


def stored_prompts(
    key: str, prompts: Iterable[Prompt], summary: Callable[[], PromptSummary]
) -> tuple[StoredPrompts, PromptSummary]:
    """Those for `key`. If the cache lacks them, `prompts` is consumed, and then `summary` is called."""
    return load_or_build(
        key,
        Contents(_SCHEMA, _batches(prompts), lambda: asdict(summary())),
        lambda table, facts: (StoredPrompts(table, np.arange(table.num_rows)), PromptSummary(**facts)),
    )


def _batches(prompts: Iterable[Prompt]) -> Iterator[pa.RecordBatch]:
    for batch in batched(map(_record, prompts), lambda each: len(each["row"]) + each["tokens"].nbytes, _BATCH_BYTES):
        yield pa.RecordBatch.from_pylist(batch, _SCHEMA)


def _record(prompt: Prompt) -> dict[str, Any]:
    try:
        row = encoded([prompt.origin, prompt.content, prompt.columns, prompt.options])
    except RecursionError:
        raise prompt.origin.error("this row's lists and objects are nested too deeply. Flatten it.") from None
    tokens = np.concatenate([[len(prompt.ids)], prompt.ids], dtype="<i4")
    return {"tokens": tokens, "row": row, "outline": _outline(prompt)}


def _outline(prompt: Prompt) -> int:
    members = [(name, list(value) if isinstance(value, dict) else None) for name, value in prompt.columns.items()]
    return xxhash.xxh3_64_intdigest(ascii((isinstance(prompt.content, list), members)).encode())
