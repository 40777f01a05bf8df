"""`prepare`: from the name of some data to the samples that a run trains and evaluates on."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from shardwise.errors import ShardwiseError
from shardwise.train.data.examples import Example, example_of
from shardwise.train.data.rows import Place, Tally, counted, printable
from shardwise.train.data.sources import Source, open_source, without_held_out
from shardwise.train.data.store import Samples, Stored, load_or_build
from shardwise.train.data.tokenizing import Encoder, Sequence


@dataclass(frozen=True)
class Corpus:
    train: Samples
    held_out: Samples
    notes: list[str]  # sentences for the user: what was read, truncated and dropped
    fingerprint: str  # of the tokens and their split, not of the files


def prepare(
    source: str,
    tokenizer: Any,
    *,
    seq_len: int,
    eval_source: str | None = None,
    eval_fraction: float = 0.0,
    seed: int = 0,
) -> Corpus:
    """Read, check and tokenize `source`, or find that done in the cache. Any number of processes may call this at once.

    Held-out samples come from `eval_source`, or are the `eval_fraction` of the samples that `seed` picks.
    """
    if seq_len < 2:
        raise ShardwiseError(f"--seq-len is {seq_len}. It must be at least 2: one token to read and one to predict.")
    if not 0 <= eval_fraction < 1:
        raise ShardwiseError(f"The held-out fraction is {eval_fraction}. It must be at least 0 and less than 1.")
    if eval_source is not None and eval_fraction:
        raise ShardwiseError("Give either held-out data or a fraction to hold out, not both.")
    # Both are found before either is read, so that a mistyped name does not wait for the other's tokenizing.
    names = [os.fspath(name) for name in (source, eval_source) if name is not None]
    sources = [open_source(name) for name in names]
    unseen = sources[0] if eval_source is None else without_held_out(*sources)
    sources[0] = unseen or sources[0]
    recipe = f"{seq_len} {_tokenizer_digest(tokenizer)} {_code_digest()}"
    stored = [_Job(name, opened, tokenizer, seq_len).run(recipe) for name, opened in zip(names, sources, strict=True)]

    samples, notes = stored[0].samples, [note for part in stored for note in part.notes]
    chosen = _choose_held_out(names[0], len(samples), eval_fraction, seed)
    train, held_out = samples.select(np.flatnonzero(~chosen)), samples.select(np.flatnonzero(chosen))
    if eval_source is not None:
        held_out = stored[1].samples
        if unseen is None:
            notes.append("The held-out data includes the training data, so its loss will not show overfitting.")
    elif eval_fraction:
        notes.append(f"Held out {len(held_out):,} of {counted(len(samples), 'sequence')} for evaluation.")
    content = " ".join(part.digest for part in stored).encode() + np.packbits(chosen).tobytes()
    return Corpus(train, held_out, notes, xxhash.xxh3_128_hexdigest(content))


class _Job:
    """The tokenizing of one source. Nothing is read if the cache has the result."""

    def __init__(self, name: str, source: Source, tokenizer: Any, seq_len: int) -> None:
        self._name = name
        self._source = source
        self._identity = source.identity()
        self._tally = Tally()
        self._encoder = Encoder(tokenizer, seq_len, self._tally)
        self._rows = self._samples = self._tokens = self._learned = 0

    def run(self, recipe: str) -> Stored:
        key = xxhash.xxh3_128_hexdigest(ascii((self._name, self._identity, recipe)).encode())
        return load_or_build(key, self._sequences(), self._notes)

    def _examples(self) -> Iterator[Example]:
        for row in self._source.rows(self._tally):
            self._rows += 1
            if example := example_of(row, self._tally):
                yield example

    def _sequences(self) -> Iterator[Sequence]:
        with tqdm(desc="Tokenizing", unit=" tokens", unit_scale=True, leave=False, delay=1, disable=None) as bar:
            for sequence in self._encoder.sequences(self._examples()):
                self._samples += 1
                self._tokens += len(sequence.ids)
                self._learned += sum(sequence.learned)
                bar.update(len(sequence.ids))
                yield sequence
        if self._source.identity() != self._identity:
            raise Place(self._name).error("this changed while it was being read. Run again once it is complete.")
        if not self._samples:
            reasons = " ".join(self._tally.notes()) or "It has no rows."
            cure = "Raise --seq-len." if "--seq-len" in reasons else "Check that this is the data you meant."
            raise Place(self._name).error(f"there is nothing to train on. {reasons} {cure}")

    def _notes(self) -> list[str]:
        summary = (
            f"Read {counted(self._rows, 'row')} from {printable(self._name)}: {counted(self._samples, 'sequence')}, "
            f"{counted(self._tokens, 'token')}, loss on {self._learned:,}."
        )
        return [summary, *self._tally.notes()]


def _choose_held_out(name: str, samples: int, fraction: float, seed: int) -> np.ndarray:
    chosen = np.zeros(samples, dtype=bool)
    if fraction:
        if samples < 2:
            raise Place(name).error("this gives one sequence, too few to hold any out. Add data or lower --seq-len.")
        count = min(max(round(samples * fraction), 1), samples - 1)
        # NumPy keeps this generator's stream the same in every version, so a resumed run gets the same split.
        chosen[np.random.RandomState(seed % 2**32).permutation(samples)[:count]] = True
    return chosen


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
