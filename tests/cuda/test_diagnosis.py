"""On a GPU, steps are timed by events, and a rank may wait for another without its host being in any wait of ours."""

import torch
import torch.distributed as dist

from shardwise.diagnosis.recorder import TIMED_EVERY, recorder
from tests import emulator
from tests.diagnosis.support import Training, diagnosing, hang_until_said, said


def timed_steps():
    training = Training()
    training.step()
    with emulator.trace() as events:
        for _ in range(TIMED_EVERY + 1):
            training.step()
    assert not events.of(emulator.HostWait) and not recorder.samples
    torch.cuda.synchronize()
    training.step()
    (sample,) = recorder.samples
    assert min(sample.data, sample.compute, sample.communication) > 0 and recorder.device_bytes > 0


def test_timing_a_step_never_makes_the_host_wait(gpus):
    gpus.run(2, timed_steps)


def stuck_in_lockstep(folder):
    with diagnosing(folder, 1):
        training = Training(lockstep=True)
        training.step()
        if dist.get_rank() == 1:
            training.model.between = lambda: hang_until_said(folder, "hang_until_said")
        training.model(torch.ones(4, device=training.device)).sum().backward()
        torch.cuda.synchronize()


def test_a_rank_that_has_started_fewer_collectives_is_named(gpus, tmp_path):
    gpus.run(2, stuck_in_lockstep, tmp_path)
    assert "Rank 1 (" in said(tmp_path) and ", in forward. Rank 0 waits " in said(tmp_path)
