"""Training data: from files or a hub data set to memory-mapped token sequences.

`sources` finds the files, the readers turn them into `Row`s, and `examples` gives a row its meaning. `chat` finds the
answers in what a `template` renders, `tokenizing` makes samples and `store` caches those. `prompts` takes the same rows
as questions to answer, and `prompt_store` caches those.
"""

from shardwise.train.data.buckets import with_patterns_expanded
from shardwise.train.data.corpus import Corpus, prepare
from shardwise.train.data.prompt_store import Prompt
from shardwise.train.data.prompts import Prompts, read_prompts
from shardwise.train.data.rows import MAX_ROW_CHARS, DataWarnings, Row
from shardwise.train.data.sources import open_source
from shardwise.train.data.store import Sample, Samples
from shardwise.train.data.template import PLAIN_CHAT_TEMPLATE
from shardwise.train.data.token_rows import NO_LOSS

__all__ = [
    "MAX_ROW_CHARS",
    "NO_LOSS",
    "PLAIN_CHAT_TEMPLATE",
    "Corpus",
    "DataWarnings",
    "Prompt",
    "Prompts",
    "Row",
    "Sample",
    "Samples",
    "open_source",
    "prepare",
    "read_prompts",
    "with_patterns_expanded",
]
