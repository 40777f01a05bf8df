"""A rank dies, at any moment, and the rest end with the weights of one plain process."""

import signal
from dataclasses import replace

import pytest
import torch

import shardwise as sw
from tests.elastic.jobs import Fault, Job, assert_undisturbed, run_job
from tests.elastic.training import Recipe

IN_A_STEP = ["forward", "backward", "commit", "gradients sent", "committed", "update"]
BETWEEN_STEPS = ["before the average", "after the average"]
IN_A_RECOVERY = ["awaiting a quorum", "quorum formed", "regrouped", "resharding", "resharded", "on_resize"]


def others(size, *dead):
    return [who for who in range(size) if who not in dead]


@pytest.mark.parametrize(("who", "moment"), [(n % 3, moment) for n, moment in enumerate(IN_A_STEP + BETWEEN_STEPS)])
def test_only_the_open_step_is_redone(tmp_path, who, moment):
    outcomes = run_job(tmp_path, 3, Recipe(), [Fault(who, 2, moment)])
    assert_undisturbed(outcomes, Recipe(), tmp_path, survivors=others(3, who))
    for outcome in outcomes.values():
        calls = {name: [call[1] for call in outcome["calls"] if call[0] == name] for name, *_ in outcome["calls"]}
        is_committed = moment in ("committed", "update", *BETWEEN_STEPS)
        assert calls["gradients"] == ([0, 1, 2, 3, 4, 5] if is_committed else [0, 1, 2, 2, 3, 4, 5])
        assert calls["after_step"] == [0, 1, 2, 3, 4, 5]
        assert calls["on_resize"] == [3 if is_committed else 2]
        (change,) = outcome["result"].changes
        assert (change.lost, change.world_size) == ((f"rank {who} (its process ended)",), 2)
        assert not change.from_checkpoint


@pytest.mark.parametrize("moment", IN_A_RECOVERY)
def test_a_second_death_during_the_recovery(tmp_path, moment):
    recipe = Recipe(elastic={"timeout": 6})  # Which ranks that are still connecting wait out.
    outcomes = run_job(tmp_path, 4, recipe, [Fault(2, 2, "backward"), Fault(0, 2, moment)])
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[1, 3])


@pytest.mark.parametrize("moment", ["save", "publishing"])
def test_a_death_during_a_save(tmp_path, moment):
    recipe = Recipe(elastic={"checkpoint_dir": tmp_path / "saves", "save_every": 2})
    assert_undisturbed(run_job(tmp_path, 3, recipe, [Fault(0, 0, moment, nth=2)]), recipe, tmp_path, survivors=[1, 2])
    found = sorted(path.name for path in (tmp_path / "saves").iterdir())
    assert found in [[f"step-{n:08d}" for n in steps] for steps in ((2, 4, 6), (2, 5, 6), (2, 6))]


def test_a_death_as_the_ranks_leave(tmp_path):
    assert_undisturbed(
        run_job(tmp_path, 3, Recipe(), [Fault(1, 5, "awaiting a quorum")]), Recipe(), tmp_path, survivors=[0, 2]
    )


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(shard={"strategy": "grads"}, optimizer="SGD"),
        Recipe(shard={"strategy": "optimizer", "lockstep": True}, optimizer="AdamW"),
        Recipe(shard={"strategy": "none"}, skips=(1, 3)),
        Recipe(shard={"offload": True, "recompute": True}, skips=(2,)),
        Recipe(optimizer="offloaded AdamW"),
    ],
    ids=lambda recipe: "-".join([*map(str, recipe.shard.values()), recipe.optimizer]),
)
def test_down_to_one_rank(tmp_path, recipe):
    faults = [Fault(0, 1, "backward"), Fault(2, 4, "update")]
    assert_undisturbed(run_job(tmp_path, 3, recipe, faults), recipe, tmp_path, survivors=[1])


@pytest.mark.parametrize("grad", [torch.float32, torch.bfloat16])
def test_residual_masters_come_through_to_the_bit(tmp_path, grad):
    """bf16 sums depend on the number of ranks. So both runs end on one, and only this one gets there from copies."""
    precision = sw.Precision(compute=torch.bfloat16, residual=True, grad=grad)
    recipe = Recipe(optimizer="AdamW", shard={"precision": precision}, elastic={"checkpoint_dir": tmp_path / "saves"})
    recovered = run_job(tmp_path, 2, replace(recipe, elastic={}), [Fault(0, 3, "forward")])[1]
    first = run_job(tmp_path, 2, replace(recipe, steps=3, elastic=recipe.elastic))[0]
    assert first["result"].step == 3
    resumed = run_job(tmp_path, 1, recipe)[0]
    assert recovered["weights"]["gain"].dtype == torch.float32
    for name in ("weights", "average"):
        torch.testing.assert_close(recovered[name], resumed[name], rtol=0, atol=0)


def test_a_mesh_that_no_longer_divides_becomes_one_row(tmp_path):
    recipe = Recipe(mesh=(2, 2))
    outcomes = run_job(tmp_path, 4, recipe, [Fault(1, 2, "backward")])
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[0, 2, 3])
    assert outcomes[0]["shards"] == 3


def test_a_whole_host_is_lost(tmp_path):
    faults = [Fault(who, 2, "commit") for who in (0, 1, 2)]
    outcomes = run_job(tmp_path, 4, Recipe(), faults, hosts=[0, 0, 0, 1])
    assert_undisturbed(outcomes, Recipe(), tmp_path, survivors=[3])


def test_three_copies_outlive_two_neighbours(tmp_path):
    recipe = Recipe(elastic={"copies": 3})
    outcomes = run_job(tmp_path, 4, recipe, [Fault(1, 2, "commit"), Fault(2, 2, "commit")])
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[0, 3])


@pytest.mark.parametrize("moment", ["backward", "publishing"])
def test_a_frozen_rank_is_dropped_and_writes_nothing_when_it_wakes(tmp_path, moment):
    saves = tmp_path / "saves"
    recipe = Recipe(elastic={"checkpoint_dir": saves, "save_every": 3, "keep": 1, "timeout": 3})
    with Job(tmp_path, 3, recipe, [Fault(0, 2, moment, signal.SIGSTOP)]) as job:
        outcomes = job.finish()
        assert job.has_fired(0)
        assert_undisturbed(outcomes, recipe, tmp_path, survivors=[1, 2])
        assert outcomes[1]["result"].changes[0].lost == ("rank 0 (silent for 3 s)",)
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if "holder" not in path.name}
        job.wake(0)
        assert job.processes[0].returncode == 1
        assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if "holder" not in path.name} == before
