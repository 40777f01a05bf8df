"""Emergency checkpoints, falling back to a checkpoint, and errors that are no faults."""

import signal
from dataclasses import replace

import pytest
import torch

import shardwise as sw
from tests.elastic.jobs import Fault, Job, assert_undisturbed, run_job
from tests.elastic.test_saving import die_once_saved
from tests.elastic.training import Recipe


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*") if not path.suffix)


def assert_resumes_from(step, recipe, folder):
    outcomes = run_job(folder, 1, replace(recipe, elastic={"checkpoint_dir": folder / "saves"}))
    assert outcomes[0]["calls"][0] == ("gradients", step, 1)
    assert_undisturbed(outcomes, recipe, folder)


@pytest.mark.parametrize(("moment", "step"), [("backward", 2), ("update", 3)])
def test_below_the_minimum_the_survivors_save_for_the_dead_too(tmp_path, moment, step):
    recipe = Recipe(elastic={"checkpoint_dir": tmp_path / "saves", "min_ranks": 3})
    outcomes = run_job(tmp_path, 3, recipe, [Fault(0, 2, moment)])
    assert [(each["result"].step, each["result"].reason) for each in outcomes.values()] == [(step, "min_ranks")] * 2
    assert outcomes[1]["result"].exit_code == 1
    assert_resumes_from(step, recipe, tmp_path)


def test_a_signal_to_one_rank_stops_all_after_the_step(tmp_path):
    recipe = Recipe(elastic={"checkpoint_dir": tmp_path / "saves"})
    outcomes = run_job(tmp_path, 2, recipe, [Fault(1, 2, "forward", signal.SIGTERM)])
    results = [outcome["result"] for outcome in outcomes.values()]
    assert [(each.step, each.reason, each.exit_code) for each in results] == [(3, "signal", 143)] * 2
    assert_resumes_from(3, recipe, tmp_path)


def test_without_room_the_survivors_save_and_stop(tmp_path):
    recipe = Recipe(elastic={"checkpoint_dir": tmp_path / "saves"})
    outcomes = run_job(tmp_path, 3, recipe, [Fault(0, 2, "forward"), Fault(1, 2, "checking memory", MemoryError())])
    assert [(each["result"].step, each["result"].reason) for each in outcomes.values()] == [(2, "memory")] * 2
    assert_resumes_from(2, recipe, tmp_path)


def test_with_every_copy_gone_it_falls_back_and_says_what_that_lost(tmp_path):
    recipe = Recipe(elastic={"checkpoint_dir": tmp_path / "saves", "save_every": 3})
    with Job(tmp_path, 3, recipe, [Fault(who, 5, "commit", die_once_saved) for who in (0, 1)]) as job:
        outcomes = job.finish()
        assert "from a checkpoint, which lost 2 steps" in job.log
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[2])
    assert outcomes[2]["result"].changes[0].steps_lost == 2


def test_with_no_checkpoint_either_it_is_an_error(tmp_path):
    outcomes = run_job(tmp_path, 2, Recipe(elastic={"copies": 1}), [Fault(0, 2, "forward")])
    assert isinstance(outcomes[1]["error"], sw.ShardwiseError)
    assert "no checkpoint to fall back to" in str(outcomes[1]["error"])


@pytest.mark.parametrize("moment", ["backward", "after_step"])
def test_an_exception_ends_the_job_with_its_message(tmp_path, moment):
    outcomes = run_job(tmp_path, 3, Recipe(), [Fault(1, 2, moment, ValueError("no such column"))])
    assert type(outcomes[1]["error"]) is ValueError
    assert [str(outcomes[who]["error"]) for who in (0, 2)] == ["Rank 1 failed: ValueError: no such column"] * 2


def test_losing_the_store_ends_the_job_with_an_emergency_checkpoint(tmp_path):
    recipe = Recipe(steps=10**6, elastic={"checkpoint_dir": tmp_path / "saves"})
    with Job(tmp_path, 2, recipe, [Fault(1, 2, "forward", signal.SIGCONT)]) as job:
        job.wait_for_fault(0)
        job.store = None
        outcomes = job.finish()
    (step,) = saved_steps(tmp_path / "saves")
    assert step >= 2 and len(outcomes) == 2
    assert all(f"so these ranks stop. Step {step} is saved" in str(each["error"]) for each in outcomes.values())
    assert_resumes_from(step, replace(recipe, steps=step + 2), tmp_path)


def test_old_checkpoints_go_and_a_damaged_one_is_passed_over(tmp_path):
    saves = tmp_path / "saves"
    recipe = Recipe(steps=4, elastic={"checkpoint_dir": saves, "save_every": 1, "keep": 2})
    run_job(tmp_path, 2, recipe)
    assert saved_steps(saves) == [3, 4]
    damaged = next((saves / "step-00000004").glob("*.safetensors"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x55")
    assert_resumes_from(3, replace(recipe, steps=6), tmp_path)
    assert (saves / "step-00000004.damaged").exists()


class StopsAndFinishes:
    """A program that asks to stop after its fourth step, and notes each call of `on_finish`."""

    def run(self, folder, at):
        model, finished = sw.shard(torch.nn.Linear(2, 2)), []

        def gradients(step):
            at("forward", step)
            model(torch.ones(2)).sum().backward()
            if step.index == 3:
                step.stop()

        def on_finish(step):
            at("finish", step)
            sw.export(folder / "model", model)
            finished.append((step.index, step.world_size))

        elastic = sw.Elastic(model, sw.AdamW(model.parameters()), checkpoint_dir=folder / "saves", save_every=2)
        return {"step": elastic.run(gradients, on_finish=on_finish).step, "finished": finished}


@pytest.mark.parametrize(
    ("faults", "ranks_left"), [([Fault(0, 4, "finish")], 2), ([Fault(who, 0, "save", nth=2) for who in (0, 1)], 1)]
)
def test_on_finish_comes_after_the_step_that_stopped_whoever_dies(tmp_path, faults, ranks_left):
    outcomes = run_job(tmp_path, 3, StopsAndFinishes(), faults)
    assert outcomes[2] == {"step": 4, "finished": [(4, ranks_left)]}
    assert (tmp_path / "model" / "model.safetensors").exists()
