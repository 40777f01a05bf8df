import csv
import io
import json
from itertools import groupby

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from shardwise import ShardwiseError
from shardwise.train.data import prepare

PARAMETERS = {"type": "object", "properties": {"length": {"type": "string", "description": "With its unit"}}}
TOOLS = [{"type": "function", "function": {"name": "convert", "description": "Converts", "parameters": PARAMETERS}}]


def byte_tokenizer(chat_template=None, markers=()):
    """One token per byte, and `</s>`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(markers))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=chat_template)


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, **dialect):
    output = io.StringIO()
    writer = csv.DictWriter(output, rows[0], lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


def chat(*contents):
    """Messages that alternate between the user and the assistant."""
    return [{"role": ("user", "assistant")[turn % 2], "content": content} for turn, content in enumerate(contents)]


def user(content):
    return {"role": "user", "content": content}


def assistant(content="", calls=None, **more):
    return {"role": "assistant", "content": content, **({"tool_calls": calls} if calls else {}), **more}


def call(length):
    return {"type": "function", "function": {"name": "convert", "arguments": {"length": length}}}


def result(content):
    return {"role": "tool", "name": "convert", "content": content}


def marked(tokenizer, samples):
    """Each sample as text, with «guillemets» around what has a loss."""
    return [
        "".join(
            ("«{}»" if learned else "{}").format(tokenizer.decode([token for token, _ in run]))
            for learned, run in groupby(zip(sample.input_ids, sample.labels, strict=True), lambda pair: pair[1] != -100)
        )
        for sample in samples
    ]


def texts(source, tokenizer):
    samples = prepare(source, tokenizer, seq_len=512).train
    return [tokenizer.decode(sample.input_ids).removesuffix("</s>") for sample in samples]


def refusal(source, tokenizer, seq_len=512, **options):
    with pytest.raises(ShardwiseError) as raised:
        prepare(source, tokenizer, seq_len=seq_len, **options)
    assert str(raised.value).isprintable()
    return str(raised.value)
