"""Tensor parallelism: a group's shared model, prompts, batches and random numbers."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw
from tests.rollout.support import PROMPTS, assert_from, assert_greedy, build, own_prompts, pair, with_lora


def _parallel(kind, replicas):
    shape = (replicas, dist.get_world_size() // replicas)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    model, plain, step = pair(with_lora(build()) if kind == "lora" else build(kind), mesh=mesh)
    rollout, prompts = sw.Rollout(model, tp=2), own_prompts()
    for _ in range(2):
        with rollout:
            assert_greedy(rollout, plain, prompts, 3)
            sampled = rollout.generate(prompts, max_new_tokens=4, n=2, temperature=2.0, stop_token_ids=range(16))
            assert_from(plain, prompts, sampled, n=2)
            assert rollout.generate([], max_new_tokens=3) == []
            own, whole = (sum(param.numel() for param in each.parameters()) for each in (rollout.engine.model, plain))
        step()
    return own / whole


@pytest.mark.parametrize(
    ("kind", "size", "replicas", "share"),
    [("llama", 4, 2, 0.6), ("lora", 2, 1, 0.6), ("qwen3", 2, 1, 0.6), ("phi3", 2, 1, 0.6), ("mixtral", 2, 1, 0.95)],
)
def test_a_group_splits_the_model_and_each_rank_gets_its_own_completions(ranks, kind, size, replicas, share):
    assert max(ranks.run(size, _parallel, kind, replicas)) < share


def _streams(tp, folder, resume):
    model = sw.shard(build())
    rollout = sw.Rollout(model, tp=tp, seed=0 if resume else 7)
    torch.manual_seed(dist.get_rank())

    def draw():
        with rollout:
            shared = torch.rand(2).tolist()
            torch.rand(dist.get_rank())  # What a rank draws by itself does not disturb its group.
            return shared, [each.tokens for each in rollout.generate(PROMPTS, max_new_tokens=4, temperature=3.0)]

    if resume:
        sw.load(folder, model, state={"rollout": rollout})
        return draw()
    first = draw()
    sw.save(folder, model, state={"rollout": rollout})
    return first, draw()


@pytest.mark.parametrize("tp", [1, 2])
def test_a_group_shares_a_stream_that_goes_on_and_resumes_at_another_size(ranks, tmp_path, tp):
    first, second = zip(*ranks.run(4, _streams, tp, tmp_path / "saved", False), strict=True)
    for rank in range(4):
        assert first[rank][0] == first[rank - rank % tp][0]
        for part in (0, 1):
            assert first[rank][part] != second[rank][part]
            assert first[rank][part] != first[(rank + tp) % 4][part]
    assert ranks.run(2, _streams, tp, tmp_path / "saved", True) == list(second[:2])


def _with_own_seeds(tp):
    prompts, seeds = [*PROMPTS, [3]], [11, 2**70, 0, 5]
    own = slice(dist.get_rank(), None, dist.get_world_size())
    with sw.Rollout(sw.shard(build()), tp=tp, seed=dist.get_world_size()) as rollout:
        drawn = rollout.generate(prompts[own], max_new_tokens=4, temperature=3.0, n=2, seeds=seeds[own])
        with pytest.raises(sw.ShardwiseError, match="one whole number for each"):
            rollout.generate(prompts, max_new_tokens=1, seeds=[1])
    return [(seeds[own][each.prompt_index], index % 2, each.tokens) for index, each in enumerate(drawn)]


def test_a_prompts_own_seed_gives_the_same_draws_in_any_layout(ranks):
    runs = [ranks.run(size, _with_own_seeds, tp) for size, tp in ((1, 1), (2, 1), (2, 2))]
    alone, *others = (sorted(each for own in run for each in own) for run in runs)
    assert others == [alone, alone]
    assert len({tuple(tokens) for _, _, tokens in alone}) == 8


def test_the_stream_goes_on_across_entries_and_the_seed_chooses_it():
    model = build()

    def draw(rollout):
        return rollout.generate(PROMPTS, max_new_tokens=4, temperature=3.0)

    with sw.Rollout(model, seed=1) as rollout:
        expected = [draw(rollout), draw(rollout)]
    rollout = sw.Rollout(model, seed=1)
    for each in expected:
        with rollout:
            assert draw(rollout) == each
    with sw.Rollout(model, seed=2) as rollout:
        assert draw(rollout) not in expected


def batch_of(rank):
    rows = (2, 0, 1, 3)[rank]
    ids = torch.arange(rows * (rank + 2)).view(rows, rank + 2) + 100 * rank
    return {"ids": ids, "more": (torch.full((rows,), rank).bfloat16(), [torch.ones(rows, 1, 2, dtype=torch.bool)])}


def _batches():
    rank, rollout = dist.get_rank(), sw.Rollout(sw.shard(build()), tp=2)
    own = batch_of(rank)
    whole, counts = rollout.gather(None if rank == 1 else own, pad_value=-1)
    assert counts == ([2, 0] if rank < 2 else [1, 3])
    if rank < 2:
        torch.testing.assert_close(whole, batch_of(0))
    else:
        assert whole["ids"].tolist() == [[200, 201, 202, 203, -1], *batch_of(3)["ids"].tolist()]
    torch.testing.assert_close(rollout.split(whole, counts)["more"], own["more"])

    column, counts = rollout.gather(own["ids"][:, 0])
    assert torch.equal(rollout.split(column.repeat_interleave(3), counts), own["ids"][:, 0].repeat_interleave(3))
    assert rollout.gather(None) == (None, [0, 0])
    assert rollout.gather(torch.zeros(0, 4))[0].shape == (0, 4)
    with pytest.raises(sw.ShardwiseError, match="not a multiple"):
        rollout.split(torch.zeros(7), counts)
    for bad, message in (
        (own, "pad_value"),
        ({"a" if rank else "b": torch.ones(1)}, "same keys"),
        ([torch.ones(1), torch.ones(1 + (rank == 3))], "equally many rows.*on rank 3"),
        ({"text": "words"}, "has a str"),
    ):
        with pytest.raises(sw.ShardwiseError, match=message):
            rollout.gather(bad)


def test_any_batch_can_be_gathered_and_split(ranks):
    ranks.run(4, _batches)


def _mistakes():
    rank = dist.get_rank()
    with pytest.raises(sw.ShardwiseError, match="1 heads, which are too few for 2 ranks"):
        sw.Rollout(sw.shard(build(num_attention_heads=1, num_key_value_heads=1)), tp=2)
    with pytest.raises(sw.ShardwiseError, match="no plan for tensor parallelism"):
        sw.Rollout(sw.shard(build("gpt2")), tp=2)
    model, plain, _ = pair(build())
    with pytest.raises(sw.ShardwiseError, match="different calls"):
        sw.Rollout(model, tp=1 + rank)
    with sw.Rollout(model, tp=2) as rollout:
        with pytest.raises(sw.ShardwiseError, match=r"has 64.*on rank 1"):
            rollout.generate([[63 + rank]], max_new_tokens=1)
        with pytest.raises(sw.ShardwiseError, match=r"different max_new_tokens: \[1, 2\]"):
            rollout.generate(PROMPTS, max_new_tokens=1 + rank)
        if rank:  # It needs the other's shards, and the other has gone on to generate.
            with torch.no_grad():
                model(torch.tensor(PROMPTS[:1]))
        assert_greedy(rollout, plain, own_prompts())
    with sw.Rollout(model) as rollout:
        for _ in range(2 * rank):  # Alone in its group, a rank generates as often as it likes.
            assert_greedy(rollout, plain, PROMPTS)
    with rollout:
        return rollout.state_dict()


def test_a_mistake_on_one_rank_raises_on_all(ranks):
    first, second = ranks.run(2, _mistakes)
    assert first == second
