"""The Megatron format against the real megatron-core, in both directions.

`ranks` have the new version and `old_ranks` the old. What `make test` runs on the new alone is `slow` on the old.
"""

import argparse
import signal
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.cli import main
from tests.checkpoint.test_dcp_safety import Payload
from tests.support.megatron import (
    gpt,
    logits,
    megatron_on_cpu,
    megatron_optimizer,
    megatron_ranks,
    megatron_scheduler,
    megatron_step,
    optimizers_on_cpu,
)

EXACT = {"rtol": 0, "atol": 0}
PEAK, FLOOR, STEPS = 0.01, 0.001, 8
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
MODELS = {
    "gpt": {},
    "tied": {"tied": True},
    "llama": {
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "num_query_groups": 1,
        "qk_layernorm": True,
    },
    "bf16": BF16,
}
EXPERTS = {
    "experts": {"num_moe_experts": 3, "add_bias_linear": False},
    "experts in every other layer": {"num_moe_experts": 2, "moe_layer_freq": 2, "add_bias_linear": False},
    "experts and multi-token prediction": {"num_moe_experts": 2, "mtp_num_layers": 2, "add_bias_linear": False},
}


@pytest.fixture(scope="module")
def ranks():
    """Not the session's, into which Megatron must not be imported."""
    with megatron_ranks("new") as pool:
        yield pool


@pytest.fixture(scope="module")
def old_ranks():
    with megatron_ranks("old") as pool:
        yield pool


@pytest.fixture(params=["ranks", pytest.param("old_ranks", marks=pytest.mark.slow)], ids=["new", "old"])
def either(request):
    return request.getfixturevalue(request.param)


def megatron_load(folder, model):
    from megatron.core import dist_checkpointing

    loaded = dist_checkpointing.load({"model": model.sharded_state_dict()}, folder, strict="raise_all")
    model.load_state_dict(loaded["model"])
    return loaded


def megatron_save(folder, tree, **options):
    from megatron.core import dist_checkpointing

    folder.mkdir(exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(tree, folder, **options)


def both_ways(folder, options, run_forward):
    with megatron_on_cpu():
        expected = gpt(0, **options)
        sw.save(folder / "ours", sw.shard(gpt(0, **options)), extra={"iteration": 7}, format="megatron")
        theirs = gpt(1, **options)
        assert megatron_load(folder / "ours", theirs)["iteration"] == 7
        torch.testing.assert_close(theirs.state_dict(), expected.state_dict(), **EXACT)

        megatron_save(folder / "theirs", {"model": expected.sharded_state_dict(), "iteration": 8})
        ours = sw.shard(gpt(2, **options))
        loaded = sw.load(folder / "theirs", ours)
        assert (loaded.extra, loaded.missing, loaded.unexpected) == ({"iteration": 8}, [], [])
        if run_forward:
            for model in (theirs, ours):
                torch.testing.assert_close(logits(model), logits(expected), **EXACT)
        torch.testing.assert_close(sw.unshard(ours).state_dict(), expected.state_dict(), **EXACT)


@pytest.mark.parametrize("name", [*MODELS, *EXPERTS])
def test_weights_and_logits_are_equal_both_ways(either, tmp_path, name):
    # Megatron's router does not run on a CPU.
    either.run(3 if name == "gpt" else 2, both_ways, tmp_path, (MODELS | EXPERTS)[name], name in MODELS)


def save_sharded(folder, options):
    with megatron_on_cpu():
        sw.save(folder, sw.shard(gpt(0, **options)), format="megatron")


def pass_through_megatron(folder, tensor, pipeline, options, metadata):
    with megatron_on_cpu(tensor, pipeline):
        model = gpt(1, **options)
        megatron_load(folder / "ours", model)
        megatron_save(folder / "theirs", {"model": model.sharded_state_dict(metadata=metadata)})
        return logits(model).tolist() if pipeline == 1 else None


def load_sharded(folder, options):
    with megatron_on_cpu():
        model, expected = sw.shard(gpt(2, **options)), gpt(0, **options)
        sw.load(folder, model)
        torch.testing.assert_close(sw.full_state_dict(model), expected.state_dict(), **EXACT)
        return logits(expected).tolist()


@pytest.mark.parametrize(
    ("tensor", "pipeline", "options", "metadata"),
    [
        (2, 1, MODELS["llama"] | {"num_query_groups": 2}, None),
        (1, 2, {}, None),
        (1, 2, {}, {"non_homogeneous_layers": True}),
    ],
    ids=["tensor", "pipeline", "unstacked"],
)
def test_through_megatrons_model_parallelism(either, tmp_path, tensor, pipeline, options, metadata):
    either.run(3, save_sharded, tmp_path / "ours", options)
    pieces = either.run(2, pass_through_megatron, tmp_path, tensor, pipeline, options, metadata)
    expected = either.run(3, load_sharded, tmp_path / "theirs", options)[0]
    if pipeline == 1:
        torch.testing.assert_close(torch.cat(list(map(torch.tensor, pieces)), dim=-1), torch.tensor(expected))


def adamw(model, lr, weight_decay=0.1):
    """Grouped as Megatron groups."""
    matrices, rest = ([p for p in model.parameters() if (p.ndim >= 2) == wide] for wide in (True, False))
    return sw.AdamW([{"params": matrices}, {"params": rest, "weight_decay": 0.0}], lr=lr, weight_decay=weight_decay)


def loss(model, step):
    return logits(model, step).float().square().mean()


def train(model, optimizer, steps, scheduler):
    for step in steps:
        loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def cosine(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS, eta_min=FLOOR)


def whole_state(folder, options):
    """The masters and the optimizer's state in a checkpoint, by name, and its groups."""
    model = gpt(5, **options).float()
    optimizer = adamw(model, lr=0.5)
    sw.load(folder, model, optimizer)
    state = {name: {"master": p.detach(), **optimizer.state[p]} for name, p in model.named_parameters()}
    return state, [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]


def train_and_save(folder, options):
    """Saves after 3 steps, when the rate has decayed, and again after 7."""
    with megatron_on_cpu():
        model = sw.shard(gpt(0, **options))
        optimizer = adamw(model, lr=PEAK)
        scheduler = cosine(optimizer)
        train(model, optimizer, range(3), scheduler)
        sw.save(folder / "native", model, optimizer)
        saved = {"state": {"scheduler": scheduler}, "extra": {"iteration": 3}}
        sw.save(folder / "ours", model, optimizer, format="megatron", **saved)
        train(model, optimizer, range(3, 7), scheduler)
        sw.save(folder / "end", model)


def resume_in_megatron(folder, out, options, distributed):
    """Saves what it has loaded, and again after 2 steps of its own."""
    with megatron_on_cpu():
        from megatron.core import dist_checkpointing

        expected, groups = whole_state(folder / "native", options)
        with optimizers_on_cpu():
            model = gpt(1, **options)
            optimizer = megatron_optimizer(model, lr=PEAK, min_lr=FLOOR, distributed=distributed)
            scheduler = megatron_scheduler(optimizer, STEPS)
            metadata = dist_checkpointing.load_content_metadata(folder / "ours")

            def tree(**loading):
                sharded = model.sharded_state_dict()
                state = optimizer.sharded_state_dict(sharded, metadata=metadata, **loading)
                return {"model": sharded, "optimizer": state}

            loaded = dist_checkpointing.load(tree(is_loading=True), folder / "ours", strict="raise_unexpected")
            model.load_state_dict(loaded["model"])
            optimizer.load_state_dict(loaded["optimizer"])
            assert sorted((group["lr"], group["weight_decay"]) for group in optimizer.param_groups) == sorted(groups)
            for name, param in model.named_parameters():
                torch.testing.assert_close(param.detach(), expected[name]["master"].to(param.dtype), **EXACT)
                held, span = held_by_megatron(optimizer, param, distributed)
                for state_key, value in held.items():
                    wanted = expected[name][state_key].flatten()
                    torch.testing.assert_close(
                        value.flatten(), wanted if state_key == "step" else wanted[span], **EXACT
                    )
            megatron_save(out / "3", tree() | {"iteration": 3}, content_metadata=metadata)

            scheduler.step(loaded["iteration"])
            for step in range(3, 5):
                megatron_step(optimizer, lambda step=step: loss(model, step))
                scheduler.step(1)
            megatron_save(out / "5", tree() | {"iteration": 5}, content_metadata=metadata)


def resume_in_shardwise(folder, end, options, tolerance):
    with megatron_on_cpu():
        model = sw.shard(gpt(2, **options))
        optimizer = adamw(model, lr=0.5, weight_decay=0.7)
        scheduler = cosine(optimizer)
        with warnings.catch_warnings(action="error", category=UserWarning):
            extra = sw.load(folder, model, optimizer).extra
        assert extra == {"iteration": int(folder.name)}
        scheduler.last_epoch = extra["iteration"]
        train(model, optimizer, range(extra["iteration"], 7), scheduler)
        expected = sw.shard(gpt(3, **options))
        sw.load(end, expected)
        torch.testing.assert_close(sw.full_state_dict(model), sw.full_state_dict(expected), **tolerance)


def held_by_megatron(optimizer, param, distributed):
    """The master and the state that this rank's Megatron optimizer has for a parameter, and which elements they are."""
    (optimizer,) = optimizer.chained_optimizers
    master, span = getattr(param, "main_param", param), slice(None)
    if distributed:
        if param not in optimizer.model_param_group_index_map:
            return {}, span
        group, position = optimizer.model_param_group_index_map[param]
        master = optimizer.optimizer.param_groups[group]["params"][position]
        owned = optimizer._get_model_param_range_map(param)["param"]
        span = slice(owned.start, owned.end)
    state = optimizer.optimizer.state[master]
    return {"master": master.detach()} | {
        state_key: state[state_key] for state_key in ("step", "exp_avg", "exp_avg_sq")
    }, span


@pytest.mark.parametrize(
    ("options", "distributed"),
    [
        pytest.param({}, False, marks=pytest.mark.slow),
        pytest.param(MODELS["llama"] | BF16, False, marks=pytest.mark.slow),
        (MODELS["tied"] | BF16, True),
    ],
    ids=["fp32", "mixed precision", "distributed"],
)
def test_one_checkpoint_trains_on_in_each_version_and_comes_back(ranks, old_ranks, tmp_path, options, distributed):
    ranks.run(2, train_and_save, tmp_path, options)
    for version, pool in {"new": ranks, "old": old_ranks}.items():
        (out := tmp_path / version).mkdir()
        pool.run(2, resume_in_megatron, tmp_path, out, options, distributed)
        ranks.run(2, resume_in_shardwise, out / "3", tmp_path / "end", options, EXACT)
        ranks.run(2, resume_in_shardwise, out / "5", tmp_path / "end", options, {})


def save_by_bucket(folder):
    with megatron_on_cpu():
        with optimizers_on_cpu():
            theirs = gpt(0)
            optimizer = megatron_optimizer(theirs, lr=0.0, distributed=True)
            sharded = theirs.sharded_state_dict()
            state = optimizer.sharded_state_dict(sharded, metadata={"distrib_optim_sharding_type": "dp_reshardable"})
            megatron_save(folder, {"model": sharded, "optimizer": state})
        model = sw.shard(gpt(1))
        with pytest.warns(UserWarning, match="fully_reshardable"):
            with pytest.raises(sw.CheckpointError, match="lacks optimizer"):
                sw.load(folder, model, adamw(model, lr=0.01))
            sw.load(folder, model)
        torch.testing.assert_close(sw.full_state_dict(model), theirs.state_dict(), **EXACT)


def test_optimizer_state_cut_by_bucket_is_refused_and_its_weights_load(either, tmp_path):
    either.run(2, save_by_bucket, tmp_path)


def save_as_nemo_does(folder):
    with megatron_on_cpu():
        from megatron.core.enums import ModelType

        args = argparse.Namespace(
            kind=ModelType.encoder_or_decoder, data=Path("/data"), stop=signal.SIGTERM, dtype=torch.bfloat16, lr=0.1
        )
        args.skipped = frozenset([3])
        megatron_save(folder, {"state_dict": gpt(0).sharded_state_dict(prefix="module."), "args": args})
        assert sw.load(folder, gpt(1)).extra["args"]["lr"] == 0.1


def megatron_loads(folder):
    with megatron_on_cpu():
        model = gpt(1)
        loaded = megatron_load(folder, model)
        torch.testing.assert_close(model.state_dict(), gpt(0).state_dict(), **EXACT)
        return loaded["args"]


def test_convert_takes_megatrons_save_through_every_format_and_back(either, tmp_path):
    """The conversions run here, where Megatron is not imported."""
    either.run(2, save_as_nemo_does, tmp_path / "theirs")
    source = tmp_path / "theirs"
    for format in ("native", "dcp", "megatron"):
        assert main(["checkpoint", "convert", str(source), str(tmp_path / format), "--to", format]) == 0
        source = tmp_path / format
    args = either.run(2, megatron_loads, source)[0]
    assert args == {"kind": 1, "data": "/data", "stop": 15, "dtype": torch.bfloat16, "lr": 0.1, "skipped": [3]}


def test_uneven_steps_are_announced_and_kept_for_us(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW([{"params": model.parameters(), "max_lr": 1e-3}])
    for params in ([model.weight, model.bias], [model.weight]):
        sum(param.sum() for param in params).backward()
        optimizer.step()
        optimizer.zero_grad()
    with pytest.warns(UserWarning, match="from 1 to 2 steps"):
        sw.save(tmp_path, model, optimizer, format="megatron")
    fresh = torch.optim.AdamW(model.parameters())
    with warnings.catch_warnings(action="error"):
        sw.load(tmp_path, model, fresh)
    assert [fresh.state[param]["step"] for param in model.parameters()] == [2, 1]


def test_a_transformers_model_is_saved_with_a_warning(tmp_path):
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(n_embd=4, n_head=1, n_layer=1, n_positions=4, vocab_size=5))
    with pytest.warns(UserWarning, match="does not convert between architectures"):
        sw.save(tmp_path, model, format="megatron")


def save_common(folder, common):
    with megatron_on_cpu():
        megatron_save(folder, {"model": gpt(0).sharded_state_dict(), **common})


def test_a_common_file_that_an_older_version_left_behind_is_not_read(ranks, old_ranks, tmp_path):
    old_ranks.run(1, save_common, tmp_path, {"iteration": 1})
    ranks.run(1, save_common, tmp_path, {"iteration": 2})
    assert (tmp_path / "common.pt").exists()
    assert sw.load(tmp_path, torch.nn.Linear(1, 1), strict=False).extra == {"iteration": 2}


def save_hostile(folder, trace):
    save_common(folder, {"args": Payload(trace)})


def test_a_hostile_common_item_is_refused_and_not_run(ranks, tmp_path):
    ranks.run(1, save_hostile, tmp_path / "theirs", tmp_path / "ran")
    with pytest.raises(sw.CheckpointError, match=r"common_state.* unsafe to load.*posix\.mkdir"):
        sw.load(tmp_path / "theirs", torch.nn.Linear(1, 1), strict=False)
    assert not (tmp_path / "ran").exists()
