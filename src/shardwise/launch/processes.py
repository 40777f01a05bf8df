"""The rank processes of one host, and the promise that none outlives the launcher."""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from shardwise.launch.failure import Failure
from shardwise.launch.signals import STOP_SIGNALS


@dataclass(frozen=True)
class Program:
    """What each rank runs: a script's path, a module's name, or `module:function`, which returns the exit code."""

    kind: Literal["script", "module", "function"]
    target: str
    arguments: Sequence[str] = ()
    prelude: Sequence[str] = ()
    """A `module:function` and its arguments, which a rank calls first."""


@dataclass(eq=False)
class RankProcess:
    name: str
    """Its name in the rendezvous store."""
    label: str
    local_rank: int
    process: subprocess.Popen[bytes]
    report: Path
    is_reaped: bool = False
    killed_as: str = ""
    """Why its launcher has killed it."""

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    @property
    def stopped_by(self) -> int:
        """The signal that the rank says it obeyed, by the shell's convention of exit code 128 + signal; else 0."""
        number = (self.process.poll() or 0) - 128
        return number if number in STOP_SIGNALS else 0

    def kill(self) -> None:
        """With all its children."""
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a group of zombies.
            os.killpg(self.process.pid, signal.SIGKILL)

    def failure(self) -> Failure | None:
        # Poll first: a rank that has exited has also written all it ever will. A report counts without an exit,
        # because a failed rank can hang on its way out.
        code = self.process.poll()
        if reported := Failure.read(self.report):
            return reported
        if code and self.killed_as:
            return Failure(self.killed_as, -math.inf)
        return Failure.of_silent_exit(code) if code and not self.stopped_by else None


class RankProcesses:
    """Each rank leads a session of its own. So Ctrl-C reaches only the launcher, and a rank's children die with it."""

    def __init__(self) -> None:
        self.ranks: list[RankProcess] = []
        self._scratch = tempfile.mkdtemp(prefix="shardwise-")
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("reaper.py"), self._scratch],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for rank in self.ranks:
            if not rank.is_reaped:
                rank.kill()
        for rank in self.ranks:
            self.reap(rank)
        self._reaper.communicate()

    def reap(self, rank: RankProcess) -> None:
        """Kill the rank's process group and wait for it. Only once: in a long job its pid may be used again."""
        if not rank.is_reaped:
            rank.kill()
            rank.process.wait()
            rank.is_reaped = True
            self._tell_reaper(f"-{rank.process.pid}")

    def start(self, program: Program, environment: Mapping[str, str], *, name: str, label: str) -> None:
        report = Path(self._scratch, f"{len(self.ranks)}.json")
        # -P: files in the working directory must not shadow what the bootstrap imports. -u: as under torchrun.
        python = [sys.executable, "-P", "-u", "-m", "shardwise.launch.bootstrap"]
        command = [*python, str(report), json.dumps(program.prelude), program.kind, program.target, *program.arguments]
        # The rank inherits the mask and lifts it when it can take a Ctrl-C without printing a traceback.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            process = subprocess.Popen(command, env=environment, start_new_session=True)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._tell_reaper(f"+{process.pid}")
        self.ranks.append(RankProcess(name, label, int(environment["LOCAL_RANK"]), process, report))

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin is not None
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{line}\n".encode())
