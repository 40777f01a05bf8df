"""The engine's CUDA schedule has no race and no deadlock, and would have a race without any one of its waits."""

import gc
import re
from contextlib import contextmanager, nullcontext
from functools import cache

import pytest
import torch

import shardwise as sw
from tests import emulator
from tests.cuda.scenarios import SCENARIOS
from tests.cuda.transfers import TRANSFERS
from tests.cuda.waits import all_waits, without

PROGRAMS = SCENARIOS | TRANSFERS
CASES = [(name, "nccl") for name in PROGRAMS]
CASES += [(name, "gloo") for name in ("steps-full", "steps-none", "steps-mesh", "steps-bf16", "divergence-grads")]

NOT_FOR_STREAMS = {
    "checkpoint.live.background.Snapshot.__init__: copied.wait()": "for a thread that copies from host memory",
    "engine.model.resharding.vacate: model.wait_for_readers()": "a recovery has waited for the background save already",
    "checkpoint.storage.lock._beat: ended.wait(LEASE_SECONDS / _BEATS_PER_LEASE)": "a pause",
    "checkpoint.storage.lease._Record._renew: self._ended.wait(lock.LEASE_SECONDS / _RENEWALS_PER_LEASE)": "a pause",
    "engine.storage.samples.Samples.collect: self._event.synchronize()": "it only spares the loop from spinning",
    "comm.endpoint.Endpoint._run: self._stopping.wait()": "for a request to close",
    "comm.streams.Stopwatch.seconds: self._end.synchronize()": "it only makes a timing include the device's work",
    "train.train_state.TrainState.download: pending.synchronize()": "test_command.py would read NaN without it",
    "rollout.phases.Phases.measure: drain(device)": "it only makes a timing include the device's work",
    "checkpoint.storage.folder_staging.FolderStaging.commit: keep staged": "files",
    "comm.abort.abort_gloo: backend.recv([torch.empty(1, device='cpu')], peer, _UNUSED_TAG)"
    ".wait(timedelta(milliseconds=1))": "its timeout is what closes the connections",
    "comm.local_group.LocalGroup.maximum: self._host_group.wait([swap], what)": "host memory",
    "comm.host_group.HostGroup.run: self.wait(works, what)": "host memory",
    "comm.host_group.HostGroup.wait: work.wait(timedelta(seconds=self.timeout))": "no rank can even start without it",
}
REDUNDANT = {
    "engine.api.memory.free: each.before_update()": "it only lets go of the shards, which the download keeps alive",
    "engine.runtime.reducer.GradReducer._advance: reduce.scattered.wait()": "it only frees the whole gradient sooner",
    "engine.tensor.sharded.ShardedTensor.data: param.context.before_update()": "it only lets go of the old values",
    "engine.init.building.Builder.build: each.before_update()": "the new shards are other memory than the old",
    "engine.api.full.full_masters: keep full": "the generator holds it until it waits",
    "engine.api.full.unshard: each.before_update()": "it only lets go of the shards, which the download keeps alive",
}

# Only for speed: where to look first, for waits with these words in their name. The last match counts.
HINTS = {
    "Shared.wait: tensor": "side-streams-detached",
    "Unit.wait": "coordinator-hold",
    "wait_for_units_in_use": "side-streams-detached",
    "before_read": "side-streams-generic",
    "catch_up": "side-streams-teacher",
    "wait_for_readers": "edit-after-failure-offload",
    "reduce.finished": "steps-offload",
    "start_reduce: keep": "accumulation-full",
    "start_reduce: keep kept": "accumulation-replicas-offload",
    "start_reduce: keep scratch": "steps-bf16",
    "start_reduce: keep scratch again": "steps-offload-grads",
    "start_average": "replicas-narrow",
    "unsharded_buffer": "side-streams-detached",
    "_before_write": "edit-after-failure-offload",
    "download: keep": "save-then-parked-memory",
    "full_masters: keep piece": "whole-tensors-piece-with-residual",
    "autograd.offload": "retries-offloaded-inputs",
    "PartUnit": "steps-tensor",
    "state.writing": "whole-tensors-offload",
}


def find_faults(name, folder, removed):
    reached, faults = set(), []

    @contextmanager
    def around(strict=True):
        gc.disable()  # A collection at some odd moment would make frees, and so the verdict, differ from run to run.
        try:
            with without(removed) as waits, emulator.strict() if strict else nullcontext():
                yield
                gc.collect(0)
        finally:
            gc.enable()
            reached.update(waits)

    try:
        torch.testing.assert_close(*PROGRAMS[name].run(sw.init(), folder, around))
    except (AssertionError, sw.ShardwiseError) as error:  # A download that is read too early holds NaN.
        faults.append(f"{type(error).__name__}: {error}")
    torch.cuda.synchronize()
    return faults + emulator.take_races(), reached


@pytest.fixture(scope="module")
def run(gpus, tmp_path_factory):
    """Gives all ranks' races and wrong results, and the waits that they came to."""

    @cache
    def run(name, backend, removed=None):
        folder = tmp_path_factory.mktemp("save")
        backend = {"backend": backend} if backend == "gloo" else {}
        faults, reached = zip(
            *gpus.run(PROGRAMS[name].ranks, find_faults, name, folder, removed, **backend), strict=True
        )
        return [fault for own in faults for fault in own], set().union(*reached)

    return run


@pytest.mark.parametrize(("name", "backend"), CASES)
def test_schedule_has_no_race(run, name, backend):
    faults, _ = run(name, backend)
    assert not faults, "\n".join(faults[:10])


def is_needed(run, wait):
    # Only for speed: first try the hint, then the cases that are named for the wait's module or function.
    hinted = [name for part, name in HINTS.items() if part in wait][-1:]
    words = set(re.findall("[a-z]+", wait))
    for case in sorted(CASES, key=lambda case: (case[0] not in hinted, -len(words & set(case[0].split("-"))))):
        faults, reached = run(*case)
        if wait in reached and not faults and run(*case, wait)[0]:
            return True
    return False


@pytest.mark.parametrize("wait", [wait for wait in all_waits() if wait not in NOT_FOR_STREAMS | REDUNDANT])
def test_removing_a_wait_makes_a_fault(run, wait):
    assert is_needed(run, wait), "No scenario needs this. Add one that does, delete the wait, or list it with a reason."


@pytest.mark.slow
@pytest.mark.parametrize("wait", REDUNDANT)
def test_waits_listed_as_redundant_are(run, wait):
    assert not is_needed(run, wait)


def test_listed_waits_exist():
    assert (NOT_FOR_STREAMS | REDUNDANT).keys() <= set(all_waits())
