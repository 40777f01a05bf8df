"""Ranks of one group that part get an error, and no hang. Groups are free to differ."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw
from tests.context.support import assert_same_gradients, batch, split, tiny


def other_tokens(model, is_odd):
    model(**batch("plain", seed=is_odd))


def other_labels(model, is_odd):
    model(**batch("answer" if is_odd else "plain"))


def rows_swapped(model, is_odd):
    model(**{name: each.flip(0) if is_odd else each for name, each in batch("plain").items()})


def other_length(model, is_odd):
    with torch.no_grad():
        model(**batch("plain", length=20 + is_odd))


def no_batch(model, is_odd):
    if not is_odd:
        model(**batch("plain")).loss.backward()
    sw.clip_grad_norm_(model, 1.0)


def no_backward(model, is_odd):
    loss = model(**batch("plain")).loss
    if not is_odd:
        loss.backward()
    sw.clip_grad_norm_(model, 1.0)


def skipped_block(model, is_odd):
    model.config.num_hidden_layers = 2 - is_odd
    model(**batch("plain"))


def lone_look_at_logits(model, is_odd):
    output = model(**batch("plain"))
    if not is_odd:
        output.logits.argmax(-1).tolist()
    output.loss.backward()


def lone_look_before_a_barrier(model, is_odd):
    logits = model(**batch("plain")).logits
    try:
        if not is_odd:
            logits.max()
    finally:
        dist.barrier()
    raise sw.ShardwiseError("waits in dist.barrier(). data_rank" * is_odd)


def caught_error(model, is_odd):
    if is_odd:
        model.model.layers[1].mlp.register_forward_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(**batch("plain"))
        raise sw.ShardwiseError("is at an error (ZeroDivisionError. data_rank")
    model(**batch("plain"))


def check_mistake(mistake, message, strategy):
    model = split(tiny("llama"), strategy=strategy, timeout=60)
    model(**batch("plain")).loss.backward()
    with pytest.raises(sw.ShardwiseError, match=f"{message}.*data_rank"):
        mistake(model, dist.get_rank() % 2)


@pytest.mark.parametrize("strategy", ["full", "none"])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            other_tokens,
            "Rank 0 is at a forward of a LlamaForCausalLM in the state [0-9a-f]+ "
            "on a batch with the checksum .*, and rank 1 is at",
        ),
        (other_labels, "checksum"),
        (rows_swapped, "checksum"),
        (other_length, "without gradients"),
        (no_batch, "rank 1 has gone on to something else"),
        (no_backward, "Rank 0 is at a backward pass of the group's forward number 2, and rank 1 has gone on"),
        (skipped_block, "Rank 0 is at .*(layers.1|attention).*, and rank 1 at"),
        (lone_look_at_logits, "`tolist` of a split tensor"),
        (lone_look_before_a_barrier, r"waits in dist.barrier\(\)"),
        (caught_error, r"at an error \(ZeroDivisionError"),
    ],
)
def test_ranks_that_part_get_an_error(ranks, mistake, message, strategy):
    ranks.run(2, check_mistake, mistake, message, strategy, deadline=40)


def check_divergence(strategy):
    plain, model = tiny("llama"), split(tiny("llama"), 2, strategy=strategy)

    def work(module, index, step):
        module.config.num_hidden_layers = 2 - (index == step)
        for number in range((index + 2 * step) % 3):  # In some steps a group has no batch.
            logits = module(**batch("plain", number, length=9 + 4 * index)).logits
            sum(row.square().mean() for row in logits[: index + 1]).backward()

    for step in range(3):
        for index in range(2):
            work(plain, index, step)
        work(model, sw.data_rank(model)[0], step)
    assert sw.normalize_grads_(model, 3 + sw.data_rank(model)[0]) == 7
    sw.normalize_grads_(plain, 7)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("strategy", ["full", "grads"])
def test_groups_may_take_different_paths_and_numbers_of_batches(ranks, strategy):
    ranks.run(4, check_divergence, strategy)


def check_options():
    for parallel, message in [
        (sw.Parallel(context=3), r"Parallel\(context=3\) does not divide the number of ranks, 4"),
        (2, r"parallel is a shardwise.Parallel"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.shard(tiny("phi3"), parallel=parallel)
    with pytest.raises(sw.ShardwiseError, match="context is a whole number of ranks"):
        sw.Parallel(context=0)
    model = tiny("phi3")
    with pytest.raises(sw.ShardwiseError, match=r"model.norm.weight is ignored.*Freeze it"):
        split(model, ignore=model.model.norm)
    with pytest.raises(sw.ShardwiseError, match=r"Rank 1 has parallel=Parallel.*context=2"):
        split(model, 2 if dist.get_rank() else 4)
    with pytest.raises(sw.ShardwiseError, match="takes a sharded model"):
        sw.data_rank(model)
    assert sw.data_rank(sw.shard(model)) == (dist.get_rank(), 4)
    assert "2 replicate x 2 shard" in sw.describe(sw.shard(model, parallel=sw.Parallel(replicate=2, context=2)))
    assert sw.data_rank(model) == (dist.get_rank() // 2, 2) and "Context groups: 2 of 2 ranks" in sw.describe(model)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("context", "shard"))
    assert sw.data_rank(sw.shard(tiny("phi3"), mesh=mesh)) == (mesh.get_local_rank("shard"), 2)
    with pytest.raises(sw.ShardwiseError, match="The mesh has context=2, and parallel has context=4"):
        split(tiny("phi3"), mesh=mesh)


def test_options(ranks):
    ranks.run(4, check_options)
