"""Parameter groups, which Megatron pairs by their options, and whose parameters it does not record."""

import warnings

import pytest
import torch

import shardwise as sw
from shardwise.cli import main
from tests.checkpoint.test_megatron import EXACT, FLOOR, PEAK, STEPS, adamw, loss, megatron_save
from tests.support.megatron import (
    gpt,
    megatron_on_cpu,
    megatron_optimizer,
    megatron_ranks,
    megatron_scheduler,
    megatron_step,
    optimizers_on_cpu,
)

DECOUPLED = {"lr": PEAK, "min_lr": FLOOR, "decoupled_lr": 4 * PEAK, "decoupled_min_lr": 2 * FLOOR}


@pytest.fixture(scope="module")
def ranks():
    with megatron_ranks("new") as pool:
        yield pool


def options_by_name(model, optimizer):
    groups = {param: group for group in optimizer.param_groups for param in group["params"]}
    keys = ("lr", "weight_decay", "max_lr", "min_lr")
    return {name: [groups[param][key] for key in keys] for name, param in model.named_parameters()}


def tree(model, optimizer, **loading):
    sharded = model.sharded_state_dict()
    return {"model": sharded, "optimizer": optimizer.sharded_state_dict(sharded, **loading)}


def train_in_megatron(folder, **options):
    with optimizers_on_cpu():
        model = gpt(0)
        optimizer = megatron_optimizer(model, **options)
        scheduler = megatron_scheduler(optimizer, STEPS)
        megatron_step(optimizer, lambda: loss(model, 0))
        scheduler.step(3)
        megatron_save(folder, tree(model, optimizer))
    return options_by_name(model, optimizer)


def load_in_megatron(folder, **options):
    from megatron.core import dist_checkpointing

    with optimizers_on_cpu():
        model = gpt(1)
        optimizer = megatron_optimizer(model, **options)
        loaded = dist_checkpointing.load(tree(model, optimizer, is_loading=True), folder)
        optimizer.load_state_dict(loaded["optimizer"])
    return options_by_name(model, optimizer)


def decoupled(model, embedding_lr):
    """Megatron's groups under `decoupled_lr`, in another order."""
    outer = [model.embedding.word_embeddings.weight, model.output_layer.weight]
    vectors = [param for param in model.parameters() if param.ndim == 1]
    matrices = [param for param in model.parameters() if param.ndim > 1 and not any(param is each for each in outer)]
    groups = [{"params": vectors, "weight_decay": 0.0}, {"params": outer, "lr": embedding_lr}, {"params": matrices}]
    return sw.AdamW(groups, lr=PEAK, weight_decay=0.1)


def two_rates(folder):
    with megatron_on_cpu():
        expected = train_in_megatron(folder / "theirs", **DECOUPLED)
        with pytest.warns(UserWarning, match="before 0.19 cannot tell apart"):
            for source, to in (("theirs", "native"), ("native", "dcp"), ("dcp", "megatron")):
                assert main(["checkpoint", "convert", str(folder / source), str(folder / to), "--to", to]) == 0
        assert load_in_megatron(folder / "megatron", **DECOUPLED) == expected
        for source in ("theirs", "megatron"):
            model = sw.shard(gpt(1))
            with pytest.raises(sw.CheckpointError, match=r"was saved with the groups .*'max_lr': 0\.04"):
                sw.load(folder / source, model, decoupled(model, 3 * PEAK))
            optimizer = decoupled(model, 4 * PEAK)
            sw.load(folder / source, model, optimizer)
            assert options_by_name(model, optimizer) == expected

        optimizer = decoupled(model, 4 * PEAK)
        for group in optimizer.param_groups:
            group["min_lr"] = FLOOR if group["lr"] == PEAK else 2 * FLOOR
        torch.optim.lr_scheduler.ConstantLR(optimizer, factor=0.5)
        loss(model, 0).backward()
        optimizer.step()
        with pytest.warns(UserWarning, match="before 0.19 cannot tell apart .* lr and max_lr"):
            sw.save(folder / "ours", model, optimizer, format="megatron")
        loaded = load_in_megatron(folder / "ours", **DECOUPLED)
        assert loaded["output_layer.weight"] == [2 * PEAK, 0.1, 4 * PEAK, 2 * FLOOR]
        assert loaded["decoder.final_layernorm.weight"] == [PEAK / 2, 0.0, PEAK, FLOOR]


def test_groups_with_rates_of_their_own_are_paired_both_ways_and_through_conversions(ranks, tmp_path):
    ranks.run(1, two_rates, tmp_path)


def other_groups(folder):
    with megatron_on_cpu():
        expected = train_in_megatron(folder, lr=PEAK, min_lr=FLOOR)
        model = sw.shard(gpt(1))
        optimizer = sw.AdamW(model.parameters(), lr=0.5, weight_decay=0.1)
        with pytest.raises(sw.CheckpointError, match=r"\{'weight_decay': 0\.0\}, and this one has \{'weight_decay"):
            sw.load(folder, model, optimizer)
        assert not optimizer.state
        assert sw.load(folder, model, optimizer, strict=False).missing == ["optimizer/param_groups/0"]
        assert options_by_name(model, optimizer)["decoder.final_layernorm.weight"] == [
            expected["output_layer.weight"][0],
            0.1,
            PEAK,
            FLOOR,
        ]

        optimizer = sw.AdamW([{"params": [p], "weight_decay": p.ndim - 1} for p in model.parameters()])
        sw.load(folder, model, optimizer)
        assert options_by_name(model, optimizer) == expected

        exempt = [p.ndim == 1 or "word_embeddings" in name for name, p in model.named_parameters()]
        groups = [{"params": [p], "weight_decay": 1 - no} for p, no in zip(model.parameters(), exempt, strict=True)]
        with pytest.warns(UserWarning, match=r"does otherwise with embedding\.word_embeddings\.weight\. "):
            sw.load(folder, model, sw.AdamW(groups))


def test_another_grouping_is_never_silent(ranks, tmp_path):
    ranks.run(2, other_groups, tmp_path)


def chained(folder):
    options = {"num_moe_experts": 2, "add_bias_linear": False}
    with megatron_on_cpu(expert_parallel=2), optimizers_on_cpu():
        theirs = gpt(0, expert_model_parallel_size=2, **options)
        optimizer = megatron_optimizer(theirs, lr=PEAK, min_lr=FLOOR)
        assert len(optimizer.chained_optimizers) == 2
        scheduler = megatron_scheduler(optimizer, STEPS)
        # Megatron's router does not run on a CPU.
        megatron_step(optimizer, lambda: sum(param.square().sum() for param in theirs.parameters()))
        scheduler.step(3)
        megatron_save(folder, tree(theirs, optimizer))
        states = {param: state for each in optimizer.chained_optimizers for param, state in each.state.items()}
        groups = options_by_name(theirs, optimizer)
    with megatron_on_cpu():
        model = gpt(1, **options)
        optimizer = adamw(model, lr=0.5)
        sw.load(folder, model, optimizer)
        loaded = options_by_name(model, optimizer)
        for name, param in theirs.named_parameters():
            ours = name.replace("local_experts.0", f"local_experts.{torch.distributed.get_rank()}")
            assert loaded[ours] == groups[name]
            torch.testing.assert_close(optimizer.state[model.get_parameter(ours)], states[param], **EXACT)


def test_the_chain_of_expert_parallelism_loads_into_one_optimizer(ranks, tmp_path):
    ranks.run(2, chained, tmp_path)


def megatrons_scheduler_here(folder):
    with megatron_on_cpu():
        from megatron.core.optimizer import OptimizerConfig

        model = sw.shard(gpt(0))
        optimizer = adamw(model, lr=PEAK)
        optimizer.config = OptimizerConfig(lr=PEAK, min_lr=FLOOR, weight_decay=0.1)
        optimizer.param_groups[1]["wd_mult"] = 0.0
        scheduler = megatron_scheduler(optimizer, STEPS)
        loss(model, 0).backward()
        optimizer.step()
        scheduler.step(4)
        with pytest.warns(UserWarning, match="give each parameter group a 'max_lr'"):
            sw.save(folder / "bare", model, optimizer, format="megatron")
        with pytest.raises(ValueError, match="Could not find parameter group"):
            load_in_megatron(folder / "bare", lr=PEAK, min_lr=FLOOR)
        with warnings.catch_warnings(action="error", category=UserWarning):
            sw.save(folder / "ours", model, optimizer, state={"scheduler": scheduler}, format="megatron")
        loaded = load_in_megatron(folder / "ours", lr=PEAK, min_lr=FLOOR)
        assert loaded["output_layer.weight"] == [optimizer.param_groups[0]["lr"], 0.1, PEAK, FLOOR]


def test_a_decayed_rate_is_not_taken_for_the_peak_in_silence(ranks, tmp_path):
    ranks.run(1, megatrons_scheduler_here, tmp_path)
