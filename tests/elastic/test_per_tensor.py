"""`Elastic` with optimizers that need whole tensors. Their exchange ends before the commit."""

import pytest
import torch

import shardwise as sw
from tests.elastic.jobs import Fault, run_job
from tests.elastic.test_programs import Program
from tests.elastic.test_saving import die_once_saved
from tests.optim.per_tensor import (
    OPTIMIZERS,
    assert_identical,
    build,
    give_gradients,
    in_miniature,
    outcome,
    start,
    train,
)
from tests.support.parity import seeded


class Stepping(Program):
    """Its gradients do not depend on the ranks, so the result must be one process's to the bit."""

    def __init__(self, name, *, edits=False, options=None, elastic=None):
        self.name, self.edits, self.options, self.elastic = name, edits, options or {}, elastic or {}

    def build(self):
        model, self.optimizer = start(self.name, sharded=not self.is_plain, **self.options)
        self.models = [model]
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        return model, [self.optimizer], {"scheduler": [scheduler], **self.elastic}

    def gradients(self, step):
        give_gradients(self.models[0], step.index)
        self.at("commit", step)

    def after_step(self, step):
        if self.edits and step.index == 1:
            self.optimizer.state.clear()

    def others(self):
        return [outcome(self.models[0], self.optimizer)]

    def run(self, folder, at):
        with in_miniature():
            return super().run(folder, at)

    def expected(self):
        with in_miniature():
            return super().expected()


def check(folder, size, program, faults, survivors, **options):
    outcomes = run_job(folder, size, program, faults, **options)
    assert [each["traceback"] for each in outcomes.values() if "error" in each] == []
    assert sorted(outcomes) == survivors
    wanted = program.expected()
    for each in outcomes.values():
        assert_identical(each["weights"], wanted)


MOMENTS = ("exchange", "gradients sent", "committed")
QUICK = {("vouched", "exchange"), ("torchao", "committed"), ("sw.Muon", "gradients sent"), ("sw.Muon", "committed")}


@pytest.mark.parametrize(
    ("name", "moment"),
    [
        pytest.param(name, moment, marks=() if (name, moment) in QUICK else pytest.mark.slow)
        for name in OPTIMIZERS
        for moment in MOMENTS
    ],
)
def test_a_death_and_then_a_join(tmp_path, name, moment):
    check(tmp_path, 3, Stepping(name), [Fault(0, 1, moment)], [1, 2, 3], joins=[3])


def test_a_death_after_an_edit_of_the_state_with_replicas_and_residuals(tmp_path):
    program = Stepping("Muon", edits=True, options={"precision": sw.Precision(residual=True), "offload": True})
    check(tmp_path, 3, program, [Fault(1, 2, "commit"), Fault(2, 3, "exchange")], [0])


def test_a_recovery_from_a_checkpoint(tmp_path):
    program = Stepping("Adafactor", elastic={"copies": 1, "checkpoint_dir": tmp_path / "saved", "save_every": 2})
    check(tmp_path, 3, program, [Fault(1, 3, "commit", die_once_saved)], [0, 2])


class Converting(Stepping):
    """It starts with fp32 moments, which its first step replaces by 8-bit ones."""

    def build(self):
        arguments = super().build()
        self.optimizer.moment_bits = 32
        train(self.models[0], self.optimizer, [7])
        self.optimizer.moment_bits = 8
        return arguments


def test_a_replica_drops_the_state_that_a_step_deletes(tmp_path):
    outcomes = run_job(tmp_path, 2, Converting("sw.Muon"), [Fault(1, 3, "commit")])  # It checks that nothing drifted.
    assert "error" not in outcomes[0]


def with_a_hook():
    model = sw.shard(seeded(build))
    optimizer = sw.Muon(model)
    optimizer.register_step_pre_hook(lambda *_: None)
    with pytest.raises(sw.ShardwiseError, match="Muon works out its update before the step"):
        sw.Elastic(model, optimizer)


def test_a_hook_that_would_come_too_late_is_refused(ranks):
    ranks.run(1, with_a_hook)
