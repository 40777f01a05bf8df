"""Ranks join a running job."""

import pytest
import torch
from safetensors.torch import save_model

from tests.elastic.jobs import Fault, assert_undisturbed, run_job
from tests.elastic.training import Net, Recipe


def test_past_the_first_size_and_then_without_the_first_ranks(tmp_path):
    recipe = Recipe(steps=8, edits={0: "unfreeze", 1: "hyperparameters"})
    outcomes = run_job(tmp_path, 1, recipe, [Fault(0, 5, "backward")], joins=[1, 3])
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[1, 2])
    assert outcomes[1]["calls"][:2] == [("on_resize", 2, 2), ("gradients", 2, 2)]
    assert [(change.world_size, change.joined) for change in outcomes[1]["result"].changes] == [(2, 1), (3, 1), (2, 0)]


def test_a_replacement_restores_the_mesh(tmp_path):
    recipe = Recipe(mesh=(2, 2))
    outcomes = run_job(tmp_path, 4, recipe, [Fault(0, 1, "forward")], joins=[3])
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[1, 2, 3, 4])
    assert outcomes[4]["shards"] == 2


def test_a_joiner_with_a_model_on_the_meta_device(tmp_path):
    torch.manual_seed(0)
    save_model(Net(), tmp_path / "first.safetensors")
    recipe = Recipe(is_meta=True, optimizer="AdamW")
    assert_undisturbed(run_job(tmp_path, 2, recipe, joins=[2]), recipe, tmp_path, survivors=[0, 1, 2])


@pytest.mark.parametrize(
    ("fault", "survivors"), [(Fault(2, -1, "resharding"), [0, 1]), (Fault(0, 2, "resharding"), [1, 2])]
)
def test_a_death_while_a_rank_joins(tmp_path, fault, survivors):
    assert_undisturbed(run_job(tmp_path, 2, Recipe(), [fault], joins=[2]), Recipe(), tmp_path, survivors=survivors)


def test_a_joiner_that_comes_too_late_just_exits(tmp_path):
    assert_undisturbed(run_job(tmp_path, 2, Recipe(), joins=[5]), Recipe(), tmp_path, survivors=[0, 1])
