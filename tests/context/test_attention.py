"""Masks and kernels on one rank, against the textbook formula with a dense mask."""

import random
from itertools import pairwise

import pytest
import torch

from shardwise.context_parallel import largest_share
from shardwise.context_parallel.kernels import Scoring, attend
from shardwise.context_parallel.masks import FunctionMask, Mask
from shardwise.context_parallel.ulysses import _shares

ROWS = 2


def random_rule(draw, length, device):
    """Returns a function of indices, the keys that are no padding, and whether each query sees one span."""
    starts = torch.tensor([[draw.random() < 0.15 for _ in range(length)] for _ in range(ROWS)], device=device)
    documents = starts.cumsum(1) * (draw.random() < 0.6)
    ahead, behind = draw.choice([0, 0, 3, length]), draw.choice([1, 4, length, length])
    stride = draw.choice([1, 1, 1, 2])

    def visible(row, query, key):
        near = (key <= query + ahead) & (key > query - behind) & ((query - key) % stride == 0)
        return near & (documents[row, query] == documents[row, key])

    real = None
    if draw.random() < 0.6:
        real = torch.ones(ROWS, length, dtype=torch.bool, device=device)
        real[0, draw.randrange(length) :] = real[1, : draw.randrange(length)] = False
        if draw.random() < 0.4:
            real[:, draw.randrange(length)] = False
    return visible, real, stride == 1


def textbook(query, key, value, dense, scoring, sinks):
    key, value = (each.repeat_interleave(query.shape[2] // key.shape[2], 2) for each in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * scoring.scale
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    extra = (
        torch.full_like(scores[..., :1], -1e20) if sinks is None else sinks[:, None, None].expand_as(scores[..., :1])
    )
    weights = torch.cat([scores.masked_fill(~dense[:, None], -1e30), extra], -1).softmax(-1)[..., :-1]
    return torch.einsum("bhqk,bkhd->bqhd", weights, value)


def check_random_mask(seed, device="cpu", dtype=torch.float32, tolerance=2e-5):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    length, key_heads, width = draw.randint(1, 40), draw.randint(1, 2), draw.choice([4, 8])
    visible, real, is_local = random_rule(draw, length, device)
    mask = FunctionMask(visible, real, (ROWS, length, length), torch.device(device), local=is_local and seed % 4 > 0)
    ends = sorted(draw.randint(0, length) for _ in range(2))
    ranges = draw.choice([(range(length),), (range(ends[0] + 1 - (ends[0] == length)), range(ends[1] + 1, length))])
    own = [query for span in ranges for query in span]
    shapes = (len(own), key_heads * draw.randint(1, 3), width), (length, key_heads, width), (length, key_heads, 8)
    tensors = [torch.randn(ROWS, *shape).to(dtype) for shape in shapes] + [torch.randn(shapes[0][1])] * (seed % 3 == 0)
    scoring = Scoring(0.7, softcap=2.0 if seed % 5 == 0 else None)

    indices = torch.arange(length, device=device)
    dense = visible(torch.arange(ROWS, device=device)[:, None, None], indices[:, None], indices)
    dense = (dense if real is None else dense & real[:, None]).cpu()[:, own]
    wide, given = (
        [each.double().requires_grad_() for each in tensors],
        [each.to(device).requires_grad_() for each in tensors],
    )
    expected = textbook(*wide[:3], dense, scoring, wide[3] if wide[3:] else None)
    output = attend(*given[:3], mask.bands(ranges), scoring, *given[3:])
    weights = torch.randn_like(expected)
    grads = torch.autograd.grad(output, given, weights.to(device, dtype))
    for ours, theirs in zip([output, *grads], [expected, *torch.autograd.grad(expected, wide, weights)], strict=True):
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("chunk", [512, 3])
def test_random_masks_give_the_textbook_result(monkeypatch, chunk):
    monkeypatch.setattr("shardwise.context_parallel.kernels._MASKED_QUERIES", chunk)
    monkeypatch.setattr("shardwise.context_parallel.kernels._TILE_ELEMENTS", {"cpu": chunk * 100})
    for seed in range(150):
        check_random_mask(seed)


def test_dropout_draws_the_same_in_backward_and_keeps_the_mean():
    torch.manual_seed(0)
    inputs = [torch.randn(1, 6, 2, 3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    bands = Mask.plain(6, 6, causal=True).bands((range(6),))
    assert torch.autograd.gradcheck(lambda *each: attend(*each, bands, Scoring(0.5, dropout=0.3, seed=1)), inputs)
    draws = torch.stack([attend(*inputs, bands, Scoring(0.5, dropout=0.3, seed=seed)) for seed in range(400)])
    assert not torch.equal(draws[0], draws[1])
    torch.testing.assert_close(draws.mean(0), attend(*inputs, bands, Scoring(0.5)), rtol=0, atol=0.2)


def test_a_million_tokens_need_no_mask():
    length, window = 1 << 20, 4096

    def visible(row, query, key):
        assert max(query.numel(), key.numel()) <= length
        return (key <= query) & (key > query - window) & (query // 300_000 == key // 300_000)

    bands = FunctionMask(visible, None, (1, length, length), torch.device("cpu"), local=True).bands((range(length),))
    assert [(band.causal, band.sliding, band.irregular) for band in bands] == [
        (True, False, None),
        (True, True, None),
    ] * 4


@pytest.mark.parametrize(
    ("ranks", "heads", "key_heads"), [(2, 9, 3), (4, 9, 3), (8, 2, 1), (64, 64, 8), (128, 64, 8), (7, 32, 8)]
)
def test_every_query_of_every_head_has_one_rank_and_causal_work_is_even(ranks, heads, key_heads):
    length = 4096
    shares = _shares(ranks, heads, heads // key_heads, length)
    for head in range(heads):
        spans = sorted((span for each in shares if head in each.heads for span in each.queries), key=min)
        assert [0, *(span.stop for span in spans)] == [*(span.start for span in spans), length]
        assert all(head * key_heads // heads in each.key_heads for each in shares if head in each.heads)
    work = [len(each.heads) * sum(sum(span) for span in each.queries) for each in shares]
    assert max(work) <= 1.13 * sum(work) / ranks
    assert largest_share(ranks, heads, key_heads, length)[0] <= 1.13 * heads * length / ranks
    assert all(early.stop <= late.start for each in shares for early, late in pairwise(each.queries))
