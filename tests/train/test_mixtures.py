"""Several sources with weights, and steps of a fixed number of tokens."""

import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from shardwise.train.job import Job
from shardwise.train.order import SampleOrder, apportion
from tests.data.support import json_lines
from tests.train.support import WORDS, assert_matches_oracle, rows, train_on


@pytest.fixture
def texts(tmp_path):
    """Two sources with no word in common. One text of each is longer than a window."""
    pick = random.Random(0)
    for name, words in (("low", WORDS[:15]), ("high", WORDS[15:])):
        documents = [{"text": " ".join(pick.choices(words, k=size))} for size in (1, 5, 9, 20, 33, 100)]
        (tmp_path / f"{name}.jsonl").write_text(json_lines(documents))
    return [str(tmp_path / f"{name}.jsonl") for name in ("low", "high")]


@pytest.mark.parametrize("seed", range(5))
def test_shares_are_kept_at_every_total_and_never_fall(seed):
    pick = random.Random(seed)
    weights = [pick.choice([0.001, 0.1, 0.3, 1, 7]) for _ in range(pick.randint(1, 6))]
    counts = np.array([apportion(weights, total) for total in range(200)])
    assert counts.sum(axis=1).tolist() == list(range(200)) and (np.diff(counts, axis=0) >= 0).all()
    assert np.abs(counts - np.outer(range(200), weights) / sum(weights)).max() <= len(weights) / 2


def test_each_source_is_gone_through_whole_before_any_of_it_is_repeated():
    order = SampleOrder(13, 4, 0, sizes=[3, 10], weights=[3, 1])
    drawn = np.concatenate([order.batch(step) for step in range(1, 11)])
    assert Counter(drawn.tolist()) == {**dict.fromkeys(range(3), 10), **dict.fromkeys(range(3, 13), 1)}
    assert SampleOrder(13, 4, 0, sizes=[3, 10], weights=[3, 1]).batch(7).tolist() == drawn[24:28].tolist()


def test_a_mixture_is_the_same_at_any_world_size_and_resumes(ranks, settings, texts):
    settings = replace(settings, data=[{"path": settings.data, "weight": 3}, *texts], eval_fraction=0.2)
    for size, steps in ((3, 2), (1, 5), (2, 7)):
        assert train_on(ranks, size, replace(settings, steps=steps)).code == 0
    assert_matches_oracle(settings)
    assert list(rows(settings, "eval.jsonl")[-1]["losses"]) == [source.path for source in settings.sources]
    reweighed = replace(settings, data=[settings.data[0] | {"weight": 2}, *texts], steps=9)
    assert "the sources' weights was [3.0, 1.0, 1.0], now [2.0" in train_on(ranks, 1, reweighed).error


@pytest.mark.parametrize("batch_tokens", [1, 29, 87, 348])
def test_an_epoch_of_fixed_steps_predicts_every_token_once(settings, texts, batch_tokens):
    job = Job.prepare(replace(settings, data=texts, batch_tokens=batch_tokens, steps=None))
    expected = Counter(pair for sample in job.corpus.train for pair in pairwise(sample.input_ids.tolist()))
    steps = [list(job.order.take(step, job.corpus.train)) for step in range(1, job.total_steps + 1)]
    assert {sum(int((sample.labels != -100).sum()) for sample in step) for step in steps} == {batch_tokens}
    predicted = [pair for step in steps for sample in step for pair in pairwise(sample.input_ids.tolist())]
    assert Counter(predicted[: expected.total()]) == expected


def test_weights_are_shares_of_the_tokens_of_fixed_steps(settings, texts):
    job = Job.prepare(replace(settings, data=[{"path": texts[0], "weight": 4}, texts[1]], batch_tokens=50))
    lowest_high = job.pretrained.tokenizer.convert_tokens_to_ids(WORDS[15])
    for step in range(1, 30):
        batch = job.order.take(step, job.corpus.train)
        assert sum(len(sample.input_ids) - 1 for sample in batch if sample.input_ids[0] >= lowest_high) == 10


@pytest.mark.parametrize("packing", [True, False])
def test_pretraining_to_a_budget_of_tokens(ranks, settings, texts, packing):
    settings = replace(settings, data=texts, steps=None, batch_tokens=90, max_tokens=500, packing=packing)
    assert train_on(ranks, 3, replace(settings, max_tokens=200)).code == 0
    assert train_on(ranks, 2, settings).code == 0
    assert [row["tokens"] for row in rows(settings)] == [90] * 5
    assert_matches_oracle(settings)


def test_fixed_steps_do_not_part_answers_from_their_prompts(ranks, settings):
    assert "plain text only" in train_on(ranks, 1, replace(settings, batch_tokens=50)).error
