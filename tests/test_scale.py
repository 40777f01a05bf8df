"""Nothing on a rank grows with ranks times tensors. These tests count; `python -m benchmarks scale` times."""

import gc
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from benchmarks import parallel_scale, scale
from tests.support.parity import Net, one_pass

SHALLOW = replace(scale.SHAPES["405B"], depth=2)
DEEP = replace(SHALLOW, depth=6)


def counting_calls(function, *args, within=""):
    """Its result, and how many Python and C functions it called. `within` counts only the code in that folder."""
    calls = 0

    def count(frame, event, arg):
        nonlocal calls
        calls += event in ("call", "c_call") and frame.f_code.co_filename.startswith(within)

    sys.setprofile(count)
    try:
        return function(*args), calls
    finally:
        sys.setprofile(None)


def _one_step(shape, size):
    return scale.measure_steps(["shardwise"], shape, size, 1)["shardwise"]


def _steps():
    dist.destroy_process_group()
    _one_step(SHALLOW, 16)  # What is done once in a process.
    found = {}
    for shape, size in product((SHALLOW, DEEP), (16, 512)):
        gc.collect()  # An earlier model would add calls to each step, and more when it is collected.
        found[shape, size] = counting_calls(_one_step, shape, size)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return found


@pytest.fixture(scope="module")
def steps(ranks):
    return ranks.run(1, _steps)[0]


def test_a_layer_costs_a_rank_no_more_in_a_large_job(steps):
    def added_by_layers(size):
        (deep, deep_calls), (shallow, shallow_calls) = steps[DEEP, size], steps[SHALLOW, size]
        return {"calls": deep_calls - shallow_calls} | {name: deep[name] - shallow[name] for name in deep}

    small, large = added_by_layers(16), added_by_layers(512)
    layers = DEEP.depth - SHALLOW.depth
    assert small["collectives"] == large["collectives"] == 4 * layers  # Two gathers, and a reduce in two levels.
    assert 0 < large["operations"] <= small["operations"]
    assert 0 < large["calls"] < small["calls"] + layers * 16


def _calls_for_a_unit():
    def calls(depth):
        model = sw.shard(Net(depth=depth), precision=sw.Precision(compute=torch.bfloat16))
        optimizer = sw.AdamW(model.parameters())

        def step():
            one_pass(model, 0, 0)
            sw.clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()

        counts = [counting_calls(step, within=str(Path(sw.__file__).parent))[1] for _ in range(4)]
        sw.free(model)
        return counts[-1]

    return (calls(12) - calls(4)) / 8


def test_a_step_makes_few_calls_for_each_unit(ranks):
    """Each costs host time. Lower the bound when a change saves some."""
    assert 0 < ranks.run(1, _calls_for_a_unit)[0] <= 1040


def test_agreement_grows_with_the_logarithm_of_the_ranks_and_not_with_the_model(steps):
    per_round = {steps[shape, 2**rounds][0]["messages"] / rounds for shape in (SHALLOW, DEEP) for rounds in (4, 9)}
    assert len(per_round) == 1 and 0 < per_round.pop() <= 8


def _traffic(size):
    dist.destroy_process_group()
    found = list(scale.measure_steps(scale.CONTENDERS, DEEP, size, 1).values())
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return found


@pytest.mark.parametrize(("size", "most"), [(8, 0.76), (16, 0.76), (512, 0.79)])
def test_a_rank_sends_less_than_under_fsdp2_and_no_more_between_hosts(ranks, size, most):
    ((ours, theirs),) = ranks.run(1, _traffic, size)
    assert ours["bytes"] <= most * theirs["bytes"]
    assert (size > 8) <= ours["bytes_between_hosts"] <= theirs["bytes_between_hosts"]


def _divided(name, size, sizes):
    dist.destroy_process_group()
    shallow = {"num_hidden_layers": 8, "first_k_dense_replace": 0, "vocab_size": 4096}
    found = [parallel_scale.measure_step(parallel_scale.MODELS[name] | shallow, size, each) for each in (sizes, {})]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return found


@pytest.mark.parametrize(
    ("name", "size", "sizes", "most"),
    [("Llama-405B", 512, {"tensor": 8}, 0.9), ("DeepSeek-V3", 4096, {"expert": 64}, 0.1)],
)
def test_divided_layers_gather_and_send_less_than_whole_ones(ranks, name, size, sizes, most):
    ((divided, whole),) = ranks.run(1, _divided, name, size, sizes)
    assert divided["gathered"] < 0.13 * whole["gathered"] and divided["bytes"] < most * whole["bytes"]


def _manifest_and_plans(shape, size):
    old, new = scale.placements(shape, size), scale.placements(shape, size - 1)
    document = scale.manifest_for(old, size)
    _, loading = counting_calls(scale.plan_load, document, new, size // 2)
    return len(document), loading


def test_a_layer_adds_no_more_to_the_manifest_and_the_plans_in_a_large_job():
    added = {}
    for size in (8, 4096):
        pairs = zip(_manifest_and_plans(DEEP, size), _manifest_and_plans(SHALLOW, size), strict=True)
        added[size] = [deep - shallow for deep, shallow in pairs]
    for small, large in zip(added[8], added[4096], strict=True):
        assert 0 < large < 1.5 * small  # The sizes of the files gain a digit, at most.


def test_a_recoverys_plan_grows_with_the_ranks_and_not_with_the_depth():
    def calls(shape, size):
        return counting_calls(scale.plan_recovery, scale.flat_sizes(shape), size, size // 2)[1]

    assert calls(DEEP, 64) < 1.05 * calls(SHALLOW, 64)  # With three times the layers.
    assert calls(DEEP, 512) < 9 * calls(DEEP, 64)
