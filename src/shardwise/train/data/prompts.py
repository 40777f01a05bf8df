"""`read_prompts`: from the name of some data to the prompts that a model is to answer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from shardwise.terminal import counted
from shardwise.train.data.examples import Completion, Conversation, prompts_of
from shardwise.train.data.held_out import check_held_out, choose_held_out, distinct_names
from shardwise.train.data.prompt_store import Prompt, PromptSummary, StoredPrompts, stored_prompts
from shardwise.train.data.rows import DataWarnings, Document, Origin, printable
from shardwise.train.data.sources import RowSource, open_sources
from shardwise.train.data.store import cache_key, tokenizing_recipe
from shardwise.train.data.tokenizing import Encoder, Lengths
from shardwise.train.data_source import DataSource, Sources, sources_of


@dataclass(frozen=True)
class Prompts:
    items: Sequence[Prompt]  # those to train on; they are read from disk at each access
    held_out: Sequence[Prompt]
    held_out_parts: dict[str, Sequence[Prompt]]  # by source
    notes: list[str]  # sentences for the user: what was read and dropped
    fingerprint: str  # of the tokens and their split
    sizes: list[int]  # the prompts of each source, which follow one another in `items`
    longest: int  # in tokens, held-out ones included
    stop_tokens: list[int]  # those that end the assistant's turns
    has_conversations: bool


@dataclass(frozen=True)
class _Options:
    """What decides, with the tokenizer, which prompts the rows give."""

    most_tokens: int | None
    drop_longer: bool
    tools: list[dict[str, Any]]


def read_prompts(
    source: Sources,
    tokenizer: Any,
    *,
    most_tokens: int | None,
    drop_longer: bool = True,
    today: date | None = None,
    tools: Sequence[dict[str, Any]] = (),
    check: Callable[[Prompt], None] | None = None,
    eval_source: Sources | None = None,
    eval_fraction: float = 0.0,
    seed: int = 0,
) -> Prompts:
    """Read, check and tokenize `source`, or find that done in the cache. Any number of processes may call this at once.

    A longer prompt is never cut, as a part would ask something else. Held-out prompts are chosen as `prepare` does it.

    Args:
        tools: Schemas for the chat template to show in every prompt.
        check: Raises if a prompt's row lacks something. It gets one prompt for each set of columns and their members.
    """
    check_held_out(eval_source, eval_fraction)
    options, today = _Options(most_tokens, drop_longer, list(tools)), today or date.today()
    recipe = f"prompts {options} {tokenizing_recipe(tokenizer, today)}"
    training, evaluation = sources_of(source), sources_of(eval_source or ())
    opened, overlaps = open_sources(training, evaluation, None)
    stored = [
        _Reading(named, rows, tokenizer, options, today).run(recipe)
        for named, rows in zip(training + evaluation, opened, strict=True)
    ]
    summaries = [summary for _, summary in stored]
    spellings = {name: spelling for summary in summaries for name, spelling in summary.spellings.items()}
    parts = [replace(part, spellings=spellings) for part, _ in stored]
    if check:
        for prompt in StoredPrompts.joined(parts).one_of_each_outline():
            check(prompt)

    own, held_out = parts[: len(training)], parts[len(training) :]
    if_one = "this gives one prompt, too few to hold any out. Add prompts."
    chosen = [
        choose_held_out(named.path, len(part), eval_fraction, seed, if_one=if_one)
        for named, part in zip(training, own, strict=True)
    ]
    items = [part[~mask] for part, mask in zip(own, chosen, strict=True)]
    every_choice = np.concatenate(chosen)
    fingerprint = _fingerprint(own, held_out, every_choice)
    held_out = held_out or [part[mask] for part, mask in zip(own, chosen, strict=True)]
    notes = [note for summary in summaries for note in summary.notes]
    if overlaps:
        notes.append("The held-out prompts include the training prompts, so their reward will not show overfitting.")
    if eval_fraction:
        notes.append(f"Held out {every_choice.sum():,} of {counted(len(every_choice), 'prompt')} for evaluation.")
    names = distinct_names(evaluation or training)
    return Prompts(
        items=StoredPrompts.joined(items),
        held_out=StoredPrompts.joined(held_out),
        held_out_parts={name: part for name, part in zip(names, held_out, strict=True) if part},
        notes=notes,
        fingerprint=fingerprint,
        sizes=list(map(len, items)),
        longest=max(summary.longest for summary in summaries),
        stop_tokens=list(dict.fromkeys(token for summary in summaries for token in summary.stop_tokens)),
        has_conversations=any(summary.has_conversations for summary in summaries),
    )


def _fingerprint(own: list[StoredPrompts], held_out: list[StoredPrompts], chosen: np.ndarray) -> str:
    digest = xxhash.xxh3_128()
    for block in StoredPrompts.joined(own + held_out).token_bytes():
        digest.update(block)
    if held_out or chosen.any():
        digest.update(len(chosen).to_bytes(8, "little") + np.packbits(chosen).tobytes())
    return digest.hexdigest()


class _Reading:
    """The tokenizing of one source. Nothing is read if the cache has the result."""

    def __init__(self, named: DataSource, source: RowSource, tokenizer: Any, options: _Options, today: date) -> None:
        self._name, self._source, self._options = named.path, source, options
        self._identity = source.identity()
        self._warnings = DataWarnings()
        self._encoder = Encoder(tokenizer, Lengths(None, None), self._warnings, today)
        self._rows = self._kept = self._longest = 0
        self._has_conversations = False
        self._spellings: dict[str, str] = {}

    def run(self, recipe: str) -> tuple[StoredPrompts, PromptSummary]:
        return stored_prompts(cache_key(self._name, self._identity, recipe), self._prompts(), self._summary)

    def _prompts(self) -> Iterator[Prompt]:
        with tqdm(desc="Tokenizing", unit=" prompts", unit_scale=True, leave=False, delay=1, disable=None) as bar:
            for row in self._source.rows(self._warnings):
                self._rows += 1
                columns = {name: value for name, value in row.fields.items() if not isinstance(value, Document)}
                self._spellings |= {name: row.spellings.get(name, name) for name in columns}
                for example in map(self._with_tools, prompts_of(row, self._warnings)):
                    bar.update()
                    if prompt := self._prompt(example, columns):
                        yield prompt
        self._source.require_unchanged(self._identity, self._name)
        if not self._kept:
            reasons = " ".join(self._warnings.notes()) or "It has no rows."
            raise Origin(self._name).error(f"there are no prompts. {reasons}")

    def _with_tools(self, example: Completion | Conversation) -> Completion | Conversation:
        if not self._options.tools:
            return example
        if isinstance(example, Completion):
            raise example.origin.error(
                "this prompt is bare text, and --tool needs a conversation. Write it as a list of messages, or give "
                "the source `columns: {instruction: prompt}` in a --config file."
            )
        if example.tools:
            self._warnings.count("Showed the tools of --tool, and not the row's own, in {}", example.origin)
        return replace(example, tools=self._options.tools)

    def _prompt(self, example: Completion | Conversation, columns: dict[str, Any]) -> Prompt | None:
        ids = np.array(self._encoder.prompt(example), "<i4")
        if not _fits(example.origin, len(ids), self._options.most_tokens, self._options.drop_longer, self._warnings):
            return None
        self._kept += 1
        self._longest = max(self._longest, len(ids))
        if isinstance(example, Completion):
            return Prompt(example.origin, ids, example.prompt, columns)
        self._has_conversations = True
        return Prompt(example.origin, ids, example.messages, columns, example.options)

    def _summary(self) -> PromptSummary:
        counts = f"Read {counted(self._rows, 'row')} from {printable(self._name)}: {counted(self._kept, 'prompt')}."
        notes = [counts, *self._warnings.notes()]
        return PromptSummary(notes, self._encoder.stop_tokens, self._has_conversations, self._longest, self._spellings)


def _fits(origin: Origin, tokens: int, most: int | None, drop_longer: bool, warnings: DataWarnings) -> bool:
    if not tokens:
        warnings.count("Dropped {} of no tokens", origin, noun="prompt")
    elif most is None or tokens <= most:
        return True
    elif drop_longer:
        warnings.count(f"Dropped {{}} of over {most:,} tokens (--seq-len less --max-new-tokens)", origin, noun="prompt")
    else:
        raise origin.error(
            f"this prompt has {tokens:,} tokens, and the model's positions less --max-new-tokens leave room for "
            f"{most:,}. Lower --max-new-tokens, remove such rows, or give --seq-len to have them dropped."
        )
    return False
