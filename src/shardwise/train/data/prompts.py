"""`read_prompts`: from the name of some data to the prompts that a model is to answer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from shardwise.train.data.examples import Conversation, Message, prompts_of
from shardwise.train.data.rows import Document, Place, Tally, counted, printable
from shardwise.train.data.sources import open_source
from shardwise.train.data.tokenizing import Encoder


@dataclass(frozen=True, eq=False)
class Prompt:
    place: Place
    ids: np.ndarray
    content: str | list[Message]
    columns: dict[str, Any]  # all of its row


@dataclass(frozen=True)
class Prompts:
    items: list[Prompt]
    notes: list[str]  # sentences for the user: what was read and dropped
    fingerprint: str  # of the tokens


def read_prompts(source: str, tokenizer: Any, *, most_tokens: int) -> Prompts:
    """They are kept in memory, with their rows. A longer one is dropped: a part of it would ask something else."""
    tally, digest, items, rows = Tally(), xxhash.xxh3_128(), [], 0
    encoder = Encoder(tokenizer, most_tokens, tally)
    for row in open_source(source).rows(tally):
        rows += 1
        columns = {name: value for name, value in row.fields.items() if not isinstance(value, Document)}
        for example in prompts_of(row, tally):
            ids = np.array(encoder.prompt(example), "<i4")
            if not 0 < len(ids) <= most_tokens:
                reason = (
                    f"of over {most_tokens:,} tokens (--seq-len less --max-new-tokens)" if len(ids) else "of no tokens"
                )
                tally.count(f"Dropped {{}} {reason}", example.place, noun="prompt")
                continue
            digest.update(len(ids).to_bytes(4, "little") + ids.tobytes())
            content = example.messages if isinstance(example, Conversation) else example.prompt
            items.append(Prompt(example.place, ids, content, columns))
    if not items:
        raise Place(source).error(f"there are no prompts. {' '.join(tally.notes()) or 'It has no rows.'}")
    summary = f"Read {counted(rows, 'row')} from {printable(source)}: {counted(len(items), 'prompt')}."
    return Prompts(items, [summary, *tally.notes()], digest.hexdigest())
