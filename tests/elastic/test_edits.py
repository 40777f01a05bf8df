"""The copies stay right when the user changes the state between steps."""

import pytest
import torch

import shardwise as sw
from tests.elastic.jobs import Fault, Job, assert_undisturbed, run_job
from tests.elastic.training import Recipe

EDITS = {0: "save", 1: "writeback", 2: "load", 3: "hyperparameters", 4: "in place", 5: "forget", 6: "unfreeze"}


@pytest.mark.parametrize("moment", ["after_step", "forward"])
@pytest.mark.parametrize("step", [pytest.param(step, id=EDITS[step]) for step in range(1, 7)])
def test_a_death_in_an_edit_or_just_after_it(tmp_path, step, moment):
    recipe = Recipe(steps=step + 3, edits={index: kind for index, kind in EDITS.items() if index in (0, step)})
    outcomes = run_job(tmp_path, 2, recipe, [Fault(step % 2, step + (moment == "forward"), moment)])
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[1 - step % 2])


@pytest.mark.parametrize("fault", [Fault(0, 2, "after_step"), Fault(1, 3, "forward")], ids=["in it", "after it"])
def test_a_death_and_an_edit_through_local(tmp_path, fault):
    recipe = Recipe(edits={2: "local"})
    assert_undisturbed(run_job(tmp_path, 2, recipe, [fault]), recipe, tmp_path, survivors=[1 - fault.who])


class KeepsLocal:
    """It halves the weights after each of three steps, through an alias that it keeps."""

    def __init__(self, *, renews):
        self.renews = renews

    def run(self, folder, at):
        model = sw.shard(torch.nn.Linear(64, 4, bias=False))
        model.weight.data.fill_(1)
        kept = [sw.local(model.weight).view(-1).data]  # This keeps none of the tensors that it came from.

        def after_step(step):
            kept[0].data.mul_(0.5)
            at("after_step", step)

        def on_resize(step):
            kept[0] = sw.local(model.weight) if self.renews else kept[0]

        elastic = sw.Elastic(model, torch.optim.SGD(model.parameters(), lr=0))
        elastic.run(
            lambda step: model(torch.ones(64)).sum().backward(), steps=3, after_step=after_step, on_resize=on_resize
        )
        return sw.full_state_dict(model)


@pytest.mark.parametrize("renews", [True, False])
def test_a_tensor_from_local_that_is_kept(tmp_path, renews):
    outcome = run_job(tmp_path, 2, KeepsLocal(renews=renews), [Fault(0, 1, "after_step")])[1]
    assert (outcome["weight"] == 0.125).all() if renews else "call shardwise.local at each use" in str(outcome["error"])


def test_a_death_while_the_copies_are_sent_anew(tmp_path):
    recipe = Recipe(edits={2: "writeback"})
    assert_undisturbed(run_job(tmp_path, 3, recipe, [Fault(1, 2, "copying")]), recipe, tmp_path, survivors=[0, 2])


def test_a_death_while_the_average_is_applied(tmp_path):
    recipe = Recipe(evaluates=True)
    assert_undisturbed(run_job(tmp_path, 3, recipe, [Fault(1, 2, "evaluation")]), recipe, tmp_path, survivors=[0, 2])


def test_drift_is_caught_and_mended(tmp_path):
    recipe = Recipe(steps=20)
    with Job(tmp_path, 2, recipe, [Fault(1, 3, "after_step", spoil_replica), Fault(0, 18, "forward")]) as job:
        outcomes = job.finish()
        assert job.has_fired(0) and job.has_fired(1)
        assert job.log.count("had drifted from its primary by step 17") == 1
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[1])


def test_copies_that_drift_at_every_step_are_refused(tmp_path):
    faults = [Fault(1, step, "forward", spoil_replica) for step in (0, 1)]
    with Job(tmp_path, 2, Recipe(), faults) as job:
        outcomes = job.finish()
        assert job.has_fired(0) and job.has_fired(1)
    assert ["a recovery would give wrong weights" in str(each["error"]) for each in outcomes.values()] == [True] * 2


def spoil_replica():
    import gc

    from shardwise.elastic.state.replica import ShardReplica
    from shardwise.elastic.state.shards import MASTER

    (replica,) = (each for each in gc.get_objects() if type(each) is ShardReplica)
    next(fields[MASTER] for fields in replica.shard.tensors if len(fields[MASTER]))[0] += 1e-3
