"""A rank that is steadily behind is named, with where it loses its time, and `Elastic` evicts it if asked."""

import time
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.comm import world
from shardwise.comm.communicators import P2PCommunicator
from shardwise.diagnosis.recorder import TIMED_EVERY, Recorder, recorder
from shardwise.diagnosis.report import Report
from shardwise.diagnosis.slow import WINDOW, Sample, slow_ranks
from tests.diagnosis.support import Net, Training, diagnosing, said
from tests.elastic.jobs import Job

STEPS = TIMED_EVERY * (WINDOW + 1) + 1


def dawdle():
    """Only in the steps that are timed, which keeps the tests short."""
    time.sleep(0.15 * (sw.comm.activity.timeline is not None))


def lags_behind(folder, kind):
    with diagnosing(folder, 0.5), pytest.MonkeyPatch.context() as patch:
        training, is_slow = Training(), dist.get_rank() == 1
        if is_slow and kind == "compute":
            training.model.between = dawdle
        elif is_slow and kind == "communication":
            reduce = P2PCommunicator.reduce_scatter
            patch.setattr(P2PCommunicator, "reduce_scatter", lambda *args: (dawdle(), reduce(*args))[1])
        for _ in range(20 * STEPS):
            if is_slow and kind == "data":
                dawdle()
            dist.all_reduce(torch.zeros(1))  # As for a count of tokens. The other rank waits here, and does not work.
            training.step()
            if world().any("Rank 1 (" in said(folder).split("is slow in")[0][-99:] and "slow" in said(folder), ""):
                return


@pytest.mark.parametrize("kind", ["data", "compute", "communication"])
def test_a_slow_rank_is_named_with_its_cause(ranks, tmp_path, kind):
    ranks.run(2, lags_behind, tmp_path, kind)
    (line,) = [line for line in said(tmp_path).splitlines() if " is slow in " in line]
    assert line.startswith("shardwise: Rank 1 (") and f"is slow in {kind}:" in line


def has_more_rows():
    training, rows = Training(), 2 + 6 * dist.get_rank()
    for _ in range(2 * TIMED_EVERY + 1):
        training.step(rows)
    return recorder.samples


def test_ranks_time_the_same_steps_and_count_their_inputs(ranks):
    for samples, rows in zip(ranks.run(2, has_more_rows), (2, 8), strict=True):
        assert [(each.step, each.forwards, each.elements) for each in samples] == [(7, 1, 4 * rows), (14, 1, 4 * rows)]


class Attributes(dict):
    __getattr__ = dict.__getitem__


@dataclass(slots=True)
class Slotted:
    x: torch.Tensor


class Unreadable(dict):
    def values(self):
        raise NotImplementedError


def test_a_batch_of_any_class_is_counted_or_passed_over():
    own = Recorder()
    own.note_inputs([Attributes(x=torch.ones(2)), Slotted(torch.ones(3)), Slotted, Unreadable()])
    assert own._inputs == [1, 5, 5]


def reports_with(odd, steps=range(WINDOW)):
    usual = Sample(0, 0.1, 1.0, 0.1, forwards=1, elements=4096, pairs=4096 * 512)

    def samples(rank):
        return [usual._replace(step=step, **(odd if rank == 2 and step in steps else {})) for step in range(WINDOW)]

    return [Report(rank, "host", rank, samples=samples(rank)) for rank in range(5)]


@pytest.mark.parametrize(
    ("odd", "is_slow"),
    [
        ({"compute": 1.5}, True),
        ({"compute": 1.1}, False),
        ({"compute": 2.0, "elements": 8192}, False),
        ({"compute": 2.0, "pairs": 4096 * 1024}, False),
        ({"compute": 2.0, "forwards": 2}, False),
        ({"compute": 4.0, "elements": 8192}, True),
        ({"elements": 100, "pairs": 100}, False),
    ],
)
def test_more_tokens_earn_more_time(odd, is_slow):
    assert [lag.report.rank for lag in slow_ranks(reports_with(odd))] == [2] * is_slow


def test_a_rank_that_is_behind_now_and_then_is_not_slow():
    assert not slow_ranks(reports_with({"data": 9.0}, steps=(0, 2, 3, 5)))


def batch(index):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(index))


def fresh():
    torch.manual_seed(0)
    model = Net()
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)


@dataclass
class LastIsSlow:
    """Whichever rank is the last one is slow, as its replacement would be. It stops once it is named again."""

    options: dict

    def run(self, folder, at):
        def gradients(step):
            if step.rank == step.world_size - 1:
                dawdle()
            model(step.share(batch(step.index))).square().sum().backward()
            sw.normalize_grads_(model, len(step.share(batch(step.index))))
            named.append("Rank 1 (" in "".join(line for line in said(folder).splitlines() if "is slow" in line))
            if sum(named) > 3 and step.world_size < 3:
                step.stop()

        with diagnosing(folder, 0.5):
            (model, optimizer), named = fresh(), []
            sw.shard(model)
            result = sw.Elastic(model, optimizer, **self.options).run(gradients, steps=40 * STEPS)
        return {"result": result, "weights": sw.full_state_dict(model), "step": recorder.step}


@pytest.mark.parametrize(
    "options", [{"max_evictions": 1}, pytest.param({"max_evictions": 5, "min_ranks": 2}, marks=pytest.mark.slow)]
)
def test_elastic_evicts_a_slow_rank_within_its_limits(tmp_path, options):
    with Job(tmp_path, 3, LastIsSlow(options)) as job:
        outcomes = job.finish()
    assert sorted(outcomes) == [0, 1] and "error" not in outcomes[0], outcomes[0].get("traceback")
    result, (model, optimizer) = outcomes[0]["result"], fresh()
    assert (result.reason, result.world_size, len(result.changes)) == ("stopped", 2, 1)
    assert outcomes[0]["step"] == result.step
    for index in range(result.step):
        (model(batch(index)).square().sum() / 6).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(outcomes[0]["weights"], dict(model.state_dict()))


def refuses_evictions():
    training = Training()
    for options, variables, words in [
        ({"copies": 1}, {}, "needs copies=2"),
        ({}, {"SHARDWISE_DIAGNOSIS": "0"}, "needs the ranks' timings"),
        ({}, {"TORCHELASTIC_RUN_ID": "job"}, "under torchrun"),
        ({"max_evictions": True}, {}, "whole number"),
    ]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(sw.ShardwiseError, match=words):
            for name, value in variables.items():
                patch.setenv(name, value)
            sw.Elastic(training.model, training.optimizer, **{"max_evictions": 1} | options)


def test_evictions_that_cannot_work_are_refused(ranks):
    ranks.run(2, refuses_evictions)
