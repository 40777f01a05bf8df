"""`prepare`: from the name of some data to the samples that a run trains and evaluates on."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from shardwise.errors import ShardwiseError
from shardwise.terminal import counted
from shardwise.train.data.columns import TRAINING_COLUMNS, Columns
from shardwise.train.data.examples import Completion, Conversation, Example, examples_of, gains_template
from shardwise.train.data.held_out import check_held_out, choose_held_out, distinct_names
from shardwise.train.data.rows import DataWarnings, Origin, printable, quoted
from shardwise.train.data.sources import RowSource, open_sources
from shardwise.train.data.store import Samples, Summary, TokenizedSource, cache_key, tokenized, tokenizing_recipe
from shardwise.train.data.tokenizing import Encoder, Lengths, Sequence
from shardwise.train.data_source import DataSource, Sources, sources_of


@dataclass(frozen=True)
class Corpus:
    train: Samples
    held_out: Samples
    notes: list[str]  # sentences for the user: what was read, truncated and dropped
    fingerprint: str  # of the tokens and their split, not of the files
    sizes: list[int]  # the samples of each source, which follow one another in `train`
    held_out_parts: dict[str, Samples]  # by source
    stop_tokens: list[int]  # those that end the assistant's turns
    has_conversations: bool
    has_prompts: bool  # whether `train` has tokens that are read and not learned


def prepare(
    source: Sources,
    tokenizer: Any,
    *,
    seq_len: int | None = None,
    positions: int | None = None,
    eval_source: Sources | None = None,
    eval_fraction: float = 0.0,
    seed: int = 0,
    today: date | None = None,
) -> Corpus:
    """Read, check and tokenize `source`, or find that done in the cache. Any number of processes may call this at once.

    Rows are truncated to `seq_len`. Without it they stay whole, and one past the model's `positions` is refused.
    Held-out samples come from `eval_source`, or are the `eval_fraction` of each source's samples that `seed` picks.
    `today` is for the chat templates that write a date.
    """
    if seq_len is not None and seq_len < 2:
        raise ShardwiseError(f"--seq-len is {seq_len}. It must be at least 2: one token to read and one to predict.")
    check_held_out(eval_source, eval_fraction)
    lengths, today = Lengths(seq_len, positions), today or date.today()
    recipe = f"{lengths} {tokenizing_recipe(tokenizer, today)}"
    training, evaluation = sources_of(source), sources_of(eval_source or ())
    for each in training + evaluation:
        if unknown := sorted(each.columns.keys() - TRAINING_COLUMNS):
            raise Origin(each.path).error(
                f"`columns` gives the name {quoted(unknown[0])}, which has no meaning. Write our name first and the "
                "file's second, as in {prompt: Question, completion: Answer}."
            )
    opened, overlaps = open_sources(training, evaluation, TRAINING_COLUMNS)
    parts = [
        _Job(named, rows, tokenizer, lengths, today).run(recipe)
        for named, rows in zip(training + evaluation, opened, strict=True)
    ]
    stored, stored_held_out = parts[: len(training)], parts[len(training) :]
    notes = [note for part in parts for note in part.summary.notes]
    if overlaps:
        notes.append("The held-out data includes the training data, so its loss will not show overfitting.")

    pairs = list(zip(training, (part.samples for part in stored), strict=True))
    if_one = "this gives one sequence, too few to hold any out. Add data or lower --seq-len."
    chosen = [choose_held_out(named.path, len(samples), eval_fraction, seed, if_one=if_one) for named, samples in pairs]
    train = [samples.select(np.flatnonzero(~mask)) for (_, samples), mask in zip(pairs, chosen, strict=True)]
    held_out = [part.samples for part in stored_held_out] or [
        samples.select(np.flatnonzero(mask)) for (_, samples), mask in zip(pairs, chosen, strict=True)
    ]
    every_choice = np.concatenate(chosen)
    if eval_fraction:
        notes.append(f"Held out {every_choice.sum():,} of {counted(len(every_choice), 'sequence')} for evaluation.")
    content = " ".join(part.digest for part in parts).encode() + np.packbits(every_choice).tobytes()
    names = distinct_names(evaluation or training)
    return Corpus(
        train=Samples.joined(train),
        held_out=Samples.joined(held_out),
        notes=notes,
        fingerprint=xxhash.xxh3_128_hexdigest(content),
        sizes=list(map(len, train)),
        held_out_parts={name: samples for name, samples in zip(names, held_out, strict=True) if len(samples)},
        stop_tokens=list(dict.fromkeys(token for part in stored for token in part.summary.stop_tokens)),
        has_conversations=any(part.summary.has_conversations for part in stored),
        has_prompts=any(part.summary.has_prompts for part in stored),
    )


class _Job:
    """The tokenizing of one source. Nothing is read if the cache has the result."""

    def __init__(self, named: DataSource, source: RowSource, tokenizer: Any, lengths: Lengths, today: date) -> None:
        self._name = named.path
        self._columns = Columns(named.columns)
        self._source = source
        self._identity = source.identity()
        self._warnings = DataWarnings()
        self._encoder = Encoder(tokenizer, lengths, self._warnings, today)
        self._rows = self._samples = self._tokens = self._learned = 0
        self._has_conversations = False

    def run(self, recipe: str) -> TokenizedSource:
        return tokenized(cache_key(self._name, self._identity, recipe), self._sequences(), self._summary)

    def _examples(self) -> Iterator[Example]:
        templated: dict[bool, Origin] = {}
        for row in self._source.rows(self._warnings):
            self._rows += 1
            for example in examples_of(row, self._warnings, self._columns):
                self._has_conversations |= isinstance(example, Conversation)
                if isinstance(example, Completion) or gains_template(row):
                    templated.setdefault(isinstance(example, Conversation), row.origin)
                if len(templated) == 2:
                    raise templated[False].error(
                        f"this prompt would be trained on as bare text, and that of {templated[True]} through the chat "
                        "template, for its `system`, `tools` or `history`. To make conversations of all, give the "
                        "source `columns: {instruction: prompt, output: completion}` in a --config file."
                    )
                yield example

    def _sequences(self) -> Iterator[Sequence]:
        with tqdm(desc="Tokenizing", unit=" tokens", unit_scale=True, leave=False, delay=1, disable=None) as bar:
            for sequence in self._encoder.sequences(self._examples()):
                self._samples += 1
                self._tokens += len(sequence.ids)
                self._learned += sum(sequence.learned)
                bar.update(len(sequence.ids))
                yield sequence
        self._source.require_unchanged(self._identity, self._name)
        if not self._samples:
            reasons = " ".join(self._warnings.notes()) or "It has no rows."
            cure = "Raise --seq-len." if "--seq-len" in reasons else "Check that this is the data you meant."
            raise Origin(self._name).error(f"there is nothing to train on. {reasons} {cure}")

    def _summary(self) -> Summary:
        counts = (
            f"Read {counted(self._rows, 'row')} from {printable(self._name)}: {counted(self._samples, 'sequence')}, "
            f"{counted(self._tokens, 'token')}, loss on {self._learned:,}."
        )
        has_prompts = self._learned < self._tokens - self._samples
        return Summary(
            [counts, *self._warnings.notes()], self._encoder.stop_tokens, self._has_conversations, has_prompts
        )
