"""Experts that get no token, ranks that differ, and the experts' load."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from tests.context.support import assert_same_gradients, batch, check_pass
from tests.parallel.support import build, divide


def choosing(model, experts):
    """Every token goes to these two, with the weights that the router gave its own choices."""

    def choose(_, args, output):
        return *output[:2], torch.tensor(experts, device=output[2].device).expand(output[2].shape)

    for block in model.model.layers:
        block.mlp.gate.register_forward_hook(choose)
    return model


def check_idle(implementation, options):
    def make():
        model = choosing(build("mixtral", intermediate_size=16), [1, 0])
        model.set_experts_implementation(implementation)
        return model

    model = divide(make(), expert=dist.get_world_size(), **options)
    for _ in range(2):
        check_pass(model, make(), partial(batch, "plain"))
    with torch.no_grad():
        model(**batch("plain"))
    return sw.expert_load(model), sw.expert_load(model)


@pytest.mark.parametrize(
    ("size", "implementation", "options"),
    [(2, "eager", {}), (4, "grouped_mm", {"recompute": True}), (2, "batched_mm", {"tensor": 2})],
)
def test_a_rank_whose_experts_get_no_token_takes_part_and_the_load_shows_it(ranks, size, implementation, options):
    tokens = 2 * 2 * 23 * size // options.get("tensor", 1)
    for load, again in ranks.run(size, check_idle, implementation, options):
        assert load == {f"model.layers.{block}.mlp.experts": [tokens, tokens, 0, 0] for block in range(2)}
        assert again == dict.fromkeys(load, [0] * 4)


def own_experts():
    model, seen = divide(build("qwen3_moe"), expert=2), []
    experts = model.model.layers[0].mlp.experts
    experts.act_fn.register_forward_hook(lambda *_: seen.append((experts.num_experts, len(experts.down_proj))))
    model(**batch("plain", dist.get_rank())).loss.backward()
    return set(seen)


def test_a_rank_computes_with_its_own_experts_only(ranks):
    assert ranks.run(2, own_experts) == [{(3, 3)}, {(2, 2)}]


def check_uneven(options):
    """The ranks have batches of different shapes, and the last has fewer. The others then gather all experts."""
    plain, model, ranks = build("mixtral"), divide(build("mixtral"), expert=2, **options), dist.get_world_size()
    for _ in range(2):
        for rank in range(ranks):
            for number in range(3 - 2 * (rank == ranks - 1)):
                inputs = batch("plain", rank + 7 * number, length=5 + 3 * rank, rows=1 + rank % 2)
                (plain(**inputs).loss / ranks).backward()
                if rank == dist.get_rank():
                    model(**inputs).loss.backward()
        sw.join(model)
        assert_same_gradients(model, plain)
        model.zero_grad()
        plain.zero_grad()


@pytest.mark.parametrize(("size", "options"), [(2, {"strategy": "optimizer"}), (4, {"recompute": True})])
def test_ranks_may_have_different_numbers_of_microbatches(ranks, size, options):
    ranks.run(size, check_uneven, options)


def skipped_block(model, is_odd):
    model.config.num_hidden_layers = 2 - is_odd
    model(**batch("plain"))


def no_backward(model, is_odd):
    loss = model(**batch("plain")).loss
    if not is_odd:
        loss.backward()
    sw.clip_grad_norm_(model, 1.0)


def check_mistake(mistake):
    model = divide(build("mixtral"), expert=2, timeout=60)
    with pytest.raises(sw.ShardwiseError, match=r"Rank 0 is at .*send each other tokens for their experts"):
        mistake(model, dist.get_rank())


@pytest.mark.parametrize("mistake", [skipped_block, no_backward])
def test_ranks_that_part_within_a_pass_get_an_error(ranks, mistake):
    ranks.run(2, check_mistake, mistake)
