"""`--profile`: a trace of a few steps."""

from pathlib import Path

import torch

from shardwise.launch.console import describe, say
from shardwise.object_store import AnyPath

_WARMUP_STEPS = 2
_TRACED_STEPS = 3


class StepProfiler:
    """Leaves out the first steps after `done`, which allocate and compile, unless the run is too short for that."""

    def __init__(self, path: Path, folder: AnyPath, done: int, total: int) -> None:
        """The trace is written to `path`, and users find it in `folder`."""
        self._path, self._folder = path, folder
        self._first = max(done + 1, min(done + _WARMUP_STEPS, total - _TRACED_STEPS) + 1)
        self._last = self._first - 1
        self._profiler: torch.profiler.profile | None = None

    def before_step(self, step: int) -> None:
        if step == self._first and self._last < step:  # A step may be taken again after a fault.
            self._profiler = torch.profiler.profile()
            self._profiler.start()
        elif step >= self._first + _TRACED_STEPS:
            self.close()
        if self._profiler is not None:
            self._last = step

    def close(self) -> None:
        """Write what has been traced. A failure to do so does not end the run."""
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        try:
            profiler.stop()
            profiler.export_chrome_trace(str(self._path))
            say(f"A trace of steps {self._first} to {self._last} is in {self._folder / self._path.name}")
        except (OSError, RuntimeError) as error:
            say(f"Could not write {self._path}: {describe(error)}")
