"""Reading, or refusing, takes under 500 MB whatever is in a file."""

import gzip
import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.cli.commands import run

MEASURE = """
import json, os, resource, sys
from shardwise import ShardwiseError
from shardwise.train.data import prepare
from tests.data.support import byte_tokenizer

tokenizer = byte_tokenizer()
for name in sys.argv[1:]:
    if os.fork():
        os.wait()
        continue
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        outcome = prepare(name, tokenizer, seq_len=64).notes[0]
    except ShardwiseError as error:
        outcome = str(error)
    print(json.dumps([outcome, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024]), flush=True)
    os._exit(0)
"""


def packed(head, repeated, millions, tail=b""):
    return gzip.compress(head) + gzip.compress(repeated * 100_000) * round(10 * millions) + gzip.compress(tail)


def parquet(**columns):
    output = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), output, compression="zstd", store_schema=False)
    return output.getvalue().to_pybytes()


def repeated(value, times):
    return pa.DictionaryArray.from_arrays(np.zeros(times, np.int8), [value])


def test_files_that_unpack_to_gigabytes(write, tmp_path):
    long = "a" * 9_000_000
    words = pa.ListArray.from_arrays([0, 5000], repeated("a" * 1_000_000, 5000))
    files = {
        "blank.txt.gz": (packed(b"a", b"\n", 70), "Read 1 row"),
        "gap.txt.gz": (packed(b"a", b"\n", 11, b"b"), "blank characters in a row"),
        "blank.jsonl.gz": (packed(b'{"text": "a"}', b"\n", 12), "Read 1 row"),
        "floats.jsonl.gz": (packed(b'{"text": "a", "x": [', b"1e1,", 2.4, b"1]}"), "Read 1 row"),
        "lists.jsonl.gz": (packed(b'{"text": "a", "x": [', b"[[[]]],", 1.4, b"1]}"), "lists and objects"),
        "literal.csv.gz": (packed(b'messages\n"[', b"1,", 1.5, b"'a']\"\n"), "too long for a Python literal"),
        "cells.csv.gz": (packed(b"prompt,completion\n", b"ab,", 3.3), "this row has 3300001"),
        "wide.csv.gz": (gzip.compress(f"\U0001f600{long}\n".encode()) * 50, "no header"),
        "unused.parquet": (parquet(text=["a"], words=words), "Read 1 row"),
        "used.parquet": (parquet(messages=words), "MiB to unpack"),
        "long.parquet": (parquet(text=repeated(long * 2, 64)), "longer than the limit"),
        "fitting.parquet": (parquet(text=["a"] * 24, input=repeated(long, 24)), "Read 24 rows"),
    }
    paths = [tmp_path / write(name, content) for name, (content, _) in files.items()]
    command = run(sys.executable, "-c", MEASURE, *paths, cwd=__file__.rpartition("/tests/")[0])
    results = [*map(json.loads, command.stdout.splitlines())]
    assert len(results) == len(files), command.stderr
    for (name, (_, expected)), (outcome, megabytes) in zip(files.items(), results, strict=True):
        assert expected in outcome and megabytes < 400, (name, outcome, megabytes)
