from dataclasses import replace

import numpy as np
import pytest

from shardwise.train.batches import Splitter
from shardwise.train.order import SampleOrder
from shardwise.train.settings import Settings

SETTINGS = Settings(model="m", data="d", out="o", lr=1.0)


@pytest.mark.parametrize(("samples", "batch_size"), [(23, 5), (20, 5), (3, 8), (1, 1)])
def test_each_epoch_holds_each_sample_once(samples, batch_size):
    order = SampleOrder(samples, batch_size, seed=0)
    for first in (1, 1 + order.steps_per_epoch):
        batches = [order.batch(step) for step in range(first, first + order.steps_per_epoch)]
        assert sorted(np.concatenate(batches)) == list(range(samples))
        assert all(len(batch) == batch_size for batch in batches[:-1])


def test_the_order_depends_on_seed_and_step_alone():
    order = SampleOrder(100, 10, seed=1)
    late, early = order.batch(11).tolist(), order.batch(1).tolist()
    assert late != early != replace(order, seed=2).batch(1).tolist()
    assert SampleOrder(100, 10, seed=1).batch(11).tolist() == late


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("seed", range(50))
def test_a_split_holds_each_sample_once_within_the_limits(seed, packed):
    random = np.random.default_rng(seed)
    lengths = random.integers(2, 300, 100).astype(np.uint32)
    batch = random.permutation(100)[: random.integers(1, 60)]
    ranks, max_tokens, max_rows = int(random.integers(1, 9)), int(random.integers(1, 2000)), [None, 1, 3][seed % 3]

    splitter = Splitter(ranks=ranks, max_tokens=max_tokens, max_rows=max_rows, pass_cost=64, packed=packed)
    passes = splitter.split(batch, lengths)

    assert all(len(by_rank) == ranks and any(by_rank) for by_rank in passes)
    microbatches = [microbatch for by_rank in passes for microbatch in by_rank if microbatch]
    assert sorted(index for microbatch in microbatches for index in microbatch) == sorted(batch)
    for microbatch in microbatches:
        assert len(microbatch) <= (max_rows or 100)
        tokens = lengths[microbatch].sum() if packed else len(microbatch) * lengths[microbatch].max()
        assert len(microbatch) == 1 or tokens <= max_tokens


def test_ranks_spend_most_of_a_step_on_real_tokens():
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 128).clip(8, 2048).astype(int)
    passes = Splitter(ranks=4, max_tokens=4096, max_rows=None, pass_cost=128).split(np.arange(128), lengths)
    longest_waits = [max(len(rows) * lengths[rows].max(initial=0) for rows in by_rank) for by_rank in passes]
    assert lengths.sum() / (4 * sum(longest_waits)) > 0.8
    assert lengths.sum() / (128 * lengths.max()) < 0.3  # What padding the batch as it comes would give.


def test_packed_ranks_get_even_shares_in_the_fewest_passes():
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 128).clip(8, 2048).astype(int)
    passes = Splitter(ranks=4, max_tokens=4096, max_rows=None, pass_cost=0, packed=True).split(np.arange(128), lengths)
    assert len(passes) == np.ceil(lengths.sum() / (4 * 4096))
    assert lengths.sum() / (4 * sum(max(lengths[rows].sum() for rows in by_rank) for by_rank in passes)) > 0.98


@pytest.mark.parametrize(
    ("steps", "epochs", "total"), [(None, None, 10), (25, None, 25), (None, 1.1, 11), (25, 2, 20), (5, 2, 5)]
)
def test_the_length_of_a_run(steps, epochs, total):
    assert replace(SETTINGS, steps=steps, epochs=epochs).total_steps(10) == total


@pytest.mark.parametrize(
    ("schedule", "decay"), [("constant", [1, 1, 1]), ("linear", [1, 0.7, 0.4]), ("cosine", [1, 0.775, 0.325])]
)
def test_the_rate_warms_up_and_decays(schedule, decay):
    settings = replace(SETTINGS, warmup_steps=2, schedule=schedule)
    assert [settings.lr_at(step, 5) for step in range(1, 6)] == pytest.approx([0.5, 1, *decay])
