"""The embedded engine's completions are those of the plain model, one prompt at a time."""

import pytest
import torch

import shardwise as sw
from shardwise.rollout import Sampling
from shardwise.rollout.decoding import choose
from tests.rollout.support import MODELS, PROMPTS, assert_from, assert_greedy, build, logprobs_after


@pytest.mark.parametrize("kind", MODELS)
def test_prompts_of_unequal_lengths_get_what_they_would_alone(kind):
    model = build(kind)
    with sw.Rollout(model) as rollout:
        assert_greedy(rollout, model, PROMPTS, 6)
        sampled = rollout.generate(PROMPTS, max_new_tokens=8, n=3, temperature=2.0, top_k=40, stop_token_ids=range(9))
        assert_from(model, PROMPTS, sampled, n=3)
    assert len({len(each.tokens) for each in sampled}) > 1


def test_a_completion_ends_with_its_stop_token_and_does_not_depend_on_the_batch():
    model, stops = build(), [3, 4]
    results = []
    for size in (256, 3):
        with sw.Rollout(model, seed=5) as rollout:
            rollout.engine.batch_size = size
            results.append(rollout.generate(PROMPTS, max_new_tokens=40, n=4, temperature=3.0, stop_token_ids=stops))
        assert_from(model, PROMPTS, results[-1], n=4)
    assert [each.tokens for each in results[0]] == [each.tokens for each in results[1]]
    assert {each.finish_reason for each in results[0]} == {"stop", "length"}
    for each in results[0]:
        assert not set(each.tokens[:-1]) & set(stops)
        assert each.tokens[-1] in stops if each.finish_reason == "stop" else len(each.tokens) == 40


def test_the_models_end_token_stops_by_default():
    model = build()
    with sw.Rollout(model) as rollout:
        (free,) = assert_greedy(rollout, model, PROMPTS[:1])
        model.generation_config.eos_token_id = [free.tokens[1]]
        (stopped,) = rollout.generate(PROMPTS[:1], max_new_tokens=5, temperature=0)
        assert (stopped.tokens, stopped.finish_reason) == (free.tokens[: free.tokens.index(free.tokens[1]) + 1], "stop")
        assert rollout.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=5, temperature=0, stop_token_ids=[]) == [free]
        assert rollout.generate([], max_new_tokens=5) == []


def test_a_prompt_is_read_once_and_only_last_positions_get_logits():
    rollout, embedded, projected = sw.Rollout(build()), [], []
    with rollout:
        inner = rollout.engine.model
        inner.model.embed_tokens.register_forward_pre_hook(lambda _, args: embedded.append(args[0].shape))
        inner.lm_head.register_forward_pre_hook(lambda _, args: projected.append(args[0].shape[:2]))
        rollout.generate(PROMPTS, max_new_tokens=3, n=4)
    assert embedded == [(3, 7), (12, 1), (12, 1)]
    assert projected == [(3, 1), (12, 1), (12, 1)]


def test_learned_positions_end_a_completion():
    model, prompts = build("gpt2"), [[1] * 21, [2]]
    with sw.Rollout(model) as rollout:
        completions = rollout.generate(prompts, max_new_tokens=6, temperature=0)
        with pytest.raises(sw.ShardwiseError, match="24 tokens, and the model has 24 positions"):
            rollout.generate([[1] * 24], max_new_tokens=1)
    assert [(len(each.tokens), each.finish_reason) for each in completions] == [(3, "length"), (6, "length")]
    assert_from(model, prompts, completions, greedy=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 0, 4 / 30, 9 / 30]),
        ({"temperature": 1e-45}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"top_k": 99}, [0.1, 0.4, 0, 0.2, 0.3]),
        ({"top_p": 0.75}, [0, 4 / 9, 0, 2 / 9, 3 / 9]),
        ({"top_p": 0.75, "top_k": 3}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(options, expected):
    logits = torch.tensor([0.1, 0.4, 0, 0.2, 0.3]).log().expand(1000, -1) + 50
    tokens = choose(logits, torch.arange(1000).double() / 1000, Sampling(max_new_tokens=1, **options))
    shares = tokens[:, 0].bincount(minlength=5) / 1000
    assert shares.tolist() == pytest.approx(expected, abs=0.002)
    assert (shares == 0).tolist() == [share == 0 for share in expected]


def test_samples_follow_the_model():
    model = build()
    with sw.Rollout(model) as rollout:
        completions = rollout.generate(PROMPTS[:1], max_new_tokens=1, n=2000)
    shares = torch.tensor([each.tokens[0] for each in completions]).bincount(minlength=64) / 2000
    torch.testing.assert_close(shares, logprobs_after(model, PROMPTS[0], [0])[0].exp(), rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("hello", {}, "list of lists"),
        (["hello"], {}, "Prompt 0 must be a list of token ids"),
        ([1, 2], {}, "Prompt 0 must be a list of token ids"),
        ([[1], []], {}, "Prompt 1 is empty"),
        ([[64]], {}, "from 0 to 63"),
        ([[-100]], {}, "has -100"),
        ([[1.5]], {}, "has 1.5"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens"),
        ([[1]], {"n": 1.5}, "n is a whole number"),
        ([[1]], {"temperature": float("nan")}, "temperature"),
        ([[1]], {"top_p": 0}, "top_p"),
        ([[1]], {"top_k": -1}, "top_k"),
        ([[1]], {"stop_token_ids": 2}, "stop_token_ids must be a list"),
    ],
)
def test_bad_requests_are_refused(prompts, options, message):
    with sw.Rollout(build(), verify=False) as rollout, pytest.raises(sw.ShardwiseError, match=message):
        rollout.generate(prompts, **{"max_new_tokens": 2} | options)


def test_a_diverged_model_is_an_error():
    model = build()
    model.model.norm.weight.data[0] = float("nan")
    with sw.Rollout(model, verify=False) as rollout, pytest.raises(sw.ShardwiseError, match="not finite"):
        rollout.generate(PROMPTS, max_new_tokens=2)
