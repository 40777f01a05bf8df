"""Real commands for tests: started in a session of their own, watched against a deadline, and always cleaned up."""

import os
import signal
import socket
import sys
import tempfile
import time
import uuid
from contextlib import suppress

import psutil

from tests.support.forkserver import PRELOAD, Popen

SHARDWISE = [sys.executable, "-m", "shardwise"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
DEADLINE = 240


class Command:
    """A Python command and the ranks that it starts are forks of a server that has imported `preload`.

    With `preload=None` they are fresh interpreters.
    """

    def __init__(self, *argv, cwd=None, preload=PRELOAD, **variables):
        # Descendants inherit this mark, so they can be found even after they have been orphaned.
        self._mark = uuid.uuid4().hex
        self._out, self._err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        environment = {**os.environ, "SHARDWISE_TEST_MARK": self._mark, "CUDA_VISIBLE_DEVICES": "", **variables}
        self.process = Popen(
            list(map(str, argv)),
            preload=preload,
            forks_children=True,
            cwd=cwd,
            env=environment,
            stdout=self._out,
            stderr=self._err,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def stdout(self):
        return os.pread(self._out.fileno(), 10**7, 0).decode()

    @property
    def stderr(self):
        return os.pread(self._err.fileno(), 10**7, 0).decode()

    @property
    def code(self):
        return self.process.returncode

    def processes(self):
        """The command and all its live descendants."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("SHARDWISE_TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def rank(self, number):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if child.environ().get("RANK") == str(number))

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def wait_until(self, condition):
        deadline = time.monotonic() + DEADLINE
        while not condition():
            assert self.process.poll() is None, f"ended early:\n{self.stderr}"
            assert time.monotonic() < deadline, f"missed the deadline:\n{self.stderr}"
            time.sleep(0.01)

    def finish(self, seconds=DEADLINE):
        """Wait for the command to end, and check that it leaves no process behind."""
        self.process.wait(seconds)
        deadline = time.monotonic() + 10
        while left := self.processes():
            assert time.monotonic() < deadline, f"left behind: {left}"
            time.sleep(0.05)
        return self


def run(*argv, **options):
    with Command(*argv, **options) as command:
        return command.finish()


def on_two_hosts(*argv, **options):
    """Run a program under two torchrun agents of one rank each, which meet on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    agent = [*TORCHRUN, "--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    options |= {"GLOO_SOCKET_IFNAME": "lo"}
    with (
        Command(*agent, "--node-rank=0", *argv, **options) as first,
        Command(*agent, "--node-rank=1", *argv, **options) as second,
    ):
        return first.finish(), second.finish()


def torchrun(ranks, *argv, **options):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return Command(*TORCHRUN, *rendezvous, f"--nproc-per-node={ranks}", *argv, GLOO_SOCKET_IFNAME="lo", **options)


def on_one_host(ranks, *argv, **options):
    with torchrun(ranks, *argv, **options) as command:
        return command.finish()
