"""With checksums, a flipped bit is mended, and the result is that of one plain process."""

import gc
from functools import partial

import pytest
import torch

from shardwise.engine.model.sharded_model import ShardedModel
from tests.elastic.jobs import Fault, Job, assert_undisturbed
from tests.elastic.training import Recipe


def flip_a_sign(where):
    """A sign, so that the result would be far from right."""
    (model,) = (each for each in gc.get_objects() if type(each) is ShardedModel)
    unit = next(each for each in model.units if each.name == "blocks.1" and each.flats[-1].is_trained)
    param = max(unit.flats[-1].params, key=lambda each: len(each.values))
    tensor = param.values if where == "shard" else param.view_in(unit.gathered.buffers[param.flat])
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    memory[(tensor.storage_offset() + 1) * tensor.itemsize - 1] ^= 0x80


SHARD, COPY = partial(flip_a_sign, "shard"), partial(flip_a_sign, "copy")
slow = partial(pytest.param, marks=pytest.mark.slow)


def _run(folder, size, recipe, faults):
    with Job(folder, size, recipe, faults) as job:
        outcomes = job.finish()
        assert all(map(job.has_fired, range(len(faults)))), outcomes
        return outcomes, job.log


@pytest.mark.parametrize(
    ("flip", "moment", "options", "edits"),
    [
        (SHARD, "before the average", {}, {}),
        (COPY, "forward", {}, {}),
        (SHARD, "after the average", {"strategy": "grads"}, {2: "writeback"}),
        slow(SHARD, "after_step", {"offload": True}, {}),
        slow(SHARD, "backward", {"strategy": "none"}, {}),
        slow(SHARD, "commit", {"strategy": "optimizer"}, {}),
    ],
)
def test_a_flip_is_named_and_mended(tmp_path, flip, moment, options, edits):
    recipe = Recipe(shard={"checksums": True, **options}, edits=edits)
    outcomes, log = _run(tmp_path, 2, recipe, [Fault(1, 2, moment, flip)])
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[0, 1])
    assert log.count("Rank 1 (host") == 1 and f"corrupt {flip.args[0]} of blocks.1.2." in log and "drifted" not in log


def test_a_recovery_takes_nothing_from_a_corrupt_shard(tmp_path):
    recipe = Recipe(shard={"checksums": True}, elastic={"copies": 3})
    outcomes, _ = _run(tmp_path, 3, recipe, [Fault(1, 2, "after_step", SHARD), Fault(2, 3, "forward")])
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[0, 1])


def test_no_flip_reaches_a_checkpoint_and_one_copy_falls_back_to_the_last(tmp_path):
    elastic = {"copies": 1, "checkpoint_dir": tmp_path / "saves", "save_every": 2}
    recipe = Recipe(shard={"checksums": True}, elastic=elastic)
    outcomes, log = _run(tmp_path, 2, recipe, [Fault(1, 3, "after_step", SHARD)])
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=[0, 1])
    assert "from a checkpoint, which lost 2 steps" in log


def test_a_second_flip_in_one_step_ends_the_job(tmp_path):
    faults = [Fault(1, 2, "forward", COPY, nth) for nth in (1, 2)]
    outcomes, _ = _run(tmp_path, 2, Recipe(shard={"checksums": True}), faults)
    assert ["Rank 1 (host" in str(each["error"]) for each in outcomes.values()] == [True] * 2
