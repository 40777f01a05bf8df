"""The engine's CUDA schedule has no race and no deadlock, and would have a race without any one of its waits."""

import re
from contextlib import contextmanager
from functools import cache

import pytest
import torch

from tests.streams.scenarios import SCENARIOS
from tests.streams.simulation import simulated_gpu
from tests.streams.waits import all_waits, without

CASES = [(name, "nccl") for name in SCENARIOS]
CASES += [(name, "gloo") for name in ("steps-full", "steps-none", "steps-mesh", "divergence-grads")]

NOT_FOR_STREAMS = {
    "checkpoint.background.Snapshot.__init__: copied.wait()": "for a thread that copies from host memory",
    "engine.relayout.vacate: model.wait_for_readers()": "a recovery has waited for the background save already",
    "checkpoint.folder._commit: keep staged": "files",
    "comm.regrouping.trade: work.wait()": "the model of streams has no point-to-point NCCL",
    "comm.severing._cut_gloo: backend.recv([torch.empty(1, device='cpu')], peer, _UNUSED_TAG)"
    ".wait(timedelta(milliseconds=1))": "its timeout is what closes the connections",
    "comm.team.Team.run: self.wait(works, what)": "host memory",
    "comm.team.Team.wait: work.wait(timedelta(seconds=self.timeout))": "no rank can even join a team without it",
}
REDUNDANT = {
    "engine.memory.free: each.before_update()": "it only lets go of the shards, which the download keeps alive",
    "engine.unit.Unit.start_gather: keep list(buffers.values())": "the gathering holds them until it waits",
    "engine.whole.whole_masters: keep whole": "the generator holds it until it waits",
    "engine.whole.unshard: each.before_update()": "it only lets go of the shards, which the download keeps alive",
}


def simulate(name, backend, folder, removed):
    found = {}

    @contextmanager
    def around():
        with without(removed) as reached, simulated_gpu(backend) as device:
            found.update(races=device.races, reached=reached)
            yield

    torch.testing.assert_close(*SCENARIOS[name].run(torch.device("cpu"), folder, around))
    return found


@pytest.fixture(scope="module")
def run(ranks, tmp_path_factory):
    """Gives all ranks' races, and the waits that they came to."""

    @cache
    def run(name, backend, removed=None):
        found = ranks.run(SCENARIOS[name].ranks, simulate, name, backend, tmp_path_factory.mktemp("save"), removed)
        return [race for own in found for race in own["races"]], set().union(*(own["reached"] for own in found))

    return run


@pytest.mark.parametrize(("name", "backend"), CASES)
def test_schedule_has_no_race(run, name, backend):
    races, _ = run(name, backend)
    assert not races, "\n".join(list(dict.fromkeys(races))[:10])


def is_needed(run, wait):
    safe = [case for case in CASES if wait in run(*case)[1] and not run(*case)[0]]
    # Only for speed: first try the cases that are named for the wait's module or function.
    words = set(re.findall("[a-z]+", wait))
    safe.sort(key=lambda case: -len(words & set(case[0].split("-"))))
    return any(run(*case, wait)[0] for case in safe)


NEEDED = [wait for wait in all_waits() if wait not in NOT_FOR_STREAMS | REDUNDANT]


@pytest.mark.parametrize(
    "wait", [wait if wait.startswith("engine.unit.") else pytest.param(wait, marks=pytest.mark.slow) for wait in NEEDED]
)
def test_removing_a_wait_makes_a_race(run, wait):
    assert is_needed(run, wait), "No scenario needs this. Add one that does, delete the wait, or list it with a reason."


@pytest.mark.slow
@pytest.mark.parametrize("wait", REDUNDANT)
def test_waits_listed_as_redundant_are(run, wait):
    assert not is_needed(run, wait)


def test_listed_waits_exist():
    assert (NOT_FOR_STREAMS | REDUNDANT).keys() <= set(all_waits())
