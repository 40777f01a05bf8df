"""Checkpoints are written while training goes on, and a fault meanwhile costs only that one."""

import errno
import os
import signal
import time
from functools import partial

import pytest
import torch

import shardwise as sw
from shardwise.checkpoint.live import finish_earlier_saves
from tests.elastic.jobs import DEADLINE, Fault, Job, assert_undisturbed, run_job
from tests.elastic.training import Net, Recipe, plain_run


def die_once_saved():
    """An action for a fault that must find the last checkpoint whole."""
    finish_earlier_saves()
    os.kill(os.getpid(), signal.SIGKILL)


def _await_file(path):
    deadline = time.monotonic() + DEADLINE
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.005)


def held_save(folder, who, *, until):
    """That rank's write of its first checkpoint lasts until fault number `until` has fired."""
    return Fault(who, 0, "save", partial(_await_file, folder / f"fired-{until}"))


def _recipe(folder, **options):
    return Recipe(elastic={"checkpoint_dir": folder / "saves", "save_every": 4, "keep": 9}, **{"steps": 7} | options)


def assert_holds_its_steps(checkpoints, steps, folder):
    assert sorted(checkpoints.steps()) == steps
    for step in steps:
        sw.load(checkpoints.path(step), model := Net())
        torch.testing.assert_close(model.state_dict(), plain_run(Recipe(steps=step), folder)[0])


def test_training_goes_on_during_a_save_and_does_not_reach_it(tmp_path):
    recipe, faults = _recipe(tmp_path), [held_save(tmp_path, 1, until=1), Fault(1, 6, "after_step", int)]
    assert_undisturbed(run_job(tmp_path, 2, recipe, faults), recipe, tmp_path, survivors=[0, 1])
    assert_holds_its_steps(sw.Checkpoints(tmp_path / "saves"), [4, 7], tmp_path)


@pytest.mark.parametrize(("slow", "dies"), [(0, 0), (0, 1)])
def test_a_save_that_a_death_cuts_short_is_made_again_at_once(tmp_path, slow, dies):
    recipe = _recipe(tmp_path)
    held = Fault(slow, 0, "save", partial(time.sleep, DEADLINE)) if slow == dies else held_save(tmp_path, slow, until=1)
    with Job(tmp_path, 3, recipe, [held, Fault(dies, 5, "backward")]) as job:
        outcomes = job.finish()
        assert job.log.count("checkpoint of step 4 was cut short") == 1 and "failed" not in job.log
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=sorted({0, 1, 2} - {dies}))
    assert_holds_its_steps(sw.Checkpoints(tmp_path / "saves"), [5, 7], tmp_path)
    assert not list((tmp_path / "saves").glob(".draft*"))


def test_a_joiner_waits_for_the_save(tmp_path):
    recipe = _recipe(tmp_path)
    outcomes = run_job(tmp_path, 2, recipe, [Fault(0, 0, "save", partial(time.sleep, 0.5))], joins=[4])
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[0, 1, 2])
    assert_holds_its_steps(sw.Checkpoints(tmp_path / "saves"), [4, 7], tmp_path)


def test_a_full_disk_ends_the_job_long_before_the_next_save(tmp_path):
    recipe = Recipe(steps=10**6, elastic={"checkpoint_dir": tmp_path / "saves", "save_every": 10**6}, saves=(1,))
    outcomes = run_job(tmp_path, 2, recipe, [Fault(1, 0, "save", OSError(errno.ENOSPC, "No space left on device"))])
    assert ["No space left on device. Make room" in str(each["error"]) for each in outcomes.values()] == [True] * 2


def test_an_exception_lets_the_save_in_flight_end(tmp_path):
    faults = [held_save(tmp_path, 0, until=1), Fault(0, 5, "forward", ValueError("a bug"))]
    outcomes = run_job(tmp_path, 2, _recipe(tmp_path), faults)
    assert ["a bug" in str(each["error"]) for each in outcomes.values()] == [True] * 2
    assert_holds_its_steps(sw.Checkpoints(tmp_path / "saves"), [4], tmp_path)
