"""`--preview`: the first sequences of each source, as the model will see them."""

from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any

from shardwise.terminal import printable
from shardwise.train.data import NO_LOSS, Sample
from shardwise.train.job import BaseJob

_PER_SOURCE = 3
_MOST_CHARS = 1200


def preview(job: BaseJob) -> Iterator[str]:
    yield from map(printable, job.notes)
    if (job.sample(0).labels != NO_LOSS).any():  # A prompt for reinforcement learning has no labels.
        yield "The loss is on what stands between « and »."
    firsts = accumulate(job.data.sizes, initial=0)
    for source, first, size in zip(job.settings.sources, firsts, job.data.sizes, strict=False):
        for number in range(min(size, _PER_SOURCE)):
            sample = job.sample(first + number)
            yield printable(f"\n{source.path}, sequence {number + 1} of {size:,}, {len(sample.input_ids):,} tokens:")
            yield printable("".join(_marked(sample, job.pretrained.tokenizer)))


def _marked(sample: Sample, tokenizer: Any) -> Iterator[str]:
    done = 0
    for is_learned, run in groupby(sample.labels != NO_LOSS):
        # Some tokenizers drop the space before a text's first word, so each stretch is decoded after the token before.
        before, stop = sample.input_ids[max(done - 1, 0) : done], done + len(list(run))
        whole, context = tokenizer.decode([*before, *sample.input_ids[done:stop]]), tokenizer.decode(before)
        text = whole[len(context) :] if whole.startswith(context) else tokenizer.decode(sample.input_ids[done:stop])
        if (hidden := len(text) - _MOST_CHARS) > 0:
            text = f"{text[: _MOST_CHARS // 2]} [{hidden:,} more characters] {text[-_MOST_CHARS // 2 :]}"
        yield f"«{text}»" if is_learned else text
        done = stop
