"""Token sequences on disk: one Arrow file per source, written once and then memory-mapped by every process."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from filelock import FileLock
from huggingface_hub.constants import HF_HOME

from shardwise.train.data.rows import Place, printable
from shardwise.train.data.tokenizing import Sequence

NO_LOSS = -100

_SCHEMA = pa.schema([("ids", pa.list_(pa.int32())), ("learned", pa.list_(pa.bool_()))])
_BATCH_TOKENS = 1 << 19


@dataclass(frozen=True, eq=False)
class Sample:
    """`labels` is unshifted, as transformers wants it: `input_ids` where there is a loss, else -100."""

    input_ids: np.ndarray
    labels: np.ndarray
    weight: float = 1.0  # of each of its tokens' losses


class Samples:
    """Some rows of a token file. Only their indices and lengths are in memory."""

    def __init__(self, table: pa.Table, rows: np.ndarray | None = None) -> None:
        self._table = table
        self._rows = np.arange(table.num_rows) if rows is None else rows
        self.lengths: np.ndarray = pc.list_value_length(table["ids"]).to_numpy()[self._rows].astype(np.int64)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        row = int(self._rows[index])
        input_ids = self._table["ids"][row].values.to_numpy().astype(np.int64)
        learned = self._table["learned"][row].values.to_numpy(zero_copy_only=False)
        return Sample(input_ids, np.where(learned, input_ids, NO_LOSS))

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def select(self, indices: np.ndarray) -> "Samples":
        return Samples(self._table, self._rows[indices])


@dataclass(frozen=True)
class Stored:
    samples: Samples
    digest: str  # of the tokens alone
    notes: list[str]


def cache_folder() -> Path:
    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets")).expanduser() / "shardwise"


def load_or_build(key: str, sequences: Iterable[Sequence], notes: Callable[[], list[str]]) -> Stored:
    """The file for `key`. If there is none, one process consumes `sequences`, then calls `notes`; the others wait."""
    path = cache_folder() / f"{key}.arrow"
    if stored := _load(path):
        return stored
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if stored := _load(path):
                return stored
            try:
                _write(partial, sequences, notes)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            return _open(path)
    except OSError as error:
        raise Place(str(path.parent)).error(
            f"cannot write the token cache here ({printable(error.strerror or error)}). "
            "Make room, or set HF_DATASETS_CACHE to another folder."
        ) from error


def _load(path: Path) -> Stored | None:
    try:
        return _open(path)
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        return None  # absent or damaged: built again


def _open(path: Path) -> Stored:
    reader = pa.ipc.open_file(pa.memory_map(str(path)))
    summary = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1).custom_metadata
    return Stored(Samples(reader.read_all()), summary[b"digest"].decode(), json.loads(summary[b"notes"]))


def _write(path: Path, sequences: Iterable[Sequence], notes: Callable[[], list[str]]) -> None:
    # One running digest per array, so that the result does not depend on where batches end.
    digests = [xxhash.xxh3_128() for _ in range(3)]
    with path.open("wb") as file:
        with pa.ipc.new_file(file, _SCHEMA) as writer:
            for batch in _batches(sequences):
                offsets = np.cumsum([0, *(len(sequence.ids) for sequence in batch)], dtype="<i4")
                ids = np.fromiter(chain.from_iterable(sequence.ids for sequence in batch), "<i4")
                learned = np.fromiter(chain.from_iterable(sequence.learned for sequence in batch), bool)
                for digest, array in zip(digests, (np.diff(offsets), ids, learned), strict=True):
                    digest.update(array.tobytes())
                columns = [pa.ListArray.from_arrays(offsets, pa.array(values)) for values in (ids, learned)]
                writer.write_batch(pa.record_batch(columns, schema=_SCHEMA))
            # What is known only at the end rides on a last, empty batch: one file, so one rename commits it all.
            summary = {
                "digest": xxhash.xxh3_128_hexdigest(b"".join(digest.digest() for digest in digests)),
                "notes": json.dumps(notes()),
            }
            writer.write_batch(pa.RecordBatch.from_pylist([], schema=_SCHEMA), custom_metadata=summary)
        file.flush()
        os.fsync(file.fileno())


def _batches(sequences: Iterable[Sequence]) -> Iterator[list[Sequence]]:
    batch: list[Sequence] = []
    tokens = 0
    for sequence in sequences:
        batch.append(sequence)
        tokens += len(sequence.ids)
        if tokens >= _BATCH_TOKENS:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch
