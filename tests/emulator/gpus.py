"""What the `gpus` fixture gives a test: ranks and commands on emulated GPUs, where a race fails the test."""

import tempfile
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from tests.cli.commands import Command
from tests.emulator import build, races
from tests.support.pool import RankPool

PRELOAD = "tests.emulator.preload"


def on_device(function, *args):
    """For `run`, with a function that takes its device as those of tests/gpu do."""
    return function(torch.device("cuda", torch.cuda.current_device()), *args)


def _run_job(function, args, kwargs):
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    result = function(*args, **kwargs)
    torch.cuda.synchronize()  # A copy's host memory is checked when it lands.
    return result, races.take_races()


class Gpus:
    def __init__(self):
        if reason := build.why_unavailable():
            pytest.skip(reason)
        build.library()  # Outside any job's deadline.
        self._pool = RankPool(preload=PRELOAD)

    def run(self, size, function, *args, deadline=120, backend="cpu:gloo,cuda:nccl", dying=(), **kwargs):
        """As `RankPool.run`, with a GPU for each of up to 4 ranks. A job that expects races calls `take_races`."""
        outcomes = self._pool.run(
            size, _run_job, function, args, kwargs, deadline=deadline, backend=backend, dying=dying
        )
        results, found = zip(*(outcome or (None, []) for outcome in outcomes), strict=True)
        races.assert_none([f"rank {rank}: {race}" for rank, own in enumerate(found) for race in own])
        return list(results)

    @contextmanager
    def command(self, *argv, **options):
        """A running `Command` whose Python processes have the GPUs. A race in any of them fails the test on exit."""
        with tempfile.NamedTemporaryFile("r") as log:
            with Command(*argv, preload=PRELOAD, **options, **{races.LOG_VARIABLE: log.name}) as command:
                yield command
            races.assert_none(log.read().splitlines())

    def run_command(self, *argv, **options):
        with self.command(*argv, **options) as command:
            return command.finish()

    def close(self):
        self._pool.close()


@pytest.fixture(scope="session")
def gpus():
    emulated = Gpus()
    yield emulated
    emulated.close()
